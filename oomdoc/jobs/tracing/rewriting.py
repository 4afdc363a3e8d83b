"""Adds calls of hooks.py to the user's loops and branches, as their files are compiled. Needs no torch.

No file is changed, and every line keeps its number:

    for batch in loader:      for batch in __oomdoc__.loop(0, loader):
    while step < total:       for _ in __oomdoc__.loop(1, __oomdoc__.ENDLESS):  # and `break` once the test fails
    if step % 500 == 0:       if __oomdoc__.clause(0, 0, __oomdoc__.operand(0, 0, 0, step % 500) == 0):
        validate(model)           __oomdoc__.arm(0, True); validate(model)
"""

import ast
import re
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from oomdoc.compat import patches
from oomdoc.jobs.tracing import hooks
from oomdoc.jobs.tracing.gpu_use import GpuUse, described, name_of, running_nodes
from oomdoc.system import frames

HOOKS_NAME = "__oomdoc__"
# These run for every layer or sample, and hold no loop over steps.
_LEFT_ALONE = ("forward", "__getitem__")
_READS_BYTECODE = re.compile(r"jit|vectorize|kernel|numba")  # decorators, whose compilers would refuse the hooks
_CHANCE = re.compile(r"time|monotonic|perf_counter|now|rand.*|uniform|choice")  # functions
_RESULTS = re.compile(r"(.*_)?(loss|acc|accuracy|score|metric|iou|psnr|f1|error|reward)(\d|_(?!weight|scale).*)?", re.I)
# A trial serves the largest shapes, and takes a job's values to stay finite.
_SETTLED = re.compile(r"shape|size|numel|is(nan|inf|finite)")

is_on = False  # in this process


def start() -> None:
    """Rewrite each of the user's modules that is imported from now on, and each script that is run."""
    global is_on
    if not is_on:
        is_on = True
        patches.MODULE_CODE.wrap(_code_of_module)


def rewritten(tree: ast.Module, filename: str) -> ast.Module:
    """Change the tree in place. Its code needs `hooks` among its globals."""
    return ast.fix_missing_locations(_Rewriter(tree, filename).visit(tree))


def _code_of_module(get_code: Callable[..., Any], loader: SourceFileLoader, name: str) -> types.CodeType:
    if type(loader) is not SourceFileLoader or frames.origin_of(loader.path) != frames.USER:
        return get_code(loader, name)
    try:
        tree = ast.parse(loader.get_data(loader.path), loader.path)
        rewriter = _Rewriter(tree, loader.path)
        rewriter.visit(tree)
        if rewriter.has_changed:
            _import_hooks(tree)
        return compile(ast.fix_missing_locations(tree), loader.path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):  # Python says so in its own way
        return get_code(loader, name)


def _import_hooks(tree: ast.Module) -> None:
    """Import them after the docstring and the `__future__` imports, which must come first."""
    futures = [at for at, node in enumerate(tree.body, 1) if getattr(node, "module", None) == "__future__"]
    position = max(futures, default=0 if ast.get_docstring(tree) is None else 1)
    tree.body.insert(position, ast.Import([ast.alias(hooks.__name__, HOOKS_NAME)]))


class _Rewriter(ast.NodeTransformer):
    """Rewrites one file. It visits statements alone, which keeps it quick on a large project."""

    def __init__(self, tree: ast.Module, filename: str) -> None:
        self.has_changed = False
        self._filename = filename
        self._gpu_use = GpuUse(tree)
        self._assignments: dict[str, ast.Assign] = {}  # the latest to each name

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, ast.expr) else super().visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        is_compiled = any(_READS_BYTECODE.search(ast.unparse(decorator)) for decorator in node.decorator_list)
        if node.name in _LEFT_ALONE or is_compiled:
            return node
        outer = self._assignments
        self._assignments = {}
        self.generic_visit(node)
        self._assignments = outer
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for statement in node.body:  # a loop in the class's own body would leave a variable of ours in it
            if isinstance(statement, ast.FunctionDef | ast.ClassDef):
                self.visit(statement)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self._assignments.update({target.id: node for target in node.targets if isinstance(target, ast.Name)})
        return self.visit_Delete(node)

    def visit_Delete(self, node: ast.Delete | ast.Assign) -> ast.AST:
        for target in node.targets:
            if isinstance(target, ast.Subscript) and isinstance(target.slice, ast.Slice):
                hooks.trimmed_names.add(name_of(target.value))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        if _may_take_steps(node):
            for call in [inner for inner in ast.walk(node.iter) if _is_call_of(inner, "zip")]:
                assert isinstance(call, ast.Call)  # in `zip(range(steps), batches)` the range ends the loop
                call.args = [self._followed(node, part) if _is_call_of(part, "range") else part for part in call.args]
            node.iter = self._followed(node, node.iter)
        return self.generic_visit(node)

    def visit_While(self, node: ast.While) -> ast.AST:
        if node.orelse or not _may_take_steps(node):
            return self.generic_visit(node)
        endless = self._followed(node, ast.copy_location(_hooks_attribute("ENDLESS"), node.test))
        self.generic_visit(node)
        self._hook_collections(node.test)
        ending = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        target = ast.copy_location(ast.Name("__oomdoc_round__", ast.Store()), node.test)
        return ast.copy_location(ast.For(target, endless, [ending, *node.body], []), node)

    def visit_If(self, node: ast.If) -> ast.AST:
        arms = {True: node.body, False: node.orelse}
        calls = {outcome: self._gpu_use.first_in(body) for outcome, body in arms.items()}
        if any(calls.values()):
            branch = self._hook_test(node, {outcome: call for outcome, call in calls.items() if call})
            self.generic_visit(node)
            for outcome, body in ((True, node.body), (False, node.orelse)):
                if calls[outcome]:
                    body.insert(0, ast.copy_location(ast.Expr(_hook("arm", body[0], branch, outcome)), body[0]))
        else:
            self.generic_visit(node)
        self._hook_collections(node.test)
        return node

    def _followed(self, loop: ast.For | ast.While, iterable: ast.expr) -> ast.expr:
        is_generator = any(isinstance(node, ast.Yield | ast.YieldFrom) for node in running_nodes(loop))
        hooks.loop_sites.append(hooks.LoopSite(self._filename, loop.lineno, is_generator))
        self.has_changed = True
        return _hook("loop", iterable, len(hooks.loop_sites) - 1, iterable)

    def _hook_collections(self, test: ast.expr) -> None:
        """Have a test show the lengths that it takes, and the collections that it looks a number up in."""
        for call in [node for node in ast.walk(test) if _is_call_of(node, "len")]:
            assert isinstance(call, ast.Call)
            if len(call.args) == 1 and isinstance(call.func, ast.Name):
                call.args.insert(0, call.func)
                call.func = ast.copy_location(_hooks_attribute("length"), call.func)
                self.has_changed = True
        for comparison in [node for node in ast.walk(test) if isinstance(node, ast.Compare)]:
            is_lookup = len(comparison.ops) == 1 and isinstance(comparison.ops[0], ast.In | ast.NotIn)
            if is_lookup and not isinstance(comparison.left, ast.Constant):
                comparison.comparators = [_hook("searched", comparison, *comparison.comparators)]
                self.has_changed = True

    def _hook_test(self, node: ast.If, calls: dict[bool, ast.Call]) -> int:
        """Register the branch, and have its test report each clause and what that compares. Returns its index."""
        self.has_changed = True
        branch = len(hooks.branch_sites)
        clauses = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
        sources = [self._source_of(clause) for clause in clauses]
        hooks.branch_sites.append(
            hooks.BranchSite(
                self._filename,
                arms={outcome: (call.lineno, described(call)) for outcome, call in calls.items()},
                needs_all=not (isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.Or)),
                by_chance=tuple(map(self._is_by_chance, sources)),
            )
        )
        for index, source in enumerate(sources):
            if not _is_settled(source):
                _hook_operands(source, branch, index)
        hooked = [_hook("clause", clause, branch, index, clause) for index, clause in enumerate(clauses)]
        if isinstance(node.test, ast.BoolOp):
            node.test.values = hooked
        else:
            node.test = hooked[0]
        return branch

    def _source_of(self, clause: ast.expr) -> ast.expr:
        """The clause or, for a flag such as `is_best`, the comparison that was assigned to it."""
        assignment = self._assignments.get(clause.id) if isinstance(clause, ast.Name) else None
        is_comparison = assignment and isinstance(assignment.value, ast.Compare | ast.BoolOp)
        return assignment.value if assignment and is_comparison else clause

    def _is_by_chance(self, clause: ast.expr) -> bool:
        """Whether it reads the clock, draws a number or ranks results: itself, or through a function or variable."""
        if _is_settled(clause):
            return False
        parts = list(ast.walk(clause))
        behind: list[ast.AST] = []
        for part in parts:
            if isinstance(part, ast.Call):
                behind += self._gpu_use.body_of(part)
            elif isinstance(part, ast.Name) and part.id in self._assignments:
                behind.append(self._assignments[part.id].value)
        parts += [node for top in behind for node in ast.walk(top)]
        draws = any(isinstance(part, ast.Call) and _CHANCE.fullmatch(name_of(part.func)) for part in parts)
        return draws or any(map(_ranks_results, parts))


def _is_settled(clause: ast.expr) -> bool:
    """Whether it tests a tensor's shape, one size against another, or that values are finite."""
    sides = [clause.left, *clause.comparators] if isinstance(clause, ast.Compare) else []
    compares_sizes = bool(sides) and all(name_of(side).endswith("_size") for side in sides)
    return compares_sizes or any(_SETTLED.fullmatch(name_of(part)) for part in ast.walk(clause))


def _ranks_results(node: ast.AST) -> bool:
    """Whether it is a comparison such as `accuracy > best`, of values that a simulation only makes up."""
    if not isinstance(node, ast.Compare) or not isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
        return False
    return any(isinstance(part, ast.Name) and _RESULTS.fullmatch(part.id) for part in ast.walk(node))


def _hook_operands(source: ast.expr, branch: int, clause: int) -> None:
    """Report both sides of each comparison or, where the clause is a call, its arguments."""
    position = 0

    def hooked(part: ast.expr) -> ast.expr:
        nonlocal position
        if isinstance(part, ast.Constant | ast.Starred):
            return part
        position += 1
        return _hook("operand", part, branch, clause, position, part)

    comparisons = [node for node in ast.walk(source) if isinstance(node, ast.Compare)]
    for comparison in comparisons:
        comparison.left = hooked(comparison.left)
        comparison.comparators = list(map(hooked, comparison.comparators))
    if not comparisons and isinstance(source, ast.Call):
        source.args = list(map(hooked, source.args))


def _may_take_steps(loop: ast.For | ast.While) -> bool:
    inner = (node for statement in loop.body for node in running_nodes(statement))
    return any(isinstance(node, ast.Call | ast.Yield | ast.YieldFrom) for node in inner)


def _is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and name_of(node.func) == name


def _hooks_attribute(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(HOOKS_NAME, ast.Load()), name, ast.Load())


def _hook(name: str, place: ast.AST, *arguments: ast.expr | int) -> ast.expr:
    """A call of a hook, at the place of another node."""
    nodes = [argument if isinstance(argument, ast.expr) else ast.Constant(argument) for argument in arguments]
    return ast.copy_location(ast.Call(_hooks_attribute(name), nodes, []), place)

"""Whether some lines of the user's could use the GPU, judged from their source. Needs no torch."""

import ast
import builtins
import functools
import re
import sys
from collections.abc import Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
# Names of calls that put something on the card, run a model, or change how much a step keeps.
_GPU_VERBS = re.compile(
    r"cuda|to|to_empty|backward|forward|deepcopy|from_pretrained|requires_grad_|merge_and_unload|add_param_group"
    r"|(.*_)?(generate|sampl|predict|eval.|valid|val$|test|fit$|train.|infer|encode|decode|embed|unfreeze).*",
    re.IGNORECASE,
)
_REPORTING_VERBS = re.compile(r"(.*_)?(save|log|print|write|dump|plot|warn|upload|close|exit)(_.*)?", re.IGNORECASE)
_MODEL_NAMES = re.compile(r"model|net$|net_|pipe|ema$|generator|encoder|decoder|teacher|policy", re.IGNORECASE)
_TENSOR_LIBRARIES = ("torch", "F")
_HARMLESS_IN_TORCH = re.compile(r"save|is.*|empty_cache|synchronize|barrier|.*memory.*|manual_seed.*|no_grad")


class GpuUse:
    """Judges the calls in one file. A function of that file is judged by its body, and any other by its name."""

    def __init__(self, tree: ast.AST) -> None:
        self._tree = tree

    def first_in(self, nodes: Iterable[ast.AST]) -> ast.Call | None:
        """The first call among these statements that could use the GPU."""
        return self._first_in(nodes, entered=set())

    def body_of(self, call: ast.Call) -> list[ast.stmt]:
        """The statements of this file's functions that have the name which is called."""
        return [statement for function in self._functions.get(name_of(call.func), ()) for statement in function.body]

    @functools.cached_property
    def _functions(self) -> dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]]:
        found: dict[str, list[ast.FunctionDef | ast.AsyncFunctionDef]] = {}
        for node in ast.walk(self._tree):
            if isinstance(node, _FUNCTIONS):
                found.setdefault(node.name, []).append(node)
        return found

    @functools.cached_property
    def _packages(self) -> dict[str, str]:
        """The package behind each name that the file imports."""
        found = {}
        for node in ast.walk(self._tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = alias.name if isinstance(node, ast.Import) else node.module or ""
                    found[alias.asname or alias.name.partition(".")[0]] = module.partition(".")[0]
        return found

    def _first_in(self, nodes: Iterable[ast.AST], entered: set[str]) -> ast.Call | None:
        calls = (node for top in nodes for node in running_nodes(top) if isinstance(node, ast.Call))
        return next((call for call in calls if self._could_use_gpu(call, entered)), None)

    def _could_use_gpu(self, call: ast.Call, entered: set[str]) -> bool:
        name, owner = name_of(call.func), _root_of(call.func)
        is_method = isinstance(call.func, ast.Attribute)
        if name in self._functions and (not is_method or owner not in self._packages):
            is_new = name not in entered  # a function may call itself
            entered.add(name)
            return is_new and bool(self._first_in(self.body_of(call), entered))
        if name == "deepcopy" or any(keyword.arg == "device" for keyword in call.keywords):
            return True
        if self._packages.get(owner) in sys.stdlib_module_names or _REPORTING_VERBS.fullmatch(name):
            return False
        if is_method and owner in _TENSOR_LIBRARIES:
            return not _HARMLESS_IN_TORCH.fullmatch(name)
        if _GPU_VERBS.fullmatch(name):
            return True
        if owner in self._packages:
            return any(_MODEL_NAMES.search(name_of(argument)) for argument in call.args)
        if isinstance(call.func, ast.Attribute):  # `self.net(x)` calls a variable, and `names.append(x)` does not
            return name_of(call.func.value) == "self" or bool(_MODEL_NAMES.search(name))
        return not hasattr(builtins, name)


def running_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """A node and all within it, in the order written, without the functions and classes that it only defines."""
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from running_nodes(child)


def name_of(node: ast.AST) -> str:
    """`step` for `step` and for `self.state.step`. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def described(call: ast.Call) -> str:
    """A call as a report names it."""
    return f"`{name_of(call.func)}()`" if name_of(call.func) else "a call"


def _root_of(node: ast.AST) -> str:
    """`torch` for `torch.cuda.empty_cache`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return name_of(node)

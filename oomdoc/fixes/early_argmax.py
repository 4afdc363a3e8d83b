"""Have a transformers Trainer keep only each prediction's class, where `compute_metrics` wants no more than that."""

import ast
from collections.abc import Sequence

from oomdoc.editing.python_file import PythonFile, keyword_of, last_name
from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext

_KEYWORD = "preprocess_logits_for_metrics"


class EarlyArgmax(Fix):
    intrusiveness = 2
    saves = Saves.ACTIVATIONS

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        if len(script.sites.trainers) != 1:
            return ()
        (trainer,) = script.sites.trainers
        try:
            file, call = script.code.call_of(trainer.stack, trainer.kind)
        except NoSafeRewrite:
            return ()
        function = _function_named(file, keyword_of(call, "compute_metrics"))
        # The logits that `predict` returns would change too.
        is_free = not keyword_of(call, _KEYWORD) and not any(
            last_name(node) == "predict" for node in ast.walk(file.tree)
        )
        uses = _uses_of_logits(file, function) if function and is_free else None
        found = _argmax_of(file, uses[0]) if uses and len(uses) == 1 else None
        if uses is None or (uses and not found):
            return ()
        argmax, axis = found or (None, "-1")
        rewrites = [file.substitute(argmax, file.code_of(uses[0]))] if argmax else []
        rewrites.append(file.set_keyword(call, _KEYWORD, f"lambda logits, labels: logits.argmax({axis})"))
        return [Edit("early_argmax", "argmax in each validation batch", FREE, same_results=True).by_rewrites(rewrites)]


def _function_named(file: PythonFile, name: ast.expr | None) -> ast.FunctionDef | ast.Lambda | None:
    """The file's one function of this name, if nothing else uses it."""
    if not isinstance(name, ast.Name):
        return name if isinstance(name, ast.Lambda) and len(name.args.args) == 1 else None
    nodes = list(ast.walk(file.tree))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == name.id]
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name.id]
    return functions[0] if len(functions) == len(uses) == 1 and len(functions[0].args.args) == 1 else None


def _argmax_of(file: PythonFile, logits: ast.expr) -> tuple[ast.Call, str] | None:
    """The call of argmax that takes the logits, and its axis."""
    parent = file.parent_of(logits)
    call = file.parent_of(parent) if isinstance(parent, ast.Attribute) else parent
    if not isinstance(call, ast.Call) or last_name(call) != "argmax":
        return None
    others = [*(one for one in call.args if one is not logits), *(keyword.value for keyword in call.keywords)]
    axis = file.code_of(others[0]) if len(others) == 1 else ""
    return (call, axis) if axis in ("-1", "1", "2") else None


def _uses_of_logits(file: PythonFile, function: ast.FunctionDef | ast.Lambda) -> list[ast.expr]:
    """Each expression in the function that is, or may hold, the logits."""
    uses: list[ast.expr] = []
    for given in _readings(function, function.args.args[0].arg):
        match file.parent_of(given):
            case ast.Attribute(attr="label_ids"):
                pass
            case ast.Attribute(attr="predictions") as logits:
                uses.append(logits)
            case ast.Assign(targets=[ast.Tuple(elts=[ast.Name(id=name), _])]) as unpacking:
                body = function.body if isinstance(function, ast.FunctionDef) else []
                later = body[body.index(unpacking) + 1 :] if unpacking in body else []
                uses += _readings_until_set(later, name) or [given]
            case _:
                uses.append(given)
    return uses


def _readings_until_set(statements: list[ast.stmt], name: str) -> list[ast.expr]:
    readings: list[ast.expr] = []
    for statement in statements:
        readings += _readings(statement, name)
        if isinstance(statement, ast.Assign) and last_name(statement.targets[0]) == name:
            break
    return readings


def _readings(code: ast.AST, name: str) -> list[ast.Name]:
    names = (node for node in ast.walk(code) if isinstance(node, ast.Name))
    return [node for node in names if node.id == name and isinstance(node.ctx, ast.Load)]

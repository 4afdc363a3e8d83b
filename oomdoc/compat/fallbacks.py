"""Whether running code could do without a package that it is importing."""

import ast
from types import FrameType

from oomdoc.compat.source_trees import gives_up, nodes_around
from oomdoc.system import frames

_CATCH_IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def survives_import_error(frame: FrameType | None) -> bool:
    """Whether this frame or a caller would catch an ImportError and go on. Code without source is assumed to."""
    while frame:
        filename = frame.f_code.co_filename
        if frames.origin_of(filename) != frames.PLUMBING or filename == "<string>":
            around = nodes_around(filename, frame.f_lineno)
            if not around or any(_catches(node, frame.f_lineno) for node in _in_own_function(around)):
                return True
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                break  # its callers are whatever started the job
        frame = frame.f_back
    return False


def _in_own_function(around: list[ast.AST]) -> list[ast.AST]:
    """The statements inside the innermost function. A `try` around a definition does not cover its calls."""
    starts = [index for index, node in enumerate(around) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    return around[max(starts, default=0) :]


def _catches(node: ast.AST, line: int) -> bool:
    if isinstance(node, ast.With):
        managers = [item.context_expr for item in node.items]
        return any("suppress" in _names_in(manager) and _names_import_error(manager) for manager in managers)
    if not isinstance(node, ast.Try) or not node.handlers or line >= node.handlers[0].lineno:
        return False
    handler = next((handler for handler in node.handlers if _names_import_error(handler.type)), None)
    return handler is not None and not gives_up(handler.body[-1])


def _names_import_error(types: ast.expr | None) -> bool:
    return types is None or bool(_names_in(types) & _CATCH_IMPORT_ERRORS)


def _names_in(expression: ast.expr) -> set[str]:
    return {getattr(node, "id", None) or getattr(node, "attr", "") for node in ast.walk(expression)}

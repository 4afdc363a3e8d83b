"""Rewrite a script's own call of Adam or AdamW to make another optimizer from the same groups of weights."""

from collections.abc import Iterator

from oomdoc.editing.python_file import keyword_of
from oomdoc.editing.rewrites import NoSafeRewrite, Rewrite
from oomdoc.fixes.scripts.context import ScriptContext
from oomdoc.fixes.scripts.users_code import Call

ADAMS = ("Adam", "AdamW")
NEW_STATE = "a saved optimizer cannot be resumed"
_OF_TORCH_ALONE = ("foreach", "fused", "capturable")
_DEFAULT_RATE, _DEFAULT_DECAY = "1e-3", "0.01"  # AdamW's


def adam_calls(script: ScriptContext) -> Iterator[tuple[Call, str]]:
    """Each call that makes one, with its class."""
    adams = [optimizer for optimizer in script.sites.optimizers if optimizer.kind in ADAMS]
    if not adams:
        raise NoSafeRewrite("its optimizer is no Adam")
    for optimizer in adams:
        call = script.code.call_of(optimizer.stack, optimizer.kind)
        if len(call.node.args) > 2:
            raise NoSafeRewrite("its optimizer's settings are not given by name")
        yield call, optimizer.kind


def replaced(call: Call, kind: str, new_class: str, dropped: tuple[str, ...] = ()) -> Iterator[Rewrite]:
    """Name another class, and spell out the defaults of Adam's that it may not share."""
    file, node = call
    if any(keyword.arg is None for keyword in node.keywords):
        raise NoSafeRewrite("its optimizer's settings come from a dictionary")
    yield file.substitute(node.func, new_class)
    yield from (file.set_keyword(node, name, None) for name in (*_OF_TORCH_ALONE, *dropped) if keyword_of(node, name))
    if len(node.args) < 2 and not keyword_of(node, "lr"):
        yield file.set_keyword(node, "lr", _DEFAULT_RATE)
    if kind == "AdamW" and not keyword_of(node, "weight_decay"):
        yield file.set_keyword(node, "weight_decay", _DEFAULT_DECAY)

"""Sentences about who holds the memory and what failed, which the terminal and the page share."""

from oomdoc.record.schema import Holder, Record
from oomdoc.reports import wording
from oomdoc.system.units import counted, format_bytes, format_shape

_UNNAMED = {
    "graph": "autograd",
    "garbage": "garbage",
    "weights": "a model",
    "trained weights": "a model",
    "optimizer": "an optimizer",
}
_CONTENTS = {
    "weights": "weights",
    "trained weights": "weights and gradients",
    "optimizer": "optimizer state",
    "garbage": "gc.collect() frees it",
}


def holders_title(record: Record) -> str:
    step = record.holders[0].step if record.holders else None
    return f"Who held the memory in step {step:,}" if step else "Who holds it"


def holder_name(holder: Holder) -> str:
    return holder.variable or _UNNAMED.get(holder.kind, "no variable")


def holder_contents(holder: Holder) -> str:
    if holder.kind in _CONTENTS:
        return _CONTENTS[holder.kind]
    if holder.kind == "graph":
        return "old graphs" if holder.variable else "kept for backward"
    shape = format_shape(holder.shapes[0]) if holder.shapes else ""
    if holder.tensors <= 1:
        return shape
    return counted(holder.tensors, "tensor") + (f", as {shape}" if shape else "")


def failed_request(record: Record) -> list[str]:
    """Say which call made the request that failed, and for what. Empty if the record does not name the call."""
    failure = record.failure
    if not failure or not failure.requested_bytes or not (failure.operation or failure.function or failure.expression):
        return []
    dtype = f" {failure.dtype}" if failure.dtype else ""
    shape = f", for {format_shape(failure.shape)}{dtype}" if failure.shape else ""
    # The expression and the operation are left out where the function's name already says the same.
    function = failure.function or ""
    called = (failure.expression or "").partition("(")[0].rpartition(".")[2]
    names = []
    if failure.expression and not function.startswith(f"{called}()"):
        names.append(f"`{failure.expression}`")
    if function:
        names.append(function)
    if failure.operation and f"{failure.operation.strip('_')}()" not in function:
        names.append(failure.operation)
    where = f" at {wording.place(failure.file, failure.line)}" if failure.file else ""
    sentences = [f"{' → '.join(names)}{where} asked for {format_bytes(failure.requested_bytes)}{shape}."]
    if failure.operands:
        sentences.append(f"It was given {', '.join(failure.operands)}.")
    if failure.differences and not any(failure.differences[0] in finding.message for finding in record.findings):
        sentences.append(f"In this step, {failure.differences[0]}.")
    return sentences

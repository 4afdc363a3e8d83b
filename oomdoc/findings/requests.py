"""The requests that failed, and the parts of a step that ask for too much."""

import math

from oomdoc.findings.wording import joined, referral
from oomdoc.record.schema import Finding
from oomdoc.system.units import counted, format_bytes, format_shape
from oomdoc.watcher.case import Case
from oomdoc.watcher.evidence import Request

# All four are judgements, which set a request that is wrong in itself apart from a batch that is merely too large.
_BROADCAST_SHARE = 0.2  # of the peak, for a broadcast that did not fail
_BROADCAST_BYTES_PER_ELEMENT = 64  # of the larger argument. A result of the same shape takes at most 16
_REQUESTS_TO_FILL_CARD = 6  # a repeated request counts if fewer than this many fill the card
_DWARFING_BYTES_PER_ELEMENT = 1000  # of the model's input. A layer's result is only a few dozen times that input

_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "mm": "@", "bmm": "@"}
_CURES = {  # by a library's function
    "sliding_window_inference": 'Pass device="cpu" to stitch the result on the CPU; sw_device keeps the model\'s work.',
    "to_dense_adj": "A dense matrix has a cell for every pair of nodes. Keep the edges sparse, or sample them.",
    "to_dense_batch": "Every graph is padded to the largest. Pass max_num_nodes, or batch graphs of like size.",
    "cdist": "It has a distance for every pair. Give it a few thousand rows at a time, and keep only what you need.",
    "one_hot": "It has 8 bytes for each class of each label. Give the loss the labels themselves, or use gather().",
    "nested_concat": "The Trainer collects every batch's logits. Set eval_accumulation_steps, or "
    "preprocess_logits_for_metrics.",
}


def cure_for_function(*calls: str | None) -> str | None:
    names = " ".join(filter(None, calls))
    return next((cure for name, cure in _CURES.items() if f"{name}(" in names), None)


def caught_oom(case: Case) -> Finding | None:
    caught = {place: failures for place, failures in case.seen.caught.items() if failures.count}
    if not caught:
        return None
    place, most = max(caught.items(), key=lambda item: item[1].count)
    count = sum(failures.count for failures in caught.values())
    steps = case.seen.steps
    # A search for the batch size fails a few times, and then settles.
    was_search = steps > 1 and all(failures.last_step == 1 for failures in caught.values())
    where = f", in {most.function}" if most.function else ""
    cause = f" Then, {most.differences[0]}." if most.differences else ""
    return Finding(
        "caught_oom",
        f"Memory ran out {counted(count, 'time')}, and the script caught the error and went on. "
        f"It finished {counted(steps, 'step')}.",
        *place,
        evidence=f"The first, in step {most.first_step:,}, asked for {format_bytes(most.bytes)}{where}.{cause}",
        cure=joined(
            "Work that failed was skipped, or done again more slowly.",
            "Cap or split such samples." if most.differences else referral(case, "{fit} finds what fits."),
        ),
        bytes=most.bytes,
        step=most.first_step,
        caution=was_search or (case.ran_out and not case.was_caught),
    )


def large_allocation(case: Case) -> Finding | None:
    failed, broadcast = case.parts.request, case.seen.broadcast
    if failed and (failed.bytes > case.usable_bytes / 2 or _dwarfs_the_input(failed, case)):
        request = failed
    elif broadcast and broadcast.bytes >= _BROADCAST_SHARE * case.peak.allocated_bytes:
        request = broadcast
    else:
        return None
    shape = f", for a tensor of {format_shape(request.shape)}" if request.shape else ""
    return Finding(
        "large_allocation",
        f"{_operation(request)} asks for {format_bytes(request.bytes)} at once{shape}; the card has room for "
        f"{format_bytes(case.usable_bytes)} in all.",
        *request.place,
        evidence="Its arguments were broadcast against each other." if _broadcasts(request) else None,
        cure=cure_for_function(request.function, request.expression) or _cure_for_size(request, case),
        bytes=request.bytes,
    )


def card_full(case: Case) -> Finding:
    """Report a failure that no other finding explains."""
    assert case.failure
    largest = next(category for category in case.parts.categories if category.name not in ("cache", "context"))
    request = case.parts.request
    evidence = None
    if case.could_expand:  # what the job would have asked for next is unknown
        unused = format_bytes(case.peak.reserved_bytes - case.peak.allocated_bytes)
        evidence = (
            f"{unused} lay unused in pieces. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True would have got "
            "past this point, and may be enough."
        )
    own_cure = cure_for_function(request.function, request.expression) if request else None
    return Finding(
        "card_full",
        f"The card is full, and no fault that oomdoc knows is why. The largest part is {largest.name}, at "
        f"{format_bytes(largest.bytes)}.",
        case.failure.file,
        case.failure.line,
        evidence=evidence,
        cure=own_cure or referral(case, "{fit} finds the batch that fits, and tries the fixes."),
    )


def has_accidental_broadcast(case: Case) -> bool:
    request = case.parts.request
    return bool(case.seen.broadcast or (request and _broadcasts(request) and request.bytes > case.usable_bytes / 2))


def _cure_for_size(request: Request, case: Case) -> str:
    if _broadcasts(request):
        return (
            "If that was not meant, give both the same shape, with squeeze() or view_as(). If it was, work in chunks."
        )
    if case.parts.attention and case.parts.attention.place == request.place:
        return "If this is attention, F.scaled_dot_product_attention needs no such matrix. If not, work in chunks."
    otherwise = f"let `{case.fit_command}` find" if case.fit_command else "use"
    return f"If that size is meant, work in chunks, or {otherwise} a batch or size that fits."


def _dwarfs_the_input(request: Request, case: Case) -> bool:
    """Whether a few such requests fill the card, and each is far larger than a layer's result would be.

    When a few ordinary results fill the card, the batch is simply too large.
    """
    input_elements = case.seen.open_input[1].elements if case.seen.open_input else 0
    least_bytes = max(case.usable_bytes / _REQUESTS_TO_FILL_CARD, _DWARFING_BYTES_PER_ELEMENT * input_elements)
    return request.is_repeated and request.bytes > least_bytes


def _broadcasts(request: Request) -> bool:
    """Whether the result is so large because two arguments were broadcast. Products and convolutions never count."""
    operation = request.operation
    if len(request.input_shapes) != 2 or not operation or "mm" in operation or "conv" in operation:
        return False
    first, second = request.input_shapes
    most_elements = max(math.prod(first), math.prod(second))
    return first != second and request.bytes > _BROADCAST_BYTES_PER_ELEMENT * most_elements


def _operation(request: Request) -> str:
    shapes = [f"({format_shape(shape)})" for shape in request.input_shapes]
    if request.function:
        return request.function
    if request.operation in _SYMBOLS and len(shapes) == 2:
        return f" {_SYMBOLS[request.operation]} ".join(shapes)
    if request.operation and shapes:
        return f"{request.operation} of {' and '.join(shapes[:3])}"
    return f"`{request.expression}`" if request.expression else "This line"

"""Whether a request failed only because the unused memory lay in pieces, and what kept the pieces apart."""

import dataclasses
from collections import Counter

from oomdoc.record.schema import Finding, Peak
from oomdoc.system.frames import short_path, telling_frame
from oomdoc.system.units import MIB, counted, format_bytes
from oomdoc.trace.ledger import Block, Ledger, Span, gaps

# Every job has some holes. Below this share of the card, closing them would put off the failure by little.
FRAGMENTED_SHARE = 0.1
EXPANDABLE_SEGMENTS = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts."
SEGMENT_ROUNDING_BYTES = 20 * MIB  # the most that the allocator adds to a request when it asks CUDA


def fragmentation(ledger: Ledger, moment: int, requested_bytes: int, free_bytes: int) -> Finding | None:
    """`moment` is the failed request's event, whose line the finding names. Its evidence names what pins the holes.

    `free_bytes` is what the allocator could still have had from the card: under a cap, what the cap left.
    """
    if free_bytes >= requested_bytes + SEGMENT_ROUNDING_BYTES:
        return None
    pinned = [(span, blocks) for span, blocks in ledger.layout_at(moment) if blocks]
    holes = [gap for span, blocks in pinned for gap in gaps(span, blocks) if gap > 0]
    unused_bytes = sum(holes)
    if (
        not holes
        or unused_bytes + free_bytes < requested_bytes
        or unused_bytes < FRAGMENTED_SHARE * (ledger.reserved_at(moment) + free_bytes)
    ):
        return None
    if max(holes) < requested_bytes:
        obstacle = f"in {counted(len(holes), 'piece')}, the largest of {format_bytes(max(holes))}"
    else:
        obstacle = "in pieces that were too small or kept for another stream, pool or size"
    cure = "Free the long-lived tensors sooner, or create them before the large temporary ones."
    if not any(segment.get("is_expandable") for segment in ledger.segments):
        cure = f"{EXPANDABLE_SEGMENTS} Or create the long-lived tensors before the large temporary ones."
    frame = telling_frame(ledger.stack_at(moment)) if 0 <= moment < ledger.end else None
    return Finding(
        "fragmentation",
        f"A request for {format_bytes(requested_bytes)} failed although PyTorch held {format_bytes(unused_bytes)} "
        f"unused: that memory lay {obstacle}.",
        file=frame["filename"] if frame else None,
        line=frame["line"] if frame else None,
        evidence=_pins(pinned, ledger),
        cure=cure,
        bytes=unused_bytes,
    )


def with_expansion(card_full: Finding, at_failure: Peak) -> Finding:
    """For a request that expandable segments would have met. What the job would have asked for next is unknown."""
    unused = format_bytes(at_failure.reserved_bytes - at_failure.allocated_bytes)
    return dataclasses.replace(
        card_full,
        evidence=f"{unused} lay unused in pieces. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True would have got "
        "past this point, and may be enough.",
    )


def _pins(pinned: list[tuple[Span, list[Block]]], ledger: Ledger) -> str:
    """Each segment's holes are shared out among the tensors that keep it from going back to the card."""
    hole_bytes: Counter[str] = Counter()
    tensor_bytes: Counter[str] = Counter()
    for span, blocks in pinned:
        if (share := sum(gaps(span, blocks)) // len(blocks)) > 0:
            for block in blocks:
                frame = telling_frame(ledger.allocation_frames(block))
                place = f"{short_path(frame['filename'])}:{frame['line']}" if frame else "an unrecorded line"
                hole_bytes[place] += share
                tensor_bytes[place] += block.bytes
    pins = [
        f"{format_bytes(tensor_bytes[place])} of tensors from {place} pin {format_bytes(size)}"
        for place, size in hole_bytes.most_common(2)
        if size >= 0.1 * hole_bytes.total()
    ]
    culprits = "; ".join(pins) or "Tensors from many lines pin them"
    return f"A segment goes back to the card only when it is empty. {culprits}."

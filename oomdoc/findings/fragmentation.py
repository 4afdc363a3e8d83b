"""A request that failed only because the unused memory lay in pieces."""

import dataclasses

from oomdoc.findings.wording import joined, referral
from oomdoc.record.schema import Finding
from oomdoc.system.frames import short_path
from oomdoc.system.units import counted, format_bytes
from oomdoc.trace.fragments import Fragments, Pin
from oomdoc.watcher.case import Case

EXPANDABLE_SEGMENTS = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True before the job starts."


def fragmentation(case: Case) -> Finding | None:
    """Report fragmentation. A trial with expandable segments decides, or else the layout at the failure."""
    is_cured = case.trials.fits_when_expandable if case.trials else None
    if is_cured is False:
        return None
    if case.fragments:
        finding = finding_for(case.fragments)
    elif is_cured:
        finding = Finding("fragmentation", "The tensors would fit, but the unused memory lay in pieces.")
    else:
        return None
    if is_cured and case.trials:
        how = "Use --expandable-segments." if case.trials.is_model else EXPANDABLE_SEGMENTS
        return dataclasses.replace(finding, cure=f"{how} With that, the job fitted.")
    if case.parameters and not case.seen.steps:
        doubt = referral(case, "No step had finished, so that may not be enough: {fit} says what the job needs.")
        return dataclasses.replace(finding, cure=joined(finding.cure, doubt))
    return finding


def finding_for(fragments: Fragments) -> Finding:
    if fragments.largest_piece_bytes < fragments.requested_bytes:
        obstacle = (
            f"in {counted(fragments.pieces, 'piece')}, the largest of {format_bytes(fragments.largest_piece_bytes)}"
        )
    else:
        obstacle = "in pieces that were too small or kept for another stream, pool or size"
    cure = f"{EXPANDABLE_SEGMENTS} Or create the long-lived tensors before the large temporary ones."
    if fragments.is_expandable:
        cure = "Free the long-lived tensors sooner, or create them before the large temporary ones."
    culprits = "; ".join(map(_described, fragments.pins)) or "Tensors from many lines pin them"
    return Finding(
        "fragmentation",
        f"A request for {format_bytes(fragments.requested_bytes)} failed although PyTorch held "
        f"{format_bytes(fragments.unused_bytes)} unused: that memory lay {obstacle}.",
        *fragments.place,
        evidence=f"A segment goes back to the card only when it is empty. {culprits}.",
        cure=cure,
        bytes=fragments.unused_bytes,
    )


def _described(pin: Pin) -> str:
    where = f"{short_path(pin.place.file)}:{pin.place.line}" if pin.place.file else "an unrecorded line"
    return f"{format_bytes(pin.tensor_bytes)} of tensors from {where} pin {format_bytes(pin.hole_bytes)}"

"""The reason for a failure that no fault explains: what holds the most, and how that can be made smaller."""

import dataclasses

from oomdoc.findings import batch_holder, line_holder, requests, state_holder
from oomdoc.findings.experiment import Experiment
from oomdoc.findings.shares import BATCH, KV_CACHE, STATE, Share, holder_of, shares_at_overflow
from oomdoc.findings.suspect import NOTABLE_SHARE
from oomdoc.findings.wording import joined, longest_side
from oomdoc.record.schema import REPLAY, Finding
from oomdoc.system.frames import Place
from oomdoc.system.units import counted, format_bytes, format_shape
from oomdoc.trace import what_if
from oomdoc.trace.lives import Trace
from oomdoc.watcher.case import Case
from oomdoc.watcher.steps.phases import OPTIMIZER

KINDS = ("card_full", "large_loss", "large_layer", "large_allocation")
_NAMES = {STATE: "the model's weights and state", BATCH: "the batch's results", KV_CACHE: "the KV cache"}


def largest_holder(case: Case, trace: Trace, experiment: Experiment, is_proof: bool) -> Finding:
    """Name the largest holder in a trace."""
    shares = shares_at_overflow(trace, case.usable_bytes)
    if not shares:
        place = Place(case.failure.file, case.failure.line) if case.failure else Place()
        return Finding("card_full", "The card had no room even for the job's first tensor.", *place)
    share = _reason_among(shares, case, trace, experiment)
    finding = _described(share.with_shapes_from(case.trace or trace), case)
    proof = finding.proof or (REPLAY if is_proof else None)
    return dataclasses.replace(
        finding,
        evidence=joined(finding.evidence, _beside(share, shares, case)) or None,
        proof=proof,
        is_suspicion=not proof,
    )


def _reason_among(shares: list[Share], case: Case, trace: Trace, experiment: Experiment) -> Share:
    """Choose the holder to blame: the largest, unless shrinking a more particular one could make the room.

    The model's state gives way to any such holder, and the batch to one of at least half its size.
    """
    besides_state = [share for share in shares if share.holder != STATE]
    if not besides_state:
        return shares[0]
    largest = besides_state[0]
    rivals = [share for share in besides_state[1:2] if largest.holder == BATCH and 2 * share.bytes >= largest.bytes]
    for share in [*rivals, largest]:
        if share is shares[0] or _can_make_room(share, case, trace, experiment):
            return share
    return shares[0]


def _can_make_room(share: Share, case: Case, trace: Trace, experiment: Experiment) -> bool:
    """Whether the job fits with one sample in its batch, or without any other holder."""
    if share.holder == BATCH and case.trials and case.trials.largest_batch is not None:
        return case.trials.largest_batch > 0
    share_left = 1 / (batch_holder.samples_of(share, case) or 1) if share.holder == BATCH else 0
    shrunk = what_if.scaled(trace, lambda life: share_left if holder_of(life) == share.holder else 1)
    return share_left < 1 and share.bytes >= NOTABLE_SHARE * trace.peak_bytes and experiment.fits(shrunk)


def _described(share: Share, case: Case) -> Finding:
    if share.holder == STATE:
        return state_holder.described(share, case)
    if share.holder == KV_CACHE:
        return _kv_cache(share, case)
    if share.holder == BATCH:
        return batch_holder.described(share, case)
    return requests.large_allocation(share, case) or line_holder.described(share, case)


def _beside(share: Share, shares: list[Share], case: Case) -> str:
    """Say how much has to go, and what the largest other holder is."""
    all_bytes = sum(one.bytes for one in shares)
    lacking_bytes = all_bytes - case.usable_bytes
    at_least = "" if case.whole else "at least "
    lack = f"The job lacks {at_least}{format_bytes(lacking_bytes)} there." if lacking_bytes > 0 else ""
    other = next((one for one in shares if one is not share and one.bytes >= NOTABLE_SHARE * all_bytes), None)
    return joined(lack, f"Another {format_bytes(other.bytes)} is {_name_of(other, case)}." if other else "")


def _name_of(share: Share, case: Case) -> str:
    if isinstance(share.holder, str):
        return _NAMES[share.holder]
    if share.largest.phase == OPTIMIZER:
        return "the optimizer's working copies"
    if holder := line_holder.variable_of(share, case):
        return f"in `{holder.variable}`"
    return f"from {share.holder.file}:{share.holder.line}" if share.holder.file else "from no known line"


def _kv_cache(share: Share, case: Case) -> Finding:
    holder = line_holder.variable_of(share, case)
    shape = share.largest.shape or (holder.shapes[0] if holder and holder.shapes else None)
    tensors = f": {counted(len(share.lives), 'tensor')} of {format_shape(shape)}" if shape else ""
    is_reserved = any(life.origin.function in ("lazy_initialization", "__init__") for life in share.lives)
    if is_reserved:
        message = f"The KV cache reserves {format_bytes(share.bytes)} at the start{tensors}."
        cure = "Give it only the length that the prompt and the reply need, or use a cache that grows."
    else:
        message = f"The KV cache takes {format_bytes(share.bytes)}{tensors}."
        cure = 'Generate fewer sequences or beams at once, shorten them, or pass cache_implementation="offloaded".'
    message = joined(message, longest_side(shape, case))
    return Finding("card_full", message, *share.place, cure=cure, bytes=share.bytes)

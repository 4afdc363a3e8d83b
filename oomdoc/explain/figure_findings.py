"""The cause that a message's figures support: who held the card when the request failed."""

from dataclasses import replace
from typing import NamedTuple

from oomdoc.explain.advice import Advice
from oomdoc.explain.card import ROUNDED_DOWN_SHARE, USUAL_CONTEXT_BYTES, Card
from oomdoc.explain.platforms import AMD, APPLE, NVIDIA
from oomdoc.findings.fragmentation import EXPANDABLE_SEGMENTS
from oomdoc.messages.log_lines import squeezed
from oomdoc.messages.reading import Message
from oomdoc.record.schema import Finding
from oomdoc.system.units import MIB, TIB, format_bytes
from oomdoc.trace.fragments import FRAGMENTED_SHARE, SEGMENT_ROUNDING_BYTES

# Shares of the card. All are judgements.
_CULPRIT_SHARE = 0.15  # held by others or outside PyTorch. With less, the job was close to failing anyway
_SMALL_JOB_SHARE = 0.5  # a job whose tensors and request come to less did not fill the card by itself
_SMALL_JOB_LENIENCY = 0.5  # times the usual share, is then enough to blame another holder
_LARGE_REQUEST_SHARE = 0.2  # a request this large is worth shrinking for its own sake
_USEFUL_CACHE_SHARE = 0.02  # with less cached, allocator settings cannot help
# The allocator asks for whole segments and CUDA keeps a little back, so a card with this little to spare is full.
_UNUSABLE_BYTES = 64 * MIB
_UNUSABLE_SHARE = 0.01
_UNUSABLE_SHARE_IF_FREE_UNKNOWN = 0.15  # the room then includes CUDA's context and other processes

_ABSURD_REQUEST_BYTES = 1024 * TIB  # too large for the exact figure to be of interest
_MAX_LISTED_PROCESSES = 3  # a bound on the report's size


class _OtherHolder(NamedTuple):
    """Something other than the job's tensors that held part of the card."""

    held_bytes: int
    least_share: float  # of the card, that it must hold to be blamed
    finding: Finding


def exceeds_card(requested_bytes: int, total_bytes: int | None, cure: str) -> Finding:
    card = f"the whole card ({format_bytes(total_bytes)})" if total_bytes else "any GPU has"
    size = format_bytes(requested_bytes) if requested_bytes < _ABSURD_REQUEST_BYTES else "over 1,000 TiB"
    return Finding(
        "request_exceeds_card",
        f"One request was for {size}, more than {card}. Freeing memory cannot help.",
        cure=cure,
        bytes=requested_bytes,
    )


def findings_from_figures(card: Card, advice: Advice, message: Message) -> list[Finding]:
    """Find the cause from who held the card. After it come, as cautions, other holders large enough to matter."""
    total_bytes = card.total_bytes
    requested_bytes = card.requested_bytes
    if requested_bytes > total_bytes:
        return [exceeds_card(requested_bytes, total_bytes, advice.for_huge_request(requested_bytes, _left(card)))]

    if card.free_bytes is None:
        room_bytes = total_bytes - card.reserved_bytes
        unusable_bytes = _UNUSABLE_SHARE_IF_FREE_UNKNOWN * total_bytes
    else:
        room_bytes = card.free_bytes
        unusable_bytes = max(_UNUSABLE_BYTES, _UNUSABLE_SHARE * total_bytes)
    if _has_reached_cap(card) and room_bytes >= requested_bytes:
        return [_capped(card, advice)]
    if room_bytes > requested_bytes + unusable_bytes:
        return [_unexplained(card, advice)]

    # Where the job's own tensors come nowhere near the card's size, a smaller holder must be to blame.
    needed_bytes = card.allocated_bytes + requested_bytes
    is_small_job = needed_bytes < _SMALL_JOB_SHARE * total_bytes
    culprits = _large_holders(card, advice, message, room_bytes, leniency=_SMALL_JOB_LENIENCY if is_small_job else 1)
    wasted_bytes = sum(finding.bytes or 0 for finding in culprits)
    # Metal's own memory grows with the job's, so it is to blame only where it is the larger of the two.
    is_mac_full_of_tensors = advice.platform is APPLE and card.allocated_bytes > card.non_torch_bytes
    could_have_fitted = needed_bytes <= total_bytes and not is_mac_full_of_tensors
    if culprits and could_have_fitted and wasted_bytes + room_bytes >= requested_bytes:
        return [replace(finding, caution=index > 0) for index, finding in enumerate(culprits)]
    if is_small_job:
        return [_unexplained(card, advice)]
    cautions = [replace(finding, caution=True) for finding in culprits if finding.kind != "fragmentation"]
    return [_full(card, advice), *cautions]


def _left(card: Card) -> int | None:
    """Give the room that a smaller request could have had. None if the message does not say what was free."""
    return None if card.free_bytes is None else card.free_bytes + card.cache_bytes


def _has_reached_cap(card: Card) -> bool:
    """Whether the job has a limit below the card's size, which the request would have passed."""
    allowed_bytes = card.allowed_bytes or card.total_bytes
    is_capped = allowed_bytes < ROUNDED_DOWN_SHARE * card.total_bytes
    wanted_bytes = card.reserved_bytes + card.requested_bytes + SEGMENT_ROUNDING_BYTES
    return is_capped and wanted_bytes > ROUNDED_DOWN_SHARE * allowed_bytes


def _large_holders(card: Card, advice: Advice, message: Message, room_bytes: int, leniency: float) -> list[Finding]:
    """Give a finding for each of the cache, other processes and other libraries that held much, the largest first."""
    would_cache_do = card.cache_bytes + room_bytes >= card.requested_bytes
    own_context_bytes = USUAL_CONTEXT_BYTES if card.process_bytes is None else 0
    holders = [
        _OtherHolder(card.cache_bytes if would_cache_do else 0, FRAGMENTED_SHARE, _fragmented(card, advice, message)),
        _OtherHolder(card.outside_bytes - own_context_bytes, _CULPRIT_SHARE, _shared(card, advice)),
        _OtherHolder(card.non_torch_bytes - USUAL_CONTEXT_BYTES, _CULPRIT_SHARE, _non_torch(card, advice)),
    ]
    holders.sort(key=lambda holder: -holder.held_bytes)
    return [
        holder.finding for holder in holders if holder.held_bytes >= leniency * holder.least_share * card.total_bytes
    ]


def _full(card: Card, advice: Advice) -> Finding:
    requested = format_bytes(card.requested_bytes)
    evidence = "The request that failed was only the last straw."
    cure = advice.use_less
    if card.requested_bytes >= _LARGE_REQUEST_SHARE * card.total_bytes:
        evidence = f"That one request is {card.requested_bytes / card.total_bytes:.0%} of the card, so start with it."
        if card.requested_bytes > card.allocated_bytes:  # then freeing tensors gains less than shrinking it
            cure = advice.for_huge_request(card.requested_bytes, _left(card))
    if card.outside_bytes + card.non_torch_bytes >= _CULPRIT_SHARE * card.total_bytes:
        runtime = "CUDA" if advice.platform is NVIDIA else "The driver"
        evidence += f" {runtime} itself and others held {format_bytes(card.outside_bytes + card.non_torch_bytes)}."
    would_cache_do = card.cache_bytes + (card.free_bytes or 0) >= card.requested_bytes
    is_cache_useless = not would_cache_do or card.cache_bytes < _USEFUL_CACHE_SHARE * card.total_bytes
    if is_cache_useless and not advice.has_own_settings and advice.platform is not APPLE:
        evidence += " Too little was cached for empty_cache() or allocator settings to help."
    limit = f"the card's {format_bytes(card.total_bytes)}"
    if advice.platform is APPLE:
        limit = f"the {format_bytes(card.total_bytes)} that PyTorch allows itself on this Mac"
        cure += " PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0 lifts the limit, but the Mac may then swap or freeze."
    # Where all that it held and the request would fit an empty card, the figures show only a lack of room.
    is_too_large = card.reserved_bytes + card.non_torch_bytes + card.requested_bytes > card.total_bytes
    lead = f"The job needs more than {limit}" if is_too_large else f"The job had too little left of {limit}"
    return Finding(
        "card_full",
        f"{lead}: its tensors held {format_bytes(card.allocated_bytes)} when it asked for {requested} more.",
        evidence=evidence,
        cure=cure,
        bytes=card.allocated_bytes,
    )


def _capped(card: Card, advice: Advice) -> Finding:
    return Finding(
        "capped",
        f"The job is limited to {format_bytes(card.allowed_bytes or 0)} of the card's {format_bytes(card.total_bytes)}"
        f", and a request for {format_bytes(card.requested_bytes)} would have passed that limit.",
        cure=f"Raise or remove the limit: look for per_process_memory_fraction. To stay within it: {advice.use_less}",
        bytes=card.allowed_bytes,
    )


def _unexplained(card: Card, advice: Advice) -> Finding:
    if card.free_bytes is None:
        state = f"while PyTorch held {format_bytes(card.reserved_bytes)} of {format_bytes(card.total_bytes)}"
    else:
        state = f"with {format_bytes(card.free_bytes)} free"
    return Finding(
        "unknown",
        f"The figures do not explain this failure: a request for {format_bytes(card.requested_bytes)} failed {state}.",
        evidence="Another process may have held the memory just then, or the driver refused: on Windows and WSL, "
        "it also does when RAM or the paging file is full.",
        cure=f"Watch the card and the RAM while the job runs. If it fails again: {advice.use_less}",
        bytes=card.requested_bytes,
    )


def _fragmented(card: Card, advice: Advice, message: Message) -> Finding:
    cure = EXPANDABLE_SEGMENTS.replace("_CUDA_", "_HIP_") if advice.platform is AMD else EXPANDABLE_SEGMENTS
    if "alreadyallocated" in squeezed(message.text):  # the wording before torch 2.1
        cure += " That needs torch 2.1 or later; from 1.10, try max_split_size_mb:128 in its place."
    cure += " It should let this request through, but one message cannot show that the rest of the job fits."
    if advice.has_own_settings:
        cure = f"{advice.use_less} Or: {cure}"
    else:
        cure += f" If it runs out again: {advice.use_less}"
    return Finding(
        "fragmentation",
        f"The memory seems to have been fragmented: PyTorch held {format_bytes(card.cache_bytes)} unused, yet could "
        f"not meet a request for {format_bytes(card.requested_bytes)}.",
        evidence="Inputs whose size changes from step to step often cause this. empty_cache() cannot free the pieces.",
        cure=cure,
        bytes=card.cache_bytes,
    )


def _shared(card: Card, advice: Advice) -> Finding:
    held = f"{format_bytes(card.outside_bytes)} of the card's {format_bytes(card.total_bytes)}"
    largest = card.other_processes[:_MAX_LISTED_PROCESSES]
    listed = [f"process {process.pid} had {format_bytes(process.bytes or 0)}" for process in largest]
    if listed:
        evidence = f"Of those, {', '.join(listed)}."
    else:
        evidence = f"This job's tensors held {format_bytes(card.allocated_bytes)}."
    if listed or card.process_bytes is not None:
        summary = f"Other processes held {held}."
    else:
        summary = f"{held} was held outside PyTorch, probably by another process."
        evidence += " Another library in the same process would look the same."
    cure = advice.stop_others
    if advice.has_own_settings:
        cure += f" To share the card: {advice.use_less}"
    return Finding("other_process", summary, evidence=evidence, cure=cure, bytes=card.outside_bytes)


def _non_torch(card: Card, advice: Advice) -> Finding:
    if advice.platform is APPLE:
        evidence = "That is often Metal's compiled graph and scratch memory for each input shape."
        cure = "Pad inputs to a few fixed shapes, call torch.mps.empty_cache() between steps, or lower the batch size."
        cure = advice.use_less if advice.has_own_settings else cure
    elif advice.has_own_settings:
        evidence = "CUDA graphs, NCCL's buffers and other libraries may take that."
        cure = advice.use_less
    else:
        evidence = (
            "TensorFlow and JAX take most of a card when they start; NCCL, CuPy and ONNX Runtime take their own too."
        )
        cure = (
            "If one of them is loaded, keep it off the GPU, or set TF_FORCE_GPU_ALLOW_GROWTH=true or "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
    return Finding(
        "non_torch_memory",
        f"This process held {format_bytes(card.non_torch_bytes)} of the {format_bytes(card.total_bytes)} outside "
        f"PyTorch's tensors and cache.",
        evidence=evidence,
        cure=cure,
        bytes=card.non_torch_bytes,
    )

"""From error messages to a record: who held the card, which cause the figures support, and what to do."""

from collections.abc import Sequence
from dataclasses import replace

from oomdoc.explain.card import USUAL_CONTEXT_BYTES, Card, card_of
from oomdoc.explain.logs import Log
from oomdoc.explain.situations import situation_of
from oomdoc.explain.stages import stage_of
from oomdoc.findings.fragmentation import EXPANDABLE_SEGMENTS
from oomdoc.messages.formats import ANY_EXCEPTION, MENTION
from oomdoc.messages.log_lines import squeezed
from oomdoc.messages.reading import Message
from oomdoc.messages.reasons import REASONS, SMALLER, WAYS_TO_USE_LESS
from oomdoc.record.schema import Device, Finding, LineUse, Record
from oomdoc.system.frames import Frame, telling_frame
from oomdoc.system.units import GIB, MIB, TIB, format_bytes
from oomdoc.trace.fragments import FRAGMENTED_SHARE, SEGMENT_ROUNDING_BYTES

_CULPRIT_SHARE = 0.15  # of the card; with less, the job was close to failing anyway
_LARGER_THAN_ANY_CARD_BYTES = TIB
_MAX_OTHERS = 1024
_LOOK = "Run nvidia-smi to see what else uses the card."
_ONE_TENSOR_CURE = (
    "Print the shapes at the failing line: look for an unintended broadcast, or attention over a long input. "
    "If they are right, shrink the input or work on it in pieces."
)


def explain_log(log: Log) -> Record:
    """The first failure leads. Each further rank, device or cause is in `others`."""
    distinct: dict[tuple[object, ...], Record] = {}
    for message in log.messages:
        record = explain_message(message)
        key = (message.rank, message.device_index, record.findings[0].kind)
        earlier = distinct.setdefault(key, record)
        if record.lines and not earlier.lines and message.failure.requested_bytes == _requested_bytes(earlier):
            distinct[key] = record  # logged once bare, and then again below its traceback
    first, *others = distinct.values()
    notes = first.notes
    if not log.complete:
        notes += ("The log mentions memory errors so often that only the first and the last were read.",)
    elif len(log.messages) > len(distinct):
        notes += (f"The log holds {len(log.messages):,} such messages; this is the first.",)
    record = replace(first, others=tuple(others[:_MAX_OTHERS]), notes=notes)
    if log.ending.cause:
        return _after_recovery(record, log.ending.cause, log.messages[0].line_number)
    if log.ending.has_recovered:
        return replace(record, notes=(*notes, "The job seems to have recovered: its steps go on after the last error."))
    return record


def _after_recovery(earlier: Record, cause: Message, earlier_line: int) -> Record:
    """What the job died of leads, and the failure that it survived becomes a caution."""
    last = explain_message(cause)
    finding, is_plain = last.findings[0], cause.format.weight == ANY_EXCEPTION
    death = replace(
        finding,
        message="The job recovered from running out of GPU memory, and later died of something else"
        + (f": {cause.text[:200]}" if is_plain else f". {finding.message}"),
        evidence=None if is_plain else finding.evidence,
        cure="Fix that error first. More GPU memory would not have saved this run." if is_plain else finding.cure,
    )
    survived = replace(earlier.findings[0], caution=True)
    survived = replace(survived, message=f"Earlier, at line {earlier_line:,} of the input: {survived.message}")
    return replace(
        earlier, fits=None, source=last.source, findings=(death, survived), lines=(*last.lines, *earlier.lines)
    )


def explain_message(message: Message) -> Record:
    failure, frame, program = message.failure, telling_frame(message.stack), message.format.program
    card, use_less = card_of(message), ways_to_use_less(program, message.stack)
    first, *rest = _by_wording(message, use_less) or (
        _by_figures(card, use_less, message) if card else [_without_card(message, use_less)]
    )
    situation = situation_of(message.stack)
    if first.cure == _ONE_TENSOR_CURE and first.kind != "host_memory" and situation and situation.names_operation:
        first = replace(first, cure=f"{situation.advice} Check the shapes at the failing line too.")
    described = [
        f"{program} message" if program else "A message",
        f"line {message.line_number:,} of the input" if message.line_number > 1 else None,
        None if message.rank is None else f"rank {message.rank}",
        None if message.device_index is None else f"GPU {message.device_index}",
    ]
    return Record(
        command="explain",
        source=" · ".join(filter(None, described)),
        rank=message.rank,
        device=Device(
            total_bytes=failure.total_bytes,
            index=message.device_index,
            other_processes_bytes=(card and card.process_bytes is not None and card.outside_bytes) or 0,
            other_processes=card.other_processes if card else (),
        ),
        fits=None if first.kind == "not_memory" or message.format.weight in (MENTION, ANY_EXCEPTION) else False,
        categories=card.holders() if card else (),
        lines=(LineUse(frame["filename"], frame["line"], failure.requested_bytes or 0, frame["code"] or None),)
        if frame
        else (),
        findings=(replace(first, file=failure.file, line=failure.line), *rest),
        failure=failure,
        notes=_notes(card, message) if card else (),
    )


def ways_to_use_less(program: str, stack: Sequence[Frame]) -> str:
    """A library's error is PyTorch's too, if it came through PyTorch."""
    is_pytorch = program.startswith("PyTorch")
    if (is_pytorch or program not in WAYS_TO_USE_LESS) and (situation := situation_of(stack)):
        return situation.advice
    return WAYS_TO_USE_LESS.get("PyTorch" if is_pytorch else program, SMALLER)


def _requested_bytes(record: Record) -> int | None:
    return record.failure.requested_bytes if record.failure else None


def _by_wording(message: Message, use_less: str) -> list[Finding]:
    if not (key := message.format.reason):
        return []
    reason = REASONS["pinned" if key == "cuda_call" and stage_of(message.stack) == "pinning" else key]
    requested_bytes = message.figures.get("requested")
    cure = reason.cure or use_less
    if reason.kind in ("library_workspace", "unknown") and not reason.cure:
        cure = f"{_LOOK} {cure}"
    if key == "host" and (requested_bytes or 0) >= 64 * GIB:
        cure = _ONE_TENSOR_CURE
    evidence = f"The request was for {format_bytes(requested_bytes)}." if requested_bytes else None
    if requested_bytes and {"free", "total"} <= message.figures.keys():
        free, total = (format_bytes(message.figures[name]) for name in ("free", "total"))
        evidence = f"It asked for {format_bytes(requested_bytes)}, and {free} of {total} was free."
    if message.format.weight == ANY_EXCEPTION:
        evidence = message.text[:200]
    return [Finding(reason.kind, reason.meaning, evidence=evidence, cure=cure, bytes=requested_bytes)]


def _without_card(message: Message, use_less: str) -> Finding:
    """For a message that does not give both the card's size and the job's part of it."""
    figure = message.figures.get
    requested_bytes, total_bytes, free_bytes = figure("requested", 0), figure("total"), figure("free")
    if requested_bytes > (total_bytes or _LARGER_THAN_ANY_CARD_BYTES):
        return _exceeds_card(requested_bytes, total_bytes)
    if limit_bytes := figure("allowed") if message.format.program == "CuPy" else None:
        return Finding(
            "capped",
            f"A request for {format_bytes(requested_bytes)} failed in a pool limited to {format_bytes(limit_bytes)}.",
            cure=f"Raise CUPY_GPU_MEMORY_LIMIT or the pool's set_limit(). {use_less}",
        )
    what = f"A request for {format_bytes(requested_bytes)} failed" if requested_bytes else "Memory ran out"
    filled = "what filled the card" if message.format.program else "whether on the GPU, or why"
    known = [(total_bytes, "The card has {}."), (free_bytes, "{} was free."), (figure("reserved"), "The job held {}.")]
    return Finding(
        "unknown",
        f"{what}, but the message does not say {filled}.",
        evidence=" ".join(words.format(format_bytes(size)) for size, words in known if size is not None) or None,
        cure=f"{_LOOK} {use_less}",
        bytes=requested_bytes or None,
    )


def _exceeds_card(requested_bytes: int, total_bytes: int | None) -> Finding:
    card = f"the whole card ({format_bytes(total_bytes)})" if total_bytes else "any GPU has"
    size = format_bytes(requested_bytes) if requested_bytes < 1024 * TIB else "over 1,000 TiB"
    return Finding(
        "request_exceeds_card",
        f"One request was for {size}, more than {card}. Freeing memory cannot help.",
        cure=_ONE_TENSOR_CURE,
        bytes=requested_bytes,
    )


def _by_figures(card: Card, use_less: str, message: Message) -> list[Finding]:
    """The cause first; after it, as cautions, whatever else held enough to matter."""
    total_bytes, requested_bytes, free_bytes = card.total_bytes, card.requested_bytes, card.free_bytes
    if requested_bytes > total_bytes:
        return [_exceeds_card(requested_bytes, total_bytes)]
    room_bytes = total_bytes - card.reserved_bytes if free_bytes is None else free_bytes
    allowed_bytes = card.allowed_bytes or total_bytes
    at_limit = card.reserved_bytes + requested_bytes + SEGMENT_ROUNDING_BYTES > 0.99 * allowed_bytes
    if allowed_bytes < 0.99 * total_bytes and at_limit and room_bytes >= requested_bytes:
        return [_capped(card, use_less)]
    # The allocator asks for whole segments and CUDA keeps a little back, so a card with crumbs left is full.
    crumbs_bytes = max(64 * MIB, 0.01 * total_bytes) if free_bytes is not None else 0.15 * total_bytes
    if room_bytes > requested_bytes + crumbs_bytes:
        return [_unexplained(card, use_less)]
    cache_would_do = card.cache_bytes + room_bytes >= requested_bytes
    suspects = [
        (card.cache_bytes if cache_would_do else 0, FRAGMENTED_SHARE, _fragmented(card, message)),
        (
            card.outside_bytes - (USUAL_CONTEXT_BYTES if card.process_bytes is None else 0),
            _CULPRIT_SHARE,
            _shared(card),
        ),
        (card.non_torch_bytes - USUAL_CONTEXT_BYTES, _CULPRIT_SHARE, _non_torch(card, message)),
    ]
    # Where the job's own tensors come nowhere near the card's size, a smaller holder must be to blame.
    needed_bytes = card.allocated_bytes + requested_bytes
    leniency = 0.5 if needed_bytes < 0.5 * total_bytes else 1
    large = sorted((each for each in suspects if each[0] >= leniency * each[1] * total_bytes), key=lambda s: -s[0])
    wasted_bytes = sum(finding.bytes or 0 for _, _, finding in large)
    if large and needed_bytes <= total_bytes and wasted_bytes + room_bytes >= requested_bytes:
        return [replace(finding, caution=index > 0) for index, (_, _, finding) in enumerate(large)]
    if needed_bytes < 0.5 * total_bytes:
        return [_unexplained(card, use_less)]
    cautions = [replace(finding, caution=True) for _, _, finding in large if finding.kind != "fragmentation"]
    return [_full(card, use_less), *cautions]


def _full(card: Card, use_less: str) -> Finding:
    requested = format_bytes(card.requested_bytes)
    evidence = "The request that failed was only the last straw."
    if card.requested_bytes >= 0.2 * card.total_bytes:
        evidence = f"That one request is {card.requested_bytes / card.total_bytes:.0%} of the card, so start with it."
    if card.outside_bytes + card.non_torch_bytes >= 0.15 * card.total_bytes:
        evidence += f" CUDA itself and others held {format_bytes(card.outside_bytes + card.non_torch_bytes)}."
    if card.cache_bytes + (card.free_bytes or 0) < card.requested_bytes or card.cache_bytes < 0.02 * card.total_bytes:
        evidence += " Too little was cached for empty_cache() or allocator settings to help."
    return Finding(
        "card_full",
        f"The job needs more than the card's {format_bytes(card.total_bytes)}: its tensors held "
        f"{format_bytes(card.allocated_bytes)} when it asked for {requested} more.",
        evidence=evidence,
        cure=use_less,
        bytes=card.allocated_bytes,
    )


def _capped(card: Card, use_less: str) -> Finding:
    return Finding(
        "capped",
        f"The job is limited to {format_bytes(card.allowed_bytes or 0)} of the card's {format_bytes(card.total_bytes)}"
        f", and a request for {format_bytes(card.requested_bytes)} would have passed that limit.",
        cure=f"Raise or remove the limit: look for per_process_memory_fraction. To stay within it: {use_less}",
        bytes=card.allowed_bytes,
    )


def _unexplained(card: Card, use_less: str) -> Finding:
    if card.free_bytes is None:
        state = f"while PyTorch held {format_bytes(card.reserved_bytes)} of {format_bytes(card.total_bytes)}"
    else:
        state = f"with {format_bytes(card.free_bytes)} free"
    return Finding(
        "unknown",
        f"The figures do not explain this failure: a request for {format_bytes(card.requested_bytes)} failed {state}.",
        evidence="Another process may have held the memory just then, or the driver refused: on Windows and WSL, "
        "it also does when RAM or the paging file is full.",
        cure=f"Watch the card and the RAM while the job runs. If it fails again: {use_less}",
        bytes=card.requested_bytes,
    )


def _fragmented(card: Card, message: Message) -> Finding:
    cure = EXPANDABLE_SEGMENTS
    if "alreadyallocated" in squeezed(message.text):  # the wording before torch 2.1
        cure += " That needs torch 2.1 or later; from 1.10, try max_split_size_mb:128 in its place."
    return Finding(
        "fragmentation",
        f"The memory was fragmented: PyTorch held {format_bytes(card.cache_bytes)} unused, but in pieces too small "
        f"for a request of {format_bytes(card.requested_bytes)}.",
        evidence="Inputs whose size changes from step to step often cause this. empty_cache() cannot free the pieces.",
        cure=cure.replace("_CUDA_", "_HIP_") if "HIP" in message.text else cure,
        bytes=card.cache_bytes,
    )


def _shared(card: Card) -> Finding:
    held = f"{format_bytes(card.outside_bytes)} of the card's {format_bytes(card.total_bytes)}"
    listed = [f"process {each.pid} had {format_bytes(each.bytes or 0)}" for each in card.other_processes[:3]]
    certain = card.process_bytes is not None or bool(listed)
    return Finding(
        "other_process",
        f"Other processes held {held}."
        if certain
        else f"{held} was held outside PyTorch, probably by another process.",
        evidence=f"Of those, {', '.join(listed)}."
        if listed
        else f"This job's tensors held {format_bytes(card.allocated_bytes)}."
        + ("" if certain else " Another library in the same process would look the same."),
        cure="Find them with nvidia-smi. Stop your own (an old notebook, a crashed run), "
        "or choose another card with CUDA_VISIBLE_DEVICES.",
        bytes=card.outside_bytes,
    )


def _non_torch(card: Card, message: Message) -> Finding:
    on_metal = message.format.program == "PyTorch MPS"
    return Finding(
        "non_torch_memory",
        f"This process held {format_bytes(card.non_torch_bytes)} of the {format_bytes(card.total_bytes)} outside "
        f"PyTorch's tensors and cache.",
        evidence="Metal keeps a compiled graph and scratch memory for each input shape."
        if on_metal
        else "TensorFlow and JAX take most of a card when they start; NCCL, CuPy and ONNX Runtime take their own too.",
        cure="Pad inputs to a few fixed shapes, call torch.mps.empty_cache() between steps, or lower the batch size."
        if on_metal
        else "Keep the other library off the GPU, or set TF_FORCE_GPU_ALLOW_GROWTH=true or "
        "XLA_PYTHON_CLIENT_PREALLOCATE=false.",
        bytes=card.non_torch_bytes,
    )


def _notes(card: Card, message: Message) -> tuple[str, ...]:
    notes = []
    if card.reserved_bytes > card.total_bytes and "non_torch" not in message.figures:
        notes.append("PyTorch held more than the card has: on Windows and WSL the driver lends it RAM, which is slow.")
    if (pooled_bytes := message.figures.get("private_pools", 0)) >= 0.05 * card.total_bytes:
        notes.append(f"{format_bytes(pooled_bytes)} was in private pools (CUDA graphs), which nothing else can reuse.")
    return tuple(notes)

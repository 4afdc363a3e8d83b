"""From error messages to a record: who held the card, which cause the figures support, and what to do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from oomdoc.explain.card import ROUNDED_DOWN_SHARE, USUAL_CONTEXT_BYTES, Card, card_of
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

# Shares of the card. All are judgements; docs/explain.md gives the rules that they make.
_CULPRIT_SHARE = 0.15  # held by others or outside PyTorch. With less, the job was close to failing anyway
_SMALL_JOB_SHARE = 0.5  # a job whose tensors and request come to less did not fill the card by itself
_SMALL_JOB_LENIENCY = 0.5  # times the usual share, is then enough to blame another holder
_LARGE_REQUEST_SHARE = 0.2  # a request this large is worth shrinking for its own sake
_USEFUL_CACHE_SHARE = 0.02  # with less cached, allocator settings cannot help
_NOTABLE_POOL_SHARE = 0.05  # in private pools, from which a note mentions them
# The allocator asks for whole segments and CUDA keeps a little back, so a card with this little to spare is full.
_UNUSABLE_BYTES = 64 * MIB
_UNUSABLE_SHARE = 0.01
_UNUSABLE_SHARE_IF_FREE_UNKNOWN = 0.15  # the room then includes CUDA's context and other processes

_LARGER_THAN_ANY_CARD_BYTES = TIB
_ABSURD_REQUEST_BYTES = 1024 * TIB  # too large for the exact figure to be of interest
_HUGE_HOST_REQUEST_BYTES = 64 * GIB  # one tensor this large in RAM suggests a wrong shape; a judgement

# Bounds on the size of the record and the report.
_MAX_OTHERS = 1024
_MAX_QUOTED_CHARACTERS = 200
_MAX_LISTED_PROCESSES = 3

_LOOK = "Run nvidia-smi to see what else uses the card."
_ONE_TENSOR_CURE = (
    "Print the shapes at the failing line: look for an unintended broadcast, or attention over a long input. "
    "If they are right, shrink the input or work on it in pieces."
)


class _Suspect(NamedTuple):
    """Something other than the job's tensors that held part of the card."""

    held_bytes: int
    least_share: float  # of the card, that it must hold to be blamed
    finding: Finding


def explain_log(log: Log) -> Record:
    """Explain a log's first failure. Each further rank, device or cause is in `others`."""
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
    """Lead with what the job died of, and make a caution of the failure that it survived."""
    last = explain_message(cause)
    finding = last.findings[0]
    lead = "The job recovered from running out of GPU memory, and later died of something else"
    if cause.format.weight == ANY_EXCEPTION:
        death = replace(
            finding,
            message=f"{lead}: {cause.text[:_MAX_QUOTED_CHARACTERS]}",
            evidence=None,
            cure="Fix that error first. More GPU memory would not have saved this run.",
        )
    else:
        death = replace(finding, message=f"{lead}. {finding.message}")
    survived = replace(earlier.findings[0], caution=True)
    survived = replace(survived, message=f"Earlier, at line {earlier_line:,} of the input: {survived.message}")
    return replace(
        earlier, fits=None, source=last.source, findings=(death, survived), lines=(*last.lines, *earlier.lines)
    )


def explain_message(message: Message) -> Record:
    """Explain one message: by its wording where that decides, and otherwise by its figures."""
    failure = message.failure
    program = message.format.program
    card = card_of(message)
    use_less = ways_to_use_less(program, message.stack)
    findings = _by_wording(message, use_less)
    if not findings:
        findings = _by_figures(card, use_less, message) if card else [_without_card(message, use_less)]
    first, *rest = findings
    situation = situation_of(message.stack)
    if first.cure == _ONE_TENSOR_CURE and first.kind != "host_memory" and situation and situation.names_operation:
        first = replace(first, cure=f"{situation.advice} Check the shapes at the failing line too.")
    described = [
        f"{program} message" if program else "A message",
        f"line {message.line_number:,} of the input" if message.line_number > 1 else None,
        None if message.rank is None else f"rank {message.rank}",
        None if message.device_index is None else f"GPU {message.device_index}",
    ]
    lines: tuple[LineUse, ...] = ()
    if frame := telling_frame(message.stack):
        lines = (LineUse(frame["filename"], frame["line"], failure.requested_bytes or 0, frame["code"] or None),)
    return Record(
        command="explain",
        source=" · ".join(filter(None, described)),
        rank=message.rank,
        device=Device(
            total_bytes=failure.total_bytes,
            index=message.device_index,
            other_processes_bytes=card.outside_bytes if card and card.process_bytes is not None else 0,
            other_processes=card.other_processes if card else (),
        ),
        fits=None if first.kind == "not_memory" or message.format.weight in (MENTION, ANY_EXCEPTION) else False,
        categories=card.holders() if card else (),
        lines=lines,
        findings=(replace(first, file=failure.file, line=failure.line), *rest),
        failure=failure,
        notes=_notes(card, message) if card else (),
    )


def ways_to_use_less(program: str, stack: Sequence[Frame]) -> str:
    """Give the advice that the stack suggests, or else the program's general advice.

    A library with no advice of its own is treated as PyTorch, since its error may have come through PyTorch.
    """
    is_pytorch = program.startswith("PyTorch")
    goes_by_stack = is_pytorch or program not in WAYS_TO_USE_LESS
    situation = situation_of(stack) if goes_by_stack else None
    if situation:
        return situation.advice
    return WAYS_TO_USE_LESS.get("PyTorch" if is_pytorch else program, SMALLER)


def _requested_bytes(record: Record) -> int | None:
    return record.failure.requested_bytes if record.failure else None


def _by_wording(message: Message, use_less: str) -> list[Finding]:
    """Give the finding that the wording alone shows. Empty where the figures decide."""
    key = message.format.reason
    if not key:
        return []
    reason = REASONS["pinned" if key == "cuda_call" and stage_of(message.stack) == "pinning" else key]
    requested_bytes = message.figures.get("requested")
    cure = reason.cure or use_less
    if reason.kind in ("library_workspace", "unknown") and not reason.cure:
        cure = f"{_LOOK} {cure}"
    if key == "host" and (requested_bytes or 0) >= _HUGE_HOST_REQUEST_BYTES:
        cure = _ONE_TENSOR_CURE
    evidence = f"The request was for {format_bytes(requested_bytes)}." if requested_bytes else None
    if requested_bytes and {"free", "total"} <= message.figures.keys():
        free = format_bytes(message.figures["free"])
        total = format_bytes(message.figures["total"])
        evidence = f"It asked for {format_bytes(requested_bytes)}, and {free} of {total} was free."
    if message.format.weight == ANY_EXCEPTION:
        evidence = message.text[:_MAX_QUOTED_CHARACTERS]
    return [Finding(reason.kind, reason.meaning, evidence=evidence, cure=cure, bytes=requested_bytes)]


def _without_card(message: Message, use_less: str) -> Finding:
    """Explain a message that does not give both the card's size and the job's part of it."""
    figure = message.figures.get
    requested_bytes = figure("requested", 0)
    total_bytes = figure("total")
    free_bytes = figure("free")
    if requested_bytes > (total_bytes or _LARGER_THAN_ANY_CARD_BYTES):
        return _exceeds_card(requested_bytes, total_bytes)
    limit_bytes = figure("allowed")
    if limit_bytes and message.format.program == "CuPy":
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
    size = format_bytes(requested_bytes) if requested_bytes < _ABSURD_REQUEST_BYTES else "over 1,000 TiB"
    return Finding(
        "request_exceeds_card",
        f"One request was for {size}, more than {card}. Freeing memory cannot help.",
        cure=_ONE_TENSOR_CURE,
        bytes=requested_bytes,
    )


def _by_figures(card: Card, use_less: str, message: Message) -> list[Finding]:
    """Find the cause from who held the card. After it come, as cautions, other holders large enough to matter."""
    total_bytes = card.total_bytes
    requested_bytes = card.requested_bytes
    if requested_bytes > total_bytes:
        return [_exceeds_card(requested_bytes, total_bytes)]

    if card.free_bytes is None:
        room_bytes = total_bytes - card.reserved_bytes
        unusable_bytes = _UNUSABLE_SHARE_IF_FREE_UNKNOWN * total_bytes
    else:
        room_bytes = card.free_bytes
        unusable_bytes = max(_UNUSABLE_BYTES, _UNUSABLE_SHARE * total_bytes)
    if _has_reached_cap(card) and room_bytes >= requested_bytes:
        return [_capped(card, use_less)]
    if room_bytes > requested_bytes + unusable_bytes:
        return [_unexplained(card, use_less)]

    # Where the job's own tensors come nowhere near the card's size, a smaller holder must be to blame.
    needed_bytes = card.allocated_bytes + requested_bytes
    is_small_job = needed_bytes < _SMALL_JOB_SHARE * total_bytes
    culprits = _large_holders(card, message, room_bytes, leniency=_SMALL_JOB_LENIENCY if is_small_job else 1)
    wasted_bytes = sum(finding.bytes or 0 for finding in culprits)
    if culprits and needed_bytes <= total_bytes and wasted_bytes + room_bytes >= requested_bytes:
        return [replace(finding, caution=index > 0) for index, finding in enumerate(culprits)]
    if is_small_job:
        return [_unexplained(card, use_less)]
    cautions = [replace(finding, caution=True) for finding in culprits if finding.kind != "fragmentation"]
    return [_full(card, use_less), *cautions]


def _has_reached_cap(card: Card) -> bool:
    """Whether the job has a limit below the card's size, which the request would have passed."""
    allowed_bytes = card.allowed_bytes or card.total_bytes
    is_capped = allowed_bytes < ROUNDED_DOWN_SHARE * card.total_bytes
    wanted_bytes = card.reserved_bytes + card.requested_bytes + SEGMENT_ROUNDING_BYTES
    return is_capped and wanted_bytes > ROUNDED_DOWN_SHARE * allowed_bytes


def _large_holders(card: Card, message: Message, room_bytes: int, leniency: float) -> list[Finding]:
    """Give a finding for each of the cache, other processes and other libraries that held much, the largest first."""
    would_cache_do = card.cache_bytes + room_bytes >= card.requested_bytes
    own_context_bytes = USUAL_CONTEXT_BYTES if card.process_bytes is None else 0
    suspects = [
        _Suspect(card.cache_bytes if would_cache_do else 0, FRAGMENTED_SHARE, _fragmented(card, message)),
        _Suspect(card.outside_bytes - own_context_bytes, _CULPRIT_SHARE, _shared(card)),
        _Suspect(card.non_torch_bytes - USUAL_CONTEXT_BYTES, _CULPRIT_SHARE, _non_torch(card, message)),
    ]
    suspects.sort(key=lambda suspect: -suspect.held_bytes)
    return [
        suspect.finding
        for suspect in suspects
        if suspect.held_bytes >= leniency * suspect.least_share * card.total_bytes
    ]


def _full(card: Card, use_less: str) -> Finding:
    requested = format_bytes(card.requested_bytes)
    evidence = "The request that failed was only the last straw."
    if card.requested_bytes >= _LARGE_REQUEST_SHARE * card.total_bytes:
        evidence = f"That one request is {card.requested_bytes / card.total_bytes:.0%} of the card, so start with it."
    if card.outside_bytes + card.non_torch_bytes >= _CULPRIT_SHARE * card.total_bytes:
        evidence += f" CUDA itself and others held {format_bytes(card.outside_bytes + card.non_torch_bytes)}."
    would_cache_do = card.cache_bytes + (card.free_bytes or 0) >= card.requested_bytes
    if not would_cache_do or card.cache_bytes < _USEFUL_CACHE_SHARE * card.total_bytes:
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
    return Finding(
        "other_process",
        summary,
        evidence=evidence,
        cure="Find them with nvidia-smi. Stop your own (an old notebook, a crashed run), "
        "or choose another card with CUDA_VISIBLE_DEVICES.",
        bytes=card.outside_bytes,
    )


def _non_torch(card: Card, message: Message) -> Finding:
    if message.format.program == "PyTorch MPS":
        evidence = "Metal keeps a compiled graph and scratch memory for each input shape."
        cure = "Pad inputs to a few fixed shapes, call torch.mps.empty_cache() between steps, or lower the batch size."
    else:
        evidence = (
            "TensorFlow and JAX take most of a card when they start; NCCL, CuPy and ONNX Runtime take their own too."
        )
        cure = (
            "Keep the other library off the GPU, or set TF_FORCE_GPU_ALLOW_GROWTH=true or "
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


def _notes(card: Card, message: Message) -> tuple[str, ...]:
    notes = []
    if card.reserved_bytes > card.total_bytes and "non_torch" not in message.figures:
        notes.append("PyTorch held more than the card has: on Windows and WSL the driver lends it RAM, which is slow.")
    pooled_bytes = message.figures.get("private_pools", 0)
    if pooled_bytes >= _NOTABLE_POOL_SHARE * card.total_bytes:
        notes.append(f"{format_bytes(pooled_bytes)} was in private pools (CUDA graphs), which nothing else can reuse.")
    return tuple(notes)

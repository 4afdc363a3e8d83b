"""From error messages to a record. The wording decides the cause here, and the figures in `figure_findings.py`."""

from dataclasses import replace

from oomdoc.explain.advice import Advice, advice_for
from oomdoc.explain.card import Card, card_of
from oomdoc.explain.figure_findings import exceeds_card, findings_from_figures
from oomdoc.explain.logs import Log
from oomdoc.explain.platforms import APPLE
from oomdoc.explain.programs import program_in_log
from oomdoc.explain.servers.dialects import DIALECTS
from oomdoc.explain.stages import stage_of
from oomdoc.explain.surroundings import Surroundings
from oomdoc.findings.wording import joined
from oomdoc.messages.formats import ANY_EXCEPTION, MENTION
from oomdoc.messages.reading import Message
from oomdoc.messages.reasons import REASONS, SERVER_RAM_CURE
from oomdoc.record.schema import Device, Finding, LineUse, Record
from oomdoc.system.frames import telling_frame
from oomdoc.system.units import GIB, TIB, format_bytes

_LARGER_THAN_ANY_CARD_BYTES = TIB
_HUGE_HOST_REQUEST_BYTES = 64 * GIB  # one tensor this large in RAM is itself the fault; a judgement
_NOTABLE_POOL_SHARE = 0.05  # of the card in private pools, from which a note mentions them; a judgement

# Bounds on the size of the record and the report.
_MAX_OTHERS = 1024
_MAX_QUOTED_CHARACTERS = 200

# The kinds of finding to which a server's stage and figures are relevant.
_GPU_MEMORY_KINDS = (
    "card_full", "request_exceeds_card", "fragmentation", "other_process", "non_torch_memory", "library_workspace",
    "capped", "unknown",
)  # fmt: skip


def explain_log(log: Log) -> Record:
    """Explain a log's first failure. Each further rank, device or cause is in `others`."""
    distinct: dict[tuple[object, ...], Record] = {}
    for message in log.messages:
        record = explain_message(message, log.around)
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
        return _after_recovery(record, log.ending.cause, log)
    if log.ending.has_recovered:
        return replace(record, notes=(*notes, "The job seems to have recovered: its steps go on after the last error."))
    return record


def _after_recovery(earlier: Record, cause: Message, log: Log) -> Record:
    """Lead with what the job died of, and make a caution of the failure that it survived."""
    last = explain_message(cause, log.around)
    earlier_line = log.messages[0].line_number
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


def explain_message(message: Message, around: Surroundings) -> Record:
    """Explain one message: by its wording where that decides, and otherwise by its figures."""
    failure = message.failure
    card = card_of(message)
    advice = advice_for(message, card, around)
    program = advice.program
    findings = _by_wording(message, advice)
    if not findings:
        findings = findings_from_figures(card, advice, message) if card else [_without_card(message, advice)]
    first, *rest = findings
    if advice.from_log and first.kind in _GPU_MEMORY_KINDS and message.format.reason != "vllm_profile":
        first = replace(first, evidence=joined(advice.from_log, first.evidence))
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
        notes=(*(_notes(card, message) if card else ()), *_server_beside(first, advice, around)),
    )


def _requested_bytes(record: Record) -> int | None:
    return record.failure.requested_bytes if record.failure else None


def _by_wording(message: Message, advice: Advice) -> list[Finding]:
    """Give the finding that the wording alone shows. Empty where the figures decide."""
    key = message.format.reason
    if not key or (key == "cuda_call" and advice.from_log):  # a server's log says more than CUDA's bare error
        return []
    reason = REASONS["pinned" if key == "cuda_call" and stage_of(message.stack) == "pinning" else key]
    requested_bytes = message.figures.get("requested")
    cure = advice.platform.filled_in(reason.cure) if reason.cure else _cure_from_advice(reason.kind, message, advice)
    if key in ("host", "oom_killer", "killed") and advice.program in DIALECTS:
        cure = advice.platform.filled_in(SERVER_RAM_CURE)
    elif key == "host" and (requested_bytes or 0) >= _HUGE_HOST_REQUEST_BYTES:
        cure = advice.for_huge_request()
    return [Finding(reason.kind, reason.meaning, evidence=_evidence(message), cure=cure, bytes=requested_bytes)]


def _cure_from_advice(kind: str, message: Message, advice: Advice) -> str:
    if kind == "request_exceeds_card":
        return advice.for_huge_request(message.figures.get("requested"), message.figures.get("largest_buffer"))
    if kind == "other_process":
        return f"{advice.stop_others} {advice.use_less}"
    if kind in ("library_workspace", "unknown") or message.format.reason == "mac_memory":
        return _with_a_look(advice)
    return advice.use_less


def _with_a_look(advice: Advice) -> str:
    """Advise where the message does not say who held the memory. What a log or a stack shows goes first."""
    if advice.has_own_settings or advice.situation or advice.platform is APPLE:
        return f"{advice.use_less} {advice.look}"
    return f"{advice.look} {advice.use_less}"


def _evidence(message: Message) -> str | None:
    if message.format.weight == ANY_EXCEPTION:
        return message.text[:_MAX_QUOTED_CHARACTERS]
    sizes = {name: format_bytes(size) for name, size in message.figures.items()}
    if "requested" not in sizes:
        return None
    if "free" in sizes:
        of_total = f" of {sizes['total']}" if "total" in sizes else ""
        return f"It asked for {sizes['requested']}, and {sizes['free']}{of_total} was free."
    if "largest_buffer" in sizes:
        return f"The request was for {sizes['requested']}, and the limit is {sizes['largest_buffer']}."
    return f"The request was for {sizes['requested']}."


def _without_card(message: Message, advice: Advice) -> Finding:
    """Explain a message that does not give both the card's size and the job's part of it."""
    figure = message.figures.get
    requested_bytes = figure("requested", 0)
    total_bytes = figure("total")
    free_bytes = figure("free")
    if requested_bytes > (total_bytes or _LARGER_THAN_ANY_CARD_BYTES):
        return exceeds_card(requested_bytes, total_bytes, advice.for_huge_request(requested_bytes, free_bytes))
    limit_bytes = figure("allowed")
    if limit_bytes and message.format.program == "CuPy":
        return Finding(
            "capped",
            f"A request for {format_bytes(requested_bytes)} failed in a pool limited to {format_bytes(limit_bytes)}.",
            cure=f"Raise CUPY_GPU_MEMORY_LIMIT or the pool's set_limit(). {advice.use_less}",
        )
    what = f"A request for {format_bytes(requested_bytes)} failed" if requested_bytes else "Memory ran out"
    filled = "what filled the card" if message.format.program else "whether on the GPU, or why"
    summary = f"{what}, but the message does not say {filled}."
    if advice.from_log and message.format.program:
        request = f", at a request for {format_bytes(requested_bytes)}" if requested_bytes else ""
        summary = f"{advice.program} ran out of GPU memory{request}."
    known = [(total_bytes, "The card has {}."), (free_bytes, "{} was free."), (figure("reserved"), "The job held {}.")]
    return Finding(
        "unknown",
        summary,
        evidence=" ".join(words.format(format_bytes(size)) for size, words in known if size is not None) or None,
        cure=_with_a_look(advice),
        bytes=requested_bytes or None,
    )


def _server_beside(finding: Finding, advice: Advice, around: Surroundings) -> tuple[str, ...]:
    """Note a server that ran beside the code that failed, as in reinforcement learning."""
    if advice.has_own_settings or finding.kind not in _GPU_MEMORY_KINDS:
        return ()
    dialect = DIALECTS.get(program_in_log(around) or "")
    if not dialect:
        return ()
    setting = dialect.share.replace("-", "_")
    return (f"The log shows {dialect.name} too. If it is on this card, a lower {setting} leaves more for the rest.",)


def _notes(card: Card, message: Message) -> tuple[str, ...]:
    notes = []
    if card.reserved_bytes > card.total_bytes and "non_torch" not in message.figures:
        notes.append("PyTorch held more than the card has: on Windows and WSL the driver lends it RAM, which is slow.")
    pooled_bytes = message.figures.get("private_pools", 0)
    if pooled_bytes >= _NOTABLE_POOL_SHARE * card.total_bytes:
        notes.append(f"{format_bytes(pooled_bytes)} was in private pools (CUDA graphs), which nothing else can reuse.")
    return tuple(notes)

"""From an allocator snapshot to a record: the peak, the failure if there is one, and growth from step to step."""

import bisect
import itertools
from collections import Counter, defaultdict
from dataclasses import replace

from oomdoc.explain.advice import pytorch_advice
from oomdoc.explain.origins import STEP_STAGES, Origins, SourceLine
from oomdoc.explain.snapshots import DeviceHistory
from oomdoc.findings.fragmentation import finding_for
from oomdoc.record.schema import Category, Device, Failure, Finding, LineUse, Peak, PhaseStart, Record, TensorUse
from oomdoc.system.frames import telling_frame
from oomdoc.system.units import MIB, counted, format_bytes
from oomdoc.trace.fragments import SEGMENT_ROUNDING_BYTES, fragments_at
from oomdoc.trace.ledger import Block, Ledger

_NO_PEAK = Peak(0, 0, 0)
# How many a record keeps. Judgements, which trade detail against its size.
_MAX_LINES = 200
_MAX_TENSORS = 20
_MUCH_UNTRACED_SHARE = 0.3  # of the peak. With more, recording probably began after the model was built; a judgement

# What counts as a leak. All are judgements, which trade a missed slow leak against a false alarm.
_WARM_UP_STEPS = 2  # left out, since memory rises in any job's first steps
_MIN_GROWING_STEPS = 4
_RISING_PARTS = 4  # the steps are cut into this many parts, and each part's lowest level must be above the last's
_LEAKING_STEPS_SHARE = 0.7  # of the steps, from which a line's tensors must still be alive
_MIN_GROWTH_BYTES = MIB
_MIN_GROWTH_SHARE = 0.01  # of the last step's memory
_SERIOUS_GROWTH_SHARE = 0.1  # of the memory in use. A smaller leak is only a caution

_RECORD_HISTORY = "torch.cuda.memory._record_memory_history()"


def explain_snapshot(devices: list[DeviceHistory]) -> Record:
    """Explain every device. One that ran out of memory leads, or else the fullest; the rest are in `others`."""
    first, *others = sorted(map(_explain_device, devices), key=_failed_then_fullest)
    return replace(first, others=tuple(others))


def _failed_then_fullest(record: Record) -> tuple[bool, int]:
    return record.fits is not False, -(record.peak or _NO_PEAK).allocated_bytes


def _explain_device(device: DeviceHistory) -> Record:
    ledger = Ledger(device.segments, device.events)
    origins = Origins(ledger)
    peak_moment = ledger.peak()
    phases = origins.phases()
    failures = [moment for moment in ledger.failures() if not _was_optional_workspace(ledger, moment)]
    moment = failures[-1] if failures else peak_moment
    allocated_bytes = ledger.allocated_at(peak_moment)
    reserved_bytes = max(ledger.peak_reserved_bytes, allocated_bytes)
    live = ledger.live_at(moment)
    failure = _failure(ledger, moment) if failures else None
    at_failure = (
        bool(failures)
        and ledger.allocated_at(moment) == allocated_bytes
        and ledger.reserved_at(moment) == reserved_bytes
    )
    live_at_peak = live if at_failure or not failures else ledger.live_at(peak_moment)
    sizes = Counter({"cache": reserved_bytes - allocated_bytes})
    for block in live_at_peak:
        sizes[origins.of(block).category] += block.bytes
    findings = [_cause(ledger, moment, failure)] if failure else []
    if growth := _growth(origins, phases, moment if failures else ledger.end - 1):
        findings.insert(len(findings) if growth.caution else 0, growth)
    lines = _lines(origins, live)
    began_late = sizes["untraced"] > _MUCH_UNTRACED_SHARE * allocated_bytes
    events = f"{ledger.end:,} events" if ledger.allocations else "no history"
    return Record(
        command="explain",
        source=f"PyTorch memory snapshot · GPU {device.index} · {events}",
        device=Device(index=device.index),
        fits=False if failures else None,
        peak=Peak(
            allocated_bytes,
            reserved_bytes,
            reserved_bytes,
            phase=_phase_at(origins, moment if at_failure else peak_moment),
            at_failure=at_failure,
        ),
        categories=tuple(Category(name, size) for name, size in sizes.most_common() if size),
        lines=lines,
        tensors=_tensors(origins, live),
        findings=tuple(findings),
        failure=failure,
        notes=_notes(ledger, failures, at_failure, bool(lines), began_late),
        timeline=origins.timeline(peak_moment, phases),
    )


def _was_optional_workspace(ledger: Ledger, moment: int) -> bool:
    """Whether a failed request was one that the job could do without.

    cuDNN asks for its fastest algorithm's workspace, and on a refusal goes on with another algorithm.
    """
    in_cudnn = any("cudnn" in frame["name"].lower() for frame in ledger.events[moment]["frames"])
    return in_cudnn and bool(ledger.allocations) and ledger.allocations[-1].born > moment


def _phase_at(origins: Origins, moment: int) -> str | None:
    """The stage of the allocation that brought memory to this level."""
    allocations = origins.ledger.allocations
    count = bisect.bisect_right(allocations, moment, key=lambda block: block.born)
    stage = origins.of(allocations[count - 1]).stage if count else None
    return stage if stage in STEP_STAGES else None


def _lines(origins: Origins, live: list[Block]) -> tuple[LineUse, ...]:
    sizes: Counter[tuple[str, int]] = Counter()
    functions = {}
    for block in live:
        if place := origins.of(block).place:
            sizes[place.file, place.line] += block.bytes
            functions[place.file, place.line] = place.function
    return tuple(LineUse(*where, size, function=functions[where]) for where, size in sizes.most_common(_MAX_LINES))


def _tensors(origins: Origins, live: list[Block]) -> tuple[TensorUse, ...]:
    tensors = []
    for block in sorted(live, key=lambda block: -block.bytes)[:_MAX_TENSORS]:
        _, category, place = origins.of(block)
        file, line = place[:2] if place else (None, None)
        tensors.append(TensorUse(block.bytes, category, file=file, line=line))
    return tuple(tensors)


def _failure(ledger: Ledger, moment: int) -> Failure:
    event = ledger.events[moment]
    frame = telling_frame(event["frames"])
    return Failure(
        requested_bytes=event["size"],
        free_bytes=event.get("device_free"),
        allocated_bytes=ledger.allocated_at(moment),
        reserved_bytes=ledger.reserved_at(moment),
        file=frame["filename"] if frame else None,
        line=frame["line"] if frame else None,
    )


def _cause(ledger: Ledger, moment: int, failure: Failure) -> Finding:
    """Say why a request failed.

    A snapshot does not give the card's size, so other processes cannot be told from a small card.
    """
    requested_bytes = failure.requested_bytes or 0
    free_bytes = failure.free_bytes or 0
    fragments = fragments_at(ledger, moment, requested_bytes, free_bytes)
    if fragments:
        return finding_for(fragments)
    requested = format_bytes(requested_bytes)
    held = format_bytes(ledger.allocated_at(moment))
    available_bytes = ledger.reserved_at(moment) + free_bytes
    cure = pytorch_advice(ledger.events[moment]["frames"])
    evidence = f"The job could get {format_bytes(available_bytes)} in all. If the card has much more, check nvidia-smi."
    if free_bytes >= requested_bytes + SEGMENT_ROUNDING_BYTES:
        kind = "unknown"
        message = f"A request for {requested} failed although {format_bytes(free_bytes)} was free."
        evidence = "A limit from set_per_process_memory_fraction would do this; the snapshot does not record one."
    elif requested_bytes > available_bytes:
        kind = "large_allocation"
        message = f"One request was for {requested}, more than all that the job could get."
        cure = "Lower the batch size or the input size. If they are small already, print the shapes at that line."
    else:
        kind = "card_full"
        message = f"Memory ran out: the job's tensors held {held} when it asked for {requested} more."
    return Finding(kind, message, failure.file, failure.line, evidence=evidence, cure=cure, bytes=requested_bytes)


def _growth(origins: Origins, phases: list[PhaseStart], moment: int) -> Finding | None:
    """Find a leak: memory that rises from step to step because some lines' tensors, from most steps, stay alive."""
    ledger = origins.ledger
    starts = [phase.position for phase in phases if phase.name == "forward" and phase.position <= moment]
    starts = starts[_WARM_UP_STEPS:]
    steps = len(starts) - 1
    if steps < _MIN_GROWING_STEPS:
        return None
    levels = [ledger.allocated_at(start - 1) for start in starts]
    if not _keeps_rising(levels):
        return None
    kept_bytes: Counter[SourceLine] = Counter()
    kept_in_steps: defaultdict[SourceLine, set[int]] = defaultdict(set)
    for block in ledger.allocations:
        outlives_the_steps = starts[0] <= block.born < starts[-1] <= block.died
        if not outlives_the_steps:
            continue
        if place := origins.of(block).place:
            kept_bytes[place] += block.bytes
            kept_in_steps[place].add(bisect.bisect_right(starts, block.born))
    least_steps = _LEAKING_STEPS_SHARE * steps
    steady = Counter({place: size for place, size in kept_bytes.items() if len(kept_in_steps[place]) >= least_steps})
    grown_bytes = min(steady.total(), levels[-1] - levels[0])
    if grown_bytes < max(_MIN_GROWTH_BYTES, _MIN_GROWTH_SHARE * levels[-1]):
        return None
    place, size = steady.most_common(1)[0]
    return Finding(
        "leak",
        f"Memory grew by {format_bytes(grown_bytes / steps)} a step: {format_bytes(grown_bytes)} over {steps:,} steps.",
        place.file,
        place.line,
        evidence=f"{format_bytes(size)} of tensors made at this line, in step after step, were still alive. "
        "A snapshot does not show what holds them.",
        cure="Look for a list or a running total that keeps tensors. Keep loss.item() or x.detach().cpu() instead.",
        bytes=grown_bytes,
        caution=grown_bytes < _SERIOUS_GROWTH_SHARE * ledger.allocated_at(moment),
    )


def _keeps_rising(levels: list[int]) -> bool:
    """Whether the lowest level rises from each part of the steps to the next, which a passing spike does not cause."""
    edges = [len(levels) * part // _RISING_PARTS for part in range(_RISING_PARTS + 1)]
    floors = [min(levels[start:end]) for start, end in itertools.pairwise(edges)]
    return all(later > earlier for earlier, later in itertools.pairwise(floors))


def _notes(ledger: Ledger, failures: list[int], at_failure: bool, has_lines: bool, began_late: bool) -> tuple[str, ...]:
    notes = []
    if not ledger.allocations and not failures:
        notes.append(
            f"With no history, this is the state at the dump; the peak may have been higher. Call {_RECORD_HISTORY} "
            "at the start of the job, and dump before you turn it off."
        )
    elif began_late or not has_lines:
        notes.append(f"To see the line behind every tensor, call {_RECORD_HISTORY} before the model is built.")
    if len(failures) > 1:
        notes.append(f"{len(failures):,} requests failed; this is the last.")
    if failures and not at_failure:
        notes.append("The lines are those alive at the failure, which came at another moment than the peak.")
    if failures and ledger.allocations and ledger.allocations[-1].born > failures[-1]:
        notes.append("The job allocated again after the failure, so the error may have been caught.")
    if refused := len(ledger.failures()) - len(failures):
        notes.append(f"cuDNN was refused a workspace {counted(refused, 'time')} and went on without it.")
    return (*notes, "A snapshot leaves out CUDA's own memory, so nvidia-smi shows some hundreds of MiB more.")

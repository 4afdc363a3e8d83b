"""From a watcher, at the end, to a record."""

import dataclasses
import os
import pickle
import shlex
from pathlib import Path

import torch

from oomdoc.findings import model as diagnose
from oomdoc.findings.checks import Case, findings_about
from oomdoc.findings.fragmentation import fragmentation, with_expansion
from oomdoc.findings.requests import card_full
from oomdoc.findings.uncertainty import with_bounds, would_fail_anyway
from oomdoc.record.schema import (
    REAL_ENGINE,
    Device,
    Failure,
    Finding,
    Holder,
    Peak,
    Record,
    Run,
    Series,
    Timeline,
    Workload,
    ranked,
)
from oomdoc.system import debug
from oomdoc.system.errors import InternalError
from oomdoc.system.files import write_atomically
from oomdoc.system.frames import shown_path
from oomdoc.system.units import format_shape
from oomdoc.system.version import __version__
from oomdoc.trials.outcome import INDEX, MEMORY, OUR_FAULT, Outcome
from oomdoc.watcher import failures
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.failed_request import fatal_request, is_among_its_like
from oomdoc.watcher.leaks import growing_lines
from oomdoc.watcher.need import Need
from oomdoc.watcher.observations import Observations
from oomdoc.watcher.startup import with_steps_peak
from oomdoc.watcher.watcher import Watcher

_MANY_FFT_PLANS = 100
_MAX_COMMAND_CHARACTERS = 60


class Stretch:
    """A part of a run that gets a record of its own, as a `watch()` block under `run` does."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self.peak_capture, self.bookmark = watcher, watcher.start_peak_capture(), watcher.seen.bookmark()

    def close(self) -> None:
        self._watcher.peak_captures[:] = [each for each in self._watcher.peak_captures if each is not self.peak_capture]


def conclude(
    watcher: Watcher,
    engine: str,
    device: Device,
    target: str,
    ended: str,
    error: BaseException | None,
    snapshot_path: Path | None = None,
    stretch: Stretch | None = None,
) -> Record:
    """`ended` is as in `Run`; an error that is out of memory overrides it."""
    kind = failures.kind_of(error) if error else None
    error = failures.out_of_memory_in(error) or error
    history, meter = watcher.finish(error), watcher.meter
    seen = watcher.seen.since(stretch.bookmark) if stretch else watcher.seen
    if snapshot_path:
        write_atomically(snapshot_path, pickle.dumps(history.snapshot))
    failure = (
        dataclasses.replace(failures.failure_of(error), step=seen.steps + 1)
        if error and kind in (MEMORY, INDEX)
        else None
    )
    failed_at = history.ledger.failures()[-1:] if isinstance(error, torch.cuda.OutOfMemoryError) else []
    fit_command, fragmented = _fit_command(watcher, target), None
    if error and failure and failed_at:
        parts, failure = _at_failure(watcher, history, failed_at[0], error, device, failure)
        holders = _with_garbage(watcher.holders_at_failure, seen, parts)
        fragmented = _fragmented(watcher, history, failed_at[0], failure, fit_command)
    else:
        peak_capture = stretch.peak_capture if stretch else watcher.peak_captures[0]
        peak_capture.capture(history, None, always=not peak_capture.parts)
        parts, holders = peak_capture.breakdown(meter.context_bytes()), peak_capture.holders
    ran_out = kind == MEMORY
    available_bytes = (device.total_bytes or 0) - device.other_processes_bytes
    need = Need(history, meter, device.usable_bytes or parts.peak.reserved_bytes, *failed_at)
    peak = with_bounds(parts.peak if failure or stretch else need.added_to(parts.peak), engine, available_bytes)
    case = Case(seen, parts, device.usable_bytes or 0, ran_out, ended == "finished", fit_command, bool(fragmented))
    found: list[Finding | None] = [fragmented, *findings_about(case)]
    if kind == INDEX:
        found.append(diagnose.index_limit(None, Outcome(INDEX, failure=failure)))
    shortfall_bytes = (failure.requested_bytes or 0) - (failure.free_bytes or 0) if failure else 0
    crowded_out = ran_out and device.other_processes_bytes >= max(shortfall_bytes, 0.1 * (device.total_bytes or 0))
    found.append(diagnose.other_process(device, is_cause=crowded_out))
    if ran_out and failure and not any(each and not each.caution for each in found):
        full = card_full(case, (failure.file, failure.line))
        found.append(with_expansion(full, parts.peak) if need.could_expand() else full)
    is_certain = engine == REAL_ENGINE or not device.usable_bytes or bool(failure and would_fail_anyway(found))
    notes = [*watcher.problems, *meter.notes(), *_fft_plans(meter.index, engine)]
    stack_sampling = watcher.recorder.stack_sampling
    if stack_sampling and (
        stack_sampling.was_on_at_failure if failed_at else stack_sampling.has_missed(peak.allocated_bytes)
    ):
        notes.append(
            "This came after many equal steps, when stacks were no longer recorded, so some memory may have no layer "
            "or line. To get them all, add --every-step."
        )
    if error and kind == OUR_FAULT:
        notes.insert(0, str(InternalError(debug.fault_summary(error))))
    if error and (explanation := meter.explain(error)):
        notes.insert(0, explanation)
    record = Record(
        command="run",
        engine=engine,
        versions={"oomdoc": __version__, "torch": str(torch.__version__)},
        device=device,
        workload=Workload(target, parameters=watcher.model_list.parameters or None, models=watcher.model_list.others),
        fits=failure is None,
        close_call=not is_certain and bool(failed_at or not failure) and need.is_close_call(peak),
        peak=peak,
        categories=parts.categories,
        modules=parts.modules,
        lines=parts.lines,
        tensors=parts.tensors,
        findings=ranked([each for each in found if each]),
        failure=failure,
        run=Run(
            seen.steps,
            "out_of_memory" if ran_out else ended,
            saw_validation=seen.saw_validation or seen.is_validating,
            ended_in_validation=seen.is_validating,
            timeline=_over_steps(seen),
        ),
        notes=tuple(notes),
        timeline=parts.timeline,
        growing_lines=None if seen.cycle else growing_lines(history),  # garbage grows too, until it is collected
        holders=holders,
    )
    return with_steps_peak(record, history, meter.context_bytes())


def _at_failure(
    watcher: Watcher, history: History, moment: int, error: BaseException, device: Device, failure: Failure
) -> tuple[Breakdown, Failure]:
    request = fatal_request(history, moment, error, watcher.refusals.last)
    request = dataclasses.replace(request, is_repeated=is_among_its_like(history, moment))
    parts = breakdown(history, moment, 0, at_failure=True, request=request)
    parts = dataclasses.replace(parts, peak=dataclasses.replace(parts.peak, step=failure.step))
    parts = parts.with_overheads(history.ledger.reserved_at(moment), watcher.meter.context_bytes())
    operands = [format_shape(shape) for shape in request.input_shapes]
    if not operands or {shape for _, shape in request.variables} & set(request.input_shapes):
        operands = [f"{name} ({format_shape(shape)})" for name, shape in request.variables]
    return parts, dataclasses.replace(
        with_figures(failure, request.bytes, device, parts.peak),
        operation=request.operation,
        shape=request.shape,
        dtype=request.dtype,
        function=request.function,
        expression=request.expression,
        operands=tuple(operands[:3]),
        differences=tuple(map(str, watcher.seen.differences[:3])),
    )


def with_figures(failure: Failure, requested_bytes: int, device: Device, peak: Peak) -> Failure:
    return dataclasses.replace(
        failure,
        requested_bytes=requested_bytes,
        total_bytes=device.total_bytes,
        free_bytes=max(0, (device.usable_bytes or 0) - peak.reserved_bytes),
        allocated_bytes=peak.allocated_bytes,
        reserved_bytes=peak.reserved_bytes,
    )


def _with_garbage(holders: tuple[Holder, ...], seen: Observations, parts: Breakdown) -> tuple[Holder, ...]:
    """What the collector did free stands in for what was thought to be garbage."""
    if not seen.collectable_bytes or seen.collectable_bytes < 0.01 * parts.peak.allocated_bytes:
        return tuple(dataclasses.replace(each, kind="tensors") if each.kind == "garbage" else each for each in holders)
    unnamed = [each for each in holders if not each.variable and each.kind != "graph"]
    rest = [each for each in holders if each not in unnamed]
    shapes = max(unnamed, key=lambda each: each.bytes).shapes if unnamed else ()
    file, line = seen.garbage_place
    rest.append(Holder(None, seen.collectable_bytes, "garbage", shapes=shapes, file=file, line=line))
    if (left_bytes := sum(each.bytes for each in unnamed) - seen.collectable_bytes) > 0.01 * parts.peak.allocated_bytes:
        rest.append(Holder(None, left_bytes))
    return tuple(sorted(rest, key=lambda each: -each.bytes))


def _fragmented(watcher: Watcher, history: History, moment: int, failure: Failure, fit: str) -> Finding | None:
    finding = fragmentation(history.ledger, moment, failure.requested_bytes or 0, failure.free_bytes or 0)
    if not finding:
        return None
    evidence = (finding.evidence or "").replace(os.getcwd() + os.sep, "")
    file, line = (shown_path(finding.file), finding.line) if finding.file else (failure.file, failure.line)
    cure = finding.cure
    if watcher.model_list.parameters and not watcher.seen.steps:
        cure = f"{cure} No step had finished, so that may not be enough: `{fit}` says what the job needs."
    return dataclasses.replace(finding, file=file, line=line, evidence=evidence, cure=cure)


def _fit_command(watcher: Watcher, target: str) -> str:
    if Path(target).suffix in (".py", ".ipynb") or os.path.isfile(target):
        script = [target]
    elif all(part.isidentifier() for part in target.split(".")):
        script = ["-m", target]
    else:  # a block of code
        return "oomdoc fit SCRIPT"
    whole = shlex.join([*script, *watcher.arguments])
    is_long = watcher.arguments and len(whole) > _MAX_COMMAND_CHARACTERS
    return f"oomdoc fit {shlex.join(script)} ARGS" if is_long else f"oomdoc fit {whole}"


def _fft_plans(index: int, engine: str) -> list[str]:
    if (count := torch.backends.cuda.cufft_plan_cache[index].size) < _MANY_FFT_PLANS:
        return []
    unseen = "" if engine == REAL_ENGINE else ", which is not simulated"
    return [
        f"cuFFT keeps {count:,} plans, one for each shape. Each takes memory outside PyTorch{unseen}. Pad to a few "
        "lengths, or lower torch.backends.cuda.cufft_plan_cache.max_size."
    ]


def _over_steps(seen: Observations) -> Timeline | None:
    points = seen.over_steps.points
    if not points:
        return None
    series = (
        Series("between steps", tuple(point.low_bytes for point in points)),
        Series("added by forward", tuple(point.high_bytes - point.low_bytes for point in points)),
    )
    highest = max(points, key=lambda point: point.high_bytes)
    return Timeline("step", tuple(point.step for point in points), series, peak_position=highest.step)

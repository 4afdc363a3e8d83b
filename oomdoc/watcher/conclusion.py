"""Turns what a watcher has seen, at the end of its job, into a `Case`."""

import dataclasses
import os
import shlex
from pathlib import Path

import torch

from oomdoc.engines.virtual import early_context, ranks
from oomdoc.record.cards import UNLIMITED_BYTES
from oomdoc.record.outcome_kinds import INDEX, MEMORY, OUR_FAULT
from oomdoc.record.schema import Device, Failure, Holder, Peak
from oomdoc.system import debug
from oomdoc.system.errors import InternalError
from oomdoc.system.frames import Place, shown_path
from oomdoc.system.units import format_shape
from oomdoc.trace.fragments import Fragments, fragments_at
from oomdoc.watcher import failures
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.traces import trace_of
from oomdoc.watcher.case import Case, OtherRanks
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.failed_request import fatal_request
from oomdoc.watcher.holders.collector import collector_paused
from oomdoc.watcher.holders.owners import MIN_HOLDER_SHARE
from oomdoc.watcher.need import Need
from oomdoc.watcher.observations import Observations
from oomdoc.watcher.steps.phases import SETUP
from oomdoc.watcher.watcher import Watcher

_MANY_FFT_PLANS = 100  # a job with fixed shapes makes a handful
_MAX_COMMAND_CHARACTERS = 60  # so that it fits on a line of the report
_MAX_SHOWN = 3  # operands of a failure, and tensors that were larger than usual. Chosen to keep the report short


class WatchedSpan:
    """A part of a run that gets a record of its own, as a `watch()` block under `run` does.

    `Session.start_span` makes one as the block begins. It is passed to `conclude` for the block's record, and
    `close` then stops following its peak.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.peak_capture = watcher.start_peak_capture()
        self.bookmark = watcher.seen.bookmark()

    def close(self) -> None:
        captures = self._watcher.peak_captures
        captures[:] = [capture for capture in captures if capture is not self.peak_capture]


@collector_paused()
def conclude(
    watcher: Watcher,
    engine: str,
    device: Device,
    target: str,
    ended: str,
    error: BaseException | None,
    span: WatchedSpan | None = None,
    was_caught: bool = False,
) -> tuple[Case, History]:
    """Take the watcher's last look, and gather all that is known of the job at its failure or its peak.

    `ended` is as in `Run`; an error that is out of memory overrides it.
    """
    kind = failures.kind_of(error) if error else None
    error = failures.out_of_memory_in(error) or error
    history = watcher.finish(error, was_caught)
    meter = watcher.meter
    seen = watcher.seen.since(span.bookmark) if span else watcher.seen
    failure = fragments = failed_at = None
    if error and kind in (MEMORY, INDEX):
        failure = dataclasses.replace(failures.failure_of(error), step=seen.steps + 1)
    if error and failure and isinstance(error, torch.cuda.OutOfMemoryError) and history.ledger.failures():
        failed_at = history.ledger.failures()[-1]
        parts, failure = _at_failure(watcher, history, failed_at, error, device, failure)
        holders = _with_garbage(watcher.holders_at_failure, seen, parts)
        fragments = _fragments(history, failed_at, failure)
    else:
        capture = span.peak_capture if span else watcher.peak_captures[0]
        capture.capture(history, None, always=not capture.parts)
        parts = capture.breakdown(meter.context_bytes())
        holders = capture.holders
    need = Need(history, meter, device.usable_bytes or parts.peak.reserved_bytes, failed_at)
    if not failure and not span:
        parts = dataclasses.replace(parts, peak=need.added_to(parts.peak))
    can_be_narrow = device.index is None and device.usable_bytes and (not failure or failed_at is not None)
    case = Case(
        seen=seen,
        parts=parts,
        engine=engine,
        device=device,
        target=target,
        ended="out_of_memory" if kind == MEMORY else ended,
        torch_version=str(torch.__version__),
        failure=failure,
        was_caught=was_caught,
        holders=holders,
        steps_parts=_steps_parts(history, meter.context_bytes()) if parts.peak.phase == SETUP else None,
        parameters=watcher.models.model_list.parameters,
        other_models=watcher.models.model_list.others,
        fragments=fragments,
        is_narrow=bool(can_be_narrow) and need.is_close_call(parts.peak),
        other_ranks=_other_ranks(),
        fit_command=_fit_command(watcher.arguments, target),
        notes=tuple(_notes(watcher, error, kind, parts.peak, is_real=device.index is not None)),
    )
    return case, history


@collector_paused()
def traced(case: Case, watcher: Watcher, history: History) -> Case:
    """Add the trace on which suspects are tested. It is too costly to make for a job that has none."""
    ledger = history.ledger
    request = case.parts.request if ledger.failures() and case.ran_out else None
    usable_bytes = UNLIMITED_BYTES if ledger.peak_reserved_bytes > case.usable_bytes else case.usable_bytes
    trace = trace_of(history, usable_bytes, watcher.models.calls(), request)
    earlier = None if request or trace.has_start else watcher.peak_trace()
    if earlier and earlier.peak_bytes > trace.peak_bytes:
        trace = dataclasses.replace(earlier, has_start=False)
    return dataclasses.replace(case, trace=trace)


def with_figures(failure: Failure, requested_bytes: int, device: Device, peak: Peak) -> Failure:
    """Add to a failure the figures that torch's message would give."""
    return dataclasses.replace(
        failure,
        requested_bytes=requested_bytes,
        total_bytes=device.total_bytes,
        free_bytes=max(0, (device.usable_bytes or 0) - peak.reserved_bytes),
        allocated_bytes=peak.allocated_bytes,
        reserved_bytes=peak.reserved_bytes,
    )


def _at_failure(
    watcher: Watcher, history: History, moment: int, error: BaseException, device: Device, failure: Failure
) -> tuple[Breakdown, Failure]:
    """Where the memory was when it ran out, and the failure with all that is known of its request."""
    request = fatal_request(history, moment, error, watcher.refusals.last if watcher.refusals else None)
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
        operands=tuple(operands[:_MAX_SHOWN]),
        differences=tuple(map(str, watcher.seen.differences[:_MAX_SHOWN])),
    )


def _with_garbage(holders: tuple[Holder, ...], seen: Observations, parts: Breakdown) -> tuple[Holder, ...]:
    """Replace what was thought to be garbage by what the collector did free."""
    notable_bytes = MIN_HOLDER_SHARE * parts.peak.allocated_bytes
    if not seen.collectable_bytes or seen.collectable_bytes < notable_bytes:
        return tuple(
            dataclasses.replace(holder, kind="tensors") if holder.kind == "garbage" else holder for holder in holders
        )
    unnamed = [holder for holder in holders if not holder.variable and holder.kind != "graph"]
    rest = [holder for holder in holders if holder not in unnamed]
    shapes = max(unnamed, key=lambda holder: holder.bytes).shapes if unnamed else ()
    file, line = seen.garbage_place
    rest.append(Holder(None, seen.collectable_bytes, "garbage", shapes=shapes, file=file, line=line))
    left_bytes = sum(holder.bytes for holder in unnamed) - seen.collectable_bytes
    if left_bytes > notable_bytes:
        rest.append(Holder(None, left_bytes))
    return tuple(sorted(rest, key=lambda holder: -holder.bytes))


def _fragments(history: History, moment: int, failure: Failure) -> Fragments | None:
    """The unused memory that the request would have fitted in, with its paths as a report shows them."""
    found = fragments_at(history.ledger, moment, failure.requested_bytes or 0, failure.free_bytes or 0)
    if not found:
        return None

    def shown(place: Place) -> Place:
        return Place(shown_path(place.file), place.line) if place.file else place

    place = shown(found.place) if found.place.file else Place(failure.file, failure.line)
    pins = tuple(pin._replace(place=shown(pin.place)) for pin in found.pins)
    return dataclasses.replace(found, place=place, pins=pins)


def _steps_parts(history: History, context_bytes: int) -> Breakdown | None:
    """The peak of the steps, for a job in which loading or sharding the model went higher."""
    starts = [event for event, mark in history.phase_starts() if mark.phase != SETUP]
    if not starts or starts[0] >= history.ledger.end:
        return None
    moment = history.ledger.peak(first=max(0, starts[0]))
    return breakdown(history, moment, 0).with_overheads(history.ledger.reserved_at(moment), context_bytes)


def _other_ranks() -> OtherRanks | None:
    count = ranks.simulated_ranks()
    if count == 1:
        return None
    on_server = min(count, ranks.card_count()) - 1
    load_place, loaded_bytes = next(iter(ranks.loaded_bytes.most_common(1)), (Place(), 0))
    return OtherRanks(count - 1, on_server, early_context.place() if on_server else None, load_place, loaded_bytes)


def _fit_command(arguments: tuple[str, ...], target: str) -> str:
    """The `oomdoc fit` command for this script, with placeholders for what is unknown or too long."""
    if Path(target).suffix in (".py", ".ipynb") or os.path.isfile(target):
        script = [target]
    elif all(part.isidentifier() for part in target.split(".")):
        script = ["-m", target]
    else:  # a block of code
        return "oomdoc fit SCRIPT"
    whole = shlex.join([*script, *arguments])
    is_long = arguments and len(whole) > _MAX_COMMAND_CHARACTERS
    return f"oomdoc fit {shlex.join(script)} ARGS" if is_long else f"oomdoc fit {whole}"


def _notes(watcher: Watcher, error: BaseException | None, kind: str | None, peak: Peak, is_real: bool) -> list[str]:
    meter = watcher.meter
    sampling = watcher.recorder.stack_sampling
    explanation = meter.explain(error) if error else None
    notes = [explanation] if explanation else []
    if error and kind == OUR_FAULT:
        notes.append(str(InternalError(debug.fault_summary(error))))
    notes += [*watcher.problems, *meter.notes()]
    fft_plans = torch.backends.cuda.cufft_plan_cache[meter.index].size if meter.runs_cuda else 0
    if fft_plans >= _MANY_FFT_PLANS:
        unseen = "" if is_real else ", which is not simulated"
        notes.append(
            f"cuFFT keeps {fft_plans:,} plans, one for each shape. Each takes memory outside PyTorch{unseen}. "
            "Pad to a few lengths, or lower torch.backends.cuda.cufft_plan_cache.max_size."
        )
    if sampling and (sampling.was_on_at_failure if peak.at_failure else sampling.has_missed(peak.allocated_bytes)):
        notes.append(
            "This came after many equal steps, when stacks were no longer recorded, so some memory may have no layer "
            "or line. To get them all, add --every-step."
        )
    return notes

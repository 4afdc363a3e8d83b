"""Watches the process that it is in, at a bounded cost: where its memory goes, and who holds it.

The allocator's history is a ring. A snapshot of it is costly, so one is taken only after the first steps, when memory
has grown (at doubling intervals), when the highest peak is about to leave the ring, and at the end.
"""

import contextlib
import functools
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomdoc.compat.dispatch import without_overrides
from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.variables import locals_of
from oomdoc.engines.meter import Meter
from oomdoc.record.cards import UNLIMITED_BYTES
from oomdoc.record.schema import Holder
from oomdoc.system import debug, frames
from oomdoc.system.frames import location
from oomdoc.trace.lives import Trace
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.attribution.request import library_function
from oomdoc.watcher.attribution.traces import trace_of
from oomdoc.watcher.differences import differences, remember
from oomdoc.watcher.failed_request import entries_of
from oomdoc.watcher.holders import references, source
from oomdoc.watcher.holders.collector import CollectorWatch, collector_paused
from oomdoc.watcher.holders.copies import spare_models
from oomdoc.watcher.holders.idle import IdleWatch
from oomdoc.watcher.holders.inspection import Inspection, accidental_broadcast, variables_to_be_replaced
from oomdoc.watcher.holders.needless import NeedlessWatch
from oomdoc.watcher.holders.owners import holders_at
from oomdoc.watcher.holders.settings import named_numbers
from oomdoc.watcher.holders.variables import tensor_variables
from oomdoc.watcher.observations import MAX_SITES, CaughtError, Loop
from oomdoc.watcher.peak import PeakCapture
from oomdoc.watcher.refusals import Refusal, RefusalLog
from oomdoc.watcher.stack_sampling import StackSampling
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.growth import has_risen
from oomdoc.watcher.steps.inputs import StepInputs
from oomdoc.watcher.steps.models_in_use import ModelsInUse
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import optimized_weights

MAX_EVENTS = 150_000  # in the ring. An allocation makes three, so this is about 40 steps of ResNet-50
FIRST_STEPS = 3  # in which every operation is logged. The optimizer's state is complete, and in use, by then
_SAMPLED_STEPS = 16  # of each loop, after which its variables are read ever more seldom
_SAMPLING_FACTOR = 1.5  # between the steps of those later readings. Chosen so that a long job pays for few
_MAX_LOOKS = 40  # that are remembered. At doubling intervals, one loop never has so many
_MAX_LIST_ITEMS = 8  # of a variable, that are searched for a graph at a failure. A judgement that bounds the cost
# The step of the first look at growth, and the factor between looks. A generation's cache grows with every token.
_LOOKS = (4, 2)
_LOOKS_WHILE_DECODING = (64, 8)


class Watcher(StepListener):
    """Records every allocation, and looks now and then at which variables hold the memory.

    A watched trial or a `Session` makes one as CUDA starts, just before it starts the tracker. The watcher puts
    itself first among the tracker's listeners, so that the others find its observations up to date. At the end,
    `conclude` calls `finish` for a last look. `stop` undoes its patches.
    """

    def __init__(
        self,
        tracker: StepTracker,
        meter: Meter,
        stack_sampling: StackSampling | None = None,
        max_events: int = MAX_EVENTS,
        keeps_peak_trace: bool = False,
    ) -> None:
        self.tracker = tracker
        self.meter = meter
        self.seen = tracker.seen
        self.recorder = Recorder(meter, max_events, stack_sampling)
        self.recorder.stand_ins = self.seen.stand_ins
        self.models = ModelsInUse(tracker, self.recorder)
        self.problems: list[str] = []  # of its own, for the report
        self.arguments = tuple(sys.argv[1:])
        self.variables: dict[str, Any] = {}  # those of oomdoc's own loop, by the names that a report gives them
        self.peak_captures = [PeakCapture()]  # the whole run's, and then that of each block that is watched inside it
        self.holders_at_failure: tuple[Holder, ...] = ()
        self.refusals = RefusalLog(self._on_refusal) if meter.runs_cuda else None
        self._peak_trace: Trace | None = None
        self._make_peak_trace: Callable[[], Trace] | None = None  # which holds a history, until it has been called
        self._keeps_peak_trace = keeps_peak_trace
        self._max_events = max_events
        self._inputs = StepInputs(tracker, self.recorder)
        self._needless = NeedlessWatch(tracker, self.models, meter.addresses_of)
        self._idle: IdleWatch | None = None
        self._next_looks: dict[int, int] = {}  # by the loop's id: the step from which growth is worth another look
        self._next_samples: dict[int, float] = {}  # likewise, for reading its variables
        self._collector = CollectorWatch(tracker, meter, look_soon=self._next_looks.clear)
        self._last_caught: CaughtError | None = None
        self._latest_history: History | None = None  # kept only while the other listeners hear of its step
        self._clock = 0
        self._new_peak_bytes = 0  # if the step under way has set one
        self._is_busy = False
        tracker.invoker_for = self.recorder.markers.marker_for
        tracker.listeners[:0] = [self, self.models]

    def stop(self) -> None:
        self._collector.stop()
        self._needless.stop()
        for part in (self.refusals, self._idle):
            if part:
                part.stop()
        self.recorder.stop()

    def start_peak_capture(self) -> PeakCapture:
        """Start following a peak that counts from now. Take it out of `peak_captures` when it has served."""
        self.tracker.restart_peaks()
        self.peak_captures.append(PeakCapture(first_clock=self._clock))
        return self.peak_captures[-1]

    def peak_trace(self) -> Trace | None:
        """The trace from when the peak was last captured, for a job that outruns the ring. It is made on demand."""
        if self._make_peak_trace:
            self._peak_trace = self._make_peak_trace()
            self._make_peak_trace = None
        return self._peak_trace

    # The tracker's events

    def on_first_call(self, device: torch.device) -> None:
        self.meter.move_to(device.index or 0)
        if self.meter.runs_cuda:
            self._idle = IdleWatch(self.meter.addresses_of)
        real = self.meter.describe() if self.recorder.stack_sampling else None
        if real and self.recorder.stack_sampling:
            self.recorder.stack_sampling.start(self.meter, self._max_events, real.card.usable_bytes)

    def on_phase(self, phase: str, step: int) -> None:
        self.recorder.mark(phase, step, self.tracker.clock)

    def on_call(self, call: ModelCall) -> None:
        self._inputs.on_call(call)
        if call.wants_gradients and self.tracker.passes.is_new(call):
            self.recorder.note_checkpointing(call.model)
        if self.recorder.stack_sampling:
            input_shape = self.seen.open_input and self.seen.open_input[1].shape
            self.recorder.stack_sampling.on_call((call.stack, call.wants_gradients, input_shape))

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        allocated_bytes = self.tracker.allocated_bytes
        if self.meter.runs_cuda and self._needless.is_due(allocated_bytes):
            with self._carefully():
                self._needless.before_backward(losses, allocated_bytes)

    def after_backward(self) -> None:
        if self._needless.is_following:
            with self._carefully():
                self._needless.after_backward()
        self._label_gradients()

    def before_step_ends(self) -> None:
        self._label_gradients()

    def on_peaks(self, allocated_bytes: int, reserved_bytes: int, clock: int) -> None:
        self._clock = clock
        for capture in self.peak_captures:
            if capture.note(allocated_bytes, reserved_bytes, clock, self.tracker.current_step):
                self._new_peak_bytes = allocated_bytes
        if self.recorder.stack_sampling:
            self.recorder.stack_sampling.on_peak(allocated_bytes)

    def on_peaks_dropped(self) -> None:
        self.peak_captures[0] = PeakCapture(first_clock=self.meter.clock())

    def on_step(self, loop: Loop) -> None:
        self._inputs.on_step(loop, self._new_peak_bytes)
        self._new_peak_bytes = 0
        self.seen.earlier_peak_bytes = self.peak_captures[-1].bytes
        with self._carefully():
            self._sample_step(loop)
            self._look_if_due(loop)
            if self._idle and self._idle.is_running and self.tracker.all_steps > FIRST_STEPS:
                self.seen.idle = self._idle.review(self.peak_captures[0].bytes, self.tracker.all_steps)
            if self.recorder.stack_sampling:
                peak_bytes = self.seen.earlier_peak_bytes
                self.recorder.stack_sampling.on_step(self._clock, self.seen.last_resting_bytes, peak_bytes)

    def _label_gradients(self) -> None:
        """Label them only in the first steps and in those that set a new peak. No other is ever broken down."""
        if self._inputs.is_decoding and not self.tracker.backwards:  # each token sets a peak, and there are none
            return
        if self._new_peak_bytes or self.tracker.all_steps <= FIRST_STEPS + 1:
            self.models.label_gradients()

    def _sample_step(self, loop: Loop) -> None:
        """Learn what is usual, so that a step that fails can be compared with it."""
        if self.tracker.all_steps == 1 and self._idle:
            self._idle.end_first_step()
        if len(self.seen.loops) >= MAX_SITES:
            return
        if loop.steps >= self._next_samples.get(id(loop), 0):
            self._next_samples[id(loop)] = 0 if loop.steps < _SAMPLED_STEPS else _SAMPLING_FACTOR * loop.steps
            remember(self.seen.usual_variables, tensor_variables(_live_stack()))
        if loop.steps <= FIRST_STEPS:
            self.models.note_host_bytes()

    # Looks at who holds the memory

    def _look_if_due(self, loop: Loop) -> None:
        first_look, factor = _LOOKS_WHILE_DECODING if self._inputs.is_decoding else _LOOKS
        has_grown = loop.steps >= self._next_looks.get(id(loop), first_look) and has_risen(loop.resting.points)
        self._latest_history = None
        if self.tracker.all_steps == FIRST_STEPS or has_grown:
            self._next_looks[id(loop)] = factor * loop.steps if has_grown else first_look
            history = self._history()
            self._look(self._inspect(history, _live_stack()))
            if self.tracker.declared_model is not None:  # whose trial most often ends right here
                self._latest_history = history
        elif any(self._is_leaving_ring(capture) for capture in self.peak_captures):
            self._capture_peaks(self._inspect(self._history(), _live_stack()))
        if self._clock > self._max_events // 8:  # so the job may outrun the ring, and a history is too large to keep
            self.peak_trace()

    def _is_leaving_ring(self, capture: PeakCapture) -> bool:
        """Whether a peak must be captured now, before the ring overwrites it.

        The clock counts allocations, which make three events each. So an eighth leaves most of the ring in hand.
        """
        return not capture.is_captured and self._clock - capture.clock > self._max_events // 8

    def finish(self, error: BaseException | None, was_caught: bool = False) -> History:
        """Take a last look: from where the error was raised, if there was one."""
        seen = self.seen
        earlier_cycle = seen.cycle
        has_run_out = isinstance(error, torch.cuda.OutOfMemoryError)
        with collector_paused():
            self.tracker.read_peaks()
            seen.forget_failure()  # that of a block that was watched earlier
            if has_run_out:
                self.tracker.find_optimizers()
            if not self.tracker.all_steps and not seen.caught:  # else it is known; by now Lightning has moved it all
                self.models.note_host_bytes()
            latest = self._latest_history
            is_current = latest and not error and latest.clock_at(latest.ledger.end) == self._clock
            history = latest if latest and is_current else self._history()
            with self._carefully():
                self._needless.review()
                if error and has_run_out and history.ledger.failures():
                    self._look_at_failure(history, error, was_caught)
                    self._collector.measure_garbage()
                elif history is not latest:
                    stack = [entry.tb_frame for entry in entries_of(error)] + _live_stack()
                    self._look(self._inspect(history, stack), is_last=True)
            if not error or isinstance(error, SystemExit):
                seen.cycle = earlier_cycle  # once a script has ended, its whole trainer may be garbage
        return history

    def _history(self) -> History:
        self.models.label_state()
        return History(self.recorder)

    def _inspect(self, history: History, stack: list[types.FrameType]) -> Inspection:
        reach = references.reach(stack, self.variables)
        return Inspection(history, self.meter, reach, self.models.disused_tensors(), has_failed=False)

    def _capture_peaks(self, look: Inspection, always: bool = False) -> None:
        earlier_parts = self.peak_captures[0].parts
        for capture in self.peak_captures:
            capture.capture(look.history, functools.partial(holders_at, look), always)
        is_new_peak = self.peak_captures[0].parts is not earlier_parts
        if self._keeps_peak_trace and is_new_peak and not always:
            self._make_peak_trace = functools.partial(trace_of, look.history, UNLIMITED_BYTES, self.models.calls())

    def _look(self, look: Inspection, is_last: bool = False, captures_peaks: bool = True) -> None:
        """Add to the observations what one inspection shows. The first also ends the logging of operations."""
        seen = self.seen
        steps = self.tracker.all_steps
        is_first = self.meter.is_logging_operations
        if is_first and steps:
            self.recorder.setup_blocks = look.from_setup()
        if captures_peaks:
            self._capture_peaks(look, always=is_last)
        seen.holdings = [*seen.holdings[-_MAX_LOOKS:], look.holdings(self.recorder.setup_blocks or set())]
        if look.cycle and (not seen.cycle or look.cycle.bytes > seen.cycle.bytes):
            seen.cycle = look.cycle
        self._needless.name_holders(look.reach)
        if is_first:
            seen.broadcast = accidental_broadcast(look.history)
            self.meter.stop_logging_operations()
        if self._idle and self._idle.is_running and (is_first or is_last):
            if is_first:
                self._idle.choose(look, has_run=steps >= FIRST_STEPS)
            seen.idle = self._idle.review(self.peak_captures[0].bytes, steps, may_be_gone=not is_first)

    # Running out

    def _look_at_failure(self, history: History, error: BaseException, was_caught: bool) -> None:
        seen = self.seen
        entries = entries_of(error)
        moment = history.ledger.failures()[-1]
        stack = [entry.tb_frame for entry in entries] + _live_stack()
        if self._last_caught and not was_caught:  # every error counts as caught until it ends the job
            self._last_caught.count -= 1
            self._last_caught = None
        seen.differences = differences(seen.usual_variables, tensor_variables(stack))
        if self.refusals and not (self.refusals.last and self.refusals.last.node):
            values = [value for entry in entries for value in locals_of(entry.tb_frame).values()]
            self._needless.examine(_shallow_tensors(values), is_whole=False)
        reach = references.reach(stack, self.variables, variables_to_be_replaced(entries))
        look = Inspection(history, self.meter, reach, self.models.disused_tensors(), has_failed=True)
        self._look(look, is_last=True, captures_peaks=False)
        optimized = set(optimized_weights(self.tracker.optimizers))
        seen.spare_models = spare_models(look, moment, optimized, self.models, entries)
        seen.stale_result = look.stale_result()
        seen.garbage_place = look.garbage_place()
        seen.garbage_origins = look.garbage_origins()
        seen.settings = named_numbers(stack, reach.files)
        names = {id(model): str(link) for model, link in reach.modules}
        for site in seen.forward_sites.values():
            site.model_name = names.get(site.model_id)
        is_trained = optimized or self.tracker.backwards or self.tracker.declared_model is not None
        seen.never_trains = not (is_trained or source.asks_for_gradients(reach.files))
        self.holders_at_failure = holders_at(look, moment)

    def _on_refusal(self, refusal: Refusal, stack: list[types.FrameType]) -> None:
        """Count an out-of-memory error under its line as it is raised, since the script may catch it."""
        if self._is_busy:
            return
        with self._carefully():
            seen = self.seen
            place = location(frames.telling_frame(refusal.stack))
            if refusal.node:
                self.tracker.passes.excuse()
            if self.recorder.stack_sampling:
                self.recorder.stack_sampling.on_failure(() if refusal.node else refusal.stack)
            if place not in seen.caught:
                self.models.note_host_bytes()
                changed = differences(seen.usual_variables, tensor_variables(stack))
                function = library_function(refusal.stack)
                seen.caught[place] = CaughtError(seen.steps + 1, refusal.bytes, function, changed)
            self._last_caught = seen.caught[place]
            self._last_caught.count += 1
            self._last_caught.last_step = seen.steps + 1

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """Guard our own work, which must neither set off the collector nor, if it fails, end the user's job."""
        self._is_busy = self._collector.is_paused = True
        try:
            with collector_paused(), without_overrides():
                yield
        except Exception as error:
            self.meter.stop_logging_operations()
            summary = debug.fault_summary(error)
            self.problems = [f"Part of the diagnosis failed, so a fault may have been missed: {summary}"]
        finally:
            self._is_busy = self._collector.is_paused = False


def _shallow_tensors(values: list[Any]) -> list[torch.Tensor]:
    """The tensors among these values, with those at the start of each list or tuple."""
    return tensors_in([list(value[:_MAX_LIST_ITEMS]) if type(value) in (list, tuple) else value for value in values])


def _live_stack() -> list[types.FrameType]:
    """The running frames, innermost first.

    Our own are left out: a variable of one that held this list would make a cycle of the script's frames too.
    """
    stack = traceback.walk_stack(sys._getframe())
    return [frame for frame, _ in stack if not frames.is_ours(frame.f_code.co_filename)]

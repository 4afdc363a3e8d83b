"""Watches the process that it is in, at a bounded cost, and makes the record at the end.

The allocator's history is a ring. A snapshot of it is costly, so one is taken only when the highest peak is about to
leave the ring, when memory has grown (at doubling intervals), and at the end.
"""

import contextlib
import functools
import gc
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomdoc.compat import cuda, patches
from oomdoc.compat.dispatch import without_overrides
from oomdoc.compat.intercept import tensors_in
from oomdoc.engines.meter import Meter
from oomdoc.record.schema import Holder
from oomdoc.system import debug, frames
from oomdoc.system.frames import location
from oomdoc.system.units import MIB
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.attribution.request import library_function
from oomdoc.watcher.differences import differences, remember
from oomdoc.watcher.failed_request import entries_of
from oomdoc.watcher.holders import references, source
from oomdoc.watcher.holders.copies import spare_models
from oomdoc.watcher.holders.idle import IdleWatch
from oomdoc.watcher.holders.inspection import Inspection, accidental_broadcast, variables_to_be_replaced
from oomdoc.watcher.holders.needless import NeedlessWatch
from oomdoc.watcher.holders.owners import holders_at
from oomdoc.watcher.holders.variables import tensor_variables
from oomdoc.watcher.observations import CaughtError, Loop, Observations
from oomdoc.watcher.peak import PeakCapture
from oomdoc.watcher.refusals import Refusal, RefusalLog
from oomdoc.watcher.stack_sampling import StackSampling
from oomdoc.watcher.steps.growth import MIN_GROWTH_BYTES
from oomdoc.watcher.steps.models import ModelList, live_modules, outermost
from oomdoc.watcher.steps.passes import MAX_SITES
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import optimized_weights

MAX_EVENTS = 150_000  # an allocation makes three
FIRST_STEPS = 3  # in which every operation is logged
_SAMPLED_STEPS = 16  # of each loop, after which its variables are read ever more seldom
_MAX_CYCLE_SEARCHES = 3
_MAX_LOOKS = 40


class Watcher:
    def __init__(
        self, meter: Meter, on_step: Callable[[int], None] | None = None, stack_sampling: StackSampling | None = None
    ) -> None:
        self.meter, self.seen = meter, Observations()
        self.problems: list[str] = []
        self.arguments = tuple(sys.argv[1:])
        self.peak_captures = [PeakCapture()]  # the whole run's, and then that of each block that is watched inside it
        self.holders_at_failure: tuple[Holder, ...] = ()
        self._on_step = on_step
        self._clock = self._before_collection_bytes = self._cycle_searches = 0
        self._next_looks: dict[int, int] = {}  # by loop: the step from which growth is worth another look
        self._next_samples: dict[int, float] = {}
        self._idle: IdleWatch | None = None
        self._last_caught: CaughtError | None = None
        self._is_busy = False
        self.recorder = Recorder(meter, MAX_EVENTS, stack_sampling)
        self._steps = StepTracker(self, self.recorder, self.seen)
        self._needless = NeedlessWatch(self._steps, meter.addresses_of, self.seen)
        self.recorder.markers.call_root = self._steps.call_model
        self.refusals = RefusalLog(self._on_refusal)
        self._patch = patches.RESET_PEAKS.wrap(self._reset_peaks_for_script)
        gc.callbacks.append(self._on_collection)

    def stop(self) -> None:
        gc.callbacks.remove(self._on_collection)
        self._patch.close()
        self.refusals.stop()
        self._steps.stop()
        self._needless.stop()
        if self._idle:
            self._idle.stop()
        self.recorder.stop()

    @property
    def model_list(self) -> ModelList:
        return self._steps.model_list

    def start_peak_capture(self) -> PeakCapture:
        """A peak that counts from now. Take it out of `peak_captures` when it has served."""
        self.read_peaks()
        self.meter.take_peak_bytes()
        self.peak_captures.append(PeakCapture(first_clock=self._clock))
        return self.peak_captures[-1]

    def on_first_call(self, device: torch.device) -> None:
        self.meter.move_to(device.index or 0)
        self._idle = IdleWatch(self.meter.addresses_of)
        if self.recorder.stack_sampling and (real := self.meter.describe()):
            self.recorder.stack_sampling.start(self.meter, MAX_EVENTS, real.card.usable_bytes)

    def before_backward(self, losses: list[torch.Tensor], allocated_bytes: int) -> None:
        if self._needless.is_due(allocated_bytes):
            with self._carefully():
                self._needless.before_backward(losses, allocated_bytes)

    def after_backward(self) -> None:
        if self._needless.is_following:
            with self._carefully():
                self._needless.after_backward()

    def on_step(self, loop: Loop, resting_bytes: int) -> None:
        with self._carefully():
            ticks, peak_capture = self._steps.ticks, self.peak_captures[-1]
            self.seen.earlier_peak_bytes = peak_capture.bytes
            is_leaving = any(not x.is_captured and self._clock - x.clock > MAX_EVENTS // 8 for x in self.peak_captures)
            # A generation's cache always grows, so there growth says little.
            first_look, look_factor = (64, 8) if self._steps.is_decoding else (4, 2)
            is_due = loop.steps >= self._next_looks.get(id(loop), first_look)
            has_grown = is_due and resting_bytes - loop.resting.points[1].low_bytes >= MIN_GROWTH_BYTES
            if loop.steps >= self._next_samples.get(id(loop), 0) and len(self.seen.loops) < MAX_SITES:
                self._next_samples[id(loop)] = 0 if loop.steps < _SAMPLED_STEPS else 1.5 * loop.steps
                remember(self.seen.usual_variables, tensor_variables(_live_stack()))
            if loop.steps <= FIRST_STEPS and len(self.seen.loops) < MAX_SITES:
                self._note_host_bytes()
            if ticks == 1 and self._idle:
                self._idle.end_first_step()
            if ticks == FIRST_STEPS or has_grown:
                self._next_looks[id(loop)] = max(first_look, look_factor * loop.steps)
                self._look(self._inspect(self.history(), _live_stack()))
            elif is_leaving:
                self._capture_peaks(self._inspect(self.history(), _live_stack()))
            if self._idle and ticks > FIRST_STEPS and self._idle.is_running:
                self.seen.idle = self._idle.review(self.peak_captures[0].bytes, ticks)
            if self.recorder.stack_sampling:
                self.recorder.stack_sampling.on_step(self._clock, resting_bytes, peak_capture.bytes)
        if self._on_step:
            self._on_step(self.seen.steps)

    def finish(self, error: BaseException | None) -> History:
        """A last look, from where the error was raised if there was one."""
        seen, cycle, has_failed = self.seen, self.seen.cycle, isinstance(error, torch.cuda.OutOfMemoryError)
        with _collector_paused():
            self.read_peaks()
            seen.forget_failure()  # that of a block that was watched earlier
            if has_failed:
                self._steps.find_optimizers()
            if not self._steps.ticks and not seen.caught:  # else it is known; by now Lightning has moved it all
                self._note_host_bytes()
            history = self.history()
            with self._carefully():
                self._needless.review()
                if error and has_failed and history.ledger.failures():
                    self._look_at_failure(history, error)
                    self._collect_garbage()
                else:
                    stack = [entry.tb_frame for entry in entries_of(error)] + _live_stack()
                    self._look(self._inspect(history, stack), is_last=True)
            if not error or isinstance(error, SystemExit):
                seen.cycle = cycle  # once a script has ended, its whole trainer may be garbage
        return history

    def history(self) -> History:
        models = self._steps.outermost_models()
        if not models and not self.recorder.names:  # it never got as far as calling one
            models = outermost(live_modules())
        self.recorder.label_state(models, list(self._steps.optimizers))
        return History(self.recorder)

    def read_peaks(self) -> int:
        """The allocated peak if it is a new highest one, else 0."""
        stats = self.meter.stats()
        self._clock, step = stats["allocation"]["all"]["allocated"], self._steps.current_step
        allocated_bytes, reserved_bytes = (
            stats["allocated_bytes"]["all"]["peak"],
            stats["reserved_bytes"]["all"]["peak"],
        )
        are_higher = [
            peak_capture.note(allocated_bytes, reserved_bytes, self._clock, step) for peak_capture in self.peak_captures
        ]
        if self.recorder.stack_sampling:
            self.recorder.stack_sampling.on_peak(allocated_bytes)
        return allocated_bytes if any(are_higher) else 0

    def _reset_peaks_for_script(self, reset: Callable[[int], None], device: int) -> None:
        self.read_peaks()
        reset(device)

    def _note_host_bytes(self) -> None:
        self.recorder.note_host_bytes(self._steps.outermost_models(), list(self._steps.optimizers))

    def _inspect(self, history: History, stack: list[types.FrameType]) -> Inspection:
        return Inspection(history, self.meter, references.reach(stack), self._steps.disused_tensors(), has_failed=False)

    def _capture_peaks(self, look: Inspection, always: bool = False) -> None:
        for peak_capture in self.peak_captures:
            peak_capture.capture(look.history, functools.partial(holders_at, look), always)

    def _look(self, look: Inspection, is_last: bool = False, captures: bool = True) -> None:
        seen, ticks, is_first = self.seen, self._steps.ticks, self.meter.is_logging_operations
        if is_first and ticks:
            self.recorder.setup_blocks = look.from_setup()
        if captures:
            self._capture_peaks(look, always=is_last)
        seen.holdings = [*seen.holdings[-_MAX_LOOKS:], look.holdings(self.recorder.setup_blocks or set())]
        if (cycle := look.cycle) and (not seen.cycle or cycle.bytes > seen.cycle.bytes):
            seen.cycle = cycle
        self._needless.name_holders(look.reach)
        if is_first:
            seen.broadcast = accidental_broadcast(look.history)
            self.meter.stop_logging_operations()
        if self._idle and self._idle.is_running and (is_first or is_last):
            if is_first:
                self._idle.suspect(look, has_run=ticks >= FIRST_STEPS)
            seen.idle = self._idle.review(self.peak_captures[0].bytes, ticks, may_be_gone=not is_first)

    def _look_at_failure(self, history: History, error: BaseException) -> None:
        seen, entries, moment = self.seen, entries_of(error), history.ledger.failures()[-1]
        stack, disused = [entry.tb_frame for entry in entries] + _live_stack(), self._steps.disused_tensors()
        if self._last_caught:  # it was not caught after all
            self._last_caught.count -= 1
            self._last_caught = None
        seen.differences = differences(seen.usual_variables, tensor_variables(stack))
        if not (self.refusals.last and self.refusals.last.node):
            values = [value for entry in entries for value in references.locals_of(entry.tb_frame).values()]
            self._needless.examine(_shallow_tensors(values), is_whole=False)
        reach = references.reach(stack, variables_to_be_replaced(entries))
        look = Inspection(history, self.meter, reach, disused, has_failed=True)
        self._look(look, is_last=True, captures=False)
        optimized = set(optimized_weights(self._steps.optimizers))
        seen.spare_models = spare_models(look, moment, optimized, self._steps.last_call_clocks(), entries)
        seen.stale_result, seen.garbage_place = look.stale_result(), look.garbage_place()
        seen.never_trains = not (optimized or self._steps.has_trained or source.asks_for_gradients(reach.files))
        self.holders_at_failure = holders_at(look, moment)

    def _collect_garbage(self) -> None:
        """Once the job has failed, nothing is lost by seeing what the collector frees."""
        before_bytes = self.meter.allocated_bytes()
        gc.collect()
        gc.collect()  # a model with its optimizer may take two passes
        self.seen.collectable_bytes = before_bytes - self.meter.allocated_bytes()

    def _on_refusal(self, refusal: Refusal, stack: list[types.FrameType]) -> None:
        if self._is_busy:
            return
        with self._carefully():
            seen, place = self.seen, location(frames.telling_frame(refusal.stack))
            if refusal.node:
                self._steps.passes.excuse()
            if self.recorder.stack_sampling:
                self.recorder.stack_sampling.on_failure(() if refusal.node else refusal.stack)
            if place not in seen.caught:
                self._note_host_bytes()
                changed = differences(seen.usual_variables, tensor_variables(stack))
                seen.caught[place] = CaughtError(
                    seen.steps + 1, refusal.bytes, library_function(refusal.stack), changed
                )
            self._last_caught = seen.caught[place]
            self._last_caught.count += 1
            self._last_caught.last_step = seen.steps + 1

    def _on_collection(self, phase: str, _: Any) -> None:
        if self._is_busy or not self._steps.ticks or cuda.is_in_bad_fork():
            return
        seen = self.seen
        if phase == "stop":
            if (freed_bytes := self._before_collection_bytes - self.meter.allocated_bytes()) >= MIB:
                seen.collections += 1
                seen.most_collected_bytes = max(seen.most_collected_bytes, freed_bytes)
            self._before_collection_bytes = 0
            return
        if seen.collections > self._cycle_searches and not seen.cycle and self._cycle_searches < _MAX_CYCLE_SEARCHES:
            self._cycle_searches += 1
            self._next_looks.clear()  # look as soon as the garbage is back
        self._before_collection_bytes = self.meter.allocated_bytes()

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        """Our own work must neither set off the collector nor, if it fails, end the user's job."""
        self._is_busy = True
        try:
            with _collector_paused(), without_overrides():
                yield
        except Exception as error:
            self.meter.stop_logging_operations()
            self.problems = [
                f"Part of the diagnosis failed, so a fault may have been missed: {debug.fault_summary(error)}"
            ]
        finally:
            self._is_busy = False


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _shallow_tensors(values: list[Any]) -> list[torch.Tensor]:
    return tensors_in([list(each[:8]) if type(each) in (list, tuple) else each for each in values])


def _live_stack() -> list[types.FrameType]:
    """Without our own frames: a variable of one that held this list would make a cycle of the script's too."""
    stack = traceback.walk_stack(sys._getframe())
    return [frame for frame, _ in stack if not frames.is_ours(frame.f_code.co_filename)]

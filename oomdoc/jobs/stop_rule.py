"""How much of a job one trial runs: until its peak is steady and, for a script, into its second epoch."""

import math
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

import torch

from oomdoc.jobs.figures import TrialFigures
from oomdoc.jobs.plan import StopPoint
from oomdoc.watcher.failures import out_of_memory_in
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.growth import STEPS_TO_PROVE_GROWTH, growth_of, has_risen
from oomdoc.watcher.steps.leaks import Leak, leak_in
from oomdoc.watcher.steps.tracker import StepTracker

# The optimizer's state is made in the first step and used in the second. The third shows that nothing has changed.
STEADY_STEPS = 3
# The most steps that a trial takes to see a short job end, or a holder level off. They cost a second or two.
AFFORDABLE_STEPS = 64
_STEPS_TO_SETTLE = 12  # for a full card's cache, and for a GAN whose generator steps once in five
_STEADY_SHARE = 0.001  # of the peak. A step that adds less has only met the allocator's rounding
_NOTABLE_RISE = 0.05  # of the peak. Later trials go as far as the last step that added this much
_MANY_MICRO_BATCHES = 8  # in a step, which then costs too much to be repeated for a check
# Of CPU time: how long the first run goes on looking for validation, without and with a loader that waits for it.
_EXPLORING_SECONDS = 1.5
_HOPEFUL_SECONDS = 8


class Ending(Protocol):
    """The trial, as its stopping rule sees it."""

    def end(self, caught_error: Exception | None = None) -> NoReturn: ...
    def ask_to_be_watched(self) -> NoReturn: ...


class StopRule(StepListener):
    """Ends a trial from inside its job, once the job has shown all that it is going to.

    The trial makes one, and adds it last to the tracker's listeners. With a `StopPoint` it goes as far as that says.
    Without one it explores, and `stop_point` then gives one for the later trials. A script's loaders report the
    ends of its epochs and of its validation: see jobs/command/passes.py.
    """

    def __init__(
        self, tracker: StepTracker, figures: TrialFigures, goal: StopPoint | None, is_watched: bool, trial: Ending
    ) -> None:
        self.tracker = tracker
        self.figures = figures
        self.validated_after: int | None = None  # a count of training steps
        self.epoch_ended_after: int | None = None
        self.is_in_epoch: Callable[[], bool] = lambda: False
        self.has_unused_loader: Callable[[], bool] = lambda: False
        self.has_ended = False  # the trial, as opposed to the job's own end or a failure
        self._goal = goal
        self._is_watched = is_watched
        self._trial = trial
        self._caught_error: Exception | None = None
        self._last_rise_step = 0
        self._first_step_seconds = 0.0
        self._deadline_seconds = 0.0

    @property
    def steps(self) -> int:
        """Those of training, except in a model's loop, which may only evaluate."""
        return self.tracker.all_steps if self._is_endless else self.tracker.seen.training_steps

    @property
    def is_unsettled(self) -> bool:
        """Whether the next step might yet take more than the last."""
        if self.figures.is_churning and self.steps < _STEPS_TO_SETTLE:
            return True
        return STEADY_STEPS <= self.steps < STEPS_TO_PROVE_GROWTH and self.has_peak_risen

    @property
    def has_peak_risen(self) -> bool:
        return self.figures.peak_rise_bytes > _STEADY_SHARE * self.figures.allocated_bytes

    @property
    def _is_endless(self) -> bool:
        return bool(self._goal and self._goal.is_endless)

    def stop_point(self, has_finished: bool, ends_in_error: bool) -> StopPoint:
        """How far later trials must go, from what this one found by exploring."""
        return StopPoint(
            trains=self.steps > 0,
            reaches_validation=self.validated_after is not None,
            least_steps=self._last_rise_step,
            runs_to_end=has_finished and self.steps <= AFFORDABLE_STEPS,
            ends_in_error=ends_in_error,
        )

    def have_all_stepped(self) -> bool:
        """Whether each optimizer has made its state, and a whole step has run beside that."""
        tracker = self.tracker
        has_second_step = tracker.optimizer_steps >= 2 or not tracker.optimizers
        have_all = has_second_step and all(optimizer in tracker.stepped_optimizers for optimizer in tracker.optimizers)
        return have_all or self.steps >= _STEPS_TO_SETTLE

    def note_validation(self) -> None:
        if self.validated_after is None:
            self.validated_after = self.steps

    def end_if_ran_out(self) -> None:
        """A script that catches running out, and skips the batch, does not fit."""
        if self._caught_error:
            self._trial.end(self._caught_error)

    # Growth

    def must_follow_growth(self, loop: Loop, after_step: int = 0) -> bool:
        """Whether more of this loop's steps are needed, to learn if its memory grows for good."""
        points = loop.resting.after(after_step).points
        if len(points) < STEPS_TO_PROVE_GROWTH:
            return has_risen(points)
        if self._goal and not self._is_watched and growth_of(points):
            self._trial.ask_to_be_watched()
        leak = self.leak_in(loop, after_step)
        return bool(leak and leak.may_level_off and len(points) < AFFORDABLE_STEPS)

    def leak_in(self, loop: Loop, after_step: int = 0) -> Leak | None:
        """Only a watched trial finds any, since a leak has a holder."""
        growth = growth_of(loop.resting.after(after_step).points)
        return leak_in(self.tracker.seen, loop, growth) if growth else None

    # The tracker's events

    def on_error(self, error: Exception) -> None:
        if out_of_memory_in(error):
            self._caught_error = error

    def on_call(self, call: ModelCall) -> None:
        self.end_if_ran_out()
        if self.tracker.seen.saw_validation:
            self.note_validation()

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self.end_if_ran_out()

    def on_step(self, loop: Loop) -> None:
        if not loop.is_training and not self._is_endless:
            return
        if not self._goal:
            self._note_rise(loop)
        if not self._has_seen_enough(loop):
            return
        has_known_length = self.epoch_ended_after is not None  # its loader has projected any growth
        leak = None if has_known_length else self.leak_in(loop)
        if leak and leak.holding.is_bounded:  # take the job to be long enough to fill it
            self.figures.project(leak, math.inf)
        self.has_ended = True
        self._trial.end()

    def _note_rise(self, loop: Loop) -> None:
        """Remember how far later trials must go to meet the peak. They follow steady growth for themselves."""
        self._first_step_seconds = self._first_step_seconds or time.process_time()
        is_notable = self.figures.peak_rise_bytes > _NOTABLE_RISE * self.figures.allocated_bytes
        if is_notable and self.validated_after is None:
            growth = growth_of(loop.resting.points)
            self._last_rise_step = 0 if growth and growth.is_at_every_step else self.steps

    def _has_seen_enough(self, loop: Loop) -> bool:
        is_in_first_epoch = self.epoch_ended_after is None
        if is_in_first_epoch and self.is_in_epoch():  # its loader ends it
            return False
        if self.steps < self._least_steps() or not self.have_all_stepped() or self.is_unsettled:
            return False
        if is_in_first_epoch and self.must_follow_growth(loop):
            return False
        if not self._goal:
            return self._has_explored_enough()
        if self._goal.reaches_validation and self.validated_after is None:
            return False
        return not (self._goal.runs_to_end and self._is_watched and self.steps <= AFFORDABLE_STEPS)

    def _least_steps(self) -> int:
        asked_steps = self._goal.least_steps if self._goal else 0
        if self._is_endless:
            return asked_steps
        return max(asked_steps, 2 if self._has_long_steps() else STEADY_STEPS + 1)  # one is of the next epoch

    def _has_long_steps(self) -> bool:
        return self.tracker.backwards > _MANY_MICRO_BATCHES * max(1, self.steps)

    def _has_explored_enough(self) -> bool:
        """It looks for validation for at least as long again as its steps have taken, within bounds."""
        now_seconds = time.process_time()
        if not self._deadline_seconds:
            least_seconds = _HOPEFUL_SECONDS if self.has_unused_loader() else _EXPLORING_SECONDS
            spent_seconds = min(now_seconds - self._first_step_seconds, _HOPEFUL_SECONDS)
            self._deadline_seconds = now_seconds + max(least_seconds, spent_seconds)
        return self.validated_after is not None or self._has_long_steps() or now_seconds > self._deadline_seconds

"""How far a job has got, with the rounds that were left out, and when its peak came."""

import time
from collections.abc import Collection, Hashable
from typing import NamedTuple

from oomdoc.compat.intercept import tensors_in
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.record.schema import Moment
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker

_NOTABLY_HIGHER = 1.02  # a judgement: a peak, or memory at rest, that rises by less is no news

Stack = tuple[tuple[int, str, int], ...]  # the origin, file and line of each frame, innermost first


class Pace(NamedTuple):
    """What one round of a loop gets done."""

    steps: int  # of training
    backwards: int
    epochs: int
    items: frozenset[tuple[Hashable, int]]  # by the name of each pass that was open throughout, and gave any


class Reading(NamedTuple):
    """The counts at the start of a round."""

    steps: int
    backwards: int
    epochs: int
    backwards_in_step: int
    calls: int  # of models
    positions: dict[Pass, int]
    loop_steps: dict[int, int]  # by the id of each `Loop`
    seconds: float


class Progress(StepListener):
    """Counts a job's steps and epochs as the whole job would.

    The shortener makes one, and `ScriptRun` has it listen before the shortener. `Rounds` takes a `reading` as each
    round starts, and a `Jump` calls `add` for those that it leaves out.
    """

    def __init__(self, tracker: StepTracker) -> None:
        self.tracker = tracker
        self.epochs = 0  # that have begun
        self.left_out_steps = 0
        self.left_out_epochs = 0
        self.peak_at: Moment | None = None
        self.changes = 0  # how often the peak, or the memory between training steps, has notably risen
        self.resting_changes = 0  # the latter alone
        self.input_elements: list[int] = []  # of each call of a model
        self.left_out_backwards = 0
        self._peak_bytes = 0
        self._resting_bytes = 0
        self._call_stack: Stack = ()
        self._training_stack: Stack = ()

    @property
    def steps(self) -> int:
        return self.tracker.seen.training_steps

    @property
    def steps_run(self) -> int:
        return self.steps - self.left_out_steps

    @property
    def backwards(self) -> int:
        return self.tracker.backwards + self.left_out_backwards

    def reading(self, open_passes: Collection[Pass]) -> Reading:
        return Reading(
            self.steps,
            self.backwards,
            self.epochs,
            self.tracker.backwards_in_step,
            self.tracker.model_calls,
            {one_pass: one_pass.position for one_pass in list(open_passes)},
            {id(loop): loop.all_steps for loop in list(self.tracker.seen.loops.values())},
            time.monotonic(),
        )

    def pace_since(self, start: Reading) -> tuple[Pace, dict[Pass, int]]:
        """What has been done since, and how many items each pass has given that was open all along."""
        given = {one: one.position - position for one, position in start.positions.items() if one.is_open}
        given = {one: count for one, count in given.items() if count}
        items = frozenset((one.name, count) for one, count in given.items())
        return Pace(
            self.steps - start.steps, self.backwards - start.backwards, self.epochs - start.epochs, items
        ), given

    def add(self, rounds: int, pace: Pace, start: Reading, is_growing: bool) -> None:
        """Count the round that began at `start` this many times more."""
        seen = self.tracker.seen
        seen.training_steps += rounds * pace.steps
        seen.steps = seen.training_steps or seen.steps
        self.left_out_steps += rounds * pace.steps
        self.left_out_backwards += rounds * pace.backwards
        self.epochs += rounds * pace.epochs
        self.left_out_epochs += rounds * pace.epochs
        for loop in seen.loops.values():
            steps = rounds * (loop.all_steps - start.loop_steps.get(id(loop), 0))
            if is_growing:
                loop.projected_steps += steps
            else:
                loop.steps += steps

    def moment(self, stack: Stack | None = None) -> Moment:
        """Now. Its line is the outermost of the user's that training did not run under."""
        own = [frame for frame in reversed(stack or self._call_stack) if frame[0] == frames.USER]
        apart = [frame for frame in own if frame not in self._training_stack] if self._training_stack else []
        file, line = Place(frames.shown_path(apart[0][1]), apart[0][2]) if apart else Place()
        return Moment(self.epochs, self.steps, self.tracker.seen.is_validating, file, line)

    def on_call(self, call: ModelCall) -> None:
        self._call_stack = call.stack
        self.input_elements.append(sum(tensor.numel() for tensor in tensors_in([*call.args, *call.kwargs.values()])))

    def on_step(self, loop: Loop) -> None:
        if not loop.is_training:
            return
        self._training_stack = self._call_stack
        resting_bytes = self.tracker.seen.last_resting_bytes
        if resting_bytes > _NOTABLY_HIGHER * self._resting_bytes:
            self._resting_bytes = resting_bytes
            self.resting_changes += 1
            self.changes += 1

    def on_peaks(self, allocated_bytes: int, reserved_bytes: int, clock: int) -> None:
        if allocated_bytes > _NOTABLY_HIGHER * self._peak_bytes:
            self._peak_bytes = allocated_bytes
            self.peak_at = self.moment()
            self.changes += 1

"""Each time that a script goes through a loader: whether it trains or evaluates, and when it has shown enough."""

import time
from dataclasses import dataclass

from oomdoc.jobs.command.plan import Scan
from oomdoc.jobs.stop_rule import STEADY_STEPS, StopRule
from oomdoc.system.frames import Place
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import StepListener
from oomdoc.watcher.steps.growth import STEPS_TO_PROVE_GROWTH

_MAX_BATCHES_A_STEP = 1024  # as --accumulate allows
# For a pass that no model takes part in, such as one for the data's mean. A judgement: a small data set is read whole.
_IDLE_PASS_SECONDS = 2
_MAX_PASSES = 100  # that are remembered, a judgement. `next(iter(loader))` makes one at every step
_PREFETCHED_BATCHES = 2  # a loop may fetch from a second loader, or a batch ahead, before its first step


@dataclass(eq=False)
class Loader:
    """What is known of one of the script's loaders. `Loaders` makes it and fills it in."""

    place: Place | None
    batch: int | None
    dataset_id: int
    samples: int | None
    is_used: bool = False
    scan: Scan | None = None


class Passes(StepListener):
    """Keeps a script's passes, and tells each of them about the steps that it fed.

    `ScriptRun` makes one and adds it to the tracker's listeners. `Loaders` calls `open` whenever the script starts to
    iterate, and `coverage_of` reads `all` when the trial ends.
    """

    def __init__(self, stop_rule: StopRule) -> None:
        self.stop_rule = stop_rule
        self.all: list[Pass] = []
        self.latest: Pass | None = None  # that gave a batch
        stop_rule.is_in_epoch = self._is_in_epoch

    def open(self, loader: Loader, length: int | None) -> "Pass":
        self.all = [earlier for earlier in self.all if earlier.batches > 1 or earlier is self.latest][-_MAX_PASSES:]
        self.all.append(Pass(self, loader, length))
        return self.all[-1]

    def on_step(self, loop: Loop) -> None:
        for one_pass in self.all:
            if not one_pass.is_open or not one_pass.batches:
                continue
            if loop.is_training:
                if one_pass.trains or one_pass is self.latest or one_pass.batches <= _PREFETCHED_BATCHES:
                    one_pass.count_step(loop)
            elif one_pass is self.latest and not one_pass.trains:
                one_pass.count_step(loop)

    def _is_in_epoch(self) -> bool:
        return any(one_pass.is_open and one_pass.trains and one_pass.batches > 1 for one_pass in self.all)


class Pass:
    """One time through a loader. It decides when the pass has shown enough, and tells the stop rule when it ends.

    `Passes.open` makes it, and `Passes` calls `count_step`. Its iterator asks `wants_more` before each batch, and calls
    `close` if the loader runs dry or the script's loop breaks off.
    """

    def __init__(self, passes: Passes, loader: Loader, length: int | None) -> None:
        self.loader = loader
        self.length = length
        self.batches = 0
        self.is_open = True
        self.is_cut = False
        self.trains = False
        self.projected_bytes = 0  # what a leak would add in the batches that were cut
        self._passes = passes
        self._rule = passes.stop_rule
        self._tracker = passes.stop_rule.tracker
        self._follows_training = self._rule.steps > 0
        self._steps = 0  # of training or, if it does not train, of evaluation
        self._loop: Loop | None = None  # of its latest step
        self._steps_before: dict[int, int] = {}  # by a loop's id: how many it had taken before this pass
        self._evaluated_batches = 0
        self._model_calls = self._tracker.model_calls  # as of the latest batch
        self._backwards_at_start = self._tracker.backwards
        self._started_seconds = time.monotonic()
        self._start_bytes = self._allocated_bytes()

    @property
    def evaluates(self) -> bool:
        return not self.trains and (self._evaluated_batches > 0 or self._tracker.model_calls > self._model_calls)

    def wants_more(self) -> bool:
        self._rule.end_if_ran_out()
        if not self.is_open:
            return False
        if self._tracker.backwards > self._backwards_at_start:
            self._start_training()
        elif self._tracker.model_calls > self._model_calls:
            self._model_calls = self._tracker.model_calls
            self._evaluated_batches += 1
        if self.batches != self.length and self._has_enough():
            self.close(is_cut=True)
            return False
        self.batches += 1
        self._passes.latest = self
        return True

    def count_step(self, loop: Loop) -> None:
        if loop.is_training:
            self._start_training()
        self._steps += 1
        self._loop = loop
        self._steps_before.setdefault(id(loop), loop.steps - 1)

    def close(self, is_cut: bool) -> None:
        self.is_open = False
        self.is_cut = is_cut
        if is_cut and self.length and self._loop:
            leak = self._rule.leak_in(self._loop, self._steps_before[id(self._loop)])
            # An evaluation step is seen to end only with the next, so one batch has none yet.
            stepped_batches = self.batches if self.trains else self.batches - 1
            steps_a_batch = self._steps / max(1, stepped_batches)
            if leak:
                self.projected_bytes = self._rule.figures.project(leak, (self.length - self.batches) * steps_a_batch)
        if self.trains and self._rule.epoch_ended_after is None:
            self._rule.epoch_ended_after = self._rule.steps
        elif self.evaluates and self._follows_training:
            self._rule.note_validation()

    def _start_training(self) -> None:
        if not self.trains:
            self.trains = True
            self._steps = 0
            self._loop = None

    def _has_enough(self) -> bool:
        if not self.trains and not self._evaluated_batches:
            is_filling = self._allocated_bytes() > self._start_bytes
            is_slow = time.monotonic() - self._started_seconds > _IDLE_PASS_SECONDS
            return self.batches > 1 and is_slow and not is_filling
        if self.trains and self.batches > _MAX_BATCHES_A_STEP * (1 + self._steps):
            return True
        if not self._has_shown_peak():
            return False
        return not (self._loop and self._rule.must_follow_growth(self._loop, self._steps_before[id(self._loop)]))

    def _has_shown_peak(self) -> bool:
        """Whether it has had one ordinary batch, then the largest samples by each part that varies, and is steady."""
        varying_parts = len(self.loader.scan.rankings) if self.loader.scan else 0
        wanted = max(STEADY_STEPS, 1 + varying_parts)
        if self.trains:
            return self._steps >= wanted and self._rule.have_all_stepped() and not self._rule.is_unsettled
        could_show_growth = self._steps >= STEADY_STEPS or self._evaluated_batches >= STEPS_TO_PROVE_GROWTH
        return self._evaluated_batches >= wanted and could_show_growth

    def _allocated_bytes(self) -> int:
        return self._tracker.meter.allocated_bytes() if self._tracker.is_started else 0

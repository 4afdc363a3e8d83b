"""How much of a job a trial runs for real, though it could be left out.

Work is counted in allocations, which are the same on every machine. The clock only stops a job that is slow in other
ways, and does so through `Patience`. All the amounts are judgements, which trade the user's wait against a change that
no counter foretells. For scale, a step of ResNet-50 makes 700 allocations.
"""

import time
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from oomdoc.jobs.shortening.history import LoopHistory
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.route import Patience, Route


class Allowance(NamedTuple):
    allocations: int
    seconds: float


_CHEAP_JOB = Allowance(20_000, 3)  # in which a job is not shortened at all
_EACH_LOOP = Allowance(5_000, 2)
_VARYING_LOOP = Allowance(100_000, 10)  # whose inputs differ in size
_CHANGING_LOOP = Allowance(200_000, 20)  # whose every round takes more than the last, for no reason that can be seen
_EVERY_EPOCH = Allowance(300_000, 40)  # after which epochs that repeat are left out too
_MOST_EPOCHS = 300  # likewise
_WHOLE_TRIAL_ALLOCATIONS = 3_000_000
_TIMEOUT_SHARE = 0.5  # of --timeout, which leaves a watched trial the time to conclude
_SAMPLED_POINTS = 16
_LEAST_JUMP = 500  # rounds, between those points
_IDLE_SECONDS = 2  # so a small data set is read whole
_READING_SECONDS = {True: 10, False: 1}  # for the items of a stream, by whether the route is the whole job


class Effort:
    """Answers whether to go on running for real. `ScriptRun` makes one, and the shortener holds it for all who ask."""

    def __init__(self, route: Route, patience: Patience, timeout_seconds: float, most_seconds: float) -> None:
        self.is_whole = route is Route.WHOLE
        self.patience = patience
        self._most_seconds = min(most_seconds, _TIMEOUT_SHARE * timeout_seconds)
        self._started_seconds = time.monotonic()
        self._first_round_seconds = 0.0
        self._streams: dict[Hashable, str] = {}
        self._idle_passes: dict[Pass, str] = {}
        self._read_items: Counter[str] = Counter()
        self._read_seconds: dict[str, float] = {}

    def runs_on(self, history: LoopHistory, clock: int, rest_allocations: float, is_epoch: bool) -> bool:
        """Whether to run the next round of a loop that repeats. `clock` is the count of allocations so far."""
        if not self.is_whole:
            return False
        self._first_round_seconds = self._first_round_seconds or time.monotonic()
        seconds = time.monotonic() - self._first_round_seconds
        if is_epoch:
            return history.rounds < _MOST_EPOCHS and self._is_within(_EVERY_EPOCH, "every epoch", clock, seconds)
        is_cheap = clock + rest_allocations <= _CHEAP_JOB.allocations
        if is_cheap and self._is_within(_CHEAP_JOB, "cheap job", clock, seconds):
            return True
        if history.sizes_vary:
            return self._is_within(_VARYING_LOOP, f"varying {history.name}", history.allocations, history.seconds)
        return self._is_within(_EACH_LOOP, history.name, history.allocations, history.seconds)

    def runs_tokens(self, allocations: int, seconds: float) -> bool:
        """Whether to generate the next token, when those so far have taken this much."""
        return self.is_whole and self._is_within(_CHEAP_JOB, "tokens", allocations, seconds)

    def longest_jump(self, all_rounds: float) -> float:
        """In a loop's first pass, which is sampled along its length, since a schedule may be looked up by the step."""
        return max(_LEAST_JUMP, all_rounds // _SAMPLED_POINTS) if self.is_whole else all_rounds

    def follows_change(self, history: LoopHistory) -> bool:
        """Whether to go on with a loop that cannot be shortened without changing its memory."""
        return self._is_within(_CHANGING_LOOP, f"changing {history.name}", history.allocations, history.seconds)

    def waits_for_end(self, history: LoopHistory) -> bool:
        """Whether to go on with a loop whose end is not in sight."""
        allowance = _CHEAP_JOB if self.is_whole else _EACH_LOOP
        return self._is_within(allowance, f"end of {history.name}", history.allocations, history.seconds)

    def has_read_enough(self, stream: Pass, item_seconds: float) -> bool:
        """Count one more item that was only read. Returns whether to read no more of that loop's."""
        task = self._streams.setdefault(stream.name, f"stream {len(self._streams) + 1}")
        self._read_items[task] += 1
        seconds = self._read_seconds[task] = self._read_seconds.get(task, 0) + item_seconds
        return self.patience.has_run_out(task, self._read_items[task], seconds, _READING_SECONDS[self.is_whole])

    def may_read(self, stream: Pass) -> bool:
        return self._streams.get(stream.name) not in self.patience.limits

    def is_idle_too_long(self, loader: Pass, seconds: float) -> bool:
        """Whether to cut a pass that no model takes part in, such as one for the data's mean."""
        task = self._idle_passes.setdefault(loader, f"idle pass {len(self._idle_passes) + 1}")
        return self.patience.has_run_out(task, loader.position, seconds, _IDLE_SECONDS)

    def is_spent(self, clock: int) -> bool:
        """Whether the trial has to end, wherever the job is."""
        seconds = time.monotonic() - self._started_seconds
        allowance = Allowance(_WHOLE_TRIAL_ALLOCATIONS, self._most_seconds)
        return not self._is_within(allowance, "trial", clock, seconds)

    def _is_within(self, allowance: Allowance, task: str, allocations: int, seconds: float) -> bool:
        if allocations >= allowance.allocations:
            return False
        return not self.patience.has_run_out(task, allocations, seconds, allowance.seconds)

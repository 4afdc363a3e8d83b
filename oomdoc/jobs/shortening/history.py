"""What the rounds of one loop have shown so far, over all its passes."""

import statistics
from collections import Counter, deque
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from oomdoc.jobs.shortening.counters import Counters, Path
from oomdoc.jobs.shortening.numbers import Comparison
from oomdoc.jobs.shortening.progress import Pace
from oomdoc.jobs.shortening.schedules import Schedules
from oomdoc.system.frames import Place
from oomdoc.watcher.steps.growth import STEADY_SHARE, STEPS_TO_PROVE_GROWTH

_LEAST_SIZES = 3  # that differ, for inputs to vary. Two may be those of two stages
_MAX_SIZES = 4096  # that are counted. A judgement that bounds the memory
_SIGHTINGS = 2  # of a test's outcome, before it may be left out. The first makes workspaces and caches


class RoundUse(NamedTuple):
    """What a round did with memory."""

    allocations: int
    peak_bytes: int
    resting_bytes: int  # at its end
    input_elements: int  # of its first call of a model
    churn: int  # as the meter counts it
    seconds: float


class LoopHistory:
    """Tells a round that shows something new from one that only repeats.

    The shortener keeps one for each loop, by the way to it. Each `Rounds` of that loop calls `note` as a round ends.
    """

    def __init__(self, number: int, place: Place, cyclic_paths: set[Path]) -> None:
        self.name = f"loop {number}"  # for a trial's limits. It does not change when lines are added to the file
        self.place = place
        self.counters = Counters(cyclic_paths)
        self.pace: Pace | None = None  # that two rounds in a row have had
        self.rounds = 0  # that were run
        self.allocations = 0
        self.seconds = 0.0
        self.length: int | None = None  # of its latest pass that came to its own end
        self.has_whole_pass = False  # from which nothing was left out
        self.is_within_step = False  # its passes end before the optimizer steps, as over micro-batches
        self.is_shortened = False
        self.lasting_outcomes: set[tuple[Hashable, bool]] = set()  # of tests that were found never to flip
        self.schedules: Schedules | None = None
        self.has_unread_items = False  # some were left out whose sizes are not known
        self.novel_rounds = 0  # in a row, that had a higher peak or a larger input than any before
        self.rising_rounds = 0  # in a row, after which more memory was held than ever before
        self._latest_pace: Pace | None = None
        self._rises: deque[int] = deque(maxlen=STEPS_TO_PROVE_GROWTH - 1)
        self._quiet_rounds = 0  # in a row, that neither took nor kept more than usual
        self._most_resting_bytes = 0
        self._most_passing_bytes = 0  # of a round's peak, over what it left behind
        self._most_elements = -1
        self._sizes: Counter[int] = Counter()
        self._sightings: Counter[tuple[Hashable, bool]] = Counter()
        self._harmless: set[tuple[Hashable, bool]] = set()

    @property
    def is_novel(self) -> bool:
        return self.novel_rounds > 0

    @property
    def growth_bytes(self) -> int:
        """What each round adds to the memory at rest, if the latest ones all have."""
        rises = list(self._rises)[-self.rising_rounds :] if self.rising_rounds else []
        return round(statistics.median_low(rises)) if rises else 0

    @property
    def sizes_vary(self) -> bool:
        return len(self._sizes) >= _LEAST_SIZES

    @property
    def may_have_larger_input(self) -> bool:
        """Whether the largest input was met only once, which is the sign that there are larger ones yet."""
        return self.sizes_vary and self._sizes[self._most_elements] == 1

    def note(self, pace: Pace, use: RoundUse, is_last: bool) -> None:
        """The last round of a pass may have a smaller batch, which is no sign that sizes vary."""
        self.rounds += 1
        self.allocations += use.allocations
        self.seconds += use.seconds
        if pace == self._latest_pace:
            self.pace = pace
        self._latest_pace = pace
        passing_bytes = use.peak_bytes - use.resting_bytes
        is_higher = passing_bytes - self._most_passing_bytes > STEADY_SHARE * use.peak_bytes
        is_larger = use.input_elements > self._most_elements
        self.novel_rounds = self.novel_rounds + 1 if is_higher or is_larger else 0
        self._most_elements = max(self._most_elements, use.input_elements)
        self._most_passing_bytes = max(self._most_passing_bytes, passing_bytes)
        if is_larger or use.input_elements in self._sizes or (len(self._sizes) < _MAX_SIZES and not is_last):
            self._sizes[use.input_elements] += 1
        rise_bytes = use.resting_bytes - self._most_resting_bytes
        self.rising_rounds = self.rising_rounds + 1 if rise_bytes > 0 else 0
        if rise_bytes > 0:
            self._rises.append(rise_bytes)
            self._most_resting_bytes = use.resting_bytes

    def expect_resting(self, resting_bytes: int) -> None:
        """Take this level as met: rounds that were left out would have led to it."""
        self._most_resting_bytes = max(self._most_resting_bytes, resting_bytes)

    def forget_resting(self) -> None:
        self._most_resting_bytes = 0
        self.rising_rounds = 0
        self._rises.clear()

    def note_outcomes(self, earlier: Mapping[Hashable, Comparison]) -> None:
        """Take those of the round before the latest. If memory has stayed as it was, they need not be met again.

        They come a round late, since only then is it clear that they did not end the loop.
        """
        has_kept_more = self.rising_rounds == 1 or (self.rising_rounds and self._rises[-1] > 2 * self.growth_bytes)
        self._quiet_rounds = 0 if self.is_novel or has_kept_more else self._quiet_rounds + 1
        if self.is_novel:
            self.forget_outcomes()
        for key, comparison in earlier.items():
            for outcome in comparison.outcomes:
                self._sightings[key, outcome] += 1
                if self._sightings[key, outcome] >= _SIGHTINGS and self._quiet_rounds >= 2:
                    self._harmless.add((key, outcome))

    def forget_outcomes(self) -> None:
        self._harmless.clear()
        self.counters.await_cycles()

    def awaited(self, comparisons: Mapping[Hashable, Comparison]) -> dict[Hashable, Comparison]:
        """Those with an outcome that has to be run."""
        return {key: one for key, one in comparisons.items() if not self._harmless >= {(key, True), (key, False)}}

"""The rounds of one pass: where each ends, and whether the loop may jump from there."""

import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING

from oomdoc.jobs.shortening.counters import Path
from oomdoc.jobs.shortening.history import LoopHistory
from oomdoc.jobs.shortening.jump import Jump
from oomdoc.jobs.shortening.numbers import Comparison, Round
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.progress import Pace, Reading
from oomdoc.watcher.steps.growth import STEPS_TO_PROVE_GROWTH
from oomdoc.watcher.steps.tracker import STEPS_TO_SETTLE

if TYPE_CHECKING:
    from oomdoc.jobs.shortening.shortener import Shortener

# Both are judgements.
_MOST_STAGES = 32  # a list of no more items may hold folds, sizes or settings, and is never shortened
_RISES_BEFORE_SEARCH = 3  # for the list that holds them. The first steps rise too

_pass_ids = itertools.count()


class Rounds:
    """Follows one pass, and leaves out the rounds that would only repeat the latest.

    A round is a training step, a batch of evaluation or, for an outer loop, a whole epoch. To leave some out, every
    pass that feeds the round goes past their items, and every counter and growing list gets what they would have added.
    The shortener makes one as a pass opens, and calls `before_item` for each of its items.
    """

    def __init__(self, this_pass: Pass, shortener: "Shortener") -> None:
        self.history: LoopHistory | None = None  # looked up only once a model has been called
        self.count = 0  # of those that have ended
        self.peak_bytes = 0  # of the round under way, which the shortener keeps up to date
        self.traced: Round | None = None  # the round under way, as its counters know it
        self._pass = this_pass
        self._shortener = shortener
        self._id = next(_pass_ids)
        self._start: Reading | None = None
        self._start_clock = shortener.clock
        self._expected_pace: Pace | None = None  # by which the round under way is traced
        self._backwards_in_step = 0  # at the latest item
        self._churn = 0
        self._churning_rounds = 0
        self._counts: dict[Path, tuple[int, int]] | None = None  # at the round's start
        self._earlier_comparisons: dict[Hashable, Comparison] = {}

    def before_item(self) -> None:
        progress = self._shortener.progress
        start = self._start
        if not start:
            self.history = self.history or self._shortener.known_history(self._pass)
            self._begin()
            return
        if self._pass.is_fed:
            return
        has_stepped = progress.steps > start.steps
        has_backward = progress.backwards > start.backwards
        if not (has_stepped or has_backward or progress.tracker.model_calls > start.calls):
            return
        self.history = self.history or self._shortener.history_of(self._pass)
        # An epoch may end in the middle of a step. Its round then goes on to one that ends at the same point.
        point, last_point = progress.tracker.backwards_in_step, self._backwards_in_step
        self._backwards_in_step = point
        if progress.steps > start.steps + 1 and point not in (start.backwards_in_step, last_point):
            return
        if has_stepped or not has_backward or self.history.is_within_step:  # or else gradients are still accumulating
            self._end(start, self.history)

    def close(self) -> None:
        if self.traced:
            self.traced.end()
        if not self.history:
            return
        self.history.lasting_outcomes.clear()  # the next pass may start its counters anew
        if not self._pass.is_cut:
            self.history.length = self._pass.position
            self.history.has_whole_pass |= not self.history.is_shortened
        progress = self._shortener.progress
        if self._start and not self.history.rounds and progress.backwards > self._start.backwards + 1:
            self.history.is_within_step = progress.steps == self._start.steps

    def start_again(self, resting_bytes: int) -> None:
        """Drop the round under way, since another loop has left out some of this pass's items."""
        if self.history:
            self.history.expect_resting(resting_bytes)
            self.history.is_shortened = True
        if self.traced:
            self.traced.end()
        self._start = self._counts = None

    def _begin(self) -> None:
        shortener, history = self._shortener, self.history
        if self.traced:
            self.traced.end()
        self._start = shortener.progress.reading(shortener.open_passes)
        self._start_clock = shortener.clock
        self.peak_bytes = 0
        if history:
            pace = self._expected_pace = history.pace
            self.traced = Round(history, self._id, ticks=max(1, pace.backwards) if pace else 1)
            if history.counters.is_searched:
                history.counters.trace(self.traced)

    def _end(self, start: Reading, history: LoopHistory) -> None:
        shortener = self._shortener
        was_listening = bool(self.traced and self.traced.is_listening)
        comparisons = self.traced.end() if self.traced else {}
        pace, given = shortener.progress.pace_since(start)
        use = shortener.use_since(start, self._start_clock, self)
        self.count += 1
        history.note(pace, use, is_last=any(one.is_at_end for one in given))
        history.note_outcomes(self._earlier_comparisons)
        self._churning_rounds = self._churning_rounds + 1 if use.churn > self._churn else 0
        self._churn = use.churn
        if pace.backwards:
            shortener.appointments.note(self._earlier_comparisons, comparisons, pace.backwards)
        earlier, self._earlier_comparisons = self._earlier_comparisons, comparisons
        shortener.after_round(self._pass, pace)
        if self._can_be_shortened(pace, given):
            if history.rising_rounds == _RISES_BEFORE_SEARCH and history.rounds > STEPS_TO_PROVE_GROWTH:
                # A list may have begun to grow since they were found.
                history.counters.search_again()
                self._counts = None
            self._counts = history.counters.read(self._counts)
            is_foreseen = was_listening and pace == self._expected_pace and history.counters.is_settled
            awaited = history.awaited(comparisons)
            # What a test has just switched on may first show in the next round.
            has_flipped = any(earlier.get(key, one).latest != one.latest for key, one in awaited.items())
            if is_foreseen and not has_flipped and not self._is_unsettled(history, given):
                Jump(shortener, self._pass, history, start, pace, given, use).take(awaited)
                self._counts = history.counters.read(None)
        self._begin()

    def _can_be_shortened(self, pace: Pace, given: dict[Pass, int]) -> bool:
        if self._pass.is_at_end or self._pass not in given:
            return False
        if self._pass.is_implied and list(given.values()).count(given[self._pass]) > 1:
            return False  # the user's own loop counts the epochs
        for one in given:
            is_stream = one.is_reading and not (one.is_fed or one.is_counting)
            if is_stream and (pace.steps > 1 or (one.length is not None and one.length <= _MOST_STAGES)):
                return False
        return True

    def _is_unsettled(self, history: LoopHistory, given: dict[Pass, int]) -> bool:
        """Whether the next round may take more than the latest, for a reason that soon passes."""
        if any(one.owes_largest for one in given) or 0 < self._churning_rounds < STEPS_TO_SETTLE:
            return True
        is_training = history.pace and history.pace.steps
        return bool(is_training and not self._shortener.progress.tracker.have_all_stepped)

"""The rounds of one pass: where each ends, and how many of the next ones can be left out."""

import itertools
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

from oomdoc.jobs.shortening import lists
from oomdoc.jobs.shortening.counters import Counters, Path, Slot
from oomdoc.jobs.shortening.history import LoopHistory, RoundUse
from oomdoc.jobs.shortening.lists import GrowingList
from oomdoc.jobs.shortening.numbers import Comparison, Round, ticks_without_flip
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.progress import Pace, Reading
from oomdoc.system import debug
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP, STEPS_TO_PROVE_GROWTH
from oomdoc.watcher.steps.tracker import STEPS_TO_SETTLE

if TYPE_CHECKING:
    from oomdoc.jobs.shortening.shortener import Shortener

# All three are judgements.
_MOST_STAGES = 32  # a list of no more items may hold folds, sizes or settings, and is never shortened
_RISES_BEFORE_SEARCH = 3  # for the list that holds them. The first steps rise too
_SLIGHT_SHARE = 0.01  # of the peak. Growth that adds no more in the whole pass is not waited for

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
        history.note_outcomes(comparisons)
        self._churning_rounds = self._churning_rounds + 1 if use.churn > self._churn else 0
        self._churn = use.churn
        if pace.backwards:
            shortener.appointments.note(self._earlier_comparisons, comparisons, pace.backwards)
        self._earlier_comparisons = comparisons
        shortener.after_round(self._pass, pace)
        if self._can_be_shortened(pace, given):
            if history.rising_rounds == _RISES_BEFORE_SEARCH and history.rounds > STEPS_TO_PROVE_GROWTH:
                # A list may have begun to grow since they were found.
                history.counters = Counters(shortener.cyclic_paths)
                self._counts = None
            self._counts = history.counters.read(self._counts)
            is_foreseen = was_listening and pace == self._expected_pace and history.counters.is_settled
            if is_foreseen and not self._is_unsettled(history, given):
                _Skip(shortener, self._pass, history, start, pace, given, use).take(history.awaited(comparisons))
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


class _Skip:
    """One decision, after a round that was like the one before: how many more to leave out."""

    def __init__(
        self,
        shortener: "Shortener",
        this_pass: Pass,
        history: LoopHistory,
        start: Reading,
        pace: Pace,
        given: dict[Pass, int],
        use: RoundUse,
    ) -> None:
        self._shortener = shortener
        self._pass = this_pass
        self._history = history
        self._start = start
        self._pace = pace
        self._given = given
        self._use = use

    def take(self, awaited: list[Comparison]) -> None:
        shortener, history, pace = self._shortener, self._history, self._pace
        rounds = min((one.rounds_left(count) for one, count in self._given.items()), default=math.inf)
        is_epoch = pace.steps > 1
        if not rounds or shortener.effort.runs_on(history, shortener.clock, self._rest_allocations(rounds), is_epoch):
            return
        if any(one.is_remote for one in self._given):  # so a stream here only takes its items from a queue
            for stream in self._streams():
                stream.is_reading = False
        slots = history.counters.rated_slots()
        growing = [GrowingList(slot.value, rate) for slot, rate in slots if not isinstance(slot.value, int)]
        round_bytes = self._kept_bytes(growing, rounds)
        if round_bytes is None:
            return
        rounds = min(rounds, self._before_next_event(awaited, rounds))
        if rounds == math.inf and not self._streams():
            if history.length is None and not shortener.effort.waits_for_end(history):
                shortener.cut(self._pass, list(self._given))
            return
        rounds = min(rounds, lists.most_rounds(growing, round_bytes, shortener.room_beside(self._use.peak_bytes)))
        rounds = self._leave_out_items(rounds)
        if rounds:
            self._catch_up(rounds, slots, growing, round_bytes)

    def _rest_allocations(self, rounds: float) -> float:
        """What the loop would still make, here and in the later rounds of the loops around it."""
        outer = [one for one in list(self._shortener.open_passes) if one not in self._given and one.length != math.inf]
        passes = math.prod(one.length - one.position + 1 for one in outer if one.length and not one.is_loader)
        rounds_a_pass = rounds + self._pass.rounds.count
        return self._use.allocations * (rounds + (passes - 1) * rounds_a_pass if passes > 1 else rounds)

    def _kept_bytes(self, growing: list[GrowingList], rounds: float) -> int | None:
        """What each round that is left out is to add to the lists. None if the next one has to be run."""
        history = self._history
        own_bytes = sum(one.round_bytes for one in growing)
        if own_bytes and any(one.gave_largest for one in self._given):  # which is no measure of the others
            return None
        growth_bytes = history.growth_bytes
        is_proved = history.rising_rounds >= STEPS_TO_PROVE_GROWTH
        is_explained = lists.explains(growing, growth_bytes)
        if growth_bytes and is_explained and (is_proved or growth_bytes < MIN_BYTES_PER_STEP):
            own_bytes = max(own_bytes, growth_bytes) if any(one.has_graph for one in growing) else own_bytes
            growth_bytes = 0
        elif is_proved and self._pace.steps and growth_bytes * rounds <= _SLIGHT_SHARE * self._use.peak_bytes:
            growth_bytes = 0
        is_hidden = not self._pace.steps and self._pass.has_hidden_results and len(self._given) == 1
        if not (growth_bytes or history.is_novel or is_hidden):
            return own_bytes
        if self._shortener.effort.follows_change(history):
            return None
        if is_proved or history.novel_rounds >= STEPS_TO_PROVE_GROWTH:
            self._shortener.note_unseen("the rest of the loop, whose memory was still growing", history.place)
        elif growth_bytes or history.is_novel:
            return None
        elif not history.has_whole_pass:
            self._shortener.note_unseen("the rest of the loop, whose results are gathered", history.place)
        return own_bytes

    def _before_next_event(self, awaited: list[Comparison], most_rounds: float) -> float:
        """How many rounds there are before one of the job's tests has an outcome that must be run."""
        ticks_a_round = max(1, self._pace.backwards)
        ticks = ticks_without_flip(awaited, (most_rounds + 1) * ticks_a_round)
        if self._pace.backwards:
            ticks = min(ticks, self._shortener.appointments.ticks_to_next())
        return ticks if ticks == math.inf else ticks // ticks_a_round

    def _streams(self) -> list[Pass]:
        return [one for one in self._given if one.is_reading and not one.is_fed and one.length != math.inf]

    def _leave_out_items(self, rounds: float) -> int:
        """Move every pass on. A stream goes first, since it may turn out to have fewer items."""
        streams = self._streams()
        rounds = int(min(rounds, 1 << 62))
        for one in sorted(self._given, key=lambda one: one not in streams):
            if rounds:
                rounds = one.leave_out(rounds * self._given[one]) // self._given[one]
        return rounds

    def _catch_up(
        self, rounds: int, earlier_slots: list[tuple[Slot, int]], growing: list[GrowingList], round_bytes: int
    ) -> None:
        """Give the counters and the lists what the rounds would have."""
        shortener, history = self._shortener, self._history
        debug.log.debug("At %s, %d rounds of %d steps are left out", history.place, rounds, self._pace.steps)
        for slot, rate in earlier_slots:
            if isinstance(slot.value, int) and slot.is_unchanged:  # reading a stream may have counted already
                slot.set(slot.value + rounds * rate)
        lists.extend_all(growing, rounds, round_bytes, shortener.progress.tracker.seen)
        shortener.progress.add(rounds, self._pace, self._start, is_growing=round_bytes > 0)
        feeds = [one for one in self._given if not one.is_fed]
        history.has_unread_items |= not any(one.has_known_sizes or one in self._streams() for one in feeds)
        history.is_shortened = True
        shortener.after_skip(self._pass, list(self._given))

"""One jump of a loop: how many rounds it leaves out, and what they would have done."""

import math
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from oomdoc.jobs.shortening import lists
from oomdoc.jobs.shortening.counters import Slot
from oomdoc.jobs.shortening.history import LoopHistory, RoundUse
from oomdoc.jobs.shortening.lists import CyclingList, GrowingList
from oomdoc.jobs.shortening.numbers import Comparison, ticks_without_flip
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.progress import Pace, Reading
from oomdoc.jobs.shortening.schedules import Schedules
from oomdoc.system import debug
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP, STEADY_SHARE, STEPS_TO_PROVE_GROWTH

if TYPE_CHECKING:
    from oomdoc.jobs.shortening.shortener import Shortener

_SLIGHT_SHARE = 0.01  # of the peak. A judgement: growth that adds no more in the whole pass is not waited for
_ANY_ROUNDS = 1 << 62  # for a stream, which finds its own end


class Jump:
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
        self._is_remote = any(one.is_remote for one in given)  # its items come through a queue from another thread

    def take(self, awaited: Mapping[Hashable, Comparison]) -> None:
        shortener, history, pace = self._shortener, self._history, self._pace
        rounds = min((one.rounds_left(count) for one, count in self._given.items()), default=math.inf)
        if history.length is None and any(one.is_loader for one in self._given):
            rounds = max(0, rounds - 1)  # the last batch may be smaller, and no later pass may follow
        is_epoch = pace.steps > 1
        if not rounds or shortener.effort.runs_on(history, shortener.clock, self._rest_allocations(rounds), is_epoch):
            return
        slots = history.counters.rated_slots()
        growing = lists.growing_lists([(slot.value, rate) for slot, rate in slots if slot.is_list])
        gathers = any(not (slot.is_list or slot.is_integer) for slot, _ in slots)
        round_bytes = self._kept_bytes(growing, gathers, rounds)
        if round_bytes is None:
            return
        before_event = self._before_next_event(awaited, rounds)
        if round_bytes:  # the event may empty the lists, so the round in which they are fullest is run
            before_event = max(0, before_event - 1)
        rounds = min(rounds, before_event)
        if rounds == math.inf and not self._streams():
            if history.length is None and not shortener.effort.waits_for_end(history):
                shortener.cut(self._pass, list(self._given))
            return
        if pace.steps == 1 and history.length is None and rounds != math.inf:
            rounds = min(rounds, shortener.effort.longest_jump(self._pass.position + rounds))
        if pace.steps == 1 and shortener.effort.is_whole:
            history.schedules = history.schedules or Schedules()
            rounds = min(rounds, history.schedules.rounds_before_next(slots))
        rounds = min(rounds, lists.most_rounds(growing, round_bytes, shortener.room_beside(self._use.peak_bytes)))
        cycling = self._cycling_lists()
        rounds = self._leave_out_items(lists.in_phase(cycling, int(min(rounds, _ANY_ROUNDS))))
        if rounds:
            for one in cycling:
                one.advance(rounds, shortener.progress.tracker.seen)
            self._catch_up(rounds, slots, growing, round_bytes)

    def _cycling_lists(self) -> list[CyclingList]:
        """Those that hold enough to matter."""
        found = [CyclingList(slot.value, cycle) for slot, cycle in self._history.counters.cycling_slots()]
        return [one for one in found if one.fullest_bytes > STEADY_SHARE * self._use.peak_bytes]

    def _rest_allocations(self, rounds: float) -> float:
        """What the loop would still make, here and in the later rounds of the loops around it."""
        outer = [one for one in list(self._shortener.open_passes) if one not in self._given and one.length != math.inf]
        passes = math.prod(one.length - one.position + 1 for one in outer if one.length and not one.is_loader)
        rounds_a_pass = rounds + self._pass.rounds.count
        return self._use.allocations * (rounds + (passes - 1) * rounds_a_pass if passes > 1 else rounds)

    def _kept_bytes(self, growing: list[GrowingList], gathers: bool, rounds: float) -> int | None:
        """What each round that is left out is to add to the lists. None if the next one has to be run.

        A round `gathers` if it adds to a dict or an array. An evaluation's results may later go to the card at once.
        """
        history = self._history
        own_bytes = sum(one.round_bytes for one in growing)
        if own_bytes and any(one.gave_largest for one in self._given):  # which is no measure of the others
            return None
        growth_bytes = history.growth_bytes
        is_proved = history.rising_rounds >= STEPS_TO_PROVE_GROWTH
        if growth_bytes and lists.explains(growing, growth_bytes) and (is_proved or growth_bytes < MIN_BYTES_PER_STEP):
            if is_proved:  # the latest round may be unlike the others, as an episode's first is
                own_bytes = growth_bytes
            elif any(one.has_graph for one in growing):  # which keeps more than the tensors show
                own_bytes = max(own_bytes, growth_bytes)
            growth_bytes = 0
        elif is_proved and self._pace.steps and growth_bytes * rounds <= _SLIGHT_SHARE * self._use.peak_bytes:
            growth_bytes = 0
        is_changing = bool(growth_bytes) or history.is_novel
        if (is_changing or self._hides_results(gathers)) and not self._gives_up_following(is_changing):
            return None
        return own_bytes

    def _hides_results(self, gathers: bool) -> bool:
        """Whether it is an evaluation whose results go where nothing can be added in the job's place."""
        is_in_comprehension = self._pass.has_hidden_results and len(self._given) == 1
        return not self._pace.backwards and (gathers or is_in_comprehension)

    def _gives_up_following(self, is_changing: bool) -> bool:
        """Whether to jump in a loop that should be run, since it has taken too long. Says what is then not seen."""
        shortener, history = self._shortener, self._history
        if shortener.effort.follows_change(history):
            return False
        if max(history.rising_rounds, history.novel_rounds) >= STEPS_TO_PROVE_GROWTH:
            shortener.note_unseen("the rest of the loop, whose memory was still growing", history.place)
        elif is_changing:  # which may yet pass
            return False
        elif not history.has_whole_pass:
            shortener.note_unseen("the rest of the loop, whose results are gathered", history.place)
        return True

    def _before_next_event(self, awaited: Mapping[Hashable, Comparison], most_rounds: float) -> float:
        """How many rounds there are before one of the job's tests has an outcome that must be run."""
        ticks_a_round = max(1, self._pace.backwards)
        history = self._history
        # A search with no bound is slow, and its result stands.
        outcomes = {(key, one.latest): one for key, one in awaited.items()}
        undecided = [one for outcome, one in outcomes.items() if outcome not in history.lasting_outcomes]
        ticks = ticks_without_flip(undecided, (most_rounds + 1) * ticks_a_round)
        if ticks == most_rounds == math.inf:
            history.lasting_outcomes.update(outcomes)
        if self._pace.backwards:
            ticks = min(ticks, self._shortener.appointments.ticks_to_next())
        return ticks if ticks == math.inf else ticks // ticks_a_round

    def _streams(self) -> list[Pass]:
        """Those that read what they leave out."""
        if self._is_remote:
            return []
        return [one for one in self._given if one.is_reading and not one.is_fed and one.length != math.inf]

    def _leave_out_items(self, rounds: int) -> int:
        """Move every pass on. A stream goes first, since it may turn out to have fewer items."""
        streams = self._streams()
        for one in sorted(self._given, key=lambda one: one not in streams):
            if rounds:
                rounds = one.leave_out(rounds * self._given[one], may_read=not self._is_remote) // self._given[one]
        return rounds

    def _catch_up(
        self, rounds: int, earlier_slots: list[tuple[Slot, int]], growing: list[GrowingList], round_bytes: int
    ) -> None:
        """Give the counters and the lists what the rounds would have."""
        shortener, history = self._shortener, self._history
        debug.log.debug("At %s, %d rounds of %d steps are left out", history.place, rounds, self._pace.steps)
        for slot, rate in earlier_slots:
            if slot.is_integer and slot.is_unchanged:  # reading a stream may have counted already
                slot.set(slot.value + rounds * rate)
        lists_by_length = {slot.amount: slot.value for slot, _ in earlier_slots if slot.is_list}
        lists.extend_all(growing, rounds, round_bytes, shortener.progress.tracker.seen)
        for slot, modulus in history.counters.wrapping_slots():
            if slot.amount in lists_by_length:  # a ring buffer's position, which is at its end while it fills
                slot.set(len(lists_by_length[slot.amount]) % modulus)
        shortener.progress.add(rounds, self._pace, self._start, is_growing=round_bytes > 0)
        feeds = [one for one in self._given if not one.is_fed]
        history.has_unread_items |= not any(one.has_known_sizes or one in self._streams() for one in feeds)
        history.is_shortened = True
        shortener.after_skip(self._pass, list(self._given))

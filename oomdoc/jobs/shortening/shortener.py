"""Follows all the loops of a job in one trial, and counts its epochs."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import torch

from oomdoc.jobs.shortening.appointments import Appointments
from oomdoc.jobs.shortening.counters import Path
from oomdoc.jobs.shortening.effort import Effort
from oomdoc.jobs.shortening.history import LoopHistory, RoundUse
from oomdoc.jobs.shortening.items import items_of
from oomdoc.jobs.shortening.numbers import Round, traced
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.progress import Pace, Progress, Reading
from oomdoc.jobs.shortening.rounds import Rounds
from oomdoc.jobs.tracing import hooks
from oomdoc.record.schema import Unseen
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker

_MAX_HISTORIES = 256  # a judgement that bounds the cost where every pass has a new length or a new way to it
_LEAST_EPOCH_STEPS = 8  # a shorter loop of the user's, such as one over a critic's steps, is not called an epoch


class _ThreadState(threading.local):
    ticks = 0  # items that its passes have been asked for
    is_reading = False  # it is loading data, so the loops that it runs are none of the job's steps


class Shortener(StepListener):
    """Keeps a job's open passes and the histories of its loops. It is the `LoopFollower` of hooks.py.

    `ScriptRun` makes one and adds it to the tracker's listeners. Each pass's iterator calls `open`, `before_item` and
    `close`. Only the thread that calls the models leaves anything out, and it does so in the pass's `Rounds`.
    """

    def __init__(self, tracker: StepTracker, effort: Effort, give_up: Callable[[], None]) -> None:
        """`give_up` ends the trial, in a loop that never would."""
        self.progress = Progress(tracker)
        self.effort = effort
        self.appointments = Appointments(lambda: self.progress.backwards)
        self.here = _ThreadState()
        self.open_passes: dict[Pass, None] = {}  # outermost first
        self.histories: dict[Hashable, LoopHistory] = {}
        self.cyclic_paths: set[Path] = set()
        self.unseen: dict[Unseen, None] = {}
        self.has_left_out = False
        self.ended_epochs = 0
        self.clock = 0  # the count of allocations, as last read
        self._tracker = tracker
        self._give_up = give_up
        self._models_thread = 0
        self._names: set[Hashable] = set()  # of the passes that have a history
        self._epoch_pass: Pass | None = None  # whose rounds are the steps of the epoch under way
        self._epoch_likeness: Hashable = None
        self._changes = (0, 0)  # those of `progress` that the histories know of

    # The user's code

    def follow(self, site: hooks.LoopSite, iterable: Iterable[Any]) -> Iterable[Any]:
        return iterable if self.here.is_reading else items_of(site, iterable, self)

    def length_of(self, collection: Any, length: int) -> int:
        rates = {one: _history(one).counters.list_rates.get(id(collection), 0) for one in self._listening()}
        rates = {one: rate for one, rate in rates.items() if rate}
        return traced(length, rates) if rates else length

    def live_rounds(self) -> list[Round]:
        return [one.rounds.traced for one in list(self.open_passes) if one.rounds.traced]

    # The passes' iterators

    def open(self, this_pass: Pass) -> None:
        this_pass.rounds = Rounds(this_pass, self)
        self.open_passes[this_pass] = None

    def before_item(self, this_pass: Pass) -> None:
        here = self.here
        here.ticks += 1
        if here.is_reading or not this_pass.is_open:
            return
        if threading.get_ident() == self._models_thread or not self._models_thread:
            this_pass.rounds.before_item()
        else:
            this_pass.is_remote = True

    def close(self, this_pass: Pass) -> None:
        if not this_pass.is_open:
            return
        this_pass.is_open = False
        self.open_passes.pop(this_pass, None)
        this_pass.rounds.close()
        this_pass.rounds = _CLOSED
        self.ended_epochs += this_pass is self._epoch_pass

    def counted(self, number: int, stride: int, this_pass: Pass) -> int:
        """A loop's own number, such as its `epoch`, traced in each round that it rises in."""
        if not self.histories:
            return number
        rates = {}
        for one in self._listening():
            pace = _history(one).pace
            items = dict(pace.items).get(this_pass.name) if pace else None
            if items:
                rates[one] = stride * items
        return traced(number, rates)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A context for loading data, in which no loop is followed."""
        was_reading, self.here.is_reading = self.here.is_reading, True
        try:
            yield
        finally:
            self.here.is_reading = was_reading

    # The passes' rounds

    def known_history(self, this_pass: Pass) -> LoopHistory | None:
        """The history of a loop that has run before. If that took steps, an epoch begins."""
        history = self.histories.get(_key_of(this_pass)) if this_pass.name in self._names else None
        is_like_last_epoch = not history and this_pass.is_loader and _likeness_of(this_pass) == self._epoch_likeness
        if is_like_last_epoch or (history and history.pace and history.pace.steps == 1):
            self._tracker.read_peaks()
            self._begin_epoch(this_pass)
        if history and this_pass.length is None and history.length and not self.effort.may_read(this_pass):
            this_pass.length = history.length
        return history

    def history_of(self, this_pass: Pass) -> LoopHistory:
        key = _key_of(this_pass) if len(self.histories) < _MAX_HISTORIES else this_pass.name
        self._names.add(this_pass.name)
        if key not in self.histories:
            self.histories[key] = LoopHistory(len(self.histories) + 1, this_pass.place, self.cyclic_paths)
        return self.histories[key]

    def use_since(self, start: Reading, start_clock: int, rounds: Rounds) -> RoundUse:
        tracker = self._tracker
        tracker.restart_peaks()
        inputs = self.progress.input_elements
        return RoundUse(
            allocations=self.clock - start_clock,
            peak_bytes=rounds.peak_bytes,
            resting_bytes=tracker.meter.unpadded_bytes(),
            input_elements=inputs[start.calls] if start.calls < len(inputs) else 0,
            churn=tracker.meter.churn(),
            seconds=time.monotonic() - start.seconds,
        )

    def after_round(self, this_pass: Pass, pace: Pace) -> None:
        """Count an epoch that has turned out to be one. Once anything has changed, have each event met again."""
        if pace.steps == 1 and not this_pass.is_fed:
            self._begin_epoch(this_pass)
        changes = (self.progress.changes, self.progress.resting_changes)
        is_last_epoch = pace.steps > 1 and this_pass.rounds_left(1) == 0
        if changes != self._changes or self.appointments.take_due() or is_last_epoch:
            self._forget(also_resting=changes[1] != self._changes[1])
        self._changes = changes

    def after_skip(self, this_pass: Pass, moved: list[Pass]) -> None:
        self.has_left_out = True
        resting_bytes = self._tracker.meter.unpadded_bytes()
        this_pass.rounds.history.expect_resting(resting_bytes)
        if this_pass.rounds.history.pace.steps > 1:  # the next epoch is the last, or a special one
            self._forget(also_resting=False)
        for other in moved:
            if other is not this_pass and other.is_open and not other.is_fed:
                other.rounds.start_again(resting_bytes)

    def room_beside(self, peak_bytes: int) -> float:
        """How much more the card could hold, during a round with this peak."""
        meter = self._tracker.meter
        free_bytes, _ = torch.cuda.mem_get_info(meter.index)
        return max(0, free_bytes + meter.stats()["reserved_bytes"]["all"]["current"] - peak_bytes)

    def cut(self, this_pass: Pass, feeds: list[Pass]) -> None:
        """End a loop whose end cannot be foreseen, so that what follows it runs."""
        endless = [one for one in feeds if one.may_be_cut and one.length in (None, math.inf)]
        if not endless and not this_pass.is_implied:
            self._give_up()
        for one in endless[:1]:
            one.is_cut = self.has_left_out = True
            self.note_unseen("the rest of the loop, whose end cannot be foreseen", one.place)

    def note_unseen(self, what: str, place: Place) -> None:
        self.unseen[unseen_at(place, what)] = None

    # The tracker's events

    def on_call(self, call: ModelCall) -> None:
        self._models_thread = threading.get_ident()

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self._models_thread = threading.get_ident()

    def on_peaks(self, allocated_bytes: int, reserved_bytes: int, clock: int) -> None:
        self.clock = clock
        for one in list(self.open_passes):
            one.rounds.peak_bytes = max(one.rounds.peak_bytes, allocated_bytes)

    def _listening(self) -> list[Round]:
        return [one for one in self.live_rounds() if one.is_listening]

    def _begin_epoch(self, this_pass: Pass) -> None:
        is_long = this_pass.is_loader or (this_pass.length or math.inf) >= _LEAST_EPOCH_STEPS
        if is_long and not (self._epoch_pass and self._epoch_pass.is_open):
            self._epoch_pass = this_pass
            self._epoch_likeness = _likeness_of(this_pass)
            self.progress.epochs += 1

    def _forget(self, also_resting: bool) -> None:
        for history in self.histories.values():
            history.forget_outcomes()
            if also_resting and not (history.pace and history.pace.backwards) and history.pace:
                history.forget_resting()  # an evaluation that gathers its results now does so beside more


class _Closed:
    """Takes the place of a closed pass's `Rounds`, which another thread may yet look at."""

    traced = None
    count = 0
    peak_bytes = 0


_CLOSED = _Closed()


def unseen_at(place: Place, what: str) -> Unseen:
    return Unseen(what, place.file and frames.shown_path(place.file), place.line)


def _history(this_round: Round) -> LoopHistory:
    assert isinstance(this_round.loop, LoopHistory)
    return this_round.loop


def _key_of(this_pass: Pass) -> Hashable:
    """A loop, with the way to it. One function may serve for validation and for a test."""
    return this_pass.name, _users_lines()


def _likeness_of(this_pass: Pass) -> Hashable:
    """What a loader shares with the last, where the job makes one with new data for each epoch."""
    return this_pass.place, this_pass.length, _users_lines()


def _users_lines() -> Hashable:
    way = frames.live_stack(sys._getframe())
    return tuple((one["filename"], one["line"]) for one in way if frames.origin_of(one["filename"]) == frames.USER)

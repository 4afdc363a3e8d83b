"""Follows the cards that a process uses besides the one that is watched closely."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from oomdoc.compat import cuda
from oomdoc.engines.meter import Meter
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import Label, Mark, Owned, Recorder
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.steps.events import BACKWARD, FORWARD, INFERENCE, SETUP

_MAX_ENTRIES = 20_000
_SHORT_LIVED = ("inputs", "gradients")


@dataclass(frozen=True)
class CardUse:
    meter: Meter
    parts: Breakdown
    requested_bytes: int | None  # if memory ran out on it
    has_computed: bool  # whether a model ran on it


class _Card:
    """Each card's allocator has a clock of its own, so each needs its own marks and labels."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.marks = deque([Mark(0, SETUP, 0)], maxlen=_MAX_ENTRIES)
        self.labels: deque[Label] = deque(maxlen=_MAX_ENTRIES // 20)
        self.state_labels: deque[Label] = deque(maxlen=48)
        self.allocated_bytes = self.reserved_bytes = 0  # the peaks, which the script may reset

    def read_peaks(self) -> None:
        stats = self.meter.stats()
        self.allocated_bytes = max(self.allocated_bytes, stats["allocated_bytes"]["all"]["peak"])
        self.reserved_bytes = max(self.reserved_bytes, stats["reserved_bytes"]["all"]["peak"])


class OtherCards:
    def __init__(self, recorder: Recorder, open_card: Callable[[int], Meter]) -> None:
        self._recorder, self._open_card = recorder, open_card
        self._cards: dict[int, _Card] = {}
        self._count = cuda.device_count()
        if self._count > 1:
            recorder.follower = self

    def mark(self, phase: str, step: int) -> None:
        if step & (step - 1) == 0:  # at doubling intervals
            self._find_cards()
        for card in self._cards.values():
            card.read_peaks()
            card.marks.append(Mark(card.meter.clock(), phase, step))

    def label(self, category: str, tensors: Owned) -> None:
        if category not in _SHORT_LIVED:
            self._find_cards()
        for card in self._cards.values():
            labels = card.labels if category in _SHORT_LIVED else card.state_labels
            labels.append(Label.of(card.meter, category, tensors))

    def uses(self, failed_index: int | None) -> list[CardUse]:
        """Call it after the recorder has labelled the state."""
        self._find_cards()
        others = [card for index, card in sorted(self._cards.items()) if index != self._recorder.meter.index]
        return [self._use(card, card.meter.index == failed_index) for card in others]

    def _find_cards(self) -> None:
        """Reading a card's counters does not start a context on it."""
        read_stats = cuda.counters()[0]
        for index in set(range(self._count)) - {self._recorder.meter.index, *self._cards}:
            if (stats := read_stats(index))["allocation"]["all"]["allocated"] or stats["num_ooms"]:
                self._cards[index] = _Card(self._open_card(index))

    def _use(self, card: _Card, has_failed: bool) -> CardUse:
        card.read_peaks()
        view = copy.copy(self._recorder)  # for the names of the modules
        view.meter, view.marks, view.labels, view.state_labels = card.meter, card.marks, card.labels, card.state_labels
        view.host_bytes, view.setup_blocks, view.stack_sampling = 0, None, None
        history = History(view)
        ledger, requested_bytes = history.ledger, None
        if has_failed and ledger.failures():
            moment = ledger.failures()[-1]
            parts, reserved_bytes = breakdown(history, moment, 0, at_failure=True), ledger.reserved_at(moment)
            requested_bytes = ledger.events[moment]["size"]
        else:
            parts, reserved_bytes = breakdown(history, ledger.peak(), card.allocated_bytes), card.reserved_bytes
        phases = {history.mark_at(block.born).phase for block in ledger.allocations}
        parts = parts.with_overheads(reserved_bytes, card.meter.context_bytes())
        return CardUse(card.meter, parts, requested_bytes, not phases.isdisjoint((FORWARD, INFERENCE, BACKWARD)))

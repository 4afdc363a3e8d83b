"""Follows the cards that a process uses besides the one that is watched closely."""

import copy
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from oomdoc.compat import cuda
from oomdoc.engines.meter import Meter
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import MAX_MARKS, Label, Mark, Owned, Recorder
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.steps.phases import BACKWARD, FORWARD, INFERENCE, SETUP

# These are judgements that bound what is kept for each card in a long job.
_MAX_LABELS = 1000  # of inputs and gradients
_MAX_STATE_LABELS = 48
_SHORT_LIVED = ("inputs", "gradients")


@dataclass(frozen=True)
class CardUse:
    meter: Meter
    parts: Breakdown
    requested_bytes: int | None  # if memory ran out on it
    has_computed: bool  # whether a model ran on it


class _Card:
    """One card's marks, labels and peaks. Each card's allocator has a clock of its own, so they cannot be shared.

    `OtherCards` makes one when it finds the card in use, and adds to it from then on.
    """

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.marks = deque([Mark(0, SETUP, 0)], maxlen=MAX_MARKS)
        self.labels: deque[Label] = deque(maxlen=_MAX_LABELS)
        self.state_labels: deque[Label] = deque(maxlen=_MAX_STATE_LABELS)
        # The peaks are kept here, since the script may reset the allocator's.
        self.allocated_bytes = 0
        self.reserved_bytes = 0

    def read_peaks(self) -> None:
        stats = self.meter.stats()
        self.allocated_bytes = max(self.allocated_bytes, stats["allocated_bytes"]["all"]["peak"])
        self.reserved_bytes = max(self.reserved_bytes, stats["reserved_bytes"]["all"]["peak"])


class OtherCards:
    """Finds the other cards that the process uses, and breaks down the memory of each.

    A `Session` makes one beside its watcher. Where there are several cards it becomes the recorder's follower, so
    that the recorder calls `mark` and `label`. The session calls `uses` for each record that it makes.
    """

    def __init__(self, recorder: Recorder, open_card: Callable[[int], Meter]) -> None:
        self._recorder = recorder
        self._open_card = open_card
        self._cards: dict[int, _Card] = {}
        self._count = cuda.device_count()
        if self._count > 1:
            recorder.follower = self

    def mark(self, phase: str, step: int) -> None:
        is_power_of_two = step & (step - 1) == 0
        if is_power_of_two:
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
        """Break down each other card, at its failure or its peak. Call it after the recorder has labelled the state."""
        self._find_cards()
        others = [card for index, card in sorted(self._cards.items()) if index != self._recorder.meter.index]
        return [self._use(card, card.meter.index == failed_index) for card in others]

    def _find_cards(self) -> None:
        """Start following each card that has had a request. Reading its counters does not start a context on it."""
        read_stats = cuda.counters()[0]
        for index in set(range(self._count)) - {self._recorder.meter.index, *self._cards}:
            stats = read_stats(index)
            if stats["allocation"]["all"]["allocated"] or stats["num_ooms"]:
                self._cards[index] = _Card(self._open_card(index))

    def _use(self, card: _Card, has_failed: bool) -> CardUse:
        card.read_peaks()
        view = copy.copy(self._recorder)  # for the names of the modules
        view.meter = card.meter
        view.marks = card.marks
        view.labels = card.labels
        view.state_labels = card.state_labels
        view.host_bytes = 0
        view.setup_blocks = None
        view.stack_sampling = None
        history = History(view)
        ledger = history.ledger
        if has_failed and ledger.failures():
            moment = ledger.failures()[-1]
            parts = breakdown(history, moment, 0, at_failure=True)
            reserved_bytes = ledger.reserved_at(moment)
            requested_bytes = ledger.events[moment]["size"]
        else:
            parts = breakdown(history, ledger.peak(), card.allocated_bytes)
            reserved_bytes = card.reserved_bytes
            requested_bytes = None
        phases = {history.mark_at(block.born).phase for block in ledger.allocations}
        has_computed = not phases.isdisjoint((FORWARD, INFERENCE, BACKWARD))
        parts = parts.with_overheads(reserved_bytes, card.meter.context_bytes())
        return CardUse(card.meter, parts, requested_bytes, has_computed)

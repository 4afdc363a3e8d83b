"""Follows the highest allocated peak of a run, or of a part of it, and explains it before it leaves the history."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from oomdoc.record.schema import Holder
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.evidence import Breakdown

# Peaks within 1% count as the same. A judgement that trades a little accuracy for fewer snapshots.
_SAME_PEAK_ABOVE = 1.01
_SAME_PEAK_BELOW = 0.99

FindHolders = Callable[[int], tuple[Holder, ...]]  # of the blocks that were alive at a moment


@dataclass
class PeakCapture:
    """The highest peak since `first_clock`, with its breakdown and holders.

    `Watcher` makes one for the run, and one for each `WatchedSpan`. It calls `note` at each reading of the peaks, and
    `capture` when it has a snapshot. `conclude` calls `capture` once more, and then `breakdown`.
    """

    first_clock: int = 0
    bytes: int = 0
    reserved_bytes: int = 0
    clock: int = 0  # at the end of its step
    step: int = 0
    parts: Breakdown | None = None  # of this peak, or of one within 1% of it
    holders: tuple[Holder, ...] = ()

    @property
    def is_captured(self) -> bool:
        return bool(self.parts and self.bytes <= _SAME_PEAK_ABOVE * self.parts.peak.allocated_bytes)

    def note(self, allocated_bytes: int, reserved_bytes: int, clock: int, step: int) -> bool:
        """Take a reading of the allocator's peaks. Returns whether it is a new peak."""
        self.reserved_bytes = max(self.reserved_bytes, reserved_bytes)
        is_higher = allocated_bytes > self.bytes
        if is_higher:
            self.bytes = allocated_bytes
            self.clock = clock
            self.step = step
        return is_higher

    def capture(self, history: History, find_holders: FindHolders | None, always: bool = False) -> None:
        """Break down a peak that is higher than the one captured, if it is still in the history or `always` is set."""
        ledger = history.ledger
        moment = ledger.peak(max(-1, history.first_event_after(self.first_clock) - 1))
        captured_bytes = self.parts.peak.allocated_bytes if self.parts else -1
        is_in_ring = history.first_event_after(self.clock) >= 0
        if not (is_in_ring or always) or self.bytes <= captured_bytes:
            return
        if ledger.allocated_at(moment) <= _SAME_PEAK_BELOW * captured_bytes:
            return
        earlier_step = self.parts.peak.step if self.parts else None
        self.parts = breakdown(history, moment, self.bytes)
        holders = find_holders(moment) if find_holders else ()
        if _named_bytes(holders) >= _named_bytes(self.holders) / 2:
            self.holders = holders
        else:  # the function that had the variables has returned
            self.holders = tuple(
                dataclasses.replace(holder, step=holder.step or earlier_step) for holder in self.holders
            )

    def breakdown(self, context_bytes: int) -> Breakdown:
        assert self.parts
        parts = self.parts.grown_to(self.bytes)
        parts = dataclasses.replace(parts, peak=dataclasses.replace(parts.peak, step=self.step or None))
        return parts.with_overheads(self.reserved_bytes, context_bytes)


def _named_bytes(holders: tuple[Holder, ...]) -> int:
    return sum(holder.bytes for holder in holders if holder.variable)

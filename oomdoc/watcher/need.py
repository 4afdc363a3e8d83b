"""What a recorded job needs, and how near it came to the card's limit, from a replay of its requests."""

import dataclasses
import functools

from oomdoc.engines.meter import Meter
from oomdoc.record.schema import Peak
from oomdoc.trace import uncertainty
from oomdoc.trace.ledger import Block
from oomdoc.trace.replay import Replay
from oomdoc.watcher.attribution.history import History

_SAME_PEAK_SHARE = 0.97  # of the peak, for a history to count as holding it. It is a judgement


class Need:
    """Answers what would have happened on another size of card. `conclude` makes one, and asks it at once.

    The replay is built at the first question that needs it. `failed_at` is the request that ended the job, if one did.
    """

    def __init__(self, history: History, meter: Meter, usable_bytes: int, failed_at: int | None) -> None:
        self._history = history
        self._meter = meter
        self._usable_bytes = usable_bytes
        self._failed_at = failed_at

    @functools.cached_property
    def _replay(self) -> Replay:
        history = self._history
        return Replay.of(history.ledger, self._usable_bytes, optional_workspaces(history), self._failed_at)

    def added_to(self, peak: Peak) -> Peak:
        """Fill in the `needs_bytes` of a job that did not fail."""
        least_bytes = peak.reserved_bytes
        if self._holds(peak):
            least_bytes = self._replay.least_bytes(peak.reserved_bytes)
        return dataclasses.replace(peak, needs_bytes=least_bytes + peak.device_bytes - peak.reserved_bytes)

    def is_close_call(self, peak: Peak) -> bool:
        """Whether a card that is a little different might have given the other verdict."""
        usable_bytes = self._usable_bytes
        if self._failed_at is not None:
            return uncertainty.is_narrow_failure(self._replay, usable_bytes)
        return uncertainty.is_narrow_fit(
            peak.allocated_bytes,
            peak.reserved_bytes,
            usable_bytes,
            was_full=self._meter.was_full(),
            fits_within=lambda less_bytes: self._holds(peak) and self._replay.fits(less_bytes),
            tunes_convolutions=self._meter.tunes_convolutions(),
        )

    def _holds(self, peak: Peak) -> bool:
        """Whether the peak is still in the history, which for a long script is only its last part."""
        ledger = self._history.ledger
        is_whole = self._history.first_event_after(0) >= 0
        return is_whole or ledger.allocated_at(ledger.peak()) >= _SAME_PEAK_SHARE * peak.allocated_bytes


def optional_workspaces(history: History) -> set[Block]:
    """Find the workspaces of convolutions. Once operations are no longer logged, they are known by their size."""
    brief = [block for block in history.ledger.allocations if block.died == block.born + 1]
    sizes = set()
    for block in brief:
        identity = history.identity(block)
        if identity.category == "workspace" and identity.call and "conv" in identity.call.name:
            sizes.add(block.requested_bytes)
    return {block for block in brief if block.requested_bytes in sizes}

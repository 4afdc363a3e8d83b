"""All that a finding about a script is drawn from."""

from dataclasses import dataclass

from oomdoc.findings.breakdown import needed_bytes
from oomdoc.record.schema import Peak
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.observations import Observations

NOTABLE_SHARE = 0.05  # of the peak


@dataclass(frozen=True)
class Case:
    seen: Observations
    parts: Breakdown  # at the failure, or else at the peak
    usable_bytes: int
    ran_out: bool
    finished: bool
    fit_command: str  # `oomdoc fit`, with this script and its arguments
    is_fragmented: bool = False

    @property
    def peak(self) -> Peak:
        return self.parts.peak

    @property
    def needed_bytes(self) -> int:
        return needed_bytes(self.parts)

    @property
    def is_short(self) -> bool:
        """Whether memory ran out, even if the script went on."""
        return self.ran_out or any(each.count for each in self.seen.caught.values())

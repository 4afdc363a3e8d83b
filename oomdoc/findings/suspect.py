"""What a detector gives: a finding that is yet to be tested."""

from collections.abc import Callable
from dataclasses import dataclass

from oomdoc.record.schema import Finding
from oomdoc.trace.lives import Trace

# Of the tensors' bytes. A smaller fault is not reported, since curing it would not gain one sample in twenty.
NOTABLE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class Suspect:
    finding: Finding
    without: Callable[[Trace], Trace] = lambda trace: trace  # the job's trace without this memory
    room_bytes: int = 0  # that the card would have besides
    is_waste: bool = True  # False for what healthy jobs have too, which is reported only if it makes the difference
    as_caution: Finding | None = None  # the finding reworded, for when it is not why the job ran out

"""A stretch of a ledger as a record's timeline."""

import bisect
import itertools
from collections.abc import Callable, Iterable

from oomdoc.record.schema import PhaseStart, Series, Timeline
from oomdoc.trace.ledger import Block, Ledger


def fullest_moments(ledger: Ledger, first: int, last: int, count: int) -> set[int]:
    """The fullest moment in each of about `count` stretches, so that no spike is lost."""
    stride = max(1, -(-(last - first + 1) // count))
    return {ledger.peak(start, min(start + stride - 1, last)) for start in range(first, last + 1, stride)}


def timeline_of(
    ledger: Ledger,
    blocks: Iterable[Block],
    category_of: Callable[[Block], str],
    moments: set[int],
    phases: Iterable[PhaseStart],
    origin: int,
    peak_moment: int,
) -> Timeline:
    """The bytes in each category at these moments and at the peak. Positions count events from the moment `origin`."""
    points = sorted({peak_moment, *moments})
    changes: dict[str, list[int]] = {}
    for block in blocks:
        category = category_of(block)
        if category not in changes:
            changes[category] = [0] * (len(points) + 1)
        changes[category][bisect.bisect_left(points, block.born)] += block.bytes
        changes[category][bisect.bisect_left(points, block.died)] -= block.bytes
    return Timeline(
        "event",
        tuple(point - origin for point in points),
        tuple(Series(name, tuple(itertools.accumulate(sizes[:-1]))) for name, sizes in changes.items()),
        tuple(map(ledger.reserved_at, points)),
        tuple(PhaseStart(phase.name, max(0, phase.position - origin)) for phase in phases),
        peak_moment - origin,
    )

"""Whether memory, read at the same point of every step, keeps growing. Needs no torch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomdoc.system.units import KIB, MIB

MAX_POINTS = 2048  # of one series. A judgement that bounds its memory
MIN_GROWTH_BYTES = MIB  # less is noise, unless it came at every step
STEPS_TO_PROVE_GROWTH = 8  # random sizes rise so many times in a row once in 40,000 tries
MIN_BYTES_PER_STEP = 8 * KIB  # a list of scalar losses stays below it, and would take years to matter
STEADY_SHARE = 0.001  # of the peak. A step that adds less has only met the allocator's rounding
# The rest are judgements, which trade missing a leak against calling noise one.
_WARM_UP_POINTS = 1  # the first step makes the optimizer's state and the workspaces
_MIN_POINTS = 4  # or one fewer, if the job ran out
_NOTABLE_SPAN_SHARE = 0.25  # of the series' whole range: a drop, or a new high, that is more than noise
_EVERY_STEP_GAP = 1.5  # steps between rises. Fewer are nearer to every step than to every other
_STOPPED_GAPS = 1.5  # growth has stopped once it pauses for this many times its longest gap
_LARGE_RISE_BYTES = MIB  # rises of this size count however seldom they come


class Point(NamedTuple):
    step: int
    low_bytes: int
    high_bytes: int


class BoundedSeries:
    """A series of any length in bounded memory: when it is full, neighbours merge and keep their extremes.

    Each `Loop` has one, as do the `Observations`. `StepTracker` calls `add` as each step ends; others read `points`.
    """

    def __init__(self, max_points: int = MAX_POINTS) -> None:
        self.points: list[Point] = []
        self._max_points = max_points
        self._stride = 1  # readings in each point
        self._in_last = 1  # readings in the last point so far

    def add(self, step: int, low_bytes: int, high_bytes: int) -> None:
        point = Point(step, low_bytes, high_bytes)
        if self._in_last < self._stride:
            self.points[-1] = _merged(self.points[-1], point)
            self._in_last += 1
            return
        if len(self.points) == self._max_points:
            self.points = [_merged(*pair) for pair in zip(self.points[::2], self.points[1::2], strict=True)]
            self._stride *= 2
        self.points.append(point)
        self._in_last = 1

    def after(self, step: int) -> "BoundedSeries":
        """A series of the points after a step, with their steps counted from there."""
        later = BoundedSeries(self._max_points)
        later.points = [point._replace(step=point.step - step) for point in self.points if point.step > step]
        return later


def _merged(first: Point, second: Point) -> Point:
    return Point(first.step, min(first.low_bytes, second.low_bytes), max(first.high_bytes, second.high_bytes))


@dataclass(frozen=True)
class Growth:
    first: Point  # the last point before it began
    last: Point
    bytes_per_rise: int
    steps_per_rise: float

    @property
    def total_bytes(self) -> int:
        return self.last.low_bytes - self.first.low_bytes

    @property
    def is_at_every_step(self) -> bool:
        return self.steps_per_rise < _EVERY_STEP_GAP

    @property
    def bytes_per_step(self) -> float:
        return self.bytes_per_rise / self.steps_per_rise


def has_risen(points: Sequence[Point]) -> bool:
    """Whether growth is possible, so that more steps, or a look at the holders, are worth their cost."""
    if len(points) <= _WARM_UP_POINTS + 1:
        return False
    first, last = points[_WARM_UP_POINTS], points[-1]
    least_bytes = min(MIN_GROWTH_BYTES, MIN_BYTES_PER_STEP * (last.step - first.step))
    return last.low_bytes - first.low_bytes >= least_bytes


def growth_of(points: Sequence[Point], ran_out: bool = False) -> Growth | None:
    """Growth that is still going on at the end, or None for warm-up, a plateau, noise and whatever is cleared again."""
    points = points[_WARM_UP_POINTS:] if len(points) > _MIN_POINTS else points
    least_points = _MIN_POINTS - 1 if ran_out else _MIN_POINTS
    if len(points) < least_points:
        return None
    span_bytes = max(point.high_bytes for point in points) - min(point.low_bytes for point in points)
    notable_bytes = _NOTABLE_SPAN_SHARE * span_bytes
    drops = [at for at in range(1, len(points)) if points[at - 1].high_bytes - points[at].low_bytes > notable_bytes]
    if not drops:
        return _steady_rise(points)
    # Something is cleared now and then. A leak may have begun since, or show in the levels that it is cleared to.
    before = points[: drops[-1]]
    since = points[drops[-1] :]
    is_new_high = since[-1].low_bytes - max(point.high_bytes for point in before) > notable_bytes
    may_have_begun = ran_out or (is_new_high and len(since) > len(before))
    recent_growth = _steady_rise(since) if may_have_begun else None
    if recent_growth:
        return recent_growth
    return _steady_rise([points[0], *(points[at] for at in drops)])


def _steady_rise(points: Sequence[Point]) -> Growth | None:
    """Find repeated rises in the floor: the least that memory falls to from each point on."""
    lows_from_end = (point.low_bytes for point in reversed(points))
    floors = list(itertools.accumulate(lows_from_end, min))[::-1]
    total_bytes = floors[-1] - floors[0]
    least_bytes = total_bytes / len(points) / 4  # smaller rises are a trickle beside the one that matters
    rises = [index for index in range(1, len(floors)) if floors[index] - floors[index - 1] > least_bytes]
    proving_rises = STEPS_TO_PROVE_GROWTH - 1 - _WARM_UP_POINTS
    rose_at_every_step = len(rises) == len(points) - 1 and len(rises) >= proving_rises
    if len(rises) < 2 or (total_bytes < MIN_GROWTH_BYTES and not rose_at_every_step):
        return None
    # These levels were reached before, and released.
    if max(point.high_bytes for point in points[: rises[0]]) - floors[0] > total_bytes / 2:
        return None
    gaps = [later - earlier for earlier, later in itertools.pairwise(rises)]
    points_since_rise = len(points) - 1 - rises[-1]
    if points_since_rise > _STOPPED_GAPS * max(gaps) + 1:
        return None
    # The later half sets the rate, so that a jump early on does not count.
    start = rises[(len(rises) - 1) // 2]
    count = len(rises) - 1 - rises.index(start)
    growth = Growth(
        first=points[rises[0] - 1]._replace(low_bytes=floors[rises[0] - 1]),
        last=points[-1],
        bytes_per_rise=(floors[rises[-1]] - floors[start]) // count,
        steps_per_rise=max(1, points[rises[-1]].step - points[start].step) / count,
    )
    matters = growth.bytes_per_step >= MIN_BYTES_PER_STEP or growth.bytes_per_rise >= _LARGE_RISE_BYTES
    return growth if matters else None

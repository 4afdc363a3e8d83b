"""Whether memory, read at the same point of every step, keeps growing. Needs no torch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from oomdoc.system.units import KIB, MIB

MAX_POINTS = 2048
MIN_GROWTH_BYTES = MIB  # less is noise, unless it came at every step
STEPS_TO_PROVE_GROWTH = 8  # random sizes rise so many times in a row once in 40,000 tries
MIN_BYTES_PER_STEP = 8 * KIB  # a list of scalar losses stays below it, and would take years to matter
_WARM_UP_POINTS = 1
_MIN_POINTS = 4


class Point(NamedTuple):
    step: int
    low_bytes: int
    high_bytes: int


class Thinned:
    """A series of any length in bounded memory: when it is full, neighbours merge and keep their extremes."""

    def __init__(self, max_points: int = MAX_POINTS) -> None:
        self.points: list[Point] = []
        self._max_points, self._stride, self._in_last = max_points, 1, 1

    def add(self, step: int, low_bytes: int, high_bytes: int) -> None:
        point = Point(step, low_bytes, high_bytes)
        if self._in_last < self._stride:
            self.points[-1], self._in_last = _merged(self.points[-1], point), self._in_last + 1
            return
        if len(self.points) == self._max_points:
            self.points = [_merged(*pair) for pair in zip(self.points[::2], self.points[1::2], strict=True)]
            self._stride *= 2
        self.points.append(point)
        self._in_last = 1

    def after(self, step: int) -> "Thinned":
        """The later points, counted from there."""
        later = Thinned(self._max_points)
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
        return self.steps_per_rise < 1.5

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
    if len(points) < _MIN_POINTS - ran_out:
        return None
    span_bytes = max(point.high_bytes for point in points) - min(point.low_bytes for point in points)
    drops = [at for at in range(1, len(points)) if points[at - 1].high_bytes - points[at].low_bytes > span_bytes / 4]
    if not drops:
        return _steady_rise(points)
    # Something is cleared now and then. A leak may have begun since, or show in the levels that it is cleared to.
    before, since = points[: drops[-1]], points[drops[-1] :]
    is_new_high = since[-1].low_bytes - max(point.high_bytes for point in before) > span_bytes / 4
    if (ran_out or (is_new_high and len(since) > len(before))) and (found := _steady_rise(since)):
        return found
    return _steady_rise([points[0], *(points[at] for at in drops)])


def _steady_rise(points: Sequence[Point]) -> Growth | None:
    floors = list(itertools.accumulate((point.low_bytes for point in reversed(points)), min))[::-1]
    total_bytes = floors[-1] - floors[0]
    least_bytes = total_bytes / len(points) / 4  # smaller rises are a trickle beside the one that matters
    rises = [index for index in range(1, len(floors)) if floors[index] - floors[index - 1] > least_bytes]
    rose_at_every_step = len(rises) == len(points) - 1 >= STEPS_TO_PROVE_GROWTH - 1 - _WARM_UP_POINTS
    if len(rises) < 2 or (total_bytes < MIN_GROWTH_BYTES and not rose_at_every_step):
        return None
    # These levels were reached before, and released.
    if max(point.high_bytes for point in points[: rises[0]]) - floors[0] > total_bytes / 2:
        return None
    gaps = [later - earlier for earlier, later in itertools.pairwise(rises)]
    if len(points) - 1 - rises[-1] > 1.5 * max(gaps) + 1:  # it has stopped
        return None
    # The later half sets the rate, so that a jump early on does not count.
    start = rises[(len(rises) - 1) // 2]
    count = len(rises) - 1 - rises.index(start)
    growth = Growth(
        points[rises[0] - 1]._replace(low_bytes=floors[rises[0] - 1]),
        points[-1],
        (floors[rises[-1]] - floors[start]) // count,
        max(1, points[rises[-1]].step - points[start].step) / count,
    )
    return growth if growth.bytes_per_step >= MIN_BYTES_PER_STEP or growth.bytes_per_rise >= MIB else None

"""The frontier as a curve. Both axes are logarithmic, since doubling a side is what people do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Record
from oomdoc.reports import frontier

_MARGIN = 0.1  # of an axis, at each end


@dataclass(frozen=True)
class Dot:
    x: float
    y: float  # 0 where nothing fits
    size: str
    batch: str


@dataclass(frozen=True)
class Curve:
    dots: list[Dot]
    line: str  # in a square of 1000
    job: Dot | None


def curve(record: Record) -> Curve | None:
    points, job = frontier.points(record), record.workload
    if not points or not job:
        return None
    sides = [max(each.size, default=1) for each in points]
    batches = [each.batch for each in points if each.batch > 0] + [job.batch or 1]
    dots = [
        Dot(
            x=_place(side, sides),
            y=_place(point.batch, batches) if point.batch > 0 else 0,
            size=frontier.size(point),
            batch=frontier.batch(point),
        )
        for side, point in zip(sides, points, strict=True)
    ]
    line = " ".join(f"{1000 * dot.x:.0f},{1000 * (1 - dot.y):.0f}" for dot in dots if dot.y)
    asked = [dot for dot, point in zip(dots, points, strict=True) if point.size == job.size and job.batch]
    return Curve(dots, line, Dot(asked[0].x, _place(batches[-1], batches), "", f"{job.batch:,}") if asked else None)


def _place(value: int, values: Sequence[int]) -> float:
    here, low, high = (math.log(max(1, each)) for each in (value, min(values), max(values)))
    return _MARGIN + (1 - 2 * _MARGIN) * ((here - low) / (high - low) if high > low else 0.5)

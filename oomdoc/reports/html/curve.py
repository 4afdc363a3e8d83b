"""The frontier as a curve. Both axes are logarithmic, since doubling a side is what people do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Record
from oomdoc.reports import frontier

_MARGIN = 0.1  # of an axis, at each end
_VIEW_UNITS = 1000  # the SVG's width and height, as in templates/charts.html


@dataclass(frozen=True)
class Dot:
    """A labelled point, in fractions of the chart from its bottom left."""

    x: float
    y: float  # 0 where nothing fits
    size: str
    batch: str


@dataclass(frozen=True)
class Curve:
    dots: list[Dot]
    line: str  # SVG points
    job: Dot | None  # the job's own size and batch


def curve(record: Record) -> Curve | None:
    points, job = frontier.points(record), record.workload
    if not points or not job:
        return None
    sides = [max(point.size, default=1) for point in points]
    batches = [point.batch for point in points if point.batch > 0] + [job.batch or 1]
    dots = [
        Dot(
            x=_place(side, sides),
            y=_place(point.batch, batches) if point.batch > 0 else 0,
            size=frontier.size(point),
            batch=frontier.batch(point),
        )
        for side, point in zip(sides, points, strict=True)
    ]
    line = " ".join(f"{_VIEW_UNITS * dot.x:.0f},{_VIEW_UNITS * (1 - dot.y):.0f}" for dot in dots if dot.y)
    at_own_size = [dot for dot, point in zip(dots, points, strict=True) if point.size == job.size]
    job_dot = None
    if at_own_size and job.batch:
        job_dot = Dot(x=at_own_size[0].x, y=_place(job.batch, batches), size="", batch=f"{job.batch:,}")
    return Curve(dots, line, job_dot)


def _place(value: int, values: Sequence[int]) -> float:
    """Place a value on a logarithmic axis that spans `values`, as a fraction of its length."""
    here = math.log(max(1, value))
    low = math.log(max(1, min(values)))
    high = math.log(max(1, max(values)))
    fraction = (here - low) / (high - low) if high > low else 0.5
    return _MARGIN + (1 - 2 * _MARGIN) * fraction

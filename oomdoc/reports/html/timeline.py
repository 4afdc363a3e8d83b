"""Memory over time as a stacked chart. Shapes are SVG that stretches; labels are HTML, so they stay readable."""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Record, Timeline
from oomdoc.reports.html.bars import limit_of, share
from oomdoc.system.units import format_bytes

# These two are judgements, which trade a chart's detail against the page's size.
MAX_POINTS = 600
_MAX_PHASES = 200
_VIEW_UNITS = 1000  # the SVG's width and height
_HEADROOM = 1.14  # times the highest point, to leave room for the peak's label
_FARTHEST_LIMIT = 5  # times the highest point; a limit further up would flatten the chart


@dataclass(frozen=True)
class Mark:
    """A labelled place, in fractions of the chart from its bottom left."""

    label: str
    x: float = 0.0
    y: float = 0.0


@dataclass(frozen=True)
class Band:
    name: str
    outline: str  # SVG points
    readings: list[str]  # its size at each point


@dataclass(frozen=True)
class Phase:
    name: str
    x: float
    width: float


@dataclass(frozen=True)
class Chart:
    unit: str
    title: str
    caption: str
    bands: list[Band]
    points: list[Mark]  # each with its place in time and its total
    resting_point: int  # what the legend shows until the reader moves
    phases: list[Phase]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    peak: Mark
    limit: Mark | None


def charts(record: Record) -> list[Chart]:
    over_steps = record.run.timeline if record.run else None
    present = filter(None, (over_steps, record.timeline))
    return [_chart(record, timeline) for timeline in present if timeline.series and len(set(timeline.positions)) > 1]


def _chart(record: Record, timeline: Timeline) -> Chart:
    layers = _layers(record, timeline)
    in_use = _totals([sizes for name, sizes in layers if name != "cache"], len(timeline.positions))
    is_marked = timeline.peak_position in timeline.positions
    peak = timeline.positions.index(timeline.peak_position) if is_marked else in_use.index(max(in_use))
    kept = _thinned(in_use, peak)
    layers = [(name, [sizes[index] for index in kept]) for name, sizes in layers]
    positions = [timeline.positions[index] for index in kept]
    totals = _totals([sizes for _, sizes in layers], len(kept))
    first = min(timeline.positions)
    last = max(timeline.positions)
    xs = [share(position - first, last - first) for position in positions]

    limit = limit_of(record)
    shown_limit = limit if limit and limit.bytes <= _FARTHEST_LIMIT * max(totals) else None
    top_bytes = _HEADROOM * max(*totals, shown_limit.bytes if shown_limit else 1)
    ran_out = record.peak and record.peak.at_failure and timeline is record.timeline and record.command != "explain"
    peak_label = f"{'ran out' if ran_out else 'peak'}: {format_bytes(in_use[peak])} in use"
    remark = f" The {limit.label.replace(':', ',')}, is far above the chart." if limit and not shown_limit else ""
    return Chart(
        unit=timeline.unit,
        title=_title(record, timeline),
        caption=_caption(record, timeline, overflows=bool(limit and max(totals) > limit.bytes)) + remark,
        bands=_bands(layers, xs, top_bytes),
        points=[
            Mark(f"{_moment(timeline, position)}: {format_bytes(total)} in all", round(x, 4))
            for position, total, x in zip(positions, totals, xs, strict=True)
        ],
        resting_point=kept.index(peak),
        phases=_phases(timeline, first, last),
        x_ticks=[Mark(f"{tick:,}", x=share(tick - first, last - first)) for tick in _ticks(first, last)],
        y_ticks=_memory_ticks(top_bytes),
        peak=Mark(peak_label, xs[kept.index(peak)], share(in_use[peak], top_bytes)),
        limit=Mark(shown_limit.label, y=shown_limit.bytes / top_bytes) if shown_limit else None,
    )


def _title(record: Record, timeline: Timeline) -> str:
    if timeline.unit == "step":
        return "Memory from step to step"
    step = record.peak and record.peak.step
    return f"Memory through step {step:,}" if step else "Memory over time"


def _caption(record: Record, timeline: Timeline, overflows: bool) -> str:
    axis = "Time runs in steps." if timeline.unit == "step" else "Time runs in allocations and frees."
    is_unlimited = overflows and record.command == "probe" and record.fits is False
    return f"{axis} The limit was lifted, to show the whole need." if is_unlimited else axis


def _moment(timeline: Timeline, position: int) -> str:
    begun = bisect.bisect_right(timeline.phases, position, key=lambda phase: phase.position)
    return f"{timeline.unit.capitalize()} {position:,}" + (f" ({timeline.phases[begun - 1].name})" if begun else "")


def _layers(record: Record, timeline: Timeline) -> list[tuple[str, list[int]]]:
    """List the chart's layers from the bottom up, each with its size at every point.

    With the context below and the cache above, the stack compares with the card's limit.
    """
    count = len(timeline.positions)
    layers = [(series.name, _padded(series.bytes, count)) for series in timeline.series]
    allocated = _totals([sizes for _, sizes in layers], count)
    reserved = _padded(timeline.reserved_bytes, count)
    cache = [max(0, whole - used) for whole, used in zip(reserved, allocated, strict=True)]
    context_bytes = max(0, record.peak.device_bytes - record.peak.reserved_bytes) if record.peak else 0
    stack = [("context", [context_bytes] * count), *layers, ("cache", cache)]
    return [(name, sizes) for name, sizes in stack if any(sizes)]


def _padded(sizes: Sequence[int], count: int) -> list[int]:
    return [max(0, size) for size in sizes[:count]] + [0] * (count - len(sizes))


def _totals(layers: list[list[int]], count: int) -> list[int]:
    return [sum(sizes) for sizes in zip([0] * count, *layers, strict=True)]


def _thinned(totals: list[int], peak: int) -> list[int]:
    """Choose the points to draw: the ends, the peak, and the fullest of each stretch, so that no spike is lost."""
    count = len(totals)
    stride = math.ceil(count / MAX_POINTS)
    stretches = (range(start, min(start + stride, count)) for start in range(0, count, stride))
    fullest = (max(stretch, key=totals.__getitem__) for stretch in stretches)
    return sorted({0, peak, count - 1, *fullest})


def _bands(layers: list[tuple[str, list[int]]], xs: list[float], top_bytes: float) -> list[Band]:
    bands = []
    floor = [0] * len(xs)
    for name, sizes in layers:
        roof = _totals([floor, sizes], len(xs))
        corners = [*zip(xs, roof, strict=True), *reversed(list(zip(xs, floor, strict=True)))]
        outline = " ".join(f"{x * _VIEW_UNITS:.0f},{(1 - size / top_bytes) * _VIEW_UNITS:.0f}" for x, size in corners)
        bands.append(Band(name, outline, [format_bytes(size) for size in sizes]))
        floor = roof
    return bands


def _phases(timeline: Timeline, first: int, last: int) -> list[Phase]:
    if not timeline.phases or len(timeline.phases) > _MAX_PHASES:
        return []
    edges = [*(share(phase.position - first, last - first) for phase in timeline.phases), 1.0]
    spans = zip(timeline.phases, itertools.pairwise(edges), strict=True)
    return [Phase(phase.name, start, end - start) for phase, (start, end) in spans if end > start]


def _ticks(low: int, high: int) -> range:
    """Up to six round whole numbers."""
    power = 10 ** max(0, math.floor(math.log10(max(1, high - low) / 5)))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    first_tick = (low + step - 1) // step * step
    return range(first_tick, high + 1, step)


def _memory_ticks(top_bytes: float) -> list[Mark]:
    """Mark round amounts in the largest unit, up to TiB, of which the axis holds at least two."""
    unit_bytes = 1024 ** min(4, max(0, int(math.log(top_bytes / 2, 1024))))
    sizes = (tick * unit_bytes for tick in _ticks(0, int(top_bytes / unit_bytes)))
    return [Mark(format_bytes(size).replace(".0 ", " ") if size else "0", y=size / top_bytes) for size in sizes]

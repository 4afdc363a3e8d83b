"""`--frontier`: the largest batch at several sizes."""

import dataclasses
from concurrent.futures import Executor

from oomdoc.jobs.plan import Size
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import MODEL, USAGE
from oomdoc.record.schema import Ceilings, FrontierPoint
from oomdoc.search.ceilings import MAX_SIDES, largest_batch
from oomdoc.search.devices import Devices
from oomdoc.trials.runner import Runner

_FACTORS = (0.5, 1.5, 2, 4)  # of each side. Few, since each costs a search
_TOLERANCE = 0.02  # of the batch. A judgement: the points only show a trend, and each halving costs a trial


def with_frontier(ceilings: Ceilings, devices: Devices, options: Options, pool: Executor) -> Ceilings:
    if not options.size:
        devices.notes.append("The model's input has no size to vary, so there is no frontier.")
        return ceilings
    runner = devices.search_runner
    assert runner
    sizes = sizes_around(options.size, ceilings.size_multiple or 1)
    others = pool.map(lambda size: _point(runner, options, size), sizes)
    given = FrontierPoint(options.size, ceilings.batch or 0, ceilings.batch_limit)
    return dataclasses.replace(ceilings, frontier=tuple(sorted([given, *others], key=lambda point: point.size)))


def sizes_around(given: Size, multiple: int) -> list[Size]:
    """The sizes to try. Each side moves by whole multiples, so that the model is likely to take them."""
    scaled = []
    for factor in _FACTORS:
        scaled.append(tuple(side + round(side * (factor - 1) / multiple) * multiple for side in given))
    most = MAX_SIDES[len(given)]
    return [size for size in dict.fromkeys(scaled) if size != given and min(size) > 0 and max(size) <= most]


def _point(runner: Runner, options: Options, size: Size) -> FrontierPoint:
    """The largest batch at one size. A small batch first says whether the model takes the size, and where to start."""
    options = dataclasses.replace(options, size=size, batch=min(options.batch or 1, 2 * options.accumulate))
    base = runner.run(options, None if runner.is_real else unlimited(runner.card))
    if base.kind in (MODEL, USAGE):
        return FrontierPoint(size, 0, MODEL)
    ceiling = largest_batch(runner, options, None, base, tolerance=_TOLERANCE)
    return FrontierPoint(size, ceiling.value or 0, ceiling.limit)

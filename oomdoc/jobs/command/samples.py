"""Find a data set's largest samples, as they are after collating, in a bounded time."""

import contextlib
import copy
import itertools
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset, default_collate, default_convert

from oomdoc.jobs.command.plan import Ranking, Scan
from oomdoc.jobs.shortening.sizes import shapes_in
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape
from oomdoc.watcher.case import LargeSample

# All of these are judgements. The times trade the user's wait against the chance of missing the largest sample.
SCAN_SECONDS = 15  # for one data set
_UNIFORM_SECONDS = 2  # where all samples so far are alike, and there is no hope of reading the rest
_LEAST_DRAWS = 256  # a smaller set is read again, since a size may be drawn at random. One of 2% is then met
_REDRAWS = 8  # of an outlier, to see whether its size is its own
_SLOW_SECONDS = 0.0005  # a sample. Above it, trials repeat a few samples in place of loading a whole batch
_MAX_RANKED = 1 << 16  # indices in a ranking: enough to fill a batch, and few enough to send to every trial
_MAX_PARTS = 3  # rankings that are kept, since each costs every trial a batch
_LEAST_OUTLIER_RATIO = 2  # to the median sample, for the report to name one
_SLIGHT_SHARE = 0.01  # of a sample's elements. A part that stays under it is named only at the next ratio
_LEAST_SLIGHT_PARTS_RATIO = 50

_UNCOLLATED = "uncollated"  # begins the name of a part as it is before collating
# From the draws so far, the seconds that they took and the seconds that are allowed, to whether to stop.
IsOver = Callable[[int, float, float], bool]


class _Draw(NamedTuple):
    """The size of one part of one sample, when it is loaded under one seed. These sort by their elements."""

    elements: int
    sample_index: int
    seed: int
    shape: Shape


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def own_random_numbers() -> Iterator[None]:
    """A context after which the job's random numbers go on as if it had not been."""
    states = random.getstate(), numpy.random.get_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
        torch.default_generator.set_state(states[2])


class _CloningTensors(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and type(args[0]) is torch.Tensor and not args[0].requires_grad:
            return args[0].clone()
        return function(*args, **(kwargs or {}))


def copy_of(sample: Any) -> Any:
    """A deep copy, but not of the whole storage behind a view, which may be the whole data set."""
    with _CloningTensors():
        return copy.deepcopy(sample)


class SampleReader:
    """Gives the shapes that one sample has in a batch of its own."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], makes_batches: bool) -> None:
        self._dataset = dataset
        self._collate = collate
        self._makes_batches = makes_batches
        # Of a sample, in the batch that is collated. Mixup needs two, and with 0 the sample is taken as it is.
        self._copies = 0 if collate in (default_collate, default_convert) else 1

    @property
    def is_uniform(self) -> bool:
        """Whether all samples are known to be alike, without reading any."""
        return type(self._dataset) is TensorDataset and not self._copies

    def shapes(self, index: Any, seed: int | None = None) -> list[tuple[str, Shape]]:
        if seed is not None:
            seed_host(seed)
        sample = self._dataset[index]
        while self._copies:
            if seed is not None:  # again, so that a whole batch can be collated with the same draw
                seed_host(seed)
            try:
                return [*self._collated_shapes(sample), *shapes_in(sample, _UNCOLLATED)]
            except Exception:
                self._copies = 2 if self._copies == 1 else 0
        return list(shapes_in(sample))

    def _collated_shapes(self, sample: Any) -> list[tuple[str, Shape]]:
        copies = [copy_of(sample) for _ in range(self._copies)]  # collating may change a sample
        if not self._makes_batches:
            return list(shapes_in(self._collate(copies[0])))
        shapes = shapes_in(self._collate(copies))
        return [(name, shape[1:] if shape[:1] == (self._copies,) else shape) for name, shape in shapes]


def scan(reader: SampleReader, indices: Sequence[int], place: Place | None, is_over: IsOver) -> Scan:
    """Rank the samples by size. They are read in a seeded random order, so that a part stands for the whole."""
    total = len(indices)
    if reader.is_uniform:
        return Scan(total, total)
    with own_random_numbers():
        started_seconds = time.monotonic()
        all_parts, draws = _draws(reader, indices, is_over)
        parts = [part for name, part in all_parts.items() if not name.startswith(_UNCOLLATED)]
        is_slow = time.monotonic() - started_seconds > _SLOW_SECONDS * draws
        usual_elements = sum(sorted(part)[len(part) // 2].elements for part in parts)
        varying = [sorted(part, reverse=True) for part in parts if _varies(part)]
        varying.sort(key=lambda part: (_is_slight(part[0], usual_elements), -_ratio(part)))
        outlier = next((part for part in varying if _is_outlier(part, usual_elements, reader)), None)
    # Collating may pad along two axes and then flatten them, as into patches.
    padded = [part for name, part in all_parts.items() if name.startswith(_UNCOLLATED) and len(_varying_axes(part)) > 1]
    ranked = [*varying, *(sorted(part, reverse=True) for part in padded if varying)]
    rankings = {(*ranking.extremes[1:], *ranking.shapes): ranking for ranking in map(_ranking, ranked)}
    notable = [part for part in varying if not _is_slight(part[0], usual_elements)]
    return Scan(
        total=total,
        scanned=min(draws, total),
        rankings=tuple(rankings.values())[:_MAX_PARTS],
        outlier=_large_sample(outlier, total, place) if outlier else None,
        is_slow=is_slow,
        varies_slightly=not notable,
        may_have_larger=draws < total and any(map(_has_lone_extreme, notable)),
    )


def _draws(reader: SampleReader, indices: Sequence[int], is_over: IsOver) -> tuple[dict[str, list[_Draw]], int]:
    """The sizes of each part, and how many samples were loaded for them."""
    parts: dict[str, list[_Draw]] = defaultdict(list)
    started_seconds = time.monotonic()
    varies = False
    count = 0
    for index in itertools.islice(_shuffled(indices), max(len(indices), _LEAST_DRAWS)):
        for name, shape in reader.shapes(index, seed=count):
            parts[name].append(_Draw(math.prod(shape), index, count, shape))
            varies = varies or (shape != parts[name][0].shape and not name.startswith(_UNCOLLATED))
        count += 1
        seconds = time.monotonic() - started_seconds
        is_hopeless = not varies and seconds / count * len(indices) > SCAN_SECONDS
        if is_over(count, seconds, _UNIFORM_SECONDS if is_hopeless or count >= len(indices) else SCAN_SECONDS):
            break
    return parts, count


def _shuffled(indices: Sequence[int]) -> Iterator[int]:
    """Yield the indices out of order, over and over, by a stride. There may be billions, so no list is made."""
    count = len(indices)
    generator = random.Random(0)
    stride = generator.randrange(1, count + 1)
    while math.gcd(stride, count) != 1:
        stride = generator.randrange(1, count + 1)
    return (int(indices[position * stride % count]) for position in itertools.count())


def _varies(part: list[_Draw]) -> bool:
    return any(draw.shape != part[0].shape for draw in part)


def _varying_axes(part: list[_Draw]) -> list[int]:
    axes = range(min(len(draw.shape) for draw in part))
    return [axis for axis in axes if any(draw.shape[axis] != part[0].shape[axis] for draw in part)]


def _ranking(largest_first: list[_Draw]) -> Ranking:
    """Each sample counts with its largest draw. Padding takes a batch to the longest along each axis."""
    extremes = [max(largest_first, key=lambda draw: draw.shape[axis]) for axis in _varying_axes(largest_first)]
    best: dict[int, _Draw] = {}
    for draw in largest_first[:_MAX_RANKED]:
        best.setdefault(draw.sample_index, draw)
    best.update({draw.sample_index: draw for draw in extremes if draw.sample_index != largest_first[0].sample_index})
    return Ranking(
        shapes={index: draw.shape for index, draw in best.items()},
        seeds={index: draw.seed for index, draw in best.items()},
        extremes=tuple(dict.fromkeys(draw.sample_index for draw in extremes)),
    )


def _has_lone_extreme(part: list[_Draw]) -> bool:
    """Whether only one sample is as long as the longest, along some axis. A limit would have been met by several."""
    sides = ([draw.shape[axis] for draw in part] for axis in _varying_axes(part))
    return any(lengths.count(max(lengths)) == 1 for lengths in sides)


def _ratio(largest_first: list[_Draw]) -> float:
    return largest_first[0].elements / max(1, largest_first[len(largest_first) // 2].elements)


def _is_slight(largest: _Draw, usual_elements: int) -> bool:
    return largest.elements < _SLIGHT_SHARE * usual_elements


def _is_outlier(largest_first: list[_Draw], usual_elements: int, reader: SampleReader) -> bool:
    """Whether to name its largest. A few more boxes beside a whole picture change nothing, though thousands may."""
    largest = largest_first[0]
    least_ratio = _LEAST_SLIGHT_PARTS_RATIO if _is_slight(largest, usual_elements) else _LEAST_OUTLIER_RATIO
    if _ratio(largest_first) < least_ratio:
        return False
    redrawn = (dict(reader.shapes(largest.sample_index, seed)).values() for seed in range(_REDRAWS))
    return all(largest.shape in shapes for shapes in redrawn)


def _large_sample(largest_first: list[_Draw], total: int, place: Place | None) -> LargeSample:
    largest, median = largest_first[0], largest_first[len(largest_first) // 2]
    return LargeSample(largest.sample_index, total, largest.shape, median.shape, _ratio(largest_first), place)

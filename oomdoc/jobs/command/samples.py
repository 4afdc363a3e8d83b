"""Find a data set's largest samples, in a bounded time."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset

from oomdoc.jobs.command.plan import Scan
from oomdoc.system.frames import Place
from oomdoc.watcher.case import LargeSample

# All of these are judgements. The times trade the user's wait against the chance of missing the largest sample.
SCAN_SECONDS = 15  # for one data set
_UNIFORM_SECONDS = 2  # where all samples so far are alike, and there is no hope of reading the rest
_SLOW_SECONDS = 0.0005  # a sample. Above it, trials repeat a few samples in place of loading a whole batch
_MAX_RANKED = 1 << 16  # indices in a ranking: enough to fill a batch, and few enough to send to every trial
_MAX_PARTS = 3  # rankings that are kept, since each costs every trial a batch
_MAX_DEPTH = 4  # of containers within a sample
_MAX_FIELDS = 16  # a longer list is taken for a sequence, not for a sample's fields
_MAX_NAME_CHARACTERS = 256  # about the longest that a file's name can be
_LEAST_OUTLIER_RATIO = 2  # to the median sample, for the report to name one
_SLIGHT_SHARE = 0.01  # of a sample's elements. A part that stays under it is named only at the next ratio
_LEAST_SLIGHT_PARTS_RATIO = 50

Shape = tuple[int, ...]


class _PartSize(NamedTuple):
    """The size of one part of one sample. These sort by their elements."""

    elements: int
    sample_index: int
    shape: Shape


def scan(dataset: Any, indices: Sequence[int], place: Place | None) -> Scan:
    """Rank the samples by size. They are read in a seeded random order, so that a part stands for the whole."""
    if type(dataset) is TensorDataset:
        return Scan(len(indices), len(indices), place)
    parts: dict[str, list[_PartSize]] = defaultdict(list)
    started = time.monotonic()
    scanned = 0
    varies = False
    for index in _shuffled(indices):
        for name, shape in _shapes(dataset[index]):
            parts[name].append(_PartSize(math.prod(shape), index, shape))
            if shape != parts[name][0].shape:
                varies = True
        scanned += 1
        seconds = time.monotonic() - started
        is_hopeless = seconds > _UNIFORM_SECONDS and seconds / scanned * len(indices) > SCAN_SECONDS
        if seconds > SCAN_SECONDS or (is_hopeless and not varies):
            break
    ranked = [sorted(sizes, reverse=True) for sizes in parts.values() if min(sizes).elements < max(sizes).elements]
    ranked.sort(key=lambda sizes: -_outlier(sizes, len(indices), place).ratio)
    rankings = dict.fromkeys(_ranking(sizes) for sizes in ranked)
    usual_elements = sum(sorted(sizes)[len(sizes) // 2].elements for sizes in parts.values())
    outliers = (_outlier(sizes, len(indices), place) for sizes in ranked)
    return Scan(
        total=len(indices),
        scanned=scanned,
        place=place,
        rankings=tuple(rankings)[:_MAX_PARTS],
        outlier=next((outlier for outlier in outliers if _is_notable(outlier, usual_elements)), None),
        is_slow=time.monotonic() - started > _SLOW_SECONDS * scanned,
    )


def _shuffled(indices: Sequence[int]) -> Iterator[int]:
    """Yield the indices out of order, by a stride that visits each once. There may be billions, so no list is made."""
    count = len(indices)
    generator = random.Random(0)
    stride = generator.randrange(1, count + 1)
    while math.gcd(stride, count) != 1:
        stride = generator.randrange(1, count + 1)
    return (int(indices[position * stride % count]) for position in range(count))


def _ranking(largest_first: list[_PartSize]) -> tuple[int, ...]:
    return tuple(size.sample_index for size in largest_first[:_MAX_RANKED])


def _outlier(largest_first: list[_PartSize], total: int, place: Place | None) -> LargeSample:
    largest = largest_first[0]
    median = largest_first[len(largest_first) // 2]
    ratio = largest.elements / max(1, median.elements)
    return LargeSample(largest.sample_index, total, largest.shape, median.shape, ratio, place)


def _is_notable(outlier: LargeSample, usual_elements: int) -> bool:
    """Whether to name it. A few more boxes beside a whole picture change nothing, though thousands may."""
    is_slight_part = math.prod(outlier.shape) < _SLIGHT_SHARE * usual_elements
    return outlier.ratio >= (_LEAST_SLIGHT_PARTS_RATIO if is_slight_part else _LEAST_OUTLIER_RATIO)


def _shapes(sample: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Shape]]:
    """Each part of a sample that has a size: an array, a picture, a text or a list."""
    shape = getattr(sample, "shape", None)
    if isinstance(shape, tuple):
        yield name, tuple(shape)
    elif hasattr(sample, "getbands"):  # a PIL image
        yield name, (sample.height, sample.width)
    elif isinstance(sample, str):
        if " " in sample or len(sample) > _MAX_NAME_CHARACTERS:  # a text, not a file's name
            yield name, (len(sample),)
    elif isinstance(sample, tuple | list) and depth and _is_sequence(sample):
        yield name, (len(sample),)
    elif depth < _MAX_DEPTH:
        for key, part in _fields(sample):
            yield from _shapes(part, f"{name}.{key}", depth + 1)


def _is_sequence(values: Sequence[Any]) -> bool:
    """Whether a list is one part, such as a text's tokens, as opposed to several fields."""
    return len(values) > _MAX_FIELDS or all(isinstance(value, int | float | str) for value in values)


def _fields(sample: Any) -> list[tuple[Any, Any]]:
    if isinstance(sample, tuple | list):
        return [("", sample)] if _is_sequence(sample) else list(enumerate(sample))
    if isinstance(sample, Mapping):
        return list(sample.items())
    return list(sample.to_dict().items() if hasattr(sample, "to_dict") else getattr(sample, "__dict__", {}).items())

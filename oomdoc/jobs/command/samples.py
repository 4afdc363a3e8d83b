"""Find a data set's largest samples, in a bounded time."""

import math
import random
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import TensorDataset

from oomdoc.jobs.command.plan import Scan
from oomdoc.system.frames import Place
from oomdoc.watcher.case import LargeSample

SCAN_SECONDS = 15
_UNIFORM_SECONDS = 2  # where all samples so far are alike, and there is no hope of reading the rest
_SLOW_SECONDS = 0.0005  # a sample
_MAX_RANKED = 1 << 16
_MAX_PARTS = 3
_MAX_DEPTH = 4
_MAX_FIELDS = 16
_LEAST_OUTLIER_RATIO = 2

Shape = tuple[int, ...]


def scan(dataset: Any, indices: Sequence[int], place: Place | None) -> Scan:
    """In a seeded random order, so that a part stands for the whole."""
    if type(dataset) is TensorDataset:
        return Scan(len(indices), len(indices), place)
    parts: dict[str, list[tuple[int, int, Shape]]] = defaultdict(list)
    started, scanned, varies = time.monotonic(), 0, False
    for index in _shuffled(indices):
        for name, shape in _shapes(dataset[index]):
            parts[name].append((math.prod(shape), index, shape))
            varies |= shape != parts[name][0][2]
        scanned, seconds = scanned + 1, time.monotonic() - started
        is_hopeless = seconds > _UNIFORM_SECONDS and seconds / scanned * len(indices) > SCAN_SECONDS
        if seconds > SCAN_SECONDS or (is_hopeless and not varies):
            break
    ranked = [sorted(sizes, reverse=True) for sizes in parts.values() if min(sizes)[0] < max(sizes)[0]]
    ranked.sort(key=lambda sizes: -_outlier(sizes, len(indices), place).ratio)
    rankings = dict.fromkeys(tuple(index for _, index, _ in sizes[:_MAX_RANKED]) for sizes in ranked)
    outlier = _outlier(ranked[0], len(indices), place) if ranked else None
    return Scan(
        total=len(indices),
        scanned=scanned,
        place=place,
        rankings=tuple(rankings)[:_MAX_PARTS],
        outlier=outlier if outlier and outlier.ratio >= _LEAST_OUTLIER_RATIO else None,
        is_slow=time.monotonic() - started > _SLOW_SECONDS * scanned,
    )


def _shuffled(indices: Sequence[int]) -> Iterator[int]:
    """By a stride that visits each once, since there may be billions."""
    count, chance = len(indices), random.Random(0)
    stride = next(each for each in iter(lambda: chance.randrange(1, count + 1), 0) if math.gcd(each, count) == 1)
    return (int(indices[at * stride % count]) for at in range(count))


def _outlier(largest_first: list[tuple[int, int, Shape]], total: int, place: Place | None) -> LargeSample:
    (elements, index, shape), (usual, _, usual_shape) = largest_first[0], largest_first[len(largest_first) // 2]
    return LargeSample(index, total, shape, usual_shape, elements / max(1, usual), place)


def _shapes(sample: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Shape]]:
    """Each part of a sample that has a size: an array, a picture, a text or a list."""
    if isinstance(shape := getattr(sample, "shape", None), tuple):
        yield name, tuple(shape)
    elif hasattr(sample, "getbands"):  # a PIL image
        yield name, (sample.height, sample.width)
    elif isinstance(sample, str):
        if " " in sample or len(sample) > 256:  # a text, not a file's name
            yield name, (len(sample),)
    elif isinstance(sample, tuple | list) and depth and (len(sample) > _MAX_FIELDS or _holds_numbers(sample)):
        yield name, (len(sample),)
    elif depth < _MAX_DEPTH:
        for key, part in _fields(sample):
            yield from _shapes(part, f"{name}.{key}", depth + 1)


def _holds_numbers(values: Sequence[Any]) -> bool:
    return all(isinstance(each, int | float | str) for each in values)


def _fields(sample: Any) -> list[tuple[Any, Any]]:
    if isinstance(sample, tuple | list):
        return [("", sample)] if len(sample) > _MAX_FIELDS or _holds_numbers(sample) else list(enumerate(sample))
    if isinstance(sample, Mapping):
        return list(sample.items())
    return list(sample.to_dict().items() if hasattr(sample, "to_dict") else getattr(sample, "__dict__", {}).items())

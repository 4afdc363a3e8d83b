"""The batches that a trial's loaders give: their own, their worst, or one that was loaded before."""

import contextlib
import copy
import enum
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from torch.utils.data import BatchSampler, SequentialSampler

from oomdoc.jobs.command.fetching import Alike, Seeded, SeededIndex
from oomdoc.jobs.command.plan import Ranking, Scan
from oomdoc.jobs.command.samples import own_random_numbers

_MAX_BATCHES_SEARCHED = 200_000  # for the worst. A judgement: a script's own sampler may never end
_RARE_DEVIATIONS = 5.2  # from the mean: a normal sum is that high once in ten million batches


class Wish(enum.Enum):
    """What the next batch is to be."""

    OWN = enum.auto()
    WORST = enum.auto()
    LAST = enum.auto()  # of the size that the epoch's last has


class Batches:
    """Chooses the indices of one loader's batches. Its pass sets `wish` before each, and its sampler calls `from_`."""

    def __init__(self, is_hurried: bool = False) -> None:
        """A trial that `is_hurried` loads one batch of samples that are all alike, and no other."""
        self._is_hurried = is_hurried
        self.scan: Scan | None = None
        self.wish = Wish.OWN
        self.is_shortened = False  # so nothing is gained by loading new samples that are all alike
        self._worst: list[Any] | None = None
        self._served = 0
        self._reused: dict[int, Alike] = {}  # by their size

    @property
    def worst_count(self) -> int:
        return len(self._worst or ())

    def find_worst(self, sampler: Any, scan: Scan | None) -> None:
        self.scan = scan
        if self._worst is None and scan:
            plain = _plain_sampler(sampler)
            is_shuffled = plain and type(plain.sampler) is not SequentialSampler
            size = min(plain.batch_size, scan.total) if plain else 1
            self._worst = []
            for ranking in scan.rankings:
                found = [_worst_combination(ranking, size)] if is_shuffled else _worst_of_own(sampler, ranking)
                self._worst += [batch for batch in found if batch not in self._worst]

    def from_(self, sampler: Any) -> Iterator[Any]:
        plain = _plain_sampler(sampler)
        batches: Iterable[Any] = sampler
        full_batch = self._reused.get(sampler.batch_size) if type(sampler) is BatchSampler else None
        if full_batch and self._is_reusing:  # shuffling a million indices takes as long as a step
            batches = itertools.repeat(full_batch, len(sampler))
        for position, batch in enumerate(batches, 1):
            is_last = self.wish is Wish.LAST or (batches is not sampler and position == len(sampler))
            if is_last and plain:
                batch = batch[: _last_size(plain)]
            if self._worst and (self.wish is Wish.WORST or (self._is_worst_enough and not is_last)):
                self._served += 1
                batch = self._worst[(self._served - 1) % len(self._worst)]
            elif plain and self._is_reusing:
                batch = self._reused.setdefault(len(batch), Alike(batch))
            yield batch

    @property
    def _is_worst_enough(self) -> bool:
        """Whether other batches would be slow to load, and differ from the worst only in a slight part."""
        return bool(self.scan and self.scan.is_slow and self.scan.varies_slightly)

    @property
    def _is_reusing(self) -> bool:
        scan = self.scan
        return bool(scan and not scan.rankings and (scan.is_slow or self.is_shortened or self._is_hurried))


def _plain_sampler(sampler: Any) -> BatchSampler | None:
    """Torch's own, if that makes the batches. A script may wrap it, to repeat it for ever."""
    candidates = (sampler, getattr(sampler, "sampler", None))
    return next((one for one in candidates if getattr(type(one), "__iter__", None) is BatchSampler.__iter__), None)


def _last_size(sampler: BatchSampler) -> int:
    with contextlib.suppress(TypeError):  # its samples have no count
        return (not sampler.drop_last and len(sampler.sampler) % sampler.batch_size) or sampler.batch_size  # type: ignore[arg-type]
    return sampler.batch_size


def _worst_combination(ranking: Ranking, size: int) -> Seeded:
    """The worst batch that shuffling is likely ever to make.

    It has the largest samples, which decide a padded batch. Where samples are joined, as graphs are, their sum decides,
    and no shuffle puts hundreds of the largest together. So it has only as many as bring the sum to a rare height.
    """
    first = ranking.extremes if 1 < len(ranking.extremes) <= size else ()
    largest = list(itertools.islice(itertools.cycle(dict.fromkeys([*first, *ranking.shapes])), size))
    elements = {index: math.prod(shape) for index, shape in ranking.shapes.items()}
    ranked, counts = list(elements), numpy.array(list(elements.values()), dtype=float)
    rare_sum = counts[0] + (size - 1) * counts.mean() + _RARE_DEVIATIONS * math.sqrt(size - 1) * counts.std()
    # From a usual batch, smallest first.
    batch = [ranked[(2 * position + 1) * len(ranked) // (2 * size)] for position in reversed(range(size))]
    total = sum(map(elements.__getitem__, batch))
    for position, index in enumerate(largest):
        if position >= max(1, len(first)) and total >= rare_sum:
            break
        total += elements[index] - elements[batch[position]]
        batch[position] = index
    return _seeded(batch, ranking)


def _worst_of_own(sampler: Iterable[Any], ranking: Ranking) -> list[Any]:
    """The sampler's own batches that are largest if padded, and if joined end to end."""
    worst: dict[str, tuple[Any, Any]] = {}
    with own_random_numbers(), contextlib.suppress(TypeError):  # it gives something other than indices
        for batch in itertools.islice(sampler, _MAX_BATCHES_SEARCHED):
            indices = batch if isinstance(batch, Iterable) else [batch]
            shapes = [ranking.shapes[index] for index in indices if index in ranking.shapes]
            joined = sum(map(math.prod, shapes))
            padded = len(indices) * math.prod(map(max, zip(*shapes, strict=False)))  # type: ignore[arg-type]
            for way, size in (("padded", (padded, joined)), ("joined", (joined, padded))) if shapes else ():
                if way not in worst or size > worst[way][0]:
                    worst[way] = size, copy.copy(batch)  # a sampler may go on to empty its list
    return [_with_seeds(batch, ranking) for _, batch in worst.values()]


def _with_seeds(batch: Any, ranking: Ranking) -> Any:
    if isinstance(batch, Iterable):
        return _seeded(batch, ranking)
    index = SeededIndex(batch)
    index.seed = ranking.seeds[batch]
    return index


def _seeded(indices: Iterable[int], ranking: Ranking) -> Seeded:
    batch = Seeded(indices)
    batch.seeds = [ranking.seeds.get(index, 0) for index in batch]
    batch.leader = max(range(len(batch)), key=lambda at: math.prod(ranking.shapes.get(batch[at], ())))
    return batch

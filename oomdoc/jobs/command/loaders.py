"""A script's loaders: cut short, and serving their largest samples. Their lengths stay true."""

import contextlib
import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from oomdoc.compat import patches
from oomdoc.jobs.command.passes import Loader, Pass, Passes
from oomdoc.jobs.command.plan import LoaderLine, Scan
from oomdoc.jobs.command.samples import scan
from oomdoc.system import frames

# All four are judgements.
_MAX_LOADERS_TRACED = 20  # back to the lines that made them. A script may make one at every step
_DISTINCT_SAMPLES = 16  # in a batch, where all are alike and slow to load. The rest are copies, which saves time
_MAX_BATCHES_SEARCHED = 200_000  # for the one with the largest sample. A script's own sampler may never end
_FEW_BATCHES = 3  # an epoch of no more cannot spare one for ordinary samples


class Loaders:
    """Follows a script's loaders: cuts their passes short, and has them serve their largest samples.

    `ScriptRun` makes one before the script starts, which patches `DataLoader` for the rest of the process. Each loader
    is adopted as the script makes it; fastai's come through frameworks.py. Iterating over one opens a `Pass`. When the
    trial ends, `ScriptRun` reads the scans and the main loader for its plan and its coverage.
    """

    def __init__(self, passes: Passes, scans: Mapping[tuple[str, int], Scan] | None) -> None:
        """Without `scans`, each data set is scanned at its first use."""
        self.lines: list[LoaderLine] = []  # that led to a loader, in the first trial
        self.made: list[Loader] = []
        self.scans = dict(scans or {})
        self._may_scan = scans is None
        self._passes = passes
        self._known: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._cut_classes: set[type] = set()
        passes.stop_rule.has_unused_loader = lambda: bool(self.unused())
        patches.LOADER_INIT.wrap(self._make)
        patches.LOADER_ITERATOR.wrap(_start_few_workers)
        patches.FETCH_BATCH.wrap(_fetch)
        own_sampler = patches.LOADER_INDICES.get().fget

        def largest_first(loader: Any) -> _WorstCaseSampler:
            return _WorstCaseSampler(own_sampler(loader), lambda: self._scan_of(loader))

        patches.LOADER_INDICES.set(property(largest_first))

    def unused(self) -> list[Loader]:
        used = {loader.dataset_id for loader in self.made if loader.is_used}  # a framework may have made its own copy
        return [loader for loader in self.made if loader.dataset_id not in used]

    def main_loader(self) -> Loader | None:
        """The loader of training or, failing that, of evaluation."""
        passes = self._passes.all
        # A check of validation before training may be left open, and so seem to feed the first step.
        training = sorted((one_pass for one_pass in passes if one_pass.trains), key=lambda one: -one.batches)
        used = training or [one_pass for one_pass in passes if one_pass.evaluates]
        chosen = used[0] if used else self._passes.latest
        return chosen.loader if chosen else None

    def adopt(self, loader: Any, batch: int | None) -> None:
        """Cut short any object that gives batches of its `dataset`."""
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)  # which may give one rank its share
        known = Loader(frames.users_place(), batch, id(loader.dataset), _length(sampler) or _length(loader.dataset))
        if self._may_scan and len(self.made) < _MAX_LOADERS_TRACED:
            self.lines += _users_lines(batch)
        self._known[loader] = known
        self.made.append(known)
        owner = _class_with_iter(loader)
        if owner not in self._cut_classes:
            self._cut_classes.add(owner)
            patches.wrap_iteration(owner, lambda start, instance: self._iterate(start, instance, owner))

    def _make(self, make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        self.adopt(loader, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None))

    def _iterate(self, start: Callable[[Any], Iterator[Any]], loader: Any, owner: type) -> Iterator[Any]:
        known = self._known.get(loader)
        # A subclass that calls its parent's may expect that one never to end.
        if not known or _class_with_iter(loader) is not owner:
            return start(loader)
        known.is_used = True
        return _ShortIterator(start(loader), self._passes.open(known, _length(loader)))

    def _scan_of(self, loader: Any) -> Scan | None:
        dataset = loader.dataset
        known = self._known.get(loader)
        length = None if isinstance(dataset, IterableDataset) else _length(dataset)
        if not length:
            return None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        indices = getattr(sampler, "indices", range(length))  # a sampler of a subset has its own
        key = (type(dataset).__name__, len(indices))
        if self._may_scan and key not in self.scans:
            with contextlib.suppress(Exception):  # its keys are not 0 to N, or the script will meet the error itself
                self.scans[key] = scan(dataset, indices, known.place if known else frames.users_place())
        if known:
            known.scan = self.scans.get(key)
        return self.scans.get(key)


class CutShort(StopIteration):
    """Ends a pass early. A script sees it only if it counts on as many batches as its loader's length."""


class _ShortIterator:
    """Wraps a loader's iterator, and ends when its `Pass` has shown enough. `Loaders` makes one for each pass."""

    def __init__(self, batches: Iterator[Any], this_pass: Pass) -> None:
        self._batches = batches
        self._pass = this_pass

    def __iter__(self) -> "_ShortIterator":
        return self

    def __next__(self) -> Any:
        if not self._pass.wants_more():
            raise CutShort
        try:
            return next(self._batches)
        except StopIteration:
            self._pass.close(is_cut=False)
            raise

    def __del__(self) -> None:
        """Close the pass of a loop that counts its batches or breaks off, and so never asks for one more."""
        if self._pass.is_open and self._pass.batches > 1:
            self._pass.close(is_cut=False)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class _WorstCaseSampler:
    """Stands in for a loader's sampler. It picks the largest samples or, if all are alike and slow, repeats a few."""

    def __init__(self, sampler: Any, scan_of: Callable[[], Scan | None]) -> None:
        self._sampler = sampler
        self._scan_of = scan_of

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        found = self._scan_of()
        sampler = self._sampler
        is_plain = isinstance(sampler, BatchSampler) or isinstance(getattr(sampler, "sampler", None), BatchSampler)
        if found and found.rankings:
            return _largest(sampler, found) if is_plain else _holding_largest(sampler, found)
        if found and found.is_slow and is_plain:
            return (_with_few_distinct(batch) for batch in sampler)
        return iter(sampler)


def _largest(sampler: Iterable[list[int]], found: Scan) -> Iterator[list[int]]:
    """Yield batches of the largest samples, after one ordinary batch.

    A real run, too, would lay out its memory before it met the worst.
    """
    for position, batch in enumerate(sampler):
        largest = list(found.rankings[position % len(found.rankings)][: len(batch)])
        is_ordinary = position == 0 and _FEW_BATCHES * len(batch) < found.total
        yield batch if is_ordinary else _Largest([*largest, *batch[len(largest) :]])


def _holding_largest(sampler: Iterable[Any], found: Scan) -> Iterator[Any]:
    """Yield the sampler's first batch, and then repeat its batch that holds the largest sample.

    A sampler of the script's own groups samples in its own way, so one of its batches is used as it is.
    """
    largest = found.rankings[0][0]
    searched = itertools.islice(sampler, _MAX_BATCHES_SEARCHED)
    worst = next((batch for batch in searched if _holds(batch, largest)), None)
    return (batch if worst is None or position == 0 else worst for position, batch in enumerate(sampler))


def _holds(batch: Any, index: int) -> bool:
    """Whether the batch has that sample. A loader that makes no batches gives single indices."""
    return index in (batch if isinstance(batch, Iterable) else [batch])


def _with_few_distinct(batch: list[int]) -> "_Repeating":
    repeated = itertools.cycle(batch[:_DISTINCT_SAMPLES])
    return _Repeating(itertools.islice(repeated, len(batch)))


class _Repeating(list[int]):
    """Indices that repeat, of samples that need only be loaded once."""


class _Largest(list[int]):
    """Indices that the script would not have put together, the largest sample first."""


def _fetch(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Load one batch. If the largest samples cannot be collated together, the very largest is repeated instead."""
    if isinstance(indices, _Largest):
        with contextlib.suppress(RuntimeError, ValueError):
            return fetch(fetcher, list(indices))
        indices = _Repeating(indices[:1] * len(indices))  # the script only ever batches samples of one shape
    if not isinstance(indices, _Repeating):
        return fetch(fetcher, indices)
    loaded = {index: fetcher.dataset[index] for index in set(indices)}
    return fetcher.collate_fn([copy.deepcopy(loaded[index]) for index in indices])  # collating may change a sample


def _start_few_workers(start: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Start a loader without its workers, which would each load batches that are never used.

    One stays where the data may depend on there being any.
    """
    count = loader.num_workers
    needs_one = isinstance(loader.dataset, IterableDataset) or loader.timeout or _is_users(loader.worker_init_fn)
    loader.num_workers = min(count, 1 if needs_one else 0)
    try:
        return start(loader)
    finally:
        loader.num_workers = count


def _users_lines(batch: int | None) -> Iterator[LoaderLine]:
    for frame in frames.live_stack(sys._getframe()):
        file, line = frame["filename"], frame["line"]
        if frames.origin_of(file) == frames.USER:
            yield LoaderLine(file, line, frames.source_line(file, line) or "", batch)


def _class_with_iter(loader: Any) -> type:
    """The class whose `__iter__` this loader uses."""
    return next(base for base in type(loader).__mro__ if "__iter__" in vars(base))


def _is_users(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return bool(code) and frames.origin_of(code.co_filename) == frames.USER  # type: ignore[union-attr]


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None

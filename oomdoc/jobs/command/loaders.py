"""A script's loaders: cut short, and serving their largest samples. Their lengths stay true."""

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from oomdoc.compat import patches
from oomdoc.jobs.command.passes import Loader, Pass, Passes
from oomdoc.jobs.command.plan import Scan
from oomdoc.jobs.command.samples import scan
from oomdoc.jobs.command.switches import LOADER, Switch
from oomdoc.system import frames

_DISTINCT_SAMPLES = 16  # in a batch, where all are alike and slow to load
_MAX_BATCHES_SEARCHED = 200_000


class Loaders:
    def __init__(
        self, passes: Passes, scans: Mapping[tuple[str, int], Scan] | None, batches: Mapping[int, int]
    ) -> None:
        """Without `scans`, each data set is scanned at its first use. `batches` are to be replaced, wherever given."""
        self.made: list[Loader] = []
        self.scans, self._may_scan = dict(scans or {}), scans is None
        self._passes, self._batches = passes, batches
        self._known: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._cut_classes: set[type] = set()
        passes.stop_rule.has_unused_loader = lambda: bool(self.unused())
        patches.LOADER_INIT.wrap(self._make)
        patches.BATCH_SAMPLER_INIT.wrap(self._make_sampler)
        patches.LOADER_ITERATOR.wrap(_start_few_workers)
        patches.FETCH_BATCH.wrap(_fetch)
        usual = patches.LOADER_INDICES.get().fget
        patches.LOADER_INDICES.set(property(lambda loader: _Worst(usual(loader), lambda: self._scan_of(loader))))

    def unused(self) -> list[Loader]:
        used = {each.dataset_id for each in self.made if each.is_used}  # a framework may have made its own copy
        return [each for each in self.made if each.dataset_id not in used]

    def main_loader(self) -> Loader | None:
        """That of training or, failing that, of evaluation."""
        passes = self._passes.all
        used = [one for one in passes if one.trains] or [one for one in passes if one.evaluates]
        chosen = used[0] if used else self._passes.latest
        return chosen.loader if chosen else None

    def batch_switches(self) -> list[Switch]:
        """The main loader's batch, at each line that makes a loader with it."""
        main = self.main_loader()
        if not main or not main.batch:
            return []
        first = next(loader for loader in self.made if loader.dataset_id == main.dataset_id)
        alike = [loader for loader in self.made if loader.batch == main.batch and loader.is_used]
        places = {loader.place for loader in (alike if first is main else [first])}  # or it is a framework's copy
        return [Switch(LOADER, "batch_size", main.batch, places=tuple(sorted(filter(None, places))))]

    def adopt(self, loader: Any, batch: int | None) -> None:
        """Cut short any object that gives batches of its `dataset`."""
        known = Loader(frames.users_place(), batch, id(loader.dataset), _length(loader.dataset))
        self._known[loader] = known
        self.made.append(known)
        owner = next(each for each in type(loader).__mro__ if "__iter__" in vars(each))
        if owner not in self._cut_classes:
            self._cut_classes.add(owner)
            patches.wrap_iteration(owner, lambda start, each: self._iterate(start, each, owner))

    def _make(
        self, make: Callable[..., None], loader: Any, dataset: Any, batch_size: Any = 1, *args: Any, **kwargs: Any
    ) -> None:
        is_sampled = kwargs.get("batch_sampler") is not None
        make(loader, dataset, batch_size if is_sampled else self._batches.get(batch_size, batch_size), *args, **kwargs)
        self.adopt(loader, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None))

    def _make_sampler(self, make: Callable[..., None], sampler: Any, *args: Any, **kwargs: Any) -> None:
        make(sampler, *args, **kwargs)
        sampler.batch_size = self._batches.get(sampler.batch_size, sampler.batch_size)

    def _iterate(self, start: Callable[[Any], Iterator[Any]], loader: Any, owner: type) -> Iterator[Any]:
        known = self._known.get(loader)
        # A subclass that calls its parent's may expect that one never to end.
        if not known or next(each for each in type(loader).__mro__ if "__iter__" in vars(each)) is not owner:
            return start(loader)
        known.is_used = True
        return _Cut(start(loader), self._passes.open(known, _length(loader)))

    def _scan_of(self, loader: Any) -> Scan | None:
        dataset, known = loader.dataset, self._known.get(loader)
        if isinstance(dataset, IterableDataset) or not (length := _length(dataset)):
            return None
        indices = getattr(getattr(loader.batch_sampler, "sampler", loader.sampler), "indices", range(length))
        key = (type(dataset).__name__, len(indices))
        if self._may_scan and key not in self.scans:
            with contextlib.suppress(Exception):  # its keys are not 0 to N, or the script will meet the error itself
                self.scans[key] = scan(dataset, indices, known.place if known else frames.users_place())
        if known:
            known.scan = self.scans.get(key)
        return self.scans.get(key)


class CutShort(StopIteration):
    """Reaches a script that counts on as many batches as its loader's length."""


class _Cut:
    def __init__(self, batches: Iterator[Any], this_pass: Pass) -> None:
        self._batches, self._pass = batches, this_pass

    def __iter__(self) -> "_Cut":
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
        """A loop that counts its batches, or breaks off, never asks for the one that would end the pass."""
        if self._pass.is_open and self._pass.batches > 1:
            self._pass.close(is_cut=False)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


class _Worst:
    """Stands in for the sampler that gives a loader its indices."""

    def __init__(self, sampler: Any, scan_of: Callable[[], Scan | None]) -> None:
        self._sampler, self._scan_of = sampler, scan_of

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        found, sampler = self._scan_of(), self._sampler
        is_plain = isinstance(sampler, BatchSampler) or isinstance(getattr(sampler, "sampler", None), BatchSampler)
        if found and found.rankings:
            return _largest(sampler, found) if is_plain else _holding_largest(sampler, found)
        if found and found.is_slow and is_plain:
            return (
                _Repeating(itertools.islice(itertools.cycle(each[:_DISTINCT_SAMPLES]), len(each))) for each in sampler
            )
        return iter(sampler)


def _largest(sampler: Iterable[list[int]], found: Scan) -> Iterator[list[int]]:
    """After one ordinary batch, as a real run would lay out its memory before it met the worst."""
    for at, batch in enumerate(sampler):
        largest = list(found.rankings[at % len(found.rankings)][: len(batch)])
        is_ordinary = not at and 3 * len(batch) < found.total
        yield batch if is_ordinary else _Largest([*largest, *batch[len(largest) :]])


def _holding_largest(sampler: Iterable[Any], found: Scan) -> Iterator[Any]:
    """A sampler of the script's own groups samples in its own way, so one of its batches is used as it is."""
    largest = found.rankings[0][0]
    searched = itertools.islice(sampler, _MAX_BATCHES_SEARCHED)
    worst = next((each for each in searched if largest in (each if isinstance(each, Iterable) else [each])), None)
    return (each if worst is None or not at else worst for at, each in enumerate(sampler))


class _Repeating(list[int]):
    """Indices that repeat, of samples that need only be loaded once."""


class _Largest(list[int]):
    """Indices that the script would not have put together, the largest sample first."""


def _fetch(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    if isinstance(indices, _Largest):
        with contextlib.suppress(RuntimeError, ValueError):
            return fetch(fetcher, list(indices))
        indices = _Repeating(indices[:1] * len(indices))  # the script only ever batches samples of one shape
    if not isinstance(indices, _Repeating):
        return fetch(fetcher, indices)
    loaded = {index: fetcher.dataset[index] for index in set(indices)}
    return fetcher.collate_fn([copy.deepcopy(loaded[index]) for index in indices])  # collating may change a sample


def _start_few_workers(start: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Workers would each load batches that are never used. One stays where the data may depend on there being any."""
    count = loader.num_workers
    needs_one = isinstance(loader.dataset, IterableDataset) or loader.timeout or _is_users(loader.worker_init_fn)
    loader.num_workers = min(count, 1 if needs_one else 0)
    try:
        return start(loader)
    finally:
        loader.num_workers = count


def _is_users(function: Any) -> bool:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return bool(code) and frames.origin_of(code.co_filename) == frames.USER  # type: ignore[union-attr]


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None

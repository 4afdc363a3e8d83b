"""A script's loaders: followed as loops, scanned, and serving their largest samples. Their lengths stay true."""

import contextlib
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from oomdoc.compat import patches
from oomdoc.compat.loaders import loads_on_demand
from oomdoc.jobs.command.batches import Batches, Wish
from oomdoc.jobs.command.fetching import fetch
from oomdoc.jobs.command.library_loops import follow_callers_loops
from oomdoc.jobs.command.plan import LoaderLine, Scan, ScanKey
from oomdoc.jobs.command.samples import SampleReader, scan
from oomdoc.jobs.plan import STEADY_STEPS
from oomdoc.jobs.shortening.items import CutShort, Items, StreamItems, length_of
from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.shortener import Shortener
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import StepListener

# All of these are judgements.
_MAX_LOADERS_TRACED = 20  # back to the lines that made them. A script may make one at every step
_MAX_ALIKE_SCANS = 8  # of data sets of one class and length. A script may make one for every epoch
_FEW_BATCHES = 3  # an epoch of no more cannot spare one for ordinary samples
_WORST_EVERY = 8  # steps. Between them the job's own batches lay out the cache as they would
_PREFETCHED_BATCHES = 2  # by a loader's worker
_PASSING_LIBRARIES = ("tqdm/", "rich/", "accelerate/")  # which only hand a loader's batches on


@dataclass(eq=False)
class Loader:
    """What is known of one of the script's loaders, or of all that one line makes alike."""

    place: Place | None
    batch: int | None
    samples: int | None
    batches: Batches
    passes: int = 0
    training_steps: int = 0  # before which it gave a batch
    evaluation_steps: int = 0
    epochs: Pass | None = None  # for a library's loop over it, which cannot be seen

    @property
    def scan(self) -> Scan | None:
        return self.batches.scan


class Loaders(StepListener):
    """Hands each pass through a script's loader to the shortener, and has it serve its largest samples.

    `ScriptRun` makes one before the script starts, which patches `DataLoader` for the rest of the process. Each loader
    is adopted as the script makes it; fastai's come through frameworks.py. When the trial ends, `ScriptRun` reads the
    scans and the main loader for its plan and its coverage.
    """

    def __init__(self, shortener: Shortener, scans: Mapping[ScanKey, Scan]) -> None:
        """A data set that has none of these `scans` gets one at its first use."""
        self.lines: list[LoaderLine] = []  # that led to a loader
        self.made: dict[object, Loader] = {}
        self.scans = dict(scans)
        self.latest: Loader | None = None  # that gave a batch
        self.in_step: set[Loader] = set()  # those that have since the last training step
        self._shortener = shortener
        self._known: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._scan_keys: dict[object, ScanKey] = {}
        self._wrapped_classes: set[type] = set()
        patches.LOADER_INIT.wrap(self._make)
        patches.LOADER_ITERATOR.wrap(_start_few_workers)
        patches.FETCH_BATCH.wrap(fetch)
        own_sampler = patches.LOADER_INDICES.get().fget

        def sampler_of(loader: Any) -> Any:
            sampler = own_sampler(loader)
            return _Sampler(sampler, functools.partial(self._batches_from, loader, sampler))

        patches.LOADER_INDICES.set(property(sampler_of))

    def main_loader(self) -> Loader | None:
        """The loader of training or, failing that, of evaluation."""
        used = [loader for loader in self.made.values() if loader.passes]
        if any(loader.training_steps for loader in used):
            return max(used, key=lambda loader: (loader.training_steps, -loader.evaluation_steps))
        return next((loader for loader in used if loader.evaluation_steps), self.latest)

    def adopt(self, loader: Any, batch: int | None) -> None:
        """Follow any object that gives batches of its `dataset`."""
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)  # which may give one rank its share
        batches = Batches(is_hurried=not self._shortener.effort.is_whole)
        new = Loader(frames.users_place(), batch, length_of(sampler) or length_of(loader.dataset), batches)
        if len(self.made) < _MAX_LOADERS_TRACED:
            self.lines += _users_lines(batch)
            follow_callers_loops()
        key = (new.place, batch, new.samples, self._scan_key(loader, new.samples), type(sampler))
        self._known[loader] = self.made.setdefault(key, new)
        owner = _class_with_iter(loader)
        if owner not in self._wrapped_classes:
            self._wrapped_classes.add(owner)
            patches.wrap_iteration(owner, lambda start, instance: self._iterate(start, instance, owner))

    def on_step(self, loop: Loop) -> None:
        if loop.is_training:
            while self.in_step:
                self.in_step.pop().training_steps += 1
        elif self.latest:
            self.latest.evaluation_steps += 1

    def _make(self, make: Callable[..., None], loader: Any, *args: Any, **kwargs: Any) -> None:
        make(loader, *args, **kwargs)
        self.adopt(loader, loader.batch_size or getattr(loader.batch_sampler, "batch_size", None))

    def _iterate(self, start: Callable[[Any], Iterator[Any]], loader: Any, owner: type) -> Iterator[Any]:
        known, shortener = self._known.get(loader), self._shortener
        # A subclass that calls its parent's may expect that one never to end.
        if not known or _class_with_iter(loader) is not owner or shortener.here.is_reading:
            return start(loader)
        known.passes += 1
        follow_callers_loops()
        self._count_epoch(known)
        known.batches.wish = Wish.OWN if known.passes == 1 else Wish.WORST
        with shortener.reading():
            iterator = start(loader)
        this_pass = Pass(known, known.place or Place(), length_of(loader), is_loader=True, may_be_cut=True)
        this_pass.has_hidden_results = _is_started_by_user()
        kind = _StreamedBatches if isinstance(loader.dataset, IterableDataset) else _IndexedBatches
        return kind(iterator, this_pass, shortener, self, known)

    def _count_epoch(self, known: Loader) -> None:
        if not known.epochs and known.training_steps > known.passes:
            known.epochs = Pass((known, "epochs"), known.place or Place(), None, is_implied=True)
            self._shortener.open(known.epochs)
        if known.epochs:
            self._shortener.before_item(known.epochs)
            known.epochs.position += 1

    def _batches_from(self, loader: Any, sampler: Any) -> Iterator[Any]:
        known = self._known.get(loader)
        if isinstance(loader.dataset, IterableDataset):
            return iter(sampler)
        batches = known.batches if known else Batches()
        with self._shortener.reading():
            batches.find_worst(sampler, self._scan_of(loader, known))
        return batches.from_(sampler)

    def _scan_key(self, loader: Any, samples: int | None) -> ScanKey:
        """Tell data sets apart by the order in which they appear, which is the same in every trial."""
        kind = (type(loader.dataset).__name__, samples or 0)
        identity = (*kind, id(loader.dataset), getattr(getattr(loader, "collate_fn", None), "__code__", None))
        if identity not in self._scan_keys:
            alike = {key for key in self._scan_keys.values() if key[:2] == kind}
            self._scan_keys[identity] = (*kind, min(len(alike), _MAX_ALIKE_SCANS - 1))
        return self._scan_keys[identity]

    def _scan_of(self, loader: Any, known: Loader | None) -> Scan | None:
        length = length_of(loader.dataset)
        if not length:
            return None
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        indices = getattr(sampler, "indices", range(length))  # a sampler of a subset has its own
        key = self._scan_key(loader, len(indices))
        if key not in self.scans:
            reader = SampleReader(loader.dataset, loader.collate_fn, loader.batch_sampler is not None)
            is_over = functools.partial(self._shortener.effort.patience.has_run_out, f"scan {len(self.scans) + 1}")
            place = known.place if known else frames.users_place()
            self.scans[key] = Scan(len(indices), 0)
            with contextlib.suppress(Exception):  # its keys are not 0 to N, or the script will meet the error itself
                self.scans[key] = scan(reader, indices, place, is_over)
        return self.scans[key] if self.scans[key].scanned else None


class _Sampler:
    """Stands in for a loader's sampler."""

    def __init__(self, sampler: Any, start: Callable[[], Iterator[Any]]) -> None:
        self._sampler = sampler
        self._start = start

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self._start()


class _LoadersItems(Items):
    """What the iterators of both kinds of loader share. A pass that no model takes part in is cut when it is slow."""

    def __init__(self, iterator: Any, this_pass: Pass, shortener: Shortener, loaders: Loaders, known: Loader) -> None:
        self._loaders = loaders
        self._loader = known
        self._tracker = shortener.progress.tracker
        self._first_counts = (self._tracker.model_calls, self._tracker.backwards)
        self._started_seconds = time.monotonic()
        self._start_bytes = self._allocated_bytes()
        super().__init__(iterator, this_pass, shortener)

    def __len__(self) -> int:
        return len(self._iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)

    def _fetch(self) -> Any:
        if self._is_idle():
            self.this_pass.is_cut = self._shortener.has_left_out = True
            raise CutShort
        self._loaders.latest = self._loader
        self._loaders.in_step.add(self._loader)
        with self._shortener.reading():
            return super()._fetch()

    def _is_idle(self) -> bool:
        if self.this_pass.position < 2 or (self._tracker.model_calls, self._tracker.backwards) != self._first_counts:
            return False
        if self.this_pass.is_remote or self._allocated_bytes() > self._start_bytes:
            return False
        return self._shortener.effort.is_idle_too_long(self.this_pass, time.monotonic() - self._started_seconds)

    def _allocated_bytes(self) -> int:
        return self._tracker.meter.allocated_bytes() if self._tracker.is_started else 0


class _StreamedBatches(_LoadersItems, StreamItems):
    """The batches of an `IterableDataset`."""


class _IndexedBatches(_LoadersItems):
    """The batches of a data set with indices. The worst come early, and again after each stretch that is left out."""

    _worst_given = 0
    _first_round = 0  # since the start, or since some were left out

    def leave_out(self, count: int, may_read: bool) -> int:
        self._loader.batches.is_shortened = True
        self._first_round = self.this_pass.rounds.count
        return super().leave_out(count, may_read)

    def _fetch(self) -> Any:
        this_pass, batches = self.this_pass, self._loader.batches
        is_last = this_pass.position + 1 == this_pass.length
        is_worst = self._wants_worst() and (not is_last or this_pass.owes_largest or not this_pass.position)
        batches.wish = Wish.WORST if is_worst else Wish.LAST if is_last and self._unread else Wish.OWN
        batch = super()._fetch()
        self._worst_given += is_worst
        this_pass.has_known_sizes = batches.worst_count > 0
        this_pass.gave_largest = is_worst and this_pass.has_known_sizes
        this_pass.owes_largest = this_pass.has_known_sizes and self._worst_given < self._worst_owed()
        return batch

    def _worst_owed(self) -> int:
        is_delayed = self._loader.passes == 1 and not loads_on_demand(self._iterator)
        return self._loader.batches.worst_count + (_PREFETCHED_BATCHES if is_delayed else 0)

    def _wants_worst(self) -> bool:
        this_pass = self.this_pass
        if not this_pass.position:  # a real run, too, would lay out its memory before it met the worst
            return self._loader.passes > 1 or (this_pass.length or _FEW_BATCHES + 1) <= _FEW_BATCHES
        rounds = this_pass.rounds.count
        is_due = rounds - self._first_round < STEADY_STEPS or rounds % _WORST_EVERY == 0
        is_training = self._tracker.backwards > self._first_counts[1]
        return this_pass.has_known_sizes and (this_pass.owes_largest or (is_training and is_due))


def _start_few_workers(start: Callable[[Any], Iterator[Any]], loader: Any) -> Iterator[Any]:
    """Start a loader without its workers, which would each load batches that are never used, and without pinning.

    One worker stays where the data may depend on there being any.
    """
    settings = loader.num_workers, loader.pin_memory
    needs_one = isinstance(loader.dataset, IterableDataset) or loader.timeout or _is_users(loader.worker_init_fn)
    loader.num_workers, loader.pin_memory = min(loader.num_workers, 1 if needs_one else 0), False
    try:
        return start(loader)
    finally:
        loader.num_workers, loader.pin_memory = settings


def _is_started_by_user() -> bool:
    for frame in frames.live_stack(sys._getframe()):
        origin = frames.origin_of(frame["filename"])
        if origin <= frames.LIBRARY and not frames.short_path(frame["filename"]).startswith(_PASSING_LIBRARIES):
            return origin == frames.USER
    return False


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

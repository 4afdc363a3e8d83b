"""Loads the batches that batches.py has chosen: under their seeds, and only once. It may run in a loader's worker."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils.data import default_collate

from oomdoc.compat.tensors import tree_leaves, tree_map
from oomdoc.jobs.command.samples import SampleReader, copy_of, own_random_numbers, seed_host
from oomdoc.system.units import GIB

# Both are judgements.
_DISTINCT_SAMPLES = 16  # in a batch, where all are alike. The rest are copies, which saves time
_MAX_KEPT_BYTES = GIB  # of the host's RAM, for batches that have been loaded


class Alike(list[int]):
    """Indices of samples that all have the same shapes."""


class Seeded(list[int]):
    """Indices, each with the seed under which its sample was largest."""

    seeds: list[int]
    leader: int  # the position of the largest, under whose seed the batch is collated


class SeededIndex(int):
    """Likewise, for a loader that makes no batches."""

    seed: int


class _Kept(NamedTuple):
    batch: Any
    bytes: int
    sample_shapes: Any  # when it was loaded


_kept: dict[object, _Kept] = {}


def fetch(own_fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Load one batch, in place of torch's own function."""
    if isinstance(indices, SeededIndex):
        with own_random_numbers():
            seed_host(indices.seed)
            return own_fetch(fetcher, int(indices))
    if not isinstance(indices, Alike | Seeded) or not fetcher.auto_collation:
        return own_fetch(fetcher, indices)
    if isinstance(indices, Alike):
        return _loaded_once(fetcher, indices, _load_alike, indices[0], seed=None)
    with own_random_numbers():
        return _loaded_once(fetcher, indices, _load_seeded, indices[indices.leader], indices.seeds[indices.leader])


def _loaded_once(fetcher: Any, indices: Any, load: Callable[[Any, Any], Any], index: int, seed: int | None) -> Any:
    """The batch as it was loaded before, unless one sample shows that the job has changed its transforms since."""
    key = (id(fetcher.dataset), tuple(indices))
    sample_shapes = SampleReader(fetcher.dataset, fetcher.collate_fn, makes_batches=True).shapes(index, seed)
    if key not in _kept or _kept[key].sample_shapes != sample_shapes:
        batch = load(fetcher, indices)
        leaves = tree_leaves(batch)
        if not all(map(_is_shareable, leaves)):
            return batch
        size_bytes = sum(getattr(leaf, "nbytes", 0) for leaf in leaves)
        if size_bytes + sum(kept.bytes for kept in _kept.values()) > _MAX_KEPT_BYTES:
            _kept.clear()
        _kept[key] = _Kept(batch, size_bytes, sample_shapes)
    return tree_map(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, _kept[key].batch)


def _load_alike(fetcher: Any, indices: Alike) -> Any:
    loaded = [fetcher.dataset[index] for index in indices[:_DISTINCT_SAMPLES]]
    samples = list(itertools.islice(itertools.cycle(loaded), len(indices)))
    may_change_them = fetcher.collate_fn is not default_collate
    return fetcher.collate_fn([copy_of(sample) for sample in samples] if may_change_them else samples)


def _load_seeded(fetcher: Any, indices: Seeded) -> Any:
    samples = []
    for index, seed in zip(indices, indices.seeds, strict=True):
        seed_host(seed)
        samples.append(copy_of(fetcher.dataset[index]))
    leader = copy_of(samples[indices.leader])
    with contextlib.suppress(RuntimeError, ValueError):  # the script only ever batches samples of one shape
        seed_host(indices.seeds[indices.leader])
        return fetcher.collate_fn(samples)
    return fetcher.collate_fn([copy_of(leader) for _ in samples])


def _is_shareable(leaf: Any) -> bool:
    """Whether the job could not move it to the card in place, as it can a graph's `Data`."""
    if isinstance(leaf, torch.Tensor):
        return type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided and not leaf.is_nested
    return leaf is None or isinstance(leaf, int | float | str)

"""Give a job's growing lists what the rounds that are left out would have added, on the card too."""

import collections
import gc
import itertools
import math
import weakref
from collections.abc import MutableSequence
from typing import Any

import torch

from oomdoc.compat.tensors import base_of, tree_leaves, tree_map
from oomdoc.jobs.shortening.counters import Cycle
from oomdoc.system.heap import instances_of
from oomdoc.trace.ledger import rounded
from oomdoc.watcher.observations import Observations

_MAX_ITEMS = 1 << 20  # a judgement: a longer list only slows what the job does with it
_MAX_BLOCKS = 128  # that are added to a list at once. With several, a job that drops its oldest items frees some
_LEAST_EXPLAINED_SHARE = 0.5  # of a round's growth. The rest may be other small things, and counts with the list


class GrowingList:
    """A list or a deque that gains `rate` items in each round. Do not keep it: it holds the job's list."""

    def __init__(self, items: MutableSequence[Any], rate: int, counted: set[int] | None = None) -> None:
        """`counted` has the ids of tensors whose memory is not this round's, and gains those whose memory is."""
        self._items = items
        self._latest = _items_of_round(items, rate, rounds_ago=0)
        counted = _earlier_tensors(items, rate) if counted is None else counted
        self._tensors = [tensor for tensor in _tensors_in(self._latest) if id(_owner_of(tensor)) not in counted]
        owners = {id(owner): owner for owner in map(_owner_of, self._tensors)}
        counted.update(owners)
        self.round_bytes = sum(rounded(owner.numel() * owner.element_size()) for owner in owners.values())
        self.has_graph = any(tensor.grad_fn for tensor in self._tensors)

    @property
    def rounds_until_full(self) -> int | None:
        most = getattr(self._items, "maxlen", None)
        return None if most is None else (most - len(self._items)) // max(1, len(self._latest))

    def extend(self, rounds: int, round_bytes: int, seen: Observations) -> None:
        """Repeat the latest round's items. New blocks on the card stand for their memory."""
        if not self._tensors or not round_bytes:
            rounds = min(rounds, (_MAX_ITEMS - len(self._items)) // max(1, len(self._latest)))
            self._items.extend(self._latest * rounds)
            return
        original = self._tensors[0]
        blocks = min(rounds, _MAX_BLOCKS)
        for block in range(blocks):
            share = (rounds + block) // blocks  # these add up to `rounds`
            stand_in = _stand_in_for(original, share * round_bytes, seen)
            added = tree_map(lambda leaf, new=stand_in: new if leaf is original else leaf, self._latest)
            self._items.extend(added * (share if len(self._items) < _MAX_ITEMS else 1))


class CyclingList:
    """A list that the job empties every so many rounds. After a jump it must be as full as the real job's."""

    def __init__(self, items: MutableSequence[Any], cycle: Cycle) -> None:
        self._growing = GrowingList(items, cycle.rate)
        self._period = (cycle.longest - cycle.shortest) // cycle.rate + 1
        self._is_due = cycle.is_due
        # The round that fills it is run. An empty list has no item to repeat.
        self._most_added_rounds = max(0, (cycle.longest - len(items)) // cycle.rate - 1) if items else 0
        self.fullest_bytes = self._period * self._growing.round_bytes if items else math.inf

    def most_rounds(self, rounds: int) -> int:
        """Of these: whole periods, and then no more than fill the list. Only the job itself can empty it."""
        if self._is_due:
            return min(rounds, self._most_added_rounds)
        return rounds - max(0, rounds % self._period - self._most_added_rounds)

    def advance(self, rounds: int, seen: Observations) -> None:
        added_rounds = min(rounds % self._period, self._most_added_rounds)
        if added_rounds:
            self._growing.extend(added_rounds, self._growing.round_bytes, seen)


def growing_lists(found: list[tuple[MutableSequence[Any], int]]) -> list[GrowingList]:
    """From each list with its rate. A tensor counts once, though a step's `state` is the last one's `next_state`."""
    counted = {earlier for items, rate in found for earlier in _earlier_tensors(items, rate)}
    return [GrowingList(items, rate, counted) for items, rate in found]


def in_phase(lists: list[CyclingList], rounds: int) -> int:
    """The most of these rounds that suits every list."""
    while True:
        fewer = min((cycling.most_rounds(rounds) for cycling in lists), default=rounds)
        if fewer == rounds:
            return rounds
        rounds = fewer


def most_rounds(lists: list[GrowingList], round_bytes: int, room_bytes: float) -> float:
    """How many rounds' items may be added at once. It stops halfway to a full card, so that a real step runs out."""
    bounds = [growing.rounds_until_full for growing in lists if growing.round_bytes]
    fitting = room_bytes // 2 // round_bytes if round_bytes else math.inf
    return min([fitting, *(bound for bound in bounds if bound is not None)])


def fill_queues(seen: Observations) -> None:
    """Fill each deque of tensors that has a `maxlen`, as a long job would."""
    gc.unfreeze()  # or those that the worker made before its fork would not be found
    for queue in instances_of(collections.deque):
        growing = GrowingList(queue, rate=1) if queue.maxlen and queue else None
        if growing and growing.round_bytes:
            growing.extend(growing.rounds_until_full or 0, growing.round_bytes, seen)


def explains(lists: list[GrowingList], round_bytes: int) -> bool:
    """Whether these lists hold what each round keeps."""
    has_graph = any(growing.has_graph for growing in lists)
    return has_graph or sum(growing.round_bytes for growing in lists) >= _LEAST_EXPLAINED_SHARE * round_bytes


def extend_all(lists: list[GrowingList], rounds: int, round_bytes: int, seen: Observations) -> None:
    """Extend each list, and share the growth among those that hold tensors."""
    own_bytes = sum(growing.round_bytes for growing in lists)
    for growing in lists:
        growing.extend(rounds, round_bytes * growing.round_bytes // max(1, own_bytes), seen)


def _stand_in_for(original: torch.Tensor, size_bytes: int, seen: Observations) -> torch.Tensor:
    """A tensor like the original, at the start of a block of this size. It is freed when the job lets go of it."""
    elements = max(size_bytes // original.element_size(), original.numel())
    with torch.no_grad():
        block = torch.empty(elements, dtype=original.dtype, device=original.device)
        stand_in = block[: original.numel()].view(original.shape).copy_(original)
    address, block_bytes = block.data_ptr(), rounded(elements * original.element_size())
    seen.stand_ins[address] = _owner_of(original).data_ptr()
    seen.stand_in_bytes += block_bytes

    def forget() -> None:
        seen.stand_in_bytes -= block_bytes

    weakref.finalize(stand_in, forget)
    return stand_in


def _items_of_round(items: MutableSequence[Any], rate: int, rounds_ago: int) -> list[Any]:
    return list(itertools.islice(reversed(items), rounds_ago * rate, (rounds_ago + 1) * rate))[::-1]


def _earlier_tensors(items: MutableSequence[Any], rate: int) -> set[int]:
    """The ids of those that the round before the latest added."""
    return {id(_owner_of(tensor)) for tensor in _tensors_in(_items_of_round(items, rate, rounds_ago=1))}


def _tensors_in(items: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(items) if _is_on_card(leaf)]


def _is_on_card(leaf: Any) -> bool:
    return type(leaf) is torch.Tensor and leaf.is_cuda and leaf.layout == torch.strided and not leaf.is_nested


def _owner_of(tensor: torch.Tensor) -> torch.Tensor:
    base = base_of(tensor)
    return tensor if base is None else base

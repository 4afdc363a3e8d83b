"""The card's memory: which meta storages are on it, and the block that each one holds."""

import weakref
from collections import deque
from typing import Any

import torch

from oomdoc.compat.tensors import id_of_storage, storage_id
from oomdoc.engines.operations import OperationCall
from oomdoc.engines.portable.trace import Trace
from oomdoc.record.cards import Card
from oomdoc.system.units import GIB, KIB, MIB
from oomdoc.trace.allocator import Allocator, Span
from oomdoc.trace.ledger import rounded


class Resident(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage that is on the card, with its block. `Memory.admit` makes it and fills it in."""

    __slots__ = ("bytes", "is_exact", "key", "span", "values")
    key: int
    bytes: int
    span: Span | None
    values: torch.UntypedStorage | None  # on the host, if they are known
    is_exact: bool


class Memory:
    """One modelled card: its allocator, the storages on it, and what a trial records there.

    `insert` makes an empty one for each trial, and `current` gives it to the rest of the engine. For each operation,
    `Dispatcher` calls `settle` and then `admit` for the outputs. A storage that dies is only queued, and the next
    `settle` frees its block, so call that before reading the allocator. `PortableMeter` sets `trace` and `calls` while
    it records.
    """

    def __init__(self, card: Card) -> None:
        self.card = card
        self.trace: Trace | None = None
        self.calls: deque[OperationCall] | None = None
        self.allocator = Allocator(card.usable_bytes, card.total_bytes, self._record)
        self.library_workspaces: dict[object, Span | None] = {}
        self.guessed_shapes: dict[tuple[str, int], str] = {}  # see `ValueStore.guesses`
        self.notes: dict[str, None] = {}  # for the report
        self.was_used = False
        self._residents: dict[int, Resident] = {}
        self._dead: deque[Resident] = deque()
        self._pending_reuse: tuple[Resident, Resident] | None = None  # an input, and the output that may take its block

    def resident(self, tensor: torch.Tensor) -> Resident | None:
        """A tensor's entry. None for one on the host, and for one that the user's code put on the meta device."""
        try:
            return self._residents.get(storage_id(tensor)) if tensor.is_meta else None
        except RuntimeError:  # it has no storage
            return None

    @property
    def holds_tensors(self) -> bool:
        return bool(self._residents)

    def admit(self, tensor: torch.Tensor, reusing: Resident | None = None) -> None:
        """Give an operation's output its block. It takes over that of `reusing`, if that dies before `settle`."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        key = id_of_storage(storage)
        resident = self._residents.get(key)
        if resident is None:
            resident = self._residents[key] = Resident(storage, self._note_death)
            resident.key = key
            resident.bytes = 0
            resident.span = None
            resident.values = None
            resident.is_exact = False
            self.was_used = True
        if size == resident.bytes:
            return
        outgrown = resident.span
        resident.bytes = size
        resident.values = None
        if reusing is not None and reusing.bytes == size and not outgrown:
            self._pending_reuse = reusing, resident
            return
        resident.span = self.allocate(size)
        self.free(outgrown)

    def settle(self) -> None:
        """Free the blocks of the storages that have died. They die at any time, even in the middle of allocating."""
        if self._pending_reuse:
            source, output = self._pending_reuse
            self._pending_reuse = None
            if source() is None:  # it has died
                output.span = source.span
                source.span = None
            else:
                output.span = self.allocate(output.bytes)
        while self._dead:
            self.free(self._dead.popleft().span)

    def allocate(self, size: int) -> Span | None:
        """Take a block, or raise torch's out-of-memory error. A request of 0 bytes gets None."""
        span = self.try_to_allocate(size)
        if size and not span:
            raise torch.cuda.OutOfMemoryError(self._out_of_memory_message(size))
        return span

    def try_to_allocate(self, size: int) -> Span | None:
        span = self.allocator.allocate(size) if size else None
        if size and not span and self.trace:
            self.trace.record_failure(size, self.free_bytes)
        return span

    def free(self, span: Span | None) -> None:
        if span:
            self.allocator.free(span)

    @property
    def free_bytes(self) -> int:
        return self.allocator.capacity_bytes - self.allocator.reserved_bytes

    def address_of(self, tensor: torch.Tensor) -> int | None:
        resident = self.resident(tensor)
        return resident.span.address if resident is not None and resident.span else None

    def stats(self) -> dict[str, Any]:
        """The counters that oomdoc reads, under torch's names."""
        self.settle()
        allocator = self.allocator
        return {
            "num_alloc_retries": allocator.retries,
            "segment": {"all": {"allocated": allocator.growths}},
            "allocation": {"all": {"allocated": allocator.allocations}},
            "allocated_bytes": {"all": {"current": allocator.allocated_bytes, "peak": allocator.peak_allocated_bytes}},
            "reserved_bytes": {"all": {"current": allocator.reserved_bytes, "peak": allocator.peak_reserved_bytes}},
        }

    def _note_death(self, resident: Resident) -> None:
        if self._residents.get(resident.key) is resident:
            del self._residents[resident.key]
        resident.values = None
        self._dead.append(resident)

    def _record(self, action: str, address: int, size: int) -> None:
        if self.trace:
            self.trace.record(action, address, size)

    def _out_of_memory_message(self, size: int) -> str:
        """The error's text in PyTorch's words, which the user's code and our own reader both know."""
        allocator = self.allocator
        return (
            f"CUDA out of memory. Tried to allocate {_amount(rounded(size))}. GPU 0 has a total capacity of "
            f"{_amount(self.card.total_bytes)} of which {_amount(self.free_bytes)} is free. Of the allocated memory "
            f"{_amount(allocator.allocated_bytes)} is allocated by PyTorch, and "
            f"{_amount(allocator.reserved_bytes - allocator.allocated_bytes)} is reserved by PyTorch but unallocated."
        )


def _amount(size: int) -> str:
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size > unit:
            return f"{size / unit:.2f} {name}"
    return f"{size} bytes"


def current() -> Memory:
    return _cards[-1]


def insert(card: Card) -> Memory:
    """Start afresh on an empty card."""
    _cards[:] = [Memory(card)]
    return current()


_cards: list[Memory] = []

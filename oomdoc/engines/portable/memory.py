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
    """A storage that is on the card."""

    __slots__ = ("bytes", "is_exact", "key", "span", "values")
    key: int
    bytes: int
    span: Span | None
    values: torch.UntypedStorage | None  # on the host, if they are known
    is_exact: bool


class Memory:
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
        self._succession: tuple[Resident, Resident] | None = None

    def resident(self, tensor: torch.Tensor) -> Resident | None:
        """None for a tensor on the host, and for one that the user's code put on the meta device."""
        try:
            return self._residents.get(storage_id(tensor)) if tensor.is_meta else None
        except RuntimeError:  # it has no storage
            return None

    @property
    def holds_tensors(self) -> bool:
        return bool(self._residents)

    def admit(self, tensor: torch.Tensor, heir_of: Resident | None = None) -> None:
        """Give an operation's output its block. An heir takes over another's, if that one dies next."""
        storage = tensor.untyped_storage()
        size, resident = storage.nbytes(), self._residents.get(id_of_storage(storage))
        if resident is None:
            resident = self._residents[id_of_storage(storage)] = Resident(storage, self._bury)
            resident.key, resident.bytes, resident.span = id_of_storage(storage), 0, None
            resident.values, resident.is_exact = None, False
            self.was_used = True
        if size == resident.bytes:
            return
        outgrown, resident.bytes, resident.values = resident.span, size, None
        if heir_of is not None and heir_of.bytes == size and not outgrown:
            self._succession = heir_of, resident
            return
        resident.span = self.allocate(size)
        self.free(outgrown)

    def settle(self) -> None:
        """Free the blocks of the storages that have died. They die at any time, even in the middle of allocating."""
        if self._succession:
            (testator, heir), self._succession = self._succession, None
            if testator() is None:
                heir.span, testator.span = testator.span, None
            else:
                heir.span = self.allocate(heir.bytes)
        while self._dead:
            self.free(self._dead.popleft().span)

    def allocate(self, size: int) -> Span | None:
        span = self.try_to_allocate(size)
        if size and not span:
            raise torch.cuda.OutOfMemoryError(self._refusal(size))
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
        self.settle()
        allocator = self.allocator
        return {
            "num_alloc_retries": allocator.retries,
            "segment": {"all": {"allocated": allocator.growths}},
            "allocation": {"all": {"allocated": allocator.allocations}},
            "allocated_bytes": {"all": {"current": allocator.allocated_bytes, "peak": allocator.peak_allocated_bytes}},
            "reserved_bytes": {"all": {"current": allocator.reserved_bytes, "peak": allocator.peak_reserved_bytes}},
        }

    def _bury(self, resident: Resident) -> None:
        if self._residents.get(resident.key) is resident:
            del self._residents[resident.key]
        resident.values = None
        self._dead.append(resident)

    def _record(self, action: str, address: int, size: int) -> None:
        if self.trace:
            self.trace.record(action, address, size)

    def _refusal(self, size: int) -> str:
        """In PyTorch's words, which the user's code and our own reader both know."""
        allocator = self.allocator
        return (
            f"CUDA out of memory. Tried to allocate {_amount(rounded(size))}. GPU 0 has a total capacity of "
            f"{_amount(self.card.total_bytes)} of which {_amount(self.free_bytes)} is free. Of the allocated memory "
            f"{_amount(allocator.allocated_bytes)} is allocated by PyTorch, and "
            f"{_amount(allocator.reserved_bytes - allocator.allocated_bytes)} is reserved by PyTorch but unallocated."
        )


def _amount(size: int) -> str:
    units = (("GiB", GIB), ("MiB", MIB), ("KiB", KIB))
    return next((f"{size / unit:.2f} {name}" for name, unit in units if size > unit), f"{size} bytes")


def current() -> Memory:
    return _cards[-1]


def insert(card: Card) -> Memory:
    """Start afresh on an empty card."""
    _cards[:] = [Memory(card)]
    return current()


_cards: list[Memory] = []

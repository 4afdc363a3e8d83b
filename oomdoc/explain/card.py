"""Who held the card, worked out from a message's figures."""

from __future__ import annotations

from dataclasses import dataclass

from oomdoc.messages.reading import Message
from oomdoc.record.schema import Category, Process
from oomdoc.system.units import GIB, MIB

USUAL_CONTEXT_BYTES = GIB  # CUDA's own memory in a process seldom passes this
# Messages round their figures, so two within 1% of each other count as equal. The margin is a judgement.
ROUNDED_DOWN_SHARE = 0.99
_ROUNDED_UP_SHARE = 1.01
_LEAST_CONTEXT_BYTES = 100 * MIB  # a judgement of the least that a process holds beyond what PyTorch reserves


@dataclass(frozen=True)
class Card:
    """A card's memory when a request failed, from one message's figures once they are made consistent."""

    requested_bytes: int
    total_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    free_bytes: int | None
    process_bytes: int | None  # all that the failing process held
    allowed_bytes: int | None = None
    other_processes: tuple[Process, ...] = ()

    @property
    def cache_bytes(self) -> int:
        return self.reserved_bytes - self.allocated_bytes

    @property
    def non_torch_bytes(self) -> int:
        return 0 if self.process_bytes is None else self.process_bytes - self.reserved_bytes

    @property
    def outside_bytes(self) -> int:
        """What other processes held. Where this process's size is unknown, its CUDA context is counted too."""
        if self.free_bytes is None:
            return 0
        return max(0, self.total_bytes - self.free_bytes - self.reserved_bytes - self.non_torch_bytes)

    def holders(self) -> tuple[Category, ...]:
        """List who held the card, the largest first. They add up to the card, unless the job had spilled into RAM."""
        held_bytes = self.reserved_bytes + self.non_torch_bytes + self.outside_bytes
        sizes = {
            "tensors": self.allocated_bytes,
            "cache": self.cache_bytes,
            "non-PyTorch": self.non_torch_bytes,
            "outside PyTorch" if self.process_bytes is None else "other processes": self.outside_bytes,
            "free": self.free_bytes or 0,
            "not stated": self.total_bytes - held_bytes if self.free_bytes is None else 0,
        }
        parts = (Category(name, size) for name, size in sizes.items() if size > 0)
        return tuple(sorted(parts, key=lambda part: -part.bytes))


def card_of(message: Message) -> Card | None:
    """Work out the card's state. None unless the message gives the request, the card's size and the job's part."""
    figures = message.figures
    if not {"requested", "total", "allocated"} <= figures.keys():
        return None
    total_bytes = figures["total"]
    allocated_bytes = figures["allocated"]
    free_bytes = figures.get("free")
    reserved_bytes = max(allocated_bytes, figures.get("reserved", 0))
    process_bytes = figures.get("process")
    others = message.processes
    if "non_torch" in figures:  # MPS counts against a limit that is the process's alone
        process_bytes = reserved_bytes + figures["non_torch"]
        free_bytes = max(0, total_bytes - process_bytes)
    elif free_bytes is None:
        process_bytes = None
    else:
        used_bytes = total_bytes - free_bytes
        own = _own_process(others, reserved_bytes, used_bytes) if process_bytes is None else None
        if own:
            process_bytes = own.bytes
            others = tuple(process for process in others if process is not own)
        if process_bytes is not None:
            believable = ROUNDED_DOWN_SHARE * reserved_bytes <= process_bytes <= _ROUNDED_UP_SHARE * total_bytes
            process_bytes = max(reserved_bytes, min(process_bytes, used_bytes)) if believable else None
    return Card(
        figures["requested"],
        total_bytes,
        allocated_bytes,
        reserved_bytes,
        free_bytes,
        process_bytes,
        figures.get("allowed"),
        tuple(sorted(others, key=lambda process: -(process.bytes or 0))),
    )


def _own_process(processes: tuple[Process, ...], reserved_bytes: int, used_bytes: int) -> Process | None:
    """Guess which of the listed processes is the job: the smallest that could hold what PyTorch reserved.

    In a container PyTorch does not know its own process number, and lists itself like any other process.
    """
    fitting = [process for process in processes if (process.bytes or 0) >= ROUNDED_DOWN_SHARE * reserved_bytes]
    closest = min(fitting, key=lambda process: process.bytes or 0, default=None)
    unlisted_bytes = used_bytes - sum(process.bytes or 0 for process in processes)
    could_be_unlisted = unlisted_bytes >= reserved_bytes + _LEAST_CONTEXT_BYTES
    if closest and could_be_unlisted and (closest.bytes or 0) > reserved_bytes + USUAL_CONTEXT_BYTES:
        return None
    return closest

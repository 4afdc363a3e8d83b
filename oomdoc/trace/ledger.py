"""The life of every block on one device, rebuilt from an allocator snapshot. Needs no torch."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oomdoc.system.frames import Frame
from oomdoc.system.units import MIB

Span = tuple[int, int]  # start and end address

BLOCK_ROUNDING_BYTES = 512  # kMinBlockSize, in torch
SMALL_REQUEST_BYTES = MIB  # kSmallSize, in torch
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


def rounded(requested_bytes: int) -> int:
    """A request's size as the allocator rounds it up."""
    return -(-requested_bytes // BLOCK_ROUNDING_BYTES) * BLOCK_ROUNDING_BYTES


def levels_of(lifetimes: Iterable[tuple[int, int, int]], end: int) -> list[int]:
    """The bytes in use after each moment from -1 to `end`, given each block's birth, death and size."""
    changes = [0] * (end + 2)
    for born, died, size_bytes in lifetimes:
        changes[born + 1] += size_bytes
        changes[died + 1] -= size_bytes
    return list(itertools.accumulate(changes))


@dataclass(slots=True, eq=False)
class Block:
    """One allocation, from the event that made it to the event that freed it."""

    address: int
    bytes: int
    requested_bytes: int
    frames: Sequence[Frame]
    born: int  # index of the event that allocated it; -1 if that was before the trace
    died: int  # index of the event that freed it; the number of events if it is still alive


class Ledger:
    """Answers what was allocated and reserved on one device, at any moment of a snapshot's trace.

    A snapshot holds the final segments and the latest events. Undoing the events gives every earlier state.
    `Meter.ledger` makes one from a running job's snapshot, and `explain` from a saved one. It is complete once it is
    made, and is only read afterwards.

    A *moment* is the index of an event, and means the state just after it; -1 is the start of the trace.
    """

    def __init__(self, segments: Sequence[Mapping[str, Any]], events: Sequence[Mapping[str, Any]]) -> None:
        self.segments = segments
        self.events = events
        self.end = len(events)
        self.blocks: list[Block] = []
        self.allocations: list[Block] = []  # the blocks born in the trace, in order
        self._failures: list[int] = []
        live = self._read_events()
        self._read_final_blocks(live)
        self.blocks += self.allocations
        self._allocated_bytes = self._allocated_by_moment()
        self._reserved_bytes = self._reserved_by_moment()

    def _read_events(self) -> dict[int, Block]:
        """Record the blocks that the events make and free. Returns those that are left alive, by address."""
        live: dict[int, Block] = {}
        for index, event in enumerate(self.events):
            action = event["action"]
            if action == "alloc":
                size = event["size"]
                frames = event.get("frames") or ()
                block = Block(event["addr"], rounded(size), size, frames, born=index, died=self.end)
                if unfreed := live.get(block.address):  # recording was paused over its free
                    unfreed.died = index
                live[block.address] = block
                self.allocations.append(block)
            elif action in ("free_requested", "free"):
                if freed := live.pop(event["addr"], None):
                    freed.died = index
                else:
                    size = event["size"]
                    frames = event.get("frames") or ()
                    self.blocks.append(Block(event["addr"], rounded(size), size, frames, born=-1, died=index))
            elif action == "oom":
                self._failures.append(index)
        return live

    def _read_final_blocks(self, live: dict[int, Block]) -> None:
        """Give the live blocks their true sizes, and add those that were alive for the whole trace."""
        for segment in self.segments:
            address = segment["address"]
            for final in segment["blocks"]:
                if final["state"] == "active_allocated":
                    if address in live:
                        live[address].bytes = final["size"]
                    else:
                        requested = final.get("requested_size", final["size"])
                        frames = final.get("frames") or ()
                        self.blocks.append(Block(address, final["size"], requested, frames, born=-1, died=self.end))
                address += final["size"]

    def _allocated_by_moment(self) -> list[int]:
        return levels_of(((block.born, block.died, block.bytes) for block in self.blocks), self.end)[:-1]

    def _reserved_by_moment(self) -> list[int]:
        changes = [_SEGMENT_SIGNS.get(event["action"], 0) * event.get("size", 0) for event in self.events]
        final_bytes = sum(segment["total_size"] for segment in self.segments)
        return list(itertools.accumulate(changes, initial=final_bytes - sum(changes)))

    def allocation_frames(self, block: Block) -> Sequence[Frame]:
        """Where a block was made. One that is older than the trace and freed in it may carry the stack of its free."""
        return () if block.born < 0 and block.died < self.end else block.frames

    def allocated_at(self, moment: int) -> int:
        return self._allocated_bytes[moment + 1]

    def reserved_at(self, moment: int) -> int:
        return self._reserved_bytes[moment + 1]

    @property
    def peak_reserved_bytes(self) -> int:
        return max(self._reserved_bytes)

    @property
    def is_expandable(self) -> bool:
        return any(segment.get("is_expandable") for segment in self.segments)

    def peak(self, first: int = -1, last: int | None = None) -> int:
        """The last moment, from `first` to `last`, at which the most memory was allocated."""
        stop = self.end if last is None else last + 1
        stop = max(stop, first + 1)
        latest_first = self._allocated_bytes[first + 1 : stop + 1][::-1]
        return first + len(latest_first) - 1 - latest_first.index(max(latest_first))

    def failures(self) -> list[int]:
        """The moments at which a request ran out of memory."""
        return list(self._failures)

    def stack_at(self, moment: int) -> Sequence[Frame]:
        return self.events[moment].get("frames") or ()

    def live_at(self, moment: int) -> list[Block]:
        return [block for block in self.blocks if block.born <= moment < block.died]

    def spans_at(self, moment: int) -> list[Span]:
        """The address ranges that the allocator held, in order: one a segment, or a mapped run of an expandable one."""
        spans = sorted((segment["address"], segment["address"] + segment["total_size"]) for segment in self.segments)
        for event in reversed(self.events[moment + 1 :]):
            if sign := _SEGMENT_SIGNS.get(event["action"]):
                start = event["addr"]
                end = start + event["size"]
                if event["action"] == "segment_unmap":  # it rejoins its neighbours
                    start = next((low for low, high in spans if high == start), start)
                    end = next((high for low, high in spans if low == end), end)
                _cut(spans, start, end)
                if sign < 0:
                    bisect.insort(spans, (start, end))
        return spans

    def layout_at(self, moment: int) -> list[tuple[Span, list[Block]]]:
        """Each span with the blocks that live in it, by address."""
        blocks = sorted(self.live_at(moment), key=lambda block: block.address)
        addresses = [block.address for block in blocks]
        return [
            (span, blocks[bisect.bisect_left(addresses, span[0]) : bisect.bisect_left(addresses, span[1])])
            for span in self.spans_at(moment)
        ]

    def sizes_at(self, moment: int) -> dict[Block, int]:
        """Live blocks with their padding: the allocator never splits 1 MiB or less off a large block."""
        sizes = {block: block.bytes for block in self.live_at(moment)}
        if self.is_expandable:
            return sizes
        for span, blocks in self.layout_at(moment):
            for block, gap in zip(blocks, gaps(span, blocks)[1:], strict=True):
                if block.bytes > SMALL_REQUEST_BYTES and 0 < gap <= SMALL_REQUEST_BYTES:
                    sizes[block] += gap
        return sizes


def gaps(span: Span, blocks: Iterable[Block]) -> list[int]:
    """The free bytes before, between and after the blocks of a span."""
    sizes = []
    cursor = span[0]
    for block in blocks:
        sizes.append(block.address - cursor)
        cursor = block.address + block.bytes
    return [*sizes, span[1] - cursor]


def _cut(spans: list[Span], start: int, end: int) -> None:
    """Remove a range of addresses from sorted spans, in place."""
    first = bisect.bisect_right(spans, start, key=lambda span: span[1])
    last = bisect.bisect_left(spans, end, key=lambda span: span[0])
    if first < last:
        ends = [(spans[first][0], start), (end, spans[last - 1][1])]
        spans[first:last] = [(low, high) for low, high in ends if low < high]

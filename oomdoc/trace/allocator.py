"""A model of PyTorch's CUDA caching allocator, on one stream. Needs no torch."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from oomdoc.system.units import MIB
from oomdoc.trace.ledger import BLOCK_ROUNDING_BYTES, SMALL_REQUEST_BYTES, rounded

# These sizes are torch's own, each with the name that it has there.
SMALL_SEGMENT_BYTES = 2 * MIB  # kSmallBuffer
_SHARED_SEGMENT_BYTES = 20 * MIB  # kLargeBuffer: shared by the requests under _OWN_SEGMENT_BYTES
_OWN_SEGMENT_BYTES = 10 * MIB  # kMinLargeAlloc
_DRIVER_PAGE_BYTES = 2 * MIB  # kRoundLarge

_FIRST_ADDRESS = 1 << 40  # arbitrary, but not 0, which would read as no address

OnEvent = Callable[[str, int, int], None]  # action, address, bytes


@dataclass(slots=True, eq=False)
class Span:
    """A stretch of a segment: in use, cached, or in an expandable segment not yet backed by memory."""

    address: int
    bytes: int
    pool: Pool
    is_mapped: bool = True
    requested_bytes: int = 0  # 0 while it is free
    previous: Span | None = None
    next: Span | None = None

    def onwards(self) -> Iterator[Span]:
        """This span and those after it in its segment."""
        span: Span | None = self
        while span:
            yield span
            span = span.next


@dataclass(eq=False)
class Pool:
    """The free spans for small requests, or for large ones. The allocator has one of each.

    A span is filed by its size and by whether it is mapped, so it must be removed before either changes.
    """

    is_small: bool
    cached: list[tuple[int, int, Span]] = field(default_factory=list)  # by bytes, then address
    unmapped: set[Span] = field(default_factory=set)

    @property
    def page_bytes(self) -> int:
        return SMALL_SEGMENT_BYTES if self.is_small else _SHARED_SEGMENT_BYTES

    def add(self, span: Span) -> None:
        if span.is_mapped:
            bisect.insort(self.cached, (span.bytes, span.address, span))
        else:
            self.unmapped.add(span)

    def remove(self, span: Span) -> None:
        if span.is_mapped:
            del self.cached[bisect.bisect_left(self.cached, (span.bytes, span.address))]
        else:
            self.unmapped.remove(span)


class Allocator:
    """Hands out addresses as torch's allocator would, and keeps the same counters.

    The portable engine's `Memory` makes one for each trial's card, and `Replay` one for each size of card that it
    tries. They set `is_expandable` before the first request, then call `allocate`, `free` and `empty_cache` in the
    job's order, and read the counters at any time. `on_event` hears each event, under the name that torch's history
    gives it.
    """

    def __init__(self, capacity_bytes: int, total_bytes: int, on_event: OnEvent = lambda *_: None) -> None:
        """`capacity_bytes` is what the driver will hand out, of a card's `total_bytes`."""
        self.capacity_bytes = capacity_bytes
        self._total_bytes = total_bytes
        self._on_event = on_event
        self.is_expandable = False
        self.allocations = 0
        self.retries = 0  # how often the cache was given back to meet a request
        self.growths = 0  # how often memory was taken from the driver
        self.allocated_bytes = 0
        self.reserved_bytes = 0
        self.peak_allocated_bytes = 0
        self.peak_reserved_bytes = 0
        self.padding_bytes = 0  # allocated beyond what was asked for, where a remainder was too small to split off
        self._small = Pool(is_small=True)
        self._large = Pool(is_small=False)
        self._segments: dict[int, Span] = {}  # the first span of each, by rising address
        self._next_address = _FIRST_ADDRESS

    def allocate(self, requested_bytes: int) -> Span | None:
        """Take a span for a request. Returns None if it does not fit, even after the cache is freed."""
        size = rounded(requested_bytes)
        pool = self._small if size <= SMALL_REQUEST_BYTES else self._large
        grow = self._expand if self.is_expandable else self._add_segment
        span = self._best_fit(pool, size) or grow(pool, size)
        if not span:
            self.retries += 1
            self.empty_cache()
            span = grow(pool, size)
            if not span:
                return None
        pool.remove(span)
        least_rest_bytes = BLOCK_ROUNDING_BYTES if pool.is_small or self.is_expandable else SMALL_REQUEST_BYTES + 1
        if span.bytes - size >= least_rest_bytes:
            pool.add(_split(span, size))
        span.requested_bytes = requested_bytes
        self.allocations += 1
        self.allocated_bytes += span.bytes
        self.padding_bytes += span.bytes - size
        self.peak_allocated_bytes = max(self.peak_allocated_bytes, self.allocated_bytes)
        self._on_event("alloc", span.address, requested_bytes)
        return span

    def free(self, span: Span) -> None:
        self._on_event("free_requested", span.address, span.requested_bytes)
        self._on_event("free_completed", span.address, span.requested_bytes)
        self.allocated_bytes -= span.bytes
        self.padding_bytes -= span.bytes - rounded(span.requested_bytes)
        span.requested_bytes = 0
        _put_back(span)

    def empty_cache(self) -> None:
        for pool in (self._large, self._small):
            for _, _, span in list(pool.cached):
                if self.is_expandable:
                    self._unmap(span)
                elif not span.previous and not span.next:
                    self._drop_segment(span)
                    self._reserve("segment_free", span.address, -span.bytes)
            empty_segments = [gap for gap in pool.unmapped if not gap.previous and not gap.next]
            for span in empty_segments:
                self._drop_segment(span)

    def reset_peaks(self) -> None:
        self.peak_allocated_bytes = self.allocated_bytes
        self.peak_reserved_bytes = self.reserved_bytes

    def mapped_runs(self) -> Iterator[list[Span]]:
        """The runs of neighbouring spans that are backed by memory, by address. A snapshot calls them segments."""
        for first in self._segments.values():
            run: list[Span] = []
            for span in first.onwards():
                if span.is_mapped:
                    run.append(span)
                if run and not (span.next and span.next.is_mapped):
                    yield run
                    run = []

    def _best_fit(self, pool: Pool, size: int) -> Span | None:
        """The smallest cached span that is large enough."""
        cached = pool.cached
        index = bisect.bisect_left(cached, (size, 0))
        if index == len(cached):
            return None
        # A span that can grow is kept for last.
        while self.is_expandable and index + 1 < len(cached):
            if _expandable_bytes(cached[index + 1][2]) >= _expandable_bytes(cached[index][2]):
                break
            index += 1
        return cached[index][2]

    def _add_segment(self, pool: Pool, size: int) -> Span | None:
        segment_bytes = pool.page_bytes if size < _OWN_SEGMENT_BYTES else _round_up(size, _DRIVER_PAGE_BYTES)
        if self.reserved_bytes + segment_bytes > self.capacity_bytes:
            return None
        span = self._take_addresses(pool, segment_bytes, is_mapped=True)
        self._reserve("segment_alloc", span.address, segment_bytes)
        return span

    def _expand(self, pool: Pool, size: int) -> Span | None:
        """Map pages at the lowest address that has enough free room after it."""
        for gap in sorted(pool.unmapped, key=lambda span: span.address):
            span = gap.previous if gap.previous and not gap.previous.requested_bytes else gap
            if _free_bytes_from(span) >= size:
                break
        else:
            address_bytes = self._total_bytes * 9 // 8  # torch gives each segment an eighth more than the card has
            span = self._take_addresses(pool, _round_up(address_bytes, pool.page_bytes), is_mapped=False)
        while not span.is_mapped or span.bytes < size:
            next_gap = span.next if span.is_mapped else span
            if not next_gap:
                return None
            missing_bytes = size - span.bytes if span.is_mapped else size
            map_bytes = min(next_gap.bytes, _round_up(missing_bytes, pool.page_bytes))
            if self.reserved_bytes + map_bytes > self.capacity_bytes:
                return None
            pool.remove(next_gap)
            if map_bytes < next_gap.bytes:
                pool.add(_split(next_gap, map_bytes))
            next_gap.is_mapped = True
            self._reserve("segment_map", next_gap.address, map_bytes)
            span = _put_back(next_gap)
        return span

    def _unmap(self, span: Span) -> None:
        """Give back the whole pages inside a cached span."""
        pool = span.pool
        base = max(start for start in self._segments if start <= span.address)
        start = base + _round_up(span.address - base, pool.page_bytes)
        span_end = span.address + span.bytes
        end = span_end - (span_end - base) % pool.page_bytes
        if start >= end:
            return
        pool.remove(span)
        if start > span.address:
            head = span
            span = _split(head, start - head.address)
            pool.add(head)
        if end - start < span.bytes:
            pool.add(_split(span, end - start))
        span.is_mapped = False
        self._reserve("segment_unmap", start, start - end)
        _put_back(span)

    def _reserve(self, action: str, address: int, change_bytes: int) -> None:
        self.reserved_bytes += change_bytes
        if change_bytes > 0:
            self.growths += 1
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self._on_event(action, address, abs(change_bytes))

    def _take_addresses(self, pool: Pool, size: int, is_mapped: bool) -> Span:
        """Start a new segment, as one free span.

        Addresses only rise, so of two equal spans the one in the older segment is taken, as in PyTorch.
        """
        span = self._segments[self._next_address] = Span(self._next_address, size, pool, is_mapped)
        self._next_address += size + _DRIVER_PAGE_BYTES
        pool.add(span)
        return span

    def _drop_segment(self, span: Span) -> None:
        span.pool.remove(span)
        del self._segments[span.address]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _expandable_bytes(span: Span) -> int:
    """How large a span could grow, by mapping the addresses just after it."""
    return span.bytes + (span.next.bytes if span.next and not span.next.is_mapped else 0)


def _free_bytes_from(first: Span) -> int:
    total = 0
    for span in first.onwards():
        if span.requested_bytes:
            break
        total += span.bytes
    return total


def _split(span: Span, size: int) -> Span:
    """Cut a span down to `size`, and return the rest."""
    rest = Span(span.address + size, span.bytes - size, span.pool, span.is_mapped, previous=span, next=span.next)
    if span.next:
        span.next.previous = rest
    span.bytes = size
    span.next = rest
    return rest


def _put_back(span: Span) -> Span:
    """Return a free span to its pool, joined with the neighbours that are like it."""
    for neighbour in (span.previous, span.next):
        if neighbour and not neighbour.requested_bytes and neighbour.is_mapped == span.is_mapped:
            span.pool.remove(neighbour)
            if neighbour is span.previous:
                absorbed = span
                span = neighbour
            else:
                absorbed = neighbour
            span.bytes += absorbed.bytes
            span.next = absorbed.next
            if span.next:
                span.next.previous = span
    span.pool.add(span)
    return span

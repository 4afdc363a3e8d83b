"""A model of PyTorch's CUDA caching allocator, on one stream. Needs no torch."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from oomdoc.system.units import MIB
from oomdoc.trace.ledger import BLOCK_ROUNDING_BYTES, rounded

_SMALL_REQUEST_BYTES = MIB
_SMALL_SEGMENT_BYTES = 2 * MIB
_SHARED_SEGMENT_BYTES = 20 * MIB  # shared by the requests under _OWN_SEGMENT_BYTES
_OWN_SEGMENT_BYTES = 10 * MIB
_DRIVER_PAGE_BYTES = 2 * MIB
_FIRST_ADDRESS = 1 << 40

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
        span: Span | None = self
        while span:
            yield span
            span = span.next


@dataclass(eq=False)
class Pool:
    is_small: bool
    cached: list[tuple[int, int, Span]] = field(default_factory=list)  # by bytes, then address
    unmapped: set[Span] = field(default_factory=set)

    @property
    def page_bytes(self) -> int:
        return _SMALL_SEGMENT_BYTES if self.is_small else _SHARED_SEGMENT_BYTES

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
    def __init__(self, capacity_bytes: int, total_bytes: int, on_event: OnEvent = lambda *_: None) -> None:
        """`capacity_bytes` is what the driver will hand out, of a card's `total_bytes`."""
        self.capacity_bytes, self._total_bytes, self._on_event = capacity_bytes, total_bytes, on_event
        self.is_expandable = False
        self.allocations = self.retries = self.growths = self.allocated_bytes = self.reserved_bytes = 0
        self.peak_allocated_bytes = self.peak_reserved_bytes = 0
        self.padding_bytes = 0  # allocated beyond what was asked for, where a remainder was too small to split off
        self._small, self._large = Pool(is_small=True), Pool(is_small=False)
        self._segments: dict[int, Span] = {}  # the first span of each, by rising address
        self._next_address = _FIRST_ADDRESS

    def allocate(self, requested_bytes: int) -> Span | None:
        """None if it does not fit, even after the cache is freed."""
        size = rounded(requested_bytes)
        pool = self._small if size <= _SMALL_REQUEST_BYTES else self._large
        grow = self._expand if self.is_expandable else self._add_segment
        span = self._best_fit(pool, size) or grow(pool, size)
        if not span:
            self.retries += 1
            self.empty_cache()
            if not (span := grow(pool, size)):
                return None
        pool.remove(span)
        least_rest_bytes = BLOCK_ROUNDING_BYTES if pool.is_small or self.is_expandable else _SMALL_REQUEST_BYTES + 1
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
            for span in [each for each in pool.unmapped if not each.previous and not each.next]:
                self._drop_segment(span)

    def reset_peaks(self) -> None:
        self.peak_allocated_bytes, self.peak_reserved_bytes = self.allocated_bytes, self.reserved_bytes

    def mapped_runs(self) -> Iterator[list[Span]]:
        """What a snapshot calls segments, by address."""
        for first in self._segments.values():
            run: list[Span] = []
            for span in first.onwards():
                if span.is_mapped:
                    run.append(span)
                if run and not (span.next and span.next.is_mapped):
                    yield run
                    run = []

    def _best_fit(self, pool: Pool, size: int) -> Span | None:
        cached, index = pool.cached, bisect.bisect_left(pool.cached, (size, 0))
        if index == len(cached):
            return None
        # A span that can grow is kept for last.
        while (
            self.is_expandable and index + 1 < len(cached) and _reach(cached[index + 1][2]) < _reach(cached[index][2])
        ):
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
            span = self._take_addresses(pool, _round_up(self._total_bytes * 9 // 8, pool.page_bytes), is_mapped=False)
        while not span.is_mapped or span.bytes < size:
            next_gap = span.next if span.is_mapped else span
            if not next_gap:
                return None
            map_bytes = min(next_gap.bytes, _round_up(size - span.bytes * span.is_mapped, pool.page_bytes))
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
        end = span.address + span.bytes - (span.address + span.bytes - base) % pool.page_bytes
        if start >= end:
            return
        pool.remove(span)
        if start > span.address:
            head, span = span, _split(span, start - span.address)
            pool.add(head)
        if end - start < span.bytes:
            pool.add(_split(span, end - start))
        span.is_mapped = False
        self._reserve("segment_unmap", start, start - end)
        _put_back(span)

    def _reserve(self, action: str, address: int, change_bytes: int) -> None:
        self.reserved_bytes += change_bytes
        self.growths += change_bytes > 0
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        self._on_event(action, address, abs(change_bytes))

    def _take_addresses(self, pool: Pool, size: int, is_mapped: bool) -> Span:
        """Addresses only rise, so of two equal spans the one in the older segment is taken, as in PyTorch."""
        span = self._segments[self._next_address] = Span(self._next_address, size, pool, is_mapped)
        self._next_address += size + _DRIVER_PAGE_BYTES
        pool.add(span)
        return span

    def _drop_segment(self, span: Span) -> None:
        span.pool.remove(span)
        del self._segments[span.address]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _reach(span: Span) -> int:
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
    rest = Span(span.address + size, span.bytes - size, span.pool, span.is_mapped, 0, span, span.next)
    if span.next:
        span.next.previous = rest
    span.bytes, span.next = size, rest
    return rest


def _put_back(span: Span) -> Span:
    """Return a free span to its pool, joined with the neighbours that are like it."""
    for neighbour in (span.previous, span.next):
        if neighbour and not neighbour.requested_bytes and neighbour.is_mapped == span.is_mapped:
            span.pool.remove(neighbour)
            span, absorbed = (neighbour, span) if neighbour is span.previous else (span, neighbour)
            span.bytes, span.next = span.bytes + absorbed.bytes, absorbed.next
            if span.next:
                span.next.previous = span
    span.pool.add(span)
    return span

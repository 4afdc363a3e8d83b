"""The iterators that stand in for those of the job's loops, so that items can be left out."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, Any

from oomdoc.jobs.shortening.passes import Pass
from oomdoc.jobs.shortening.sizes import elements_in
from oomdoc.jobs.tracing import hooks
from oomdoc.system.errors import models_fault
from oomdoc.system.frames import Place

if TYPE_CHECKING:
    from oomdoc.jobs.shortening.shortener import Shortener

_NOTHING = object()


class CutShort(StopIteration):
    """Ends a pass that was cut. A job sees it only if it counts on more items."""


class Items:
    """Gives an iterator's items, and tells the shortener before each. Items that it leaves out are never read."""

    def __init__(self, iterator: Iterator[Any], this_pass: Pass, shortener: "Shortener") -> None:
        self.this_pass = this_pass
        self._iterator = iterator
        self._shortener = shortener
        self._unread = 0  # items that were left out, and that the iterator still has
        this_pass.belongs_to(self)
        shortener.open(this_pass)

    def __iter__(self) -> "Items":
        return self

    def __next__(self) -> Any:
        this_pass, shortener = self.this_pass, self._shortener
        shortener.before_item(this_pass)
        ticks = shortener.here.ticks
        try:
            if this_pass.is_cut:
                raise CutShort
            if self._unread and this_pass.is_at_end:
                raise StopIteration
            item = self._fetch()
        except StopIteration:
            shortener.close(this_pass)
            raise
        except Exception as error:  # one of Python's own iterators raises it in this frame
            models_fault(error)
            raise
        this_pass.position += 1
        this_pass.own_items = this_pass.own_items + 1 if shortener.here.ticks == ticks else 0
        return item

    def __del__(self) -> None:
        self._shortener.close(self.this_pass)

    def leave_out(self, count: int, may_read: bool) -> int:
        self._unread += count
        return count

    def _fetch(self) -> Any:
        return next(self._iterator)


class RangeItems(Items):
    """The numbers of a `range`."""

    def __init__(self, numbers: range, this_pass: Pass, shortener: "Shortener") -> None:
        self._numbers = numbers
        this_pass.is_counting = True
        super().__init__(iter(()), this_pass, shortener)

    def _fetch(self) -> int:
        if self.this_pass.is_at_end:
            raise StopIteration
        return self._shortener.counted(self._numbers[self.this_pass.position], self._numbers.step, self.this_pass)


class StreamItems(Items):
    """The items of any other iterable. It reads those that it leaves out, and stops at one that is larger than before.

    Where items are numbered, as by `enumerate`, the numbers jump over those that were left out unread.
    """

    def __init__(self, iterator: Iterator[Any], this_pass: Pass, shortener: "Shortener") -> None:
        self._ahead: Any = _NOTHING  # read, and not given yet
        self._read = 0
        self._first_number: int | None = None  # None once the items have turned out not to be numbered
        self._stride = 1
        self._most_elements = 0
        this_pass.is_reading = True
        super().__init__(iterator, this_pass, shortener)

    def leave_out(self, count: int, may_read: bool) -> int:
        if self.this_pass.is_fed or not (may_read and self.this_pass.is_reading):
            return super().leave_out(count, may_read)
        started_seconds = time.monotonic()
        left_out = 0
        with self._shortener.reading():
            while self._look_ahead() and left_out < count:
                if not self.this_pass.is_counting and self._is_largest(self._ahead):
                    break
                if self._shortener.effort.has_read_enough(self.this_pass, time.monotonic() - started_seconds):
                    self.this_pass.is_reading = False
                    break
                started_seconds = time.monotonic()
                self._ahead = _NOTHING
                left_out += 1
        return left_out

    def _look_ahead(self) -> bool:
        """Read the next item, if that has not been done. Returns whether there is one."""
        if self._ahead is _NOTHING:
            self._ahead = next(self._iterator, _NOTHING)
            self._read += self._ahead is not _NOTHING
        return self._ahead is not _NOTHING

    def _is_largest(self, item: Any) -> bool:
        elements = elements_in(item)
        is_largest = elements > self._most_elements
        self._most_elements = max(elements, self._most_elements)
        return is_largest

    def _fetch(self) -> Any:
        item, self._ahead = self._ahead, _NOTHING
        if item is _NOTHING:
            item = next(self._iterator)
            self._read += 1
        is_pair = type(item) is tuple and len(item) > 1
        number = item[0] if is_pair else item
        if not self._is_next_number(number):
            self.this_pass.is_counting = False
            return item
        self.this_pass.is_counting = not is_pair
        number = self._shortener.counted(number + self._unread * self._stride, self._stride, self.this_pass)
        return (number, *item[1:]) if is_pair else number

    def _is_next_number(self, number: Any) -> bool:
        if type(number) is not int:
            self._first_number = None
        elif self._read == 1:
            self._first_number = number
        elif self._first_number is not None:
            if self._read == 2:
                self._stride = number - self._first_number
            if not self._stride or number != self._first_number + self._stride * (self._read - 1):
                self._first_number = None
        return self._first_number is not None


def items_of(site: hooks.LoopSite, iterable: Iterable[Any], shortener: "Shortener") -> Iterable[Any]:
    """What the loop at this site is to go through, in place of its own iterable."""
    if not isinstance(iterable, Iterable):  # Python goes through it by index, or says what is wrong
        return iterable
    is_endless = iterable is hooks.ENDLESS or type(iterable) is itertools.count
    length = math.inf if is_endless else length_of(iterable)
    this_pass = Pass(site, Place(site.file, site.line), length, may_be_cut=not site.is_generator)
    if type(iterable) is range:
        return RangeItems(iterable, this_pass, shortener)
    try:
        iterator = iter(iterable)
    except Exception as error:
        models_fault(error)
        raise
    if isinstance(iterator, Items):  # a loader's
        iterator.this_pass.has_hidden_results = False
        iterator.this_pass.place = this_pass.place
        return iterator
    return StreamItems(iterator, this_pass, shortener)


def length_of(collection: Any) -> int | None:
    try:
        return len(collection) if isinstance(collection, Sized) else None
    except Exception:  # such as a loader of a stream, or a progress bar without a total
        return None

"""One time through a loop's iterable or a loader. Needs no torch."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from oomdoc.system.frames import Place

# Items after which a pass that took none from another is no longer taken to wrap it. A generator may split a batch.
_MOST_ITEMS_FROM_ONE = 8


class Source(Protocol):
    """The iterator behind a pass."""

    def leave_out(self, count: int, may_read: bool) -> int:
        """Go past this many items, and return how many it could."""


@dataclass(eq=False)
class Pass:
    """Where a pass stands. Its iterator makes it, and tells the shortener as it opens, gives an item and closes.

    It holds the iterator weakly, so that a loop that breaks off frees it at once, as it would without oomdoc.
    """

    name: Hashable  # the same for each time through one loop or loader
    place: Place
    length: float | None  # infinite for a `while`, and None where it is not known
    position: int = 0  # the items that it has given or left out
    is_open: bool = True
    is_loader: bool = False
    is_implied: bool = False  # the epochs of a library's loop, which show only as a loader is opened again and again
    is_remote: bool = False  # another thread than the model's goes through it
    is_cut: bool = False  # it is to give no more
    may_be_cut: bool = False  # it is endless, and no other code counts on that
    is_reading: bool = False  # it has to read what it leaves out, and so finds its own end
    is_counting: bool = False  # it gives consecutive numbers, which say nothing but how far the loop is
    has_hidden_results: bool = False  # a comprehension goes through it, whose list cannot be seen
    has_known_sizes: bool = False  # the largest of its items are among those that it gives
    owes_largest: bool = False  # but has not given them yet
    gave_largest: bool = False  # its latest item is one of them
    own_items: int = _MOST_ITEMS_FROM_ONE  # in a row, that it gave without taking one from another pass
    source: Callable[[], Source | None] = lambda: None
    rounds: Any = None  # its `Rounds`, which the shortener keeps here

    @property
    def is_fed(self) -> bool:
        """Whether it only hands on the items of another pass, as `enumerate(loader)` does."""
        return self.own_items < _MOST_ITEMS_FROM_ONE

    @property
    def is_at_end(self) -> bool:
        return self.is_cut or (self.length is not None and self.position >= self.length)

    def belongs_to(self, source: Source) -> None:
        self.source = weakref.ref(source)

    def rounds_left(self, items_a_round: int) -> float:
        """Without the last, which is always run."""
        if self.length is None or self.length == float("inf"):
            return float("inf")
        return max(0, (self.length - self.position - 1) // items_a_round)

    def leave_out(self, count: int, may_read: bool) -> int:
        source = self.source()
        count = count if source is None else source.leave_out(count, may_read)
        self.position += count
        return count

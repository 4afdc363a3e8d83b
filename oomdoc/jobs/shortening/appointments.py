"""Tests that a job makes only now and then, and that will one day turn out otherwise. Needs no torch."""

import math
from collections.abc import Callable, Hashable, Mapping

from oomdoc.jobs.shortening.numbers import Comparison, first_new_outcome

_MOST_TICKS = 1 << 20  # that are searched. A judgement: a library makes dozens of such tests, and each takes 5 ms


class Appointments:
    """Remembers when to look again, as for the second test in `step % 100 == 0 and step > 5000`.

    An ordinary round does not make that test, and so would not foresee it. The shortener has one of these. Time is
    counted in backward passes, with those that were left out.
    """

    def __init__(self, now: Callable[[], int]) -> None:
        self._now = now
        self._known: set[Hashable] = set()
        self._due: list[int] = []

    def note(self, earlier: Mapping[Hashable, Comparison], latest: Mapping[Hashable, Comparison], ticks: int) -> None:
        """Take the comparisons of two rounds in a row, of which the latest took so many ticks."""
        for key, comparison in earlier.items():
            if key not in latest and key not in self._known:
                self._known.add(key)
                flip = first_new_outcome([comparison], _MOST_TICKS)
                self._due += [self._now() - ticks + flip] if flip else []

    def ticks_to_next(self) -> float:
        """How many can be left out before it."""
        return max(0, min(self._due, default=math.inf) - self._now() - 1)

    def take_due(self) -> bool:
        """Whether any has come, since this was last asked."""
        later = [due for due in self._due if due > self._now()]
        has_come = len(later) < len(self._due)
        self._due = later
        return has_come

"""Tables that a job may look up by a counter, as in `SIZES[step]`. No test announces their largest entry."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy

from oomdoc.jobs.shortening.counters import Slot, reachable_slots

# All are judgements that bound the cost. Each table may add a few steps to a trial.
_MOST_TABLES = 8
_MOST_ENTRIES = 1 << 18
_MOST_SIDES = 4  # of an entry such as (height, width)


class Schedules:
    """Stops a loop's jumps short of the largest entry in each table of numbers that the running code can reach.

    A `Jump` makes one for its loop's history, at the first jump. That and each later one calls `rounds_before_next`.
    """

    def __init__(self) -> None:
        places = set()
        for slot in reachable_slots().values():
            with contextlib.suppress(TypeError, ValueError, OverflowError):  # its later entries are of another kind
                places.add(_place_of_largest(slot.value))
        self._places = sorted(filter(None, places))[-_MOST_TABLES:]  # the first rounds are run in any case
        self._passed: set[tuple[Any, int]] = set()  # a counter's name, with a place

    def rounds_before_next(self, counters: Iterable[tuple[Slot, int]]) -> float:
        """How many rounds can be left out. Each counter comes with what a round adds to it."""
        indexes = [slot for slot, rate in counters if slot.is_integer and rate == 1]
        gaps = {(slot.key, place): place - slot.amount for slot in indexes for place in self._places}
        self._passed.update(pair for pair, gap in gaps.items() if gap < -1)  # it may count from 1
        nearest = min((gap for pair, gap in gaps.items() if pair not in self._passed), default=math.inf)
        return max(0, nearest - 1)  # a counter may name the round that has ended, or the next


def _place_of_largest(table: Any) -> int | None:
    """Its index or key, if this is a table of numbers or of shapes."""
    if not isinstance(table, list | dict | numpy.ndarray) or not 0 < len(table) <= _MOST_ENTRIES:
        return None
    if isinstance(table, dict):
        keys = list(table) if type(next(iter(table))) is int else []
        entries = [table[key] for key in keys]
        return int(keys[_index_of_largest(entries)]) if entries and _is_entry(entries[0]) else None
    return _index_of_largest(table) if _is_entry(table[0]) and _is_entry(table[-1]) else None


def _is_entry(value: Any) -> bool:
    is_shape = type(value) in (tuple, list, numpy.ndarray) and 0 < len(value) <= _MOST_SIDES
    return all(isinstance(number, int | float | numpy.number) for number in (value if is_shape else [value]))


def _index_of_largest(entries: Any) -> int:
    if not isinstance(entries, numpy.ndarray) and not all(map(_is_entry, entries)):
        raise TypeError("it may hold tensors, which must not be read")
    sizes = numpy.asarray(entries, dtype=float).reshape(len(entries), -1)
    with numpy.errstate(all="ignore"):
        return int(sizes.prod(axis=1).argmax())

"""Find the living objects of a class, without disturbing the job's other threads."""

import gc
from itertools import chain, compress, repeat, starmap
from typing import Any


def instances_of(*classes: type) -> list[Any]:
    """Every object of these classes that the garbage collector knows.

    The list of all objects also holds any tuple that another thread is still filling, and that thread fails if it goes
    on meanwhile. So the list is made, sifted and dropped within one call, in which no Python code runs.
    """
    every: list[Any] = []
    # These three are lazy: they run in turn, inside `list`. The first and the last each yield one None.
    filling = map(every.extend, starmap(gc.get_objects, [()]))
    sifting = compress(every, map(issubclass, map(type, every), repeat(classes)))
    emptying = starmap(every.clear, [()])
    return list(chain(filling, sifting, emptying))[1:-1]

"""Which of a step's tensors are larger than they were in the steps before."""

import itertools
from collections import deque
from collections.abc import Mapping

from oomdoc.watcher.observations import Difference, Variable

SPIKE_RATIO = 2.0
_NOTABLE_RATIO = 1.2
_MAX_VARIABLES, _MAX_SAMPLES = 500, 64

Key = tuple[str, str]  # a function, and a name in it


def remember(usual: dict[Key, deque[Variable]], variables: Mapping[Key, Variable]) -> None:
    for key, variable in variables.items():
        if key in usual or len(usual) < _MAX_VARIABLES:
            usual.setdefault(key, deque(maxlen=_MAX_SAMPLES)).append(variable)


def differences(usual: Mapping[Key, deque[Variable]], variables: Mapping[Key, Variable]) -> list[Difference]:
    """Those that came in first, then those that were computed; of each, the largest change first."""
    found: dict[object, Difference] = {}
    for key, variable in variables.items():
        samples = list(usual.get(key, ()))
        if samples and samples[-1] == variable:  # an evaluation step is seen to end only once the next has its input
            samples.pop()
        if len(samples) >= 4 and all(one.elements < later.elements for one, later in itertools.pairwise(samples)):
            continue  # a collection that grows
        samples.sort(key=lambda each: each.elements)
        sizes = [max(1, each.elements) for each in samples]
        if sizes and variable.elements >= _NOTABLE_RATIO * _high(sizes):
            difference = Difference(variable, samples[len(samples) // 2].shape, stands_out(variable.elements, sizes))
            found.setdefault(variable.shape, difference)
    return sorted(found.values(), key=lambda each: (not each.stands_out, each.variable.is_computed, -round(each.ratio)))


def stands_out(elements: int, smallest_first: list[int], ran_out: bool = True) -> bool:
    if len(smallest_first) >= 3:
        return elements >= SPIKE_RATIO * _high(smallest_first)
    # A step or two say little about what is usual.
    return ran_out and bool(smallest_first) and elements >= 2 * SPIKE_RATIO * smallest_first[-1]


def _high(smallest_first: list[int]) -> int:
    """What nine steps in ten stay within."""
    return smallest_first[int(0.9 * (len(smallest_first) - 1)) if len(smallest_first) >= 3 else -1]

"""Which of a step's tensors are larger than they were in the steps before."""

import itertools
from collections import deque
from collections.abc import Mapping

from oomdoc.watcher.observations import Difference, Variable

# These are judgements. The ratios are of elements, to what nine steps in ten stay within.
SPIKE_RATIO = 2.0  # enough to be blamed
_NOTABLE_RATIO = 1.2  # enough to be mentioned
_USUAL_QUANTILE = 0.9  # so that an earlier spike does not count as usual
_MIN_SAMPLES = 3  # a step or two say little about what is usual
_MIN_GROWING_SAMPLES = 4  # that each exceed the last, for a variable to be taken for a growing collection
# These bound the memory that the samples take.
_MAX_VARIABLES = 500
_MAX_SAMPLES = 64  # of each variable

Key = tuple[str, str]  # a function, and a name in it


def remember(usual: dict[Key, deque[Variable]], variables: Mapping[Key, Variable]) -> None:
    """Add one step's variables to the samples of what is usual."""
    for key, variable in variables.items():
        if key in usual or len(usual) < _MAX_VARIABLES:
            usual.setdefault(key, deque(maxlen=_MAX_SAMPLES)).append(variable)


def differences(usual: Mapping[Key, deque[Variable]], variables: Mapping[Key, Variable]) -> list[Difference]:
    """Find the variables that are larger than usual, one for each shape.

    Those that stand out come first, then inputs before computed tensors, then the largest change.
    """
    found: dict[object, Difference] = {}
    for key, variable in variables.items():
        samples = list(usual.get(key, ()))
        if samples and samples[-1] == variable:  # an evaluation step is seen to end only once the next has its input
            samples.pop()
        has_always_grown = all(earlier.elements < later.elements for earlier, later in itertools.pairwise(samples))
        if len(samples) >= _MIN_GROWING_SAMPLES and has_always_grown:
            continue
        samples.sort(key=lambda sample: sample.elements)
        sizes = [max(1, sample.elements) for sample in samples]
        if sizes and variable.elements >= _NOTABLE_RATIO * _usual_limit(sizes):
            median = samples[len(samples) // 2]
            difference = Difference(variable, median.shape, stands_out(variable.elements, sizes))
            found.setdefault(variable.shape, difference)
    return sorted(found.values(), key=_rank)


def _rank(difference: Difference) -> tuple[bool, bool, int]:
    return not difference.stands_out, difference.variable.is_computed, -round(difference.ratio)


def stands_out(elements: int, smallest_first: list[int], ran_out: bool = True) -> bool:
    """Whether a size is a spike beside earlier ones. Beside only a few, it takes a failure and twice the margin."""
    if len(smallest_first) >= _MIN_SAMPLES:
        return elements >= SPIKE_RATIO * _usual_limit(smallest_first)
    return ran_out and bool(smallest_first) and elements >= 2 * SPIKE_RATIO * smallest_first[-1]


def _usual_limit(smallest_first: list[int]) -> int:
    """What nine steps in ten stay within."""
    if len(smallest_first) < _MIN_SAMPLES:
        return smallest_first[-1]
    return smallest_first[int(_USUAL_QUANTILE * (len(smallest_first) - 1))]

"""The shape of a tensor that was never made, from its bytes and from what its line made before. Needs no torch."""

import itertools
import math
from collections.abc import Iterator, Sequence

from oomdoc.system.units import Shape
from oomdoc.trace.ledger import rounded

_MAX_CHANGED_SIDES = 3
_MAX_SIDES = 12


def takes(shape: Shape, element_bytes: int, size_bytes: int) -> bool:
    return rounded(math.prod(shape) * element_bytes) == rounded(size_bytes)


def stretched(earlier: Shape, element_bytes: int, size_bytes: int, nearby: Sequence[Shape]) -> Shape | None:
    """`earlier`, with the fewest sides changed to those of the tensors at hand. None unless just one way fits."""
    same_rank = [shape for shape in nearby if len(shape) == len(earlier)]
    in_place = [{shape[axis] for shape in same_rank} for axis in range(len(earlier))]
    resampled = [{new for side in sides for new in (side, side // 2, -(-side // 2), 2 * side)} for sides in in_place]
    anywhere = set(list(dict.fromkeys(side for shape in nearby for side in shape))[:_MAX_SIDES])
    for choices in (in_place, [anywhere] * len(earlier), resampled):
        for count in range(_MAX_CHANGED_SIDES + 1):
            fitting = {each for each in _changed(earlier, count, choices) if takes(each, element_bytes, size_bytes)}
            if len(fitting) == 1:
                return fitting.pop()
            if fitting:
                break
    return None


def _changed(shape: Shape, count: int, choices: Sequence[set[int]]) -> Iterator[Shape]:
    for axes in itertools.combinations(range(len(shape)), count):
        yield from itertools.product(*(choices[axis] if axis in axes else (side,) for axis, side in enumerate(shape)))

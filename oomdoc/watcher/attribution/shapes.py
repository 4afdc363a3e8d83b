"""The shape of a tensor that was never made, from its bytes and from what its line made before. Needs no torch."""

import itertools
import math
from collections.abc import Iterator, Sequence

from oomdoc.system.units import Shape
from oomdoc.trace.ledger import rounded

# These are judgements that bound the search, which tries every combination.
_MAX_CHANGED_SIDES = 3  # enough for a batch, a height and a width
_MAX_SIDES = 12  # distinct lengths that are tried on any axis


def takes(shape: Shape, element_bytes: int, size_bytes: int) -> bool:
    """Whether a tensor of this shape would make a request of this size, after the allocator's rounding."""
    return rounded(math.prod(shape) * element_bytes) == rounded(size_bytes)


def stretched(earlier: Shape, element_bytes: int, size_bytes: int, nearby: Sequence[Shape]) -> Shape | None:
    """`earlier`, with the fewest sides changed to those of the tensors at hand. None unless just one way fits."""
    same_rank = [shape for shape in nearby if len(shape) == len(earlier)]
    in_place = [{shape[axis] for shape in same_rank} for axis in range(len(earlier))]
    resampled = [_halved_or_doubled(sides) for sides in in_place]
    distinct_sides = list(dict.fromkeys(side for shape in nearby for side in shape))
    anywhere = set(distinct_sides[:_MAX_SIDES])
    for choices in (in_place, [anywhere] * len(earlier), resampled):
        for count in range(_MAX_CHANGED_SIDES + 1):
            candidates = _changed(earlier, count, choices)
            fitting = {shape for shape in candidates if takes(shape, element_bytes, size_bytes)}
            if len(fitting) == 1:
                return fitting.pop()
            if fitting:
                break
    return None


def _halved_or_doubled(sides: set[int]) -> set[int]:
    """Each side as it is, and as pooling (rounded either way) or upsampling would leave it."""
    return {new for side in sides for new in (side, side // 2, (side + 1) // 2, 2 * side)}


def _changed(shape: Shape, count: int, choices: Sequence[set[int]]) -> Iterator[Shape]:
    """Yield every shape that has `count` of its sides taken from the choices for their axes."""
    for axes in itertools.combinations(range(len(shape)), count):
        yield from itertools.product(*(choices[axis] if axis in axes else (side,) for axis, side in enumerate(shape)))

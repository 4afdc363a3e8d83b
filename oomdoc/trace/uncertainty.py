"""How far a simulated peak may be from a real one. docs/reference/accuracy.md gives the evidence."""

import dataclasses
from collections.abc import Callable

from oomdoc.record.schema import Peak
from oomdoc.system.units import MIB
from oomdoc.trace.replay import Replay

# A share for workspaces and the cache's layout, and a flat amount for the kernels that a real context loads.
# The virtual engine's covers 52 of 53 published device figures. The portable engine's reserved peak was at worst 15%
# from the virtual one's: see docs/reference/accuracy.md.
_MARGINS = {"cuda": (0.0, 0), "virtual": (0.11, 64 * MIB), "portable": (0.2, 0)}

# Shares of what the allocator can get. A real card may give it less, or place its blocks otherwise.
# All were chosen on published runs near a card's limit: see "The close call" in docs/reference/accuracy.md.
SMALLER_CARD_SHARE = 0.94
_SMALLER_TUNED_CARD_SHARE = 0.9  # with cudnn.benchmark, a timing chooses the workspaces that lay out the cache
_LARGER_CARD_SHARE = 1.1
CROWDED_SHARE = 0.7  # with more tensors than this, emptying the cache may not leave a piece that is large enough
_FULL_SHARE = 0.95  # with more than this, no layout helps


def with_bounds(peak: Peak, engine: str, available_bytes: int | None) -> Peak:
    """The peak, with the least and the most that a real card would show.

    `available_bytes` is what the process could get, if it fitted: near that, the allocator frees its cache.
    """
    context_bytes = peak.device_bytes - peak.reserved_bytes
    share, flat_bytes = _MARGINS[engine]
    most_bytes = round(peak.device_bytes * (1 + share)) + flat_bytes
    most_bytes = min(most_bytes, available_bytes or most_bytes)
    tensor_bytes = min(peak.tensor_bytes or peak.allocated_bytes, peak.allocated_bytes)
    return dataclasses.replace(
        peak,
        device_bytes_at_least=tensor_bytes + context_bytes,
        device_bytes_at_most=max(peak.device_bytes, most_bytes),
    )


def is_narrow_fit(
    allocated_bytes: int,
    reserved_bytes: int,
    usable_bytes: int,
    was_full: bool,
    fits_within: Callable[[int], bool],
    tunes_convolutions: bool = False,
) -> bool:
    """Whether a real card might refuse a job that a simulated one took.

    If the card `was_full`, the job went on only because the cache could be given back, which one block placed
    otherwise can prevent. `fits_within` tries the job with less memory.
    """
    if was_full and allocated_bytes > CROWDED_SHARE * usable_bytes:
        return True
    shares = [SMALLER_CARD_SHARE]
    if tunes_convolutions:  # both are tried, since a job may fit a smaller card than one that it runs out on
        shares.append(_SMALLER_TUNED_CARD_SHARE)
    smaller_cards_bytes = (int(share * usable_bytes) for share in shares)
    return any((was_full or reserved_bytes > less) and not fits_within(less) for less in smaller_cards_bytes)


def is_narrow_failure(replay: Replay, usable_bytes: int) -> bool:
    """Whether a real card might have met the request that ends `replay`: there was room, and nearly in one piece."""
    return replay.tensor_bytes <= _FULL_SHARE * usable_bytes and replay.fits(int(_LARGER_CARD_SHARE * usable_bytes))

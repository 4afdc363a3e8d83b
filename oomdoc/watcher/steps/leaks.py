"""The test for a leak: a loop's memory keeps growing, and some variable holds what it gained.

The findings and a trial's stopping rule both ask `leak_in`. It works on plain data, and needs no torch.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.watcher.observations import MIN_COLLECTION_TENSORS, Holding, Loop, Observations
from oomdoc.watcher.steps.growth import STEPS_TO_PROVE_GROWTH, Growth

_LEAST_SHARE = 1 / 8  # of the growth. The first look comes after some of it, and the last may come before its end
_SHRUNK_SHARE = 0.75  # a holder that fell to this share of an earlier look has let something go
_NOTABLY_MORE = 1.2  # inputs that grew by less do not explain growth

Look = list[Holding]  # who held what, at one moment


@dataclass(frozen=True)
class Leak:
    loop: Loop
    growth: Growth
    gains: tuple[tuple[Holding, int], ...]  # each holder that grew, with the bytes that it gained; the most first

    @property
    def holding(self) -> Holding:
        return self.gains[0][0]

    @property
    def may_level_off(self) -> bool:
        """Whether the holder has a bound, or the code does more than add to it, and so may trim it."""
        return self.holding.is_bounded or self.holding.is_read


def leak_in(
    seen: Observations, loop: Loop, growth: Growth, ran_out: bool = False, is_minor: bool = False
) -> Leak | None:
    """The leak behind some growth of this loop, or None if no holder accounts for it. Weights are never a holder.

    If the growth `is_minor` beside the step that ran out, the last look is ignored: that step's tensors would win.
    """
    all_gains = _gains(seen.holdings[:-1] if is_minor else seen.holdings, ran_out)
    gains = [gain for gain in all_gains if not _inputs_explain(*gain, loop, growth, is_minor)]
    if not gains:
        return None
    holding, gained_bytes = gains[0]
    is_garbage = not holding.holder and seen.cycle
    if gained_bytes < _LEAST_SHARE * growth.total_bytes or is_garbage:
        return None
    return Leak(loop, growth, tuple(gain for gain in gains if gain[1] > 0))


def _gains(looks: Sequence[Look], ran_out: bool) -> list[tuple[Holding, int]]:
    """Each variable that never let go, at its fullest, with the bytes that it gained since the first look."""
    gains = []
    for variable in dict.fromkeys(_variable_of(holding) for look in looks for holding in look):
        own_looks = [[holding for holding in look if _variable_of(holding) == variable] for look in looks]
        sizes = [sum(holding.bytes for holding in look) for look in own_looks]
        fullest = max(range(len(sizes)), key=lambda index: (sizes[index], index))
        holding = own_looks[fullest][0]
        filled_the_card = ran_out and fullest == len(sizes) - 1
        is_joined_at_end = len(sizes) > 1 and not any(sizes[:-1]) and holding.blocks < MIN_COLLECTION_TENSORS
        if is_joined_at_end and not ran_out and variable:  # as by `torch.cat`, from what did grow
            continue
        if filled_the_card or not _has_let_go(holding, own_looks, sizes):
            is_only_look = len(sizes) == 1 and holding.blocks >= MIN_COLLECTION_TENSORS
            gains.append((holding, sizes[fullest] - (0 if is_only_look else sizes[0])))
    return sorted(gains, key=lambda gain: -gain[1])


def _has_let_go(holding: Holding, looks: list[Look], sizes: list[int]) -> bool:
    # The last look may come after the script's variables are gone.
    has_shrunk = any(later < _SHRUNK_SHARE * earlier for earlier, later in itertools.pairwise(sizes[:-1]))
    oldest_steps = [other.oldest_step for look in looks for other in look if other.holder == holding.holder]
    has_dropped_oldest = any(0 < earlier < later for earlier, later in itertools.pairwise(oldest_steps))
    return has_shrunk or has_dropped_oldest


def _inputs_explain(holding: Holding, gained_bytes: int, loop: Loop, growth: Growth, is_minor: bool) -> bool:
    """Whether a holder is made anew at each step, from inputs that grew or vary enough for its rise to be chance."""
    first, largest = loop.first_input, loop.largest_input
    is_made_anew = holding.old_bytes < holding.bytes / 2
    if not is_made_anew or not first or not largest or not largest.elements:
        return False
    gained_share = gained_bytes / max(1, holding.bytes)
    varying_share = 1 - min(step_input.elements for step_input in loop.recent_inputs) / largest.elements
    is_weak = is_minor or growth.last.step - growth.first.step <= STEPS_TO_PROVE_GROWTH
    is_chance = is_weak and gained_share <= _NOTABLY_MORE * varying_share
    return is_chance or largest.elements > _NOTABLY_MORE * first.elements


def _variable_of(holding: Holding) -> str | None:
    """`model` for `model.history[3]`."""
    return holding.holder and holding.holder.replace("[", ".").split(".")[0]

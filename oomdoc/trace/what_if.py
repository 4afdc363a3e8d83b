"""Changes to a trace, each of which takes away the memory of one kind of suspect."""

import bisect
import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Collection

from oomdoc.trace.lives import OPTIONAL_WORKSPACE, STAND_IN, Life, Origin, OriginShares, Trace

Choice = Callable[[Life], bool]

_MADE_FOR_WEIGHTS = ("gradients", "optimizer")  # which have their weight's origin, and are replaced with it
_RESULTS_AT_ONCE = 3  # where none is saved: a layer's input, its result, and a residual


def expandable(trace: Trace) -> Trace:
    return dataclasses.replace(trace, is_expandable=True)


def scaled(trace: Trace, share_left: Callable[[Life], float]) -> Trace:
    """Shrink each block to a share of its size. One that is left nothing is never made."""
    shares = ((life, share_left(life)) for life in trace.lives)
    lives = (life if share == 1 else life._replace(bytes=int(share * life.bytes)) for life, share in shares)
    return trace.with_lives(life for life in lives if life.bytes > 0)


def without(trace: Trace, is_chosen: Choice) -> Trace:
    return trace.with_lives(life for life in trace.lives if not is_chosen(life))


def without_shares(trace: Trace, shares: OriginShares) -> Trace:
    """Take some blocks off the card. Where their line made others too, those keep their part."""
    return scaled(trace, lambda life: 1 - shares.get(life.origin, 0))


def not_saved(trace: Trace, is_chosen: Choice) -> Trace:
    """Free each chosen block once a few more have been made, as happens to results that nothing keeps."""
    lives = list(trace.lives)
    waiting: deque[int] = deque()
    for index, life in enumerate(trace.lives):
        if not is_chosen(life):
            continue
        lives[index] = life._replace(category="temporaries")
        if len(waiting) == _RESULTS_AT_ONCE:
            oldest = waiting.popleft()
            lives[oldest] = _freed_by(lives[oldest], life.born)
        if waiting and lives[waiting[-1]].step != life.step:  # the last pass has returned
            waiting.clear()
        waiting.append(index)
    return _alive_at_all(trace, lives)


def until_replaced(trace: Trace, origins: Collection[Origin]) -> Trace:
    """Free each block from these origins as the turn begins in which its line makes the next.

    Where a line made all its blocks in one turn, each lasts until the next is asked for.
    """
    lives = list(trace.lives)
    groups: dict[Origin, list[int]] = defaultdict(list)
    for index, life in enumerate(lives):
        if life.origin in origins and life.category != OPTIONAL_WORKSPACE:
            groups[life.origin].append(index)
    for indices in groups.values():
        makers = [index for index in indices if lives[index].category not in (*_MADE_FOR_WEIGHTS, STAND_IN)]
        turns = sorted({lives[index].turn for index in makers if lives[index].born >= 0})
        has_rounds = len(turns) > 1
        for index in indices:
            life = lives[index]
            if life.category == STAND_IN or (life.born < 0 and turns):
                moment = life.born
            elif has_rounds:
                later = bisect.bisect_right(turns, life.turn)
                moment = trace.turn_starts[turns[later]] if later < len(turns) else life.died
            else:
                later = bisect.bisect_right(makers, index)
                moment = lives[makers[later]].born if later < len(makers) else life.died
            lives[index] = _freed_by(life, moment)
    return _alive_at_all(trace, lives)


def without_earlier(trace: Trace, shares: OriginShares) -> Trace:
    """Take away what has served. A line that makes one after another, as for folds, still has its latest."""
    turns: dict[Origin, set[int]] = defaultdict(set)
    for life in trace.lives:
        if life.origin in shares and life.category not in _MADE_FOR_WEIGHTS:
            turns[life.origin].add(life.turn)
    recurring = {origin for origin in shares if len(turns[origin]) > 1}
    once = {origin: share for origin, share in shares.items() if origin not in recurring}
    return without_shares(until_replaced(trace, recurring), once)


def at_first_size(trace: Trace, origins: Collection[Origin]) -> Trace:
    """Keep a tensor that is made anew and larger in each step, as by `torch.cat`, at its first size."""
    first_bytes: dict[Origin, int] = {}
    for life in trace.lives:
        if life.origin in origins:
            first_bytes.setdefault(life.origin, life.bytes)
    return scaled(trace, lambda life: min(1, first_bytes.get(life.origin, life.bytes) / life.bytes))


def _freed_by(life: Life, moment: int) -> Life:
    return life._replace(died=moment) if moment < life.died else life


def _alive_at_all(trace: Trace, lives: list[Life]) -> Trace:
    return trace.with_lives(life for life in lives if life.died > life.born)

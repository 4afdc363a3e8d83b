"""The lines whose memory rises from each step to the next. Going by line, it is blind to padding and to other lines."""

import functools
import itertools
import statistics
from collections import defaultdict

from oomdoc.record.schema import LineUse
from oomdoc.system import frames
from oomdoc.trace.ledger import Block, rounded
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import BACKWARD, FORWARD, INFERENCE
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP

FEWEST_STEPS, MOST_STEPS = 3, 8
_NO_LINE = ("<autograd>", 0, "backward")


def growing_lines(history: History, steps: int = MOST_STEPS) -> tuple[LineUse, ...] | None:
    """Over the last `steps`, each with the bytes that it adds in a step. None if the history has too few."""
    moments = _like_moments(history)
    moments = (moments[1:] if len(moments) > FEWEST_STEPS else moments)[-steps:]  # the first is often unlike the rest
    if len(moments) < FEWEST_STEPS:
        return None

    @functools.cache
    def line_of(block: Block) -> tuple[str, int, str]:
        frame = history.frame_of(block)
        return (frame["filename"], frame["line"], frame["name"]) if frame else _NO_LINE

    held: dict[tuple[str, int, str], list[list[int]]] = defaultdict(lambda: [[] for _ in moments])
    for index, moment in enumerate(moments):
        for block in history.ledger.sizes_at(moment):
            held[line_of(block)][index].append(rounded(block.requested_bytes))
    uses = [
        LineUse(frames.shown_path(filename), line, rise_bytes, frames.source_line(filename, line), function)
        for (filename, line, function), sizes in held.items()
        if (rise_bytes := steady_rise_bytes(sizes))
    ]
    return tuple(sorted(uses, key=lambda use: -use.bytes))


def steady_rise_bytes(sizes_by_step: list[list[int]]) -> int:
    """A list that is appended to gains blocks, and a tensor that is concatenated to grows evenly.

    Batches that happen to get larger do neither.
    """
    pairs = list(itertools.pairwise(sizes_by_step))
    rises = [sum(later) - sum(earlier) for earlier, later in pairs]
    gains_blocks = all(len(later) > len(earlier) for earlier, later in pairs)
    is_even = max(rises) <= 1.1 * min(rises)
    return statistics.median_low(rises) if min(rises) >= MIN_BYTES_PER_STEP and (gains_blocks or is_even) else 0


def _like_moments(history: History) -> list[int]:
    """The same point of each step: where backward starts or, without training, the model."""
    trains = any(mark.phase == BACKWARD for mark in history.marks)
    by_step: dict[int, int] = {}
    for event, mark in history.phase_starts():
        if mark.phase in ((BACKWARD,) if trains else (FORWARD, INFERENCE)):
            by_step.setdefault(mark.step, event)
    return [event - 1 for event in by_step.values() if 0 <= event < history.ledger.end]

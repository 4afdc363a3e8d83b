"""Activation checkpointing that was switched on, and did not happen."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

from oomdoc.system import frames
from oomdoc.system.frames import location
from oomdoc.trace.ledger import Block
from oomdoc.trace.lives import bytes_of
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.evidence import IdleCheckpointing


def idle_checkpointing(history: History, moment: int, activations: Sequence[Block]) -> IdleCheckpointing | None:
    """Find the activations of modules whose checkpointing is on, though this step never went through it."""
    switched_on = history.checkpointed_modules
    if not switched_on:
        return None
    members: dict[int, list[Block]] = defaultdict(list)
    for block in activations:
        if running := [key for key in history.module_ids_in(block.frames) if key in switched_on]:
            members[running[-1]].append(block)
    step = history.mark_at(moment).step
    for block in history.ledger.allocations:
        if not members:
            break
        is_of_step = history.mark_at(block.born).step == step
        if is_of_step and any(_checkpoints(frame["filename"], frame["name"]) for frame in block.frames):
            for key in history.module_ids_in(block.frames):
                members.pop(key, None)
    if not members:
        return None
    blocks = [block for owned in members.values() for block in owned]
    places = Counter(location(history.frame_of(block)) for block in blocks)
    name, is_training = switched_on[max(members, key=lambda key: len(members[key]))]
    origins = frozenset(map(history.origin_of, blocks))
    return IdleCheckpointing(bytes_of(blocks), places.most_common(1)[0][0], name, not is_training, origins)


@functools.lru_cache(maxsize=4096)
def _checkpoints(filename: str, function: str) -> bool:
    """Whether a frame of this function is part of activation checkpointing."""
    is_library = frames.origin_of(filename) in (frames.LIBRARY, frames.TORCH)
    return function == "checkpoint" or (is_library and "checkpoint" in frames.short_path(filename))

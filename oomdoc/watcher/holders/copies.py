"""Weights that are on the card beside those in use: copies of a model, and earlier models."""

import dataclasses
import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from oomdoc.compat.variables import locals_of
from oomdoc.system import frames
from oomdoc.system.frames import Frame, location
from oomdoc.trace.ledger import Block
from oomdoc.trace.lives import bytes_of
from oomdoc.watcher.holders.inspection import Inspection
from oomdoc.watcher.holders.references import Link
from oomdoc.watcher.observations import SpareModel
from oomdoc.watcher.steps.models_in_use import ModelsInUse

# The least that a copy is of the live memory, or a later model of an earlier one. Chosen to pass over small layers.
_MIN_SHARE = 0.05
_NAMED_COPY = re.compile(r"ema|avg|averag|shadow|teacher|target|ref|backup|best|copy|momentum|old|swa|_k$|_m$")
_LOADS = ("_apply", "from_pretrained")


def spare_models(
    look: Inspection, moment: int, optimized: set[int], models: ModelsInUse, entries: list[types.TracebackType]
) -> list[SpareModel]:
    """Find the spare models at a failure, largest first, and last any copy that was being made."""
    # A model that ran out on its way to the card is not an earlier one.
    moves = (entry for entry in entries if entry.tb_frame.f_code.co_name == "_apply")
    moving = [module for entry in moves if isinstance(module := locals_of(entry.tb_frame).get("self"), nn.Module)]
    settled_calls = {key: clock for key, clock in models.last_call_clocks().items() if key not in map(id, moving)}
    earlier = list(_earlier_models(look, moment, settled_calls, models, moving))
    taken = {block for _, blocks in earlier for block in blocks}
    found = [_spare(look, link, blocks) for link, blocks in earlier]
    for link, original, blocks in _copies(look, optimized, taken):
        is_loaded = _is_unpickling(blocks[0].frames)
        found.append(dataclasses.replace(_spare(look, link, blocks), original=str(original), is_loaded=is_loaded))
    stack = look.history.ledger.stack_at(moment)
    has_weights = any(map(look.is_weight, look.tensors))  # or else the checkpoint is the first copy
    for is_making in (_is_copying, _is_unpickling):
        if is_making(stack) and has_weights:
            begun = [block for block in look.blocks if block not in look.tensors and is_making(block.frames)]
            place = location(frames.telling_frame(stack))
            origins = {**look.shares_of(begun), look.history.origin_of_stack(stack): 1.0}
            size_bytes = bytes_of(begun) + look.history.ledger.events[moment]["size"]
            found.append(SpareModel(None, size_bytes, place, is_loaded=_is_unpickling(stack), origins=origins))
    return sorted(found, key=lambda spare: (spare.holder is None, -spare.bytes))


def _spare(look: Inspection, link: Link, blocks: list[Block]) -> SpareModel:
    return SpareModel(str(link), bytes_of(blocks), look.place_of_weights(blocks), origins=look.shares_of(blocks))


def _earlier_models(
    look: Inspection, moment: int, last_calls: dict[int, int], models: ModelsInUse, moving: list[nn.Module]
) -> Iterator[tuple[Link, list[Block]]]:
    """Yield the models not called since a later one came onto the card, with their gradients and state.

    `last_calls` gives the clock at each model's last call, by its id. One that was there by then, and has only been
    cast since, is not a later one.
    """
    history = look.history
    stack = history.ledger.stack_at(moment)
    is_loading = any(frame["name"] in _LOADS and frames.origin_of(frame["filename"]) != frames.USER for frame in stack)
    weights = list(filter(look.is_weight, look.blocks))
    counted: set[Block] = set()
    for model, link in look.reach.modules:
        if id(model) not in last_calls:
            continue
        is_part_called_later = any(last_calls.get(id(part), 0) > last_calls[id(model)] for part in model.modules())
        if is_part_called_later:
            continue
        owners = {id(weight) for weight in model.parameters()}
        own = [block for block in look.blocks if history.identity(block).owner in owners and block not in counted]
        last_call = history.first_event_after(last_calls[id(model)])
        newer = [
            block
            for block in weights
            if block.born >= max(last_call, 0) and history.identity(block).owner not in owners
            if not models.was_on_card(id(look.tensors.get(block)), last_calls[id(model)])
        ]
        moved = (id(weight) for module in moving for weight in module.parameters())
        is_cast = bool(moving) and all(models.was_on_card(key, last_calls[id(model)]) for key in moved)
        if own and ((is_loading and not is_cast) or bytes_of(newer) >= _MIN_SHARE * bytes_of(own)):
            counted.update(own)
            yield link, own


def _copies(look: Inspection, optimized: set[int], taken: set[Block]) -> Iterator[tuple[Link, Link, list[Block]]]:
    """Yield each copy, with its original and its blocks.

    A copy is anything with the same matrices as a model: a module, a state_dict or a list.
    """
    under = _blocks_under_links(look, taken)

    def is_trained(link: Link) -> bool:
        return any(id(look.tensors[block]) in optimized for block in under[link])

    def has_parameters(link: Link) -> bool:
        return any(isinstance(look.tensors[block], nn.Parameter) for block in under[link])

    counted: set[Block] = set()
    for group in _groups_with_same_matrices(look, under):
        models = filter(has_parameters, group)
        original = min(models, key=lambda link: (not is_trained(link), under[link][0].born), default=None)
        if not original:
            continue
        for link in group:
            is_own_part = any(hop.is_module for hop in link.path()[:-1])  # as each of a row of equal layers is
            is_copy = not is_own_part or _NAMED_COPY.search(str(link).removeprefix(link.path()[0].label))
            if link is not original and is_copy and not is_trained(link) and counted.isdisjoint(under[link]):
                counted.update(under[link])
                yield link, original, under[link]
        if len(group) > 1:
            counted.update(under[original])


def _blocks_under_links(look: Inspection, taken: set[Block]) -> dict[Link, list[Block]]:
    """For each object on the way to a tensor, the blocks under it that may be weights and are not `taken`."""
    under: dict[Link, list[Block]] = defaultdict(list)
    for link, blocks in look.by_link.items():
        wanted = [block for block in blocks if look.history.identity(block).category not in ("gradients", "optimizer")]
        for hop in link.path()[:-1]:
            under[hop] += (block for block in wanted if block not in taken)
    return under


def _groups_with_same_matrices(look: Inspection, under: dict[Link, list[Block]]) -> list[list[Link]]:
    """Group the large objects by the shapes of their matrices. A whole model's group comes before its parts'."""
    groups: dict[Any, list[Link]] = defaultdict(list)
    for link in sorted(under, key=lambda link: len(link.path())):
        if bytes_of(under[link]) >= _MIN_SHARE * bytes_of(look.blocks):
            tensors = (look.tensors[block] for block in under[link])
            shapes = Counter(tuple(tensor.shape) for tensor in tensors if tensor.dim() > 1)
            group = groups[frozenset(shapes.items())]
            if shapes and not any(hop in group for hop in link.path()):
                group.append(link)
    return list(groups.values())


def _is_copying(stack: Sequence[Frame]) -> bool:
    return any(frame["name"] == "deepcopy" for frame in stack)


def _is_unpickling(stack: Sequence[Frame]) -> bool:
    return any(frame["name"] == "load" and frame["filename"].endswith("serialization.py") for frame in stack)

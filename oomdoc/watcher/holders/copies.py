"""Weights that are on the card beside those in use: copies of a model, and earlier models."""

import re
import types
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from oomdoc.system import frames
from oomdoc.system.frames import Frame, location
from oomdoc.trace.ledger import Block
from oomdoc.watcher.holders.inspection import Inspection, bytes_of
from oomdoc.watcher.holders.references import Link, locals_of
from oomdoc.watcher.observations import SpareModel

_MIN_SHARE = 0.05
_NAMED_COPY = re.compile(r"ema|avg|averag|shadow|teacher|target|ref|backup|best|copy|momentum|old|swa|_k$|_m$")
_LOADS = ("_apply", "from_pretrained")


def spare_models(
    look: Inspection, moment: int, optimized: set[int], last_calls: dict[int, int], entries: list[types.TracebackType]
) -> list[SpareModel]:
    """At a failure, largest first. `last_calls` gives the clock at each model's last call, by its id."""
    moving = {id(locals_of(each.tb_frame).get("self")) for each in entries if each.tb_frame.f_code.co_name == "_apply"}
    earlier = list(_earlier_models(look, moment, {key: at for key, at in last_calls.items() if key not in moving}))
    taken = {block for _, blocks in earlier for block in blocks}
    found = [SpareModel(str(link), bytes_of(blocks), look.place_of_weights(blocks)) for link, blocks in earlier]
    for link, original, blocks in _copies(look, optimized, taken):
        place = look.place_of_weights(blocks)
        found.append(SpareModel(str(link), bytes_of(blocks), place, str(original), _is_unpickling(blocks[0].frames)))
    event = look.history.ledger.events[moment]
    stack = event.get("frames") or ()
    has_weights = any(map(look.is_weight, look.tensors))  # or else the checkpoint is the first copy
    for is_making in (_is_copying, _is_unpickling):
        if is_making(stack) and has_weights:
            begun = [each for each in look.blocks if each not in look.tensors and is_making(each.frames)]
            place = location(frames.telling_frame(stack))
            found.append(SpareModel(None, bytes_of(begun) + event["size"], place, is_loaded=_is_unpickling(stack)))
    return sorted(found, key=lambda spare: (spare.holder is None, -spare.bytes))


def _earlier_models(look: Inspection, moment: int, last_calls: dict[int, int]) -> Iterator[tuple[Link, list[Block]]]:
    """Those that have not been called since a later one came onto the card, with their gradients and state."""
    history = look.history
    stack = history.ledger.stack_at(moment)
    is_loading = any(each["name"] in _LOADS and frames.origin_of(each["filename"]) != frames.USER for each in stack)
    weights = list(filter(look.is_weight, look.blocks))
    counted: set[Block] = set()
    for model, link in look.reach.modules:
        if id(model) not in last_calls or any(
            last_calls.get(id(each), 0) > last_calls[id(model)] for each in model.modules()
        ):
            continue
        owners = {id(each) for each in model.parameters()}
        own = [block for block in look.blocks if history.identity(block).owner in owners and block not in counted]
        last_call = history.first_event_after(last_calls[id(model)])
        newer = [
            each for each in weights if each.born >= max(last_call, 0) and history.identity(each).owner not in owners
        ]
        if own and (is_loading or bytes_of(newer) >= _MIN_SHARE * bytes_of(own)):
            counted.update(own)
            yield link, own


def _copies(look: Inspection, optimized: set[int], taken: set[Block]) -> Iterator[tuple[Link, Link, list[Block]]]:
    """A copy is anything with the same matrices as a model: a module, a state_dict or a list."""
    under: dict[Link, list[Block]] = defaultdict(list)
    for link, blocks in look.by_link.items():
        wanted = [each for each in blocks if look.history.identity(each).category not in ("gradients", "optimizer")]
        for hop in link.path()[:-1]:
            under[hop] += (each for each in wanted if each not in taken)
    alike: dict[Any, list[Link]] = defaultdict(list)
    for link in sorted(under, key=lambda link: len(link.path())):
        if bytes_of(under[link]) >= _MIN_SHARE * bytes_of(look.blocks):
            shapes = Counter(tuple(tensor.shape) for each in under[link] if (tensor := look.tensors[each]).dim() > 1)
            group = alike[frozenset(shapes.items())]
            if shapes and not any(hop in group for hop in link.path()):
                group.append(link)

    def is_trained(link: Link) -> bool:
        return any(id(look.tensors[each]) in optimized for each in under[link])

    counted: set[Block] = set()
    for group in alike.values():  # a whole model comes before its parts
        models = [link for link in group if any(isinstance(look.tensors[each], nn.Parameter) for each in under[link])]
        original = min(models, key=lambda link: (not is_trained(link), under[link][0].born), default=None)
        for link in group if original else ():
            assert original
            is_own_part = any(hop.is_module for hop in link.path()[:-1])  # as each of a row of equal layers is
            is_copy = not is_own_part or _NAMED_COPY.search(str(link).removeprefix(link.path()[0].label))
            if link is not original and is_copy and not is_trained(link) and counted.isdisjoint(under[link]):
                counted.update(under[link])
                yield link, original, under[link]
        if original and len(group) > 1:
            counted.update(under[original])


def _is_copying(stack: Sequence[Frame]) -> bool:
    return any(frame["name"] == "deepcopy" for frame in stack)


def _is_unpickling(stack: Sequence[Frame]) -> bool:
    return any(frame["name"] == "load" and frame["filename"].endswith("serialization.py") for frame in stack)

"""GPU tensors that only a reference cycle keeps. Found without collecting, which would change what is watched."""

import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from oomdoc.compat.tensors import tree_leaves
from oomdoc.watcher.holders.references import children_of

_MAX_HOPS = 14
_MAX_ANCESTORS = 2000
_MAX_CYCLE_OBJECTS = 20_000


class Loop(NamedTuple):
    description: str
    is_through_ctx: bool = False


def cycle_above(tensor: torch.Tensor, ignored: set[int]) -> Loop | None:
    """The loop of objects that holds a tensor, such as `Step → .on_done → Step`."""
    if isinstance(ctx := tensor.grad_fn, BackwardCFunction):
        for name, value in vars(ctx).items():
            if any(each is tensor for each in tree_leaves(value)):
                return Loop(f"ctx.{name} → its grad_fn, which is ctx", is_through_ctx=True)
    ancestors: dict[int, Any] = {id(tensor): tensor}
    layer: tuple[Any, ...] = (tensor,)
    for _ in range(_MAX_HOPS):
        ours = {id(ancestors), id(layer)}
        referrers = gc.get_referrers(*layer)
        layer = tuple(each for each in referrers if not {id(each)} & (ours | ignored) and id(each) not in ancestors)
        del referrers
        if not layer or len(ancestors) > _MAX_ANCESTORS or any(type(each) is types.ModuleType for each in layer):
            break
        ancestors.update((id(each), each) for each in layer)
        for candidate in layer:
            if type(candidate) not in (dict, tuple, types.CellType) and (labels := _way_back(candidate)):
                return Loop(" → ".join([_name(candidate), *labels, _name(candidate)]))
    loops = ((each, _way_back(each)) for each in ancestors.values() if type(each) is dict)
    return next((Loop(" → ".join(["dict", *labels, "dict"])) for _, labels in loops if labels), None)


def _way_back(start: Any) -> list[str] | None:
    queue: list[tuple[Any, list[str]]] = [(start, [])]
    seen = {id(start)}
    for value, labels in queue:
        for label, child in _references(value):
            hop = [label.lstrip("'s ") if label.startswith("'") else label] if label else []
            if child is start:
                return [*labels, *hop] or ["itself"]
            if id(child) not in seen and len(seen) < _MAX_CYCLE_OBJECTS and gc.is_tracked(child):
                seen.add(id(child))
                queue.append((child, [*labels, *hop]))
    return None


def _references(value: Any) -> Iterator[tuple[str, Any]]:
    return ((label, child) for label, child in children_of(value) if not isinstance(child, type))


def _name(value: Any) -> str:
    if type(value) is types.FrameType:
        return f"a call of {value.f_code.co_name}()"
    return f"function {value.__name__}" if type(value) is types.FunctionType else type(value).__name__

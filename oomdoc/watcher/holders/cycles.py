"""GPU tensors that only a reference cycle keeps. Found without collecting, which would change what is watched."""

import gc
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from oomdoc.compat.tensors import tree_leaves
from oomdoc.watcher.holders.references import children_of

# These are judgements that bound the cost of a search.
_MAX_HOPS = 14  # up from the tensor. Each walks the whole heap
_MAX_ANCESTORS = 2000  # objects that lead to the tensor
_MAX_CYCLE_OBJECTS = 20_000  # visited on the way from one of those back to itself


class ReferenceLoop(NamedTuple):
    description: str
    is_through_ctx: bool = False


def cycle_above(tensor: torch.Tensor, ignored: set[int]) -> ReferenceLoop | None:
    """The loop of objects that holds a tensor, such as `Step → .on_done → Step`."""
    ctx = tensor.grad_fn
    if isinstance(ctx, BackwardCFunction):
        for name, value in vars(ctx).items():
            if any(leaf is tensor for leaf in tree_leaves(value)):
                return ReferenceLoop(f"ctx.{name} → its grad_fn, which is ctx", is_through_ctx=True)
    ancestors: dict[int, Any] = {id(tensor): tensor}
    layer: tuple[Any, ...] = (tensor,)
    for _ in range(_MAX_HOPS):
        # Any new container of these objects would be found as one of their referrers, so only ids are kept.
        skipped = {id(ancestors), id(layer)} | ignored
        referrers = gc.get_referrers(*layer)
        layer = tuple(holder for holder in referrers if id(holder) not in skipped and id(holder) not in ancestors)
        del referrers
        if not layer or len(ancestors) > _MAX_ANCESTORS or any(type(holder) is types.ModuleType for holder in layer):
            break
        ancestors.update((id(holder), holder) for holder in layer)
        for candidate in layer:
            if type(candidate) in (dict, tuple, types.CellType):
                continue
            if labels := _way_back(candidate):
                return ReferenceLoop(" → ".join([_name(candidate), *labels, _name(candidate)]))
    for ancestor in ancestors.values():  # a plain dict is named only where no object is
        if type(ancestor) is not dict:
            continue
        if labels := _way_back(ancestor):
            return ReferenceLoop(" → ".join(["dict", *labels, "dict"]))
    return None


def _way_back(start: Any) -> list[str] | None:
    """The labels along the shortest chain of references from an object back to itself, if there is one."""
    queue: list[tuple[Any, list[str]]] = [(start, [])]
    seen = {id(start)}
    for value, labels in queue:
        for label, child in _references(value):
            spelling = label.lstrip("'s ") if label.startswith("'") else label
            hop = [spelling] if label else []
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

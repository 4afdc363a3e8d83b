"""The part of an autograd graph that leads only to weights which no optimizer has."""

import bisect
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from oomdoc.compat.autograd import number_of, saved_by
from oomdoc.compat.tensors import base_of
from oomdoc.system.frames import Place
from oomdoc.watcher.holders.references import MAX_GRAPH_NODES, Link
from oomdoc.watcher.observations import NeedlessGraph
from oomdoc.watcher.steps.models import live_modules

Weights = list["weakref.ref[torch.Tensor]"]


def needless_graph(
    results: Iterable[torch.Tensor],
    optimized: dict[int, torch.Tensor],
    calls: Sequence[tuple[int, Place]],
    addresses_of: Callable[[torch.Tensor], list[int]],
    is_whole: bool,
) -> tuple[NeedlessGraph, Weights] | None:
    """`calls` are those of models, each with the number of its first node. A graph that is not whole was cut short."""
    # DeepSpeed and FSDP give the optimizer other tensors than those in the graph.
    if not optimized or not all(type(each.data) is torch.Tensor and _is_weight(each) for each in optimized.values()):
        return None
    is_needed = _needed_nodes([each.grad_fn for each in results if each.grad_fn], optimized)
    leaves = [node.variable for node in is_needed if hasattr(node, "variable")]
    unused = [each for each in leaves if _is_weight(each) and id(each) not in optimized]
    if not unused or not (any(id(each) in optimized for each in leaves) or (not is_whole and _is_owned(optimized))):
        return None
    saved = {node: saved_by(node) for node in is_needed}
    kept_anyway = [*leaves, *(each for node in saved if is_needed[node] for each in saved[node])]
    counted = {address for each in kept_anyway for address in addresses_of(each)}
    places: Counter[Place] = Counter()
    for node in (node for node in saved if not is_needed[node]):
        index = bisect.bisect_right(calls, number_of(node), key=lambda call: call[0])
        for tensor in saved[node]:
            if (addresses := set(addresses_of(tensor))) - counted and not any(
                isinstance(x, nn.Parameter) for x in (tensor, base_of(tensor))
            ):
                counted |= addresses
                places[calls[index - 1][1] if index else Place()] += _bytes_of(tensor)
    place = places.most_common(1)[0][0] if places else calls[-1][1] if calls else Place()
    graph = NeedlessGraph(places.total(), sum(map(_bytes_of, unused)), place)
    return graph, [weakref.ref(each) for each in unused]


def stem_from_weights(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they require gradients only because weights went into them."""
    nodes = [each.grad_fn for each in tensors]
    if None in nodes:
        return False
    is_needed = _needed_nodes(nodes, {})
    return not any(is_needed.get(node, True) for node in nodes)


def _needed_nodes(roots: list[Any], optimized: dict[int, torch.Tensor]) -> dict[Any, bool]:
    """The gradient of an input is wanted, as in an attack or a penalty. A re-entrant checkpoint hides its weights."""
    is_needed: dict[Any, bool] = {}
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        following = [each for each, _ in node.next_functions if each is not None]
        if unknown := [each for each in following if each not in is_needed]:
            waiting += unknown
            continue
        if len(is_needed) > MAX_GRAPH_NODES:
            return {}
        leaf = getattr(waiting.pop(), "variable", None)
        is_wanted = "Checkpoint" in node.name() if leaf is None else id(leaf) in optimized or not _is_weight(leaf)
        is_needed[node] = is_wanted or any(is_needed[each] for each in following)
    return is_needed


def _is_owned(optimized: dict[int, torch.Tensor]) -> bool:
    """Master copies in full precision belong to no module."""
    return any(id(each) in optimized for module in live_modules() for each in module.parameters(recurse=False))


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and type(tensor).__name__ != "FlatParameter"


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def names_of(weights: Weights, links: dict[int, Link], optimized: Iterable[int]) -> tuple[str, ...]:
    """The fewest variables or attributes that cover these weights and no trained one."""
    trained = {hop for key in optimized if key in links for hop in links[key].path()}
    paths = (links[id(weight)].path() for reference in weights if id(weight := reference()) in links)
    return tuple(sorted({str(next((hop for hop in path if hop not in trained), path[-1])) for path in paths}))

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
    """Measure the needless part of the graph behind `results`, and give the weights that it leads to.

    `calls` are those of models, each with the number of its first node. A graph that is not whole was cut short.
    """
    # DeepSpeed and FSDP give the optimizer other tensors than those in the graph.
    are_plain = all(type(weight.data) is torch.Tensor and _is_weight(weight) for weight in optimized.values())
    if not optimized or not are_plain:
        return None
    is_needed = _needed_nodes([result.grad_fn for result in results if result.grad_fn], optimized)
    leaves = [node.variable for node in is_needed if hasattr(node, "variable")]
    unused = [leaf for leaf in leaves if _is_weight(leaf) and id(leaf) not in optimized]
    if not unused:
        return None
    reaches_optimized = any(id(leaf) in optimized for leaf in leaves)
    if not reaches_optimized and (is_whole or not _is_owned(optimized)):
        return None
    saved = {node: saved_by(node) for node in is_needed}
    kept_anyway = leaves + [tensor for node in saved if is_needed[node] for tensor in saved[node]]
    counted = {address for tensor in kept_anyway for address in addresses_of(tensor)}
    places: Counter[Place] = Counter()
    for node, tensors in saved.items():
        if is_needed[node]:
            continue
        index = bisect.bisect_right(calls, number_of(node), key=lambda call: call[0])
        call_place = calls[index - 1][1] if index else Place()
        for tensor in tensors:
            addresses = set(addresses_of(tensor))
            if addresses - counted and not _is_parameter_or_view(tensor):
                counted |= addresses
                places[call_place] += _tensor_bytes(tensor)
    last_call_place = calls[-1][1] if calls else Place()
    place = places.most_common(1)[0][0] if places else last_call_place
    graph = NeedlessGraph(places.total(), sum(map(_tensor_bytes, unused)), place)
    return graph, [weakref.ref(weight) for weight in unused]


def stem_from_weights(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether they require gradients only because weights went into them."""
    nodes = [tensor.grad_fn for tensor in tensors]
    if None in nodes:
        return False
    is_needed = _needed_nodes(nodes, {})
    return not any(is_needed.get(node, True) for node in nodes)


def _needed_nodes(roots: list[Any], optimized: dict[int, torch.Tensor]) -> dict[Any, bool]:
    """Say for each node whether a gradient that is wanted passes through it. Empty if the graph is too large.

    An optimized weight's gradient is wanted. So is an input's, as in an attack or a penalty. A re-entrant checkpoint
    hides its weights, and so counts as wanted too.
    """
    is_needed: dict[Any, bool] = {}
    waiting = list(roots)
    while waiting:
        node = waiting[-1]
        following = [next_node for next_node, _ in node.next_functions if next_node is not None]
        if unknown := [next_node for next_node in following if next_node not in is_needed]:
            waiting += unknown
            continue
        if len(is_needed) > MAX_GRAPH_NODES:
            return {}
        leaf = getattr(waiting.pop(), "variable", None)
        is_checkpoint = leaf is None and "Checkpoint" in node.name()
        is_wanted_leaf = leaf is not None and (id(leaf) in optimized or not _is_weight(leaf))
        is_needed[node] = is_checkpoint or is_wanted_leaf or any(is_needed[next_node] for next_node in following)
    return is_needed


def _is_owned(optimized: dict[int, torch.Tensor]) -> bool:
    """Whether a module has any of these weights. Master copies in full precision belong to none."""
    return any(id(weight) in optimized for module in live_modules() for weight in module.parameters(recurse=False))


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and type(tensor).__name__ != "FlatParameter"


def _is_parameter_or_view(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(base_of(tensor), nn.Parameter)


def _tensor_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def names_of(weights: Weights, links: dict[int, Link], optimized: Iterable[int]) -> tuple[str, ...]:
    """The fewest variables or attributes that cover these weights and no trained one."""
    trained = {hop for key in optimized if key in links for hop in links[key].path()}
    names = set()
    for reference in weights:
        if link := links.get(id(reference())):
            untrained_hops = (hop for hop in link.path() if hop not in trained)
            names.add(str(next(untrained_hops, link)))
    return tuple(sorted(names))

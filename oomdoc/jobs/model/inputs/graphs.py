"""The inputs of a graph network, told by their names. A batch counts nodes, and the edges follow from those."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from oomdoc.jobs.model.inputs.candidates import Candidates, distinct, is_target
from oomdoc.jobs.model.inputs.copies import is_users
from oomdoc.jobs.model.inputs.layouts import named_layout, named_parameters
from oomdoc.jobs.plan import BATCH, EDGES, GRAPHS, NODES_PER_GRAPH, STRUCTURES, InputSpec, Plan
from oomdoc.record.schema import Guess

TRIAL_BATCHES = (67, 131)  # several graphs, for a BatchNorm over them, and like no width
_USUAL_FEATURES = 128  # for a lazy layer. A judgement, since it takes any width
_MAX_WIDTHS = 8  # that are tried for one input. A judgement: each costs a call of the model

_EDGE_LIST = re.compile(r"\w*edge_?(index|idx|list)\w*$|edges$|adj_t$")
_ADJACENCY = re.compile(r"adj(acency)?(_?mat(rix)?)?$")
_ENDS = {"senders": "receivers", "row": "col", "src": "dst", "edge_src": "edge_dst"}
_MEMBERSHIP = re.compile(r"batch(_?(index|idx|vec(tor)?))?$|graph_(ids?|index|idx)$")
_NODE_FEATURES = re.compile(r"(x|h|feat(ure)?s?|node\w*)$")
_EDGE_FEATURES = re.compile(r"edge_?(attr|feat|emb)\w*$|e(feats?)?$")
_ATTRIBUTES = re.compile(
    r"\b(?!self\.|torch\.|args\.)\w+\.(x|z|pos|edge_index|adj_t|edge_attr|edge_weight|edge_type|batch|y|\w+_mask)\b(?!\()"
)
_SPARSE_PRODUCT = re.compile(r"\bspmm\b|sparse\.mm\b")


def graph_layouts(model: nn.Module, step: Callable[..., Any] | None) -> list[Plan]:
    """The layouts to try, or none if the model is no graph network.

    `step` is the function that takes the whole batch in `forward`'s place, if there is one.
    """
    parameters = named_parameters(model.forward)
    names = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    if not step and _has_structure(names, model):
        takes_edge_features = any(getattr(layer, "edge_dim", None) for layer in model.modules())
        wanted = [name for name in names if name in required or name == "x" or _is_structure(name)]
        richer = [name for name in names if name in wanted or _EDGE_FEATURES.match(name)]
        sets = [richer, wanted] if takes_edge_features else [wanted, richer]
        return [named_layout("arguments", name_set) for name_set in dict.fromkeys(map(tuple, sets))]
    if not step and len(required) != 1:
        return []
    methods = [*_own_methods(model), *([step] if step else [])]
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    if not any({"edge_index", "adj_t"} & set(code.co_names) for code in codes):
        return []
    read = sorted(set(_ATTRIBUTES.findall(_source_of(methods))), key=lambda name: (name not in ("x", "z"), name))
    return [named_layout("graph", read)] if any(map(_EDGE_LIST.match, read)) else []


def with_structure(specs: tuple[InputSpec, ...]) -> tuple[InputSpec, ...]:
    """Stated inputs, with real edges in place of integers that would all be 0."""
    names = [spec.name or "" for spec in specs]

    def filled(spec: InputSpec, name: str) -> InputSpec:
        sides = spec.dimensions
        if "int" not in spec.dtype:
            return spec
        if _EDGE_LIST.match(name) and sides[:2] == (BATCH, 2) and len(sides) == 3 and name != "edges":
            sides = sides[1:]  # as in 2x5000, which got the batch put before it
        if len(sides) == 2 and sides[0] == 2 and (_EDGE_LIST.match(name) or str(sides[1]).endswith(BATCH)):
            return dataclasses.replace(spec, dimensions=sides, fill="edges")
        is_membership = _MEMBERSHIP.match(name) and sides == (BATCH,) and any(map(_NODE_FEATURES.match, names))
        fill = "membership" if is_membership else _end_of(name, names)
        return dataclasses.replace(spec, fill=fill) if fill and len(sides) == 1 else spec

    return tuple(map(filled, specs, names))


def is_graph(plan: Plan) -> bool:
    return any(spec.fill in STRUCTURES for spec in plan.inputs)


def graph_guess(plan: Plan) -> Guess:
    graphs = f", in graphs of {NODES_PER_GRAPH}" if any(spec.fill == "membership" for spec in plan.inputs) else ""
    return Guess("graph", f"B nodes with {EDGES.removesuffix(BATCH)} edges each{graphs}", "--input or build_batch()")


class GraphCandidates(Candidates):
    """The `Candidates` of a graph network, whose inputs have a row for each node or edge."""

    def for_names(self, names: list[str]) -> list[list[InputSpec]]:
        choices = []
        for name in names:
            choices.append([dataclasses.replace(spec, name=name) for spec in self._for_name(name, names)])
        return choices

    def for_layer(self, layer: nn.Module, name: str) -> list[InputSpec]:
        if _is_structure(name):
            return []
        rows = EDGES if _EDGE_FEATURES.match(name) else BATCH
        if isinstance(layer, nn.Embedding):
            return [InputSpec(shape, "int64", limit=layer.num_embeddings) for shape in ((rows,), (rows, 1))]
        return [InputSpec((rows, width)) for width in _widths_of(layer)]

    def _for_name(self, name: str, names: list[str]) -> list[InputSpec]:
        if _EDGE_LIST.match(name):
            return [InputSpec((2, EDGES), "int64", "edges")]
        if _ADJACENCY.match(name):
            return [InputSpec((BATCH, BATCH), fill="sparse"), InputSpec((2, EDGES), "int64", "edges")]
        if end := _end_of(name, names):
            return [InputSpec((EDGES,), "int64", end)]
        if _MEMBERSHIP.match(name):
            return [InputSpec((BATCH,), "int64", "membership")]
        if name.startswith("edge_type"):
            counts = [getattr(layer, "num_relations", 0) for layer in self._layers]
            relations = min(counts, key=lambda count: (not count, count))  # the least that any layer states
            return [InputSpec((EDGES,), "int64", limit=relations)]
        if name.startswith("edge_weight"):
            return [InputSpec((EDGES,), fill="ones")]
        if name.endswith("_mask"):
            return [InputSpec((BATCH,), "bool", "ones")]
        if is_target(name):
            return list(self._labels())
        others = [InputSpec((), fill="none"), InputSpec((), fill="constant")]
        return distinct([*self._features(name), *others])

    def _features(self, name: str) -> Iterator[InputSpec]:
        rows = EDGES if _EDGE_FEATURES.match(name) else BATCH
        if name in ("pos", "coords", "coord"):
            yield InputSpec((rows, 3))
        if rows == EDGES:
            widths = (getattr(layer, "edge_dim", 0) for layer in self._layers)
            yield from (InputSpec((rows, width)) for width in widths if width)
        yield from distinct(spec for layer in self._layers for spec in self.for_layer(layer, name))[:_MAX_WIDTHS]
        for tables in self._of_kind(nn.ModuleList):  # one for each column, as for an atom's properties
            if len(tables) and all(isinstance(table, nn.Embedding) for table in tables):
                yield InputSpec((rows, len(tables)), "int64", limit=2)
        yield from (InputSpec((rows, width)) for width in (_USUAL_FEATURES, 3, 1))

    def _labels(self) -> Iterator[InputSpec]:
        heads = [
            width
            for layer in self._layers
            for name in ("out_features", "out_channels")
            for width in _number(layer, name)
        ]
        for rows in (BATCH, GRAPHS):
            yield InputSpec((rows,), "int64", "zeros")
            yield InputSpec((rows,), fill="zeros")
            yield from (InputSpec((rows, width), fill="zeros") for width in heads[-1:])


def _widths_of(layer: nn.Module) -> list[int]:
    widths = [*_number(layer, "in_channels"), *_number(layer, "in_features")]
    return [width if width > 0 else _USUAL_FEATURES for width in widths]


def _number(layer: nn.Module, name: str) -> list[int]:
    """The layer's attribute of this name as a list of one integer, or an empty list."""
    value = getattr(layer, name, None)
    value = value[0] if isinstance(value, tuple) else value  # a layer for two kinds of node
    return [value] if isinstance(value, int) else []


def _is_structure(name: str) -> bool:
    return bool(_EDGE_LIST.match(name) or _ADJACENCY.match(name) or _MEMBERSHIP.match(name))


def _has_structure(names: list[str], model: nn.Module) -> bool:
    """Whether these parameters describe a graph's edges.

    A name is not always enough: `edges` may be an image's, and a dense `adj` belongs to a batch of small graphs.
    """
    has_graph_layers = any(hasattr(layer, "propagate") for layer in model.modules())
    takes_images = any(isinstance(layer, nn.Conv2d | nn.Conv3d) for layer in model.modules())
    if any(_EDGE_LIST.match(name) and name != "edges" for name in names):
        return True
    if any(_end_of(name, names) for name in names):
        return not takes_images
    if "edges" in names:
        return has_graph_layers or (any(map(_NODE_FEATURES.match, names)) and not takes_images)
    is_adjacency = any(map(_ADJACENCY.match, names))
    return is_adjacency and (has_graph_layers or bool(_SPARSE_PRODUCT.search(_source_of(_own_methods(model)))))


def _end_of(name: str, names: list[str]) -> str | None:
    """Which end of the edges this input lists, where they come as two lists."""
    if not any(map(_NODE_FEATURES.match, names)):  # with no nodes beside them, `src` and `dst` may be anything
        return None
    for source, target in _ENDS.items():
        if {source, target} <= set(names) and name in (source, target):
            return "sources" if name == source else "targets"
    return None


def _own_methods(model: nn.Module) -> list[Callable[..., Any]]:
    """The model's `forward`, and every method that the user wrote for it or its layers."""
    kinds = {kind for layer in model.modules() for kind in type(layer).__mro__}
    own = [kind for kind in kinds if is_users(kind)]
    return [
        type(model).forward,
        *(member for kind in own for member in vars(kind).values() if inspect.isfunction(member)),
    ]


def _source_of(functions: list[Callable[..., Any]]) -> str:
    texts = []
    for function in functions:
        with contextlib.suppress(OSError, TypeError):
            texts.append(inspect.getsource(function))
    return "\n".join(texts)

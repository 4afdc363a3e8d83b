"""Which variable or attribute keeps each tensor alive: through containers, closures, exceptions and graphs."""

import gc
import sys
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import torch
from torch import nn

from oomdoc.compat import modules
from oomdoc.compat.variables import locals_of
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.system.heap import instances_of
from oomdoc.watcher.observations import MIN_COLLECTION_TENSORS

# These are judgements that bound the time that a look takes.
MAX_OBJECTS = 1_000_000
MAX_GRAPH_NODES = 300_000
_MAX_ITEMS = 200_000  # of one container
_MAX_NAME_CHARACTERS = 200
# The share of a variable's bytes that a part of it must hold to be named in its place. These too are judgements.
_DOMINANT_SHARE = 0.7
_COLLECTION_SHARE = 0.4  # lower, so that each of two lists is named
_ATOMS = frozenset({str, bytes, int, float, bool, complex, type(None), types.CodeType, types.BuiltinFunctionType})


@dataclass(slots=True, eq=False)
class Link:
    """One hop on the shortest way from a variable to an object."""

    parent: "Link | None"
    label: str  # `name`, `.attribute` or `[key]`; empty for a hop that has no spelling
    is_bounded: bool = False  # it is a deque that has a `maxlen`
    is_module: bool = False
    library_function: str | None = None  # whose variable it is
    replaced_at: Place | None = None  # for a variable that was about to be assigned

    def path(self) -> list["Link"]:
        """The hops from the variable down to this one."""
        links = []
        link = self
        while True:
            links.append(link)
            if not link.parent:
                return links[::-1]
            link = link.parent

    def __str__(self) -> str:
        return "".join(link.label for link in self.path())[:_MAX_NAME_CHARACTERS]


@dataclass
class Reach:
    """What `reach` has found. It holds the tensors, so drop it once the look is over."""

    tensors: list[tuple[torch.Tensor, Link]] = field(default_factory=list)
    gradients: list[tuple[torch.Tensor, Link]] = field(default_factory=list)  # each with its weight's link
    modules: list[tuple[nn.Module, Link]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)  # the user's that are running
    seen: set[int] = field(default_factory=set)
    unreached: list[torch.Tensor] = field(default_factory=list)  # on the GPU, and perhaps garbage
    is_complete: bool = True


def reach(
    stack: Iterable[types.FrameType],
    own_variables: dict[str, Any],
    to_replace: dict[types.FrameType, dict[str, int]] | None = None,
) -> Reach:
    """Every GPU tensor that can be reached from the user's variables or, failing those, from a library's.

    `own_variables` are those of oomdoc's loop for a model.
    `to_replace` has the variables that are about to be assigned, with their lines. They get what no other holds.
    """
    stack = list(stack)
    own = [frame for frame in stack if frames.origin_of(frame.f_code.co_filename) == frames.USER]
    found = Reach(seen={id(frame) for frame in stack}, files=[frame.f_code.co_filename for frame in own])
    scopes = {frame: locals_of(frame) for frame in reversed(own)}
    namespaces = [*scopes.values(), *(frame.f_globals for frame in own)]
    namespaces += [vars(module) for module in list(sys.modules.values()) if _is_users(module)]
    namespaces.append(own_variables)
    library_frames = [frame for frame in stack if frames.origin_of(frame.f_code.co_filename) == frames.LIBRARY]
    library_scopes = [(locals_of(frame), frame.f_code.co_name) for frame in library_frames]
    found.seen.update(map(id, namespaces))
    found.seen.update(id(scope) for scope, _ in library_scopes)
    replaced = {
        (id(scopes[frame]), name): Place(frames.shown_path(frame.f_code.co_filename), line)
        for frame, lines in (to_replace or {}).items()
        for name, line in lines.items()
    }
    variables = [
        (value, Link(None, name, replaced_at=replaced.get((id(namespace), name))))
        for namespace in namespaces
        for name, value in _named(namespace)
    ]
    in_libraries = [
        (value, Link(None, name, library_function=function))
        for scope, function in library_scopes
        for name, value in _named(scope)
    ]
    # The first to reach a tensor is its holder. A library's own tensors are mostly arguments, and so come late.
    lasting = [(value, link) for value, link in variables if not link.replaced_at]
    library_objects = [(value, link) for value, link in in_libraries if not issubclass(type(value), torch.Tensor)]
    library_tensors = [(value, link) for value, link in in_libraries if issubclass(type(value), torch.Tensor)]
    stale = [(value, link) for value, link in variables if link.replaced_at]
    for roots in (lasting, library_objects, library_tensors, stale):
        roots.sort(key=lambda root: root[1].label.startswith("_"))  # a notebook's `_` comes last
        _walk(deque(roots), found)
    on_heap = instances_of(torch.Tensor, cycle)
    # A `for` loop's iterator has no name, and this one keeps all that it has given.
    _walk(deque((value, Link(None, "itertools.cycle")) for value in on_heap if type(value) is cycle), found)
    tensors = (value for value in on_heap if isinstance(value, torch.Tensor) and id(value) not in found.seen)
    found.unreached = [tensor for tensor in tensors if _may_be_on_card(tensor) and not tensor.is_sparse]
    return found


def _may_be_on_card(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or tensor.is_meta  # the portable engine's are meta tensors


def _named(namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    return [(str(name), value) for name, value in list(namespace.items()) if not str(name).startswith("__")]


def _walk(queue: deque[tuple[Any, Link]], found: Reach) -> None:
    """Add to `found` all that these objects lead to, breadth first, so that each gets its shortest name."""
    weights: deque[tuple[Any, Link]] = deque()  # they wait for their module, though an optimizer may be nearer
    while queue or weights:
        may_wait = bool(queue)
        value, link = (queue or weights).popleft()
        if may_wait and issubclass(type(value), nn.Parameter) and link.parent and not link.parent.is_module:
            weights.append((value, link))
            continue
        if id(value) in found.seen:
            continue
        if len(found.seen) > MAX_OBJECTS:
            found.is_complete = False
            return
        found.seen.add(id(value))
        if issubclass(type(value), torch.Tensor) and _may_be_on_card(value):
            found.tensors.append((value, link))
            if issubclass(type(value), nn.Parameter) and value.is_leaf and value.grad is not None:
                found.gradients.append((value.grad, link))
        elif issubclass(type(value), nn.Module):
            link.is_module = True
            found.modules.append((value, link))
        elif type(value) is deque and value.maxlen and value:
            link.is_bounded = True
        queue += ((child, Link(link, label)) for label, child in children_of(value) if type(child) not in _ATOMS)


def children_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object refers to, each with its label, without running any of the object's code."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return
    if issubclass(kind, type) and not _is_users(sys.modules.get(value.__module__)):
        return
    if kind.__module__.startswith("oomdoc."):
        return
    if issubclass(kind, dict):
        for key, item in list(dict.items(value))[:_MAX_ITEMS]:
            yield f"[{key!r}]" if type(key) in (str, int) else "[…]", item
            yield "", key
    elif kind in (list, tuple, deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(list(value)[:_MAX_ITEMS]))
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from ((f"'s closure variable {name}", child) for child in gc.get_referents(cell))
        yield from (("'s default arguments", child) for child in (value.__defaults__, value.__kwdefaults__))
    elif kind is types.FrameType:
        yield from ((f".{name}", item) for name, item in locals_of(value).items() if value.f_code.co_name != "<module>")
    attributes = attributes_of(value)
    for name, item in list(attributes.items()):
        if name in modules.TABLES and type(item) is dict:
            yield from ((f".{key}", child) for key, child in item.items())
        else:
            yield f".{name}", item
    if kind not in (dict, list, tuple, deque, types.FunctionType, types.FrameType):
        for name, slot in vars(kind).items():
            if type(slot) is types.MemberDescriptorType and hasattr(value, name):
                yield f".{name}", slot.__get__(value)
        yield from (("", child) for child in gc.get_referents(value)[:_MAX_ITEMS] if child is not attributes)


def attributes_of(value: Any) -> Any:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except Exception:
        return {}
    return attributes if type(attributes) in (dict, types.MappingProxyType) else {}


def _is_users(module: Any) -> bool:
    attributes = attributes_of(module)
    filename = attributes.get("__file__")
    if type(filename) is str:
        return frames.origin_of(filename) == frames.USER
    return attributes.get("__name__") == "__main__"


def graph_sizes(tensors: Iterable[tuple[torch.Tensor, Link]]) -> Counter[Link]:
    """How many autograd nodes each tensor keeps. The oldest holder of a shared node is credited."""
    sizes: Counter[Link] = Counter()
    seen: set[Any] = set()
    for tensor, link in sorted(tensors, key=lambda item: -len(item[1].path())):
        try:
            nodes = [tensor.grad_fn]
        except RuntimeError:  # torch refuses a view whose base has changed since, as FSDP1's weights are
            continue
        while nodes and len(seen) < MAX_GRAPH_NODES:
            node = nodes.pop()
            if node is not None and node not in seen and not hasattr(node, "variable"):
                seen.add(node)
                sizes[link] += 1
                nodes += (following for following, _ in node.next_functions)
    return sizes


def dominant_holders(held_bytes: Counter[Link]) -> dict[Link, list[Link]]:
    """For each variable, the deepest objects that hold most of its bytes, with the tensors' links under each."""
    totals: Counter[Link] = Counter()
    counts: Counter[Link] = Counter()
    paths = {link: link.path() for link in held_bytes}
    for link, path in paths.items():
        counts.update(path)
        totals.update(dict.fromkeys(path, held_bytes[link]))

    def is_dominant(link: Link, variable: Link) -> bool:
        is_list_item = link.label[1:-1].isdigit()
        is_collection = counts[link] >= MIN_COLLECTION_TENSORS and not is_list_item  # one of a few lists, say
        least_share = _COLLECTION_SHARE if is_collection else _DOMINANT_SHARE
        return totals[link] >= least_share * totals[variable]

    holders: dict[Link, list[Link]] = {}
    for link, path in paths.items():
        dominant_hops = [hop for hop in path if is_dominant(hop, path[0])]
        holders.setdefault(dominant_hops[-1], []).append(link)
    return holders

"""The allocated memory as a tree, by layer or by line. Every node's children add up to it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from oomdoc.record.schema import ModuleUse, Record, TensorUse
from oomdoc.reports import wording
from oomdoc.system.units import format_shape

_MAX_DEPTH = 12  # a deeper name keeps the rest of its dots
_SMALL_SHARE = 0.04  # of the parent: too thin for a label
# Thin nodes are gathered under one only if there are this many, and they hold at most this much. Judgements.
_LEAST_GATHERED_NODES = 3
_MOST_GATHERED_SHARE = 0.25


@dataclass
class Node:
    """One part of the memory, with the parts that it divides into.

    `by_layer` and `by_line` build a tree of them, in which `bytes` is only a node's own. `_finished` then turns that
    into the total with its children, and ranks those. icicle.py lays out the result.
    """

    label: str
    name: str  # in full
    bytes: int = 0
    detail: str = ""
    place: str = ""
    is_remainder: bool = False
    children: dict[object, Node] = field(default_factory=dict)

    def child(self, label: str, name: str) -> Node:
        return self.children.setdefault(label, Node(label, name))


def by_layer(record: Record) -> Node:
    root = Node("all tensors", "all tensors")
    for module in record.modules:
        parts = module.name.split(".", _MAX_DEPTH - 1)
        node = root
        for depth, part in enumerate(parts):
            # A bare index says little without its list's name.
            label = f"{parts[depth - 1]}.{part}" if depth and part.isdigit() else part
            node = node.child(label or "(model)", ".".join(parts[: depth + 1]) or "(model)")
        node.bytes += max(0, module.bytes)
        node.detail = " · ".join(filter(None, (module.type, _shape(module))))
        node.place = wording.place(module.file, module.line)
    total_bytes = record.peak.allocated_bytes if record.peak else 0
    rest = Node("no layer", "no layer", detail="made outside the listed layers, such as input or workspace")
    return _finished(root, total_bytes, rest, [tensor for tensor in record.tensors if not tensor.module])


def by_line(record: Record) -> Node:
    root = Node("all tensors", "all tensors")
    for use in record.lines:
        node = root.children.setdefault(use.file, Node(use.file.replace("\\", "/").rpartition("/")[2], use.file))
        node = node.child(f"line {use.line}", wording.place(use.file, use.line))
        node.bytes += max(0, use.bytes)
        node.detail = use.code or (f"in {use.function}" if use.function else "")
    rest = Node("no line", "no line", detail="made outside the listed lines, or with no line recorded")
    return _finished(root, _lines_total_bytes(record), rest, [tensor for tensor in record.tensors if not tensor.file])


def are_lines_at_failure(record: Record) -> bool:
    """Whether the lines are those alive at the failure, as a snapshot's are. That need not be the peak."""
    return record.command == "explain" and bool(record.failure and record.failure.allocated_bytes)


def _lines_total_bytes(record: Record) -> int:
    if record.failure and are_lines_at_failure(record):
        return record.failure.allocated_bytes or 0
    return record.peak.allocated_bytes if record.peak else 0


def _finished(root: Node, total_bytes: int, rest: Node, strays: list[TensorUse]) -> Node:
    """Add `rest` for what the tree lacks of the total. `strays` are the large tensors known to be in it."""
    _add_up(root)
    if not root.children or total_bytes <= root.bytes:
        return root
    rest.bytes = total_bytes - root.bytes
    rest.is_remainder = True
    root.bytes = total_bytes
    root.children[None] = rest
    parts = [_stray(tensor) for tensor in strays if tensor.shape is not None and tensor.bytes > 0]
    unnamed_bytes = rest.bytes - sum(part.bytes for part in parts)
    if parts and unnamed_bytes >= 0:
        if unnamed_bytes > 0:
            parts.append(Node("the rest", f"the rest with {rest.name}", unnamed_bytes))
        rest.children = dict(enumerate(parts))
    return root


def _stray(tensor: TensorUse) -> Node:
    name = tensor.operation or tensor.category
    return Node(name, name, tensor.bytes, _shape(tensor), wording.place(tensor.file, tensor.line))


def _shape(use: ModuleUse | TensorUse) -> str:
    return "" if use.shape is None else f"{format_shape(use.shape)} {use.dtype or ''}".strip()


def _add_up(node: Node) -> None:
    """Turn a node's own bytes into its total, and rank its children."""
    children = list(node.children.values())
    for child in children:
        _add_up(child)
    children = [child for child in children if child.bytes]
    if children and node.bytes:
        children.append(Node("(itself)", f"{node.name} itself", node.bytes, node.detail, node.place))
        node.detail = node.place = ""
    node.bytes = sum(child.bytes for child in children) or node.bytes
    ranked = sorted(children, key=lambda child: -child.bytes)
    node.children = dict(enumerate(_folded(node.name, ranked)))


def _folded(parent_name: str, ranked: Sequence[Node]) -> Sequence[Node]:
    """Gather a tail of slivers under one node, which is large enough to click."""
    total_bytes = sum(node.bytes for node in ranked)
    tail = [node for node in ranked if node.bytes < _SMALL_SHARE * total_bytes]
    tail_bytes = sum(node.bytes for node in tail)
    if len(tail) < _LEAST_GATHERED_NODES or tail_bytes > _MOST_GATHERED_SHARE * total_bytes:
        return ranked
    label = f"{len(tail):,} smaller"
    group = Node(label, f"{label} parts of {parent_name}", tail_bytes)
    group.children = dict(enumerate(_folded(parent_name, tail)))
    return [*ranked[: -len(tail)], group]

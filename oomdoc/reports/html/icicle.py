"""A tree laid out as an icicle that grows to the right, which keeps labels readable on a phone."""

from collections.abc import Iterator
from dataclasses import dataclass

from oomdoc.record.schema import Record
from oomdoc.reports import wording
from oomdoc.reports.html import trees
from oomdoc.reports.html.palette import HUES

# icicle.js applies these two again at each zoom.
_VISIBLE_SHARE = 0.01  # thinner cells earn no column
_DRAWN_SHARE = 0.003  # thinner cells are a pixel high, and thousands of them make a browser slow
_BRANCHING_SHARE = 0.9  # a node that holds this much of its parent leaves the colours to its children


@dataclass(frozen=True)
class Cell:
    node: trees.Node
    depth: int
    start: float  # fractions of the root's height
    size: float
    colour: str

    @property
    def waits_for_zoom(self) -> bool:
        return self.depth > 1 and self.size < _DRAWN_SHARE


@dataclass(frozen=True)
class Icicle:
    by: str  # layer or line
    cells: list[Cell]  # each parent before its children
    columns: int


def title(record: Record) -> str:
    return f"What held it {'when memory ran out' if trees.are_lines_at_failure(record) else wording.moment(record)}"


def icicles(record: Record) -> list[Icicle]:
    """Lay out the trees that hold something. A model's layers come first, and a script's lines."""
    if not record.peak:  # a message's line is where it failed, not what held memory
        return []
    roots = [("layer", trees.by_layer(record)), ("line", trees.by_line(record))]
    if record.command != "probe":
        roots.reverse()
    found = []
    for by, root in roots:
        if root.children:
            cells = list(_cells(root, root.bytes, depth=0, start_bytes=0, colour=None))
            deepest = max(cell.depth for cell in cells if cell.size >= _VISIBLE_SHARE)
            found.append(Icicle(by, cells, columns=max(2, deepest + 1)))
    return found


def _cells(node: trees.Node, total_bytes: int, depth: int, start_bytes: int, colour: str | None) -> Iterator[Cell]:
    colour = "grey" if node.is_remainder else colour
    yield Cell(node, depth, start_bytes / total_bytes, node.bytes / total_bytes, colour or "slate")
    for index, child in enumerate(node.children.values()):
        is_trunk = child.children and child.bytes >= _BRANCHING_SHARE * node.bytes
        inherited = colour or (None if is_trunk else HUES[index % len(HUES)])
        yield from _cells(child, total_bytes, depth + 1, start_bytes, inherited)
        start_bytes += child.bytes

"""What each line made while operations were logged, which describes what it makes in later steps at no cost."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from oomdoc.engines.operations import OperationCall
from oomdoc.system import frames
from oomdoc.system.frames import Frame
from oomdoc.system.units import KIB, Shape
from oomdoc.trace.ledger import Block
from oomdoc.watcher.attribution.markers import MARKER_FILE

MIN_BYTES = 64 * KIB
_MAX_PER_SITE = 16

Site = tuple[object, ...]


class Precedent(NamedTuple):
    requested_bytes: int
    shape: Shape
    dtype: str
    call: OperationCall


class Precedents:
    def __init__(self) -> None:
        self._by_site: dict[Site, dict[tuple[str, Shape, str], Precedent]] = defaultdict(dict)
        self._ways_under_no_grad: dict[Site, set[Site]] = defaultdict(set)

    def learn(self, block: Block, shape: Shape, dtype: str, call: OperationCall) -> None:
        if block.requested_bytes < MIN_BYTES or not (site := _site_of(block.frames)):
            return
        if len(known := self._by_site[site]) < _MAX_PER_SITE:
            known[call.name, shape, dtype] = Precedent(block.requested_bytes, shape, dtype, call)
        if call.node.is_under_no_grad:
            self._ways_under_no_grad[site].add(_way_of(block.frames))

    def at(self, stack: Sequence[Frame]) -> list[Precedent]:
        return list(self._by_site.get(_site_of(stack), {}).values())

    def was_under_no_grad(self, stack: Sequence[Frame]) -> bool:
        """A module may run both with and without gradients, so this goes by the whole way to it."""
        ways = self._ways_under_no_grad.get(_site_of(stack)) if self._ways_under_no_grad else None
        return bool(ways and _way_of(stack) in ways)


def _site_of(stack: Sequence[Frame]) -> Site:
    """The lines from the innermost out to the user's, and the module that was running."""
    site: list[object] = []
    is_past_user = False
    for frame in stack:
        if frame["filename"] == MARKER_FILE:
            return (*site, frame["name"])
        if not is_past_user and (origin := frames.origin_of(frame["filename"])) != frames.PLUMBING:
            site += (frame["filename"], frame["line"])
            is_past_user = origin == frames.USER
    return tuple(site)


def _way_of(stack: Sequence[Frame]) -> Site:
    return tuple(frame["line"] for frame in stack if frames.origin_of(frame["filename"]) <= frames.LIBRARY)

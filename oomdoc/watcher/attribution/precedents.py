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

# Both are judgements that bound the cost.
MIN_BYTES = 64 * KIB  # a smaller block is not worth describing
_MAX_PER_SITE = 16  # distinct results of one line

Site = tuple[object, ...]


class Precedent(NamedTuple):
    requested_bytes: int
    shape: Shape
    dtype: str
    call: OperationCall


class Precedents:
    """Remembers the shapes that each site made, and whether it ran under no_grad.

    The `Recorder` keeps one for the whole run. Each `History` calls `learn` for the logged operations, and then asks
    about the later blocks. `failed_request` asks about a request that failed in a step that was not logged.
    """

    def __init__(self) -> None:
        self._by_site: dict[Site, dict[tuple[str, Shape, str], Precedent]] = defaultdict(dict)
        self._ways_under_no_grad: dict[Site, set[Site]] = defaultdict(set)

    def learn(self, block: Block, shape: Shape, dtype: str, call: OperationCall) -> None:
        if block.requested_bytes < MIN_BYTES:
            return
        site = _site_of(block.frames)
        if not site:
            return
        known = self._by_site[site]
        if len(known) < _MAX_PER_SITE:
            known[call.name, shape, dtype] = Precedent(block.requested_bytes, shape, dtype, call)
        if call.node.is_under_no_grad:
            self._ways_under_no_grad[site].add(_way_of(block.frames))

    def at(self, stack: Sequence[Frame]) -> list[Precedent]:
        return list(self._by_site.get(_site_of(stack), {}).values())

    def was_under_no_grad(self, stack: Sequence[Frame]) -> bool:
        """Whether this whole stack ran under no_grad. Its site is not enough, since a module may run both ways."""
        ways = self._ways_under_no_grad.get(_site_of(stack)) if self._ways_under_no_grad else None
        return bool(ways and _way_of(stack) in ways)


def _site_of(stack: Sequence[Frame]) -> Site:
    """The lines from the innermost out to the user's, and the module that was running."""
    site: list[object] = []
    is_past_user = False
    for frame in stack:
        if frame["filename"] == MARKER_FILE:
            return (*site, frame["name"])
        if is_past_user:
            continue
        origin = frames.origin_of(frame["filename"])
        if origin != frames.PLUMBING:
            site += (frame["filename"], frame["line"])
            is_past_user = origin == frames.USER
    return tuple(site)


def _way_of(stack: Sequence[Frame]) -> Site:
    """A key for a whole stack: the numbers of its lines in the user's code and in libraries."""
    return tuple(frame["line"] for frame in stack if frames.origin_of(frame["filename"]) <= frames.LIBRARY)

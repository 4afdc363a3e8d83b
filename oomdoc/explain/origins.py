"""Where and when a snapshot's blocks were made, as far as their stacks show it."""

from typing import NamedTuple

from oomdoc.explain.stages import stage_of
from oomdoc.record.schema import PhaseStart, Timeline
from oomdoc.system.frames import telling_frame
from oomdoc.trace.ledger import Block, Ledger
from oomdoc.trace.timeline import fullest_moments, timeline_of

# Both are judgements, which trade a chart's detail against the record's size. With more phases, none is marked.
_TIMELINE_POINTS = 400
_MAX_PHASES = 60
STEP_STAGES = ("forward", "backward", "optimizer")
# A stack shows when a tensor was made, not what it is for, so these are not the categories of a measured run.
_CATEGORIES = {"forward": "forward", "backward": "backward", "optimizer": "optimizer step", "loading": "loading"}


class SourceLine(NamedTuple):
    file: str
    line: int
    function: str


class Origin(NamedTuple):
    stage: str | None
    category: str
    place: SourceLine | None


class Origins:
    """Reads from a block's stack the stage and the line that made it, and remembers the answer for each stack.

    snapshot_findings.py makes one for each device's ledger, and calls `of` for any block. It calls `phases` once, and
    passes the result to `timeline`. Stacks are remembered by `id`, which is safe as the ledger keeps them alive.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._by_stack: dict[int, Origin] = {}
        # Autograd's thread runs no Python, so among Python stacks an empty one means backward.
        self._empty_means_backward = any(block.frames for block in ledger.allocations)

    def of(self, block: Block) -> Origin:
        frames = self.ledger.allocation_frames(block)
        if not frames:
            in_backward = block.born >= 0 and self._empty_means_backward
            return _IN_BACKWARD if in_backward else _UNTRACED
        origin = self._by_stack.get(id(frames))
        if origin is None:
            stage = stage_of(frames)
            frame = telling_frame(frames)
            place = SourceLine(frame["filename"], frame["line"], frame["name"]) if frame else None
            origin = Origin(stage, _CATEGORIES.get(stage or "", "elsewhere"), place)
            self._by_stack[id(frames)] = origin
        return origin

    def phases(self) -> list[PhaseStart]:
        """List each change between forward, backward and the optimizer's step."""
        starts: list[PhaseStart] = []
        for block in self.ledger.allocations:
            stage = self.of(block).stage
            if stage in STEP_STAGES and stage and (not starts or starts[-1].name != stage):
                starts.append(PhaseStart(stage, block.born))
        return starts

    def timeline(self, peak_moment: int, phases: list[PhaseStart]) -> Timeline | None:
        """Build the timeline of the whole trace, by category. Position 0 is its start."""
        ledger = self.ledger
        if not ledger.allocations:
            return None
        moments = {-1, ledger.end - 1, *fullest_moments(ledger, 0, ledger.end - 1, _TIMELINE_POINTS)}
        shown = phases if len(phases) <= _MAX_PHASES else []
        return timeline_of(
            ledger, ledger.blocks, lambda block: self.of(block).category, moments, shown, -1, peak_moment
        )


_UNTRACED = Origin(None, "untraced", None)
_IN_BACKWARD = Origin("backward", "backward", None)

"""A job's requests for memory as plain data, each with where it came from. They are what a suspect is tested on."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from oomdoc.system.frames import Place
from oomdoc.system.units import Shape
from oomdoc.trace.ledger import Block, levels_of

# Categories that only a trace has.
OPTIONAL_WORKSPACE = "optional workspace"  # the job goes on without it if it does not fit
STAND_IN = "stand-in"  # for what the steps that a trial left out would have kept


class Origin(NamedTuple):
    """The stack that asked for a block. It is the same in every run of a job, and so matches blocks across runs."""

    lines: tuple[Place, ...] = ()  # in the user's code and in libraries besides torch, innermost first
    place: Place = Place()  # the one of them to show
    function: str = ""  # the innermost of all, with torch's
    is_users: bool = False  # `place` is in the user's code, as it is not in a library's own thread

    def is_under(self, outer_lines: tuple[Place, ...]) -> bool:
        return bool(outer_lines) and self.lines[-len(outer_lines) :] == outer_lines


OriginShares = Mapping[Origin, float]  # for some blocks: what part they are of all the live bytes from each origin


class Life(NamedTuple):
    """One block, from the moment of its request to the moment that it was freed. Moments are a `Ledger`'s."""

    born: int
    died: int
    bytes: int
    origin: Origin = Origin()  # for a gradient or an optimizer's state, that of its weight
    category: str = "other"  # at the end of its life
    phase: str = ""  # in which it was born, as are `step` and `turn`
    step: int = 0
    turn: int = 0  # a new one begins after each step and each backward
    shape: Shape | None = None
    dtype: str | None = None
    is_in_module: bool = False
    layer: str | None = None  # the module that made or owns it, if that has no parts
    is_of_torchs_layer: bool = False  # that module is one of torch's own, such as a convolution


class ModelUse(NamedTuple):
    """When one model was called."""

    origin: Origin  # of its largest weight
    first_moment: int
    last_moment: int
    is_usual: bool  # in most training steps or, in a job with none, at all


@dataclass(frozen=True)
class Trace:
    """The blocks of a run in order of birth, without the small and brief ones. A request that failed comes last."""

    lives: tuple[Life, ...]
    end: int  # no block outlives this moment
    emptyings: tuple[int, ...] = ()  # the moments at which the program emptied the cache
    is_expandable: bool = False
    uses: tuple[ModelUse, ...] = ()
    has_start: bool = True  # a long job's first steps may have left the allocator's history

    def with_lives(self, lives: Iterable[Life]) -> "Trace":
        return dataclasses.replace(self, lives=tuple(lives))

    @functools.cached_property
    def levels(self) -> list[int]:
        """The bytes of tensors after each moment, from moment -1."""
        needed = (life for life in self.lives if life.category != OPTIONAL_WORKSPACE)
        return levels_of(((life.born, life.died, life.bytes) for life in needed), self.end)

    @property
    def peak_bytes(self) -> int:
        return max(self.levels)

    def peak_moment(self, first: int = -1, last: int | None = None) -> int:
        moments = range(first, (self.end if last is None else last) + 1)
        return max(moments, key=lambda moment: self.levels[moment + 1])

    def first_moment_over(self, usable_bytes: int) -> int | None:
        return next((index - 1 for index, level in enumerate(self.levels) if level > usable_bytes), None)

    def overflow_span(self, usable_bytes: int) -> tuple[int, int] | None:
        """From the moment at which the tensors first exceed the card, to the last of that step."""
        first = self.first_moment_over(usable_bytes)
        if first is None:
            return None
        return first, min((start for start in self.step_starts.values() if start > first), default=self.end + 1) - 1

    def live_at(self, moment: int) -> list[Life]:
        return [life for life in self.lives if life.born <= moment < life.died and life.category != OPTIONAL_WORKSPACE]

    @functools.cached_property
    def turn_starts(self) -> dict[int, int]:
        """The moment of each turn's first request."""
        return {life.turn: life.born for life in reversed(self.lives)}

    @functools.cached_property
    def step_starts(self) -> dict[int, int]:
        """The moment of each step's first request."""
        return {life.step: life.born for life in reversed(self.lives)}


def bytes_of(blocks: Iterable[Life | Block]) -> int:
    return sum(block.bytes for block in blocks)


def peak_of(lives: Iterable[Life]) -> int:
    """The most that some blocks take at once. Quicker than `levels_of` for a small part of a trace."""
    changes = [change for life in lives for change in ((life.born, life.bytes), (life.died, -life.bytes))]
    return max(itertools.accumulate((size for _, size in sorted(changes)), initial=0))

"""The changes that can be made to Python source. They are plain data: python_file.py makes them, and applying.py acts.

Each names its code by where that stands in the file as it is, so those of several fixes can be applied together.
"""

from dataclasses import dataclass
from typing import NamedTuple

HERE = "__here__"  # in a template, stands for the code that is being rewritten
RECEIVER = "__receiver__"  # as a whole template, stands for the object whose method is called


class NoSafeRewrite(Exception):
    """The code cannot be changed with confidence. The message says why, to follow the name of a fix."""


class Extent(NamedTuple):
    """Where a piece of code stands. Lines count from 1, and characters from 0."""

    line: int
    column: int
    end_line: int
    end_column: int


@dataclass(frozen=True)
class Substitute:
    """Put a template in an expression's place, as in `HERE.detach()`."""

    file: str
    at: Extent
    template: str


@dataclass(frozen=True)
class Hoist:
    """Compute an expression in a statement of its own, just before the one that it is in."""

    file: str
    at: Extent
    name: str


@dataclass(frozen=True)
class SetKeyword:
    """Give a call a keyword argument or, with no value, take it away."""

    file: str
    at: Extent
    name: str
    value: str | None


@dataclass(frozen=True)
class Surround:
    """Put a template in the place of neighbouring statements: to add lines, to indent them, or to remove them."""

    file: str
    at: Extent  # of the first
    last: Extent
    template: str
    keeps_last_out: bool = False  # of the last statement, only what is hoisted from it is taken


Rewrite = Substitute | Hoist | SetKeyword | Surround

"""What the user's code calls once rewriting.py has changed it, under the name `__oomdoc__`. Needs no torch.

Each hook hands back what it was given, unless this process has a follower for it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

ENDLESS = range(2**62)  # what a `while` loop goes through
_MOST_MILESTONES = 64  # a judgement that bounds the cost of a test


@dataclass(frozen=True, eq=False)
class LoopSite:
    """A `for` or `while` statement."""

    file: str
    line: int
    is_generator: bool  # it yields, so other code may count on it not to end


@dataclass(frozen=True)
class BranchSite:
    """An `if` statement with an arm that could use the GPU. Its test is one or more clauses."""

    file: str
    arms: dict[bool, tuple[int, str]]  # by the test's outcome: the line of the call that could, and its name
    needs_all: bool  # the clauses are joined by `and`, and not by `or`
    by_chance: tuple[bool, ...]  # for each clause: whether it turns on the clock, a random draw or a model's results


class LoopFollower(Protocol):
    def follow(self, site: LoopSite, iterable: Iterable[Any]) -> Iterable[Any]: ...
    def length_of(self, collection: Any, length: int) -> int: ...


class BranchFollower(Protocol):
    def on_operand(self, branch: int, clause: int, position: int, value: Any) -> None: ...
    def on_clause(self, branch: int, clause: int, value: Any) -> None: ...
    def on_arm(self, branch: int, outcome: bool) -> None: ...


# Filled in as files are rewritten. The rewritten code has a site's index.
loop_sites: list[LoopSite] = []
branch_sites: list[BranchSite] = []
trimmed_names: set[str] = set()  # of the lists from which some code cuts a slice, as in `del recent[:-100]`

loops: LoopFollower | None = None
branches: BranchFollower | None = None
is_compiling: Callable[[], bool] = bool  # torch's own, once there is a follower: the compiler must trace none


def loop(site: int, iterable: Any) -> Any:
    return iterable if loops is None or is_compiling() else loops.follow(loop_sites[site], iterable)


def length(own_len: Callable[[Any], int], collection: Any) -> int:
    found = own_len(collection)
    return found if loops is None or is_compiling() else loops.length_of(collection, found)


def searched(collection: Any) -> Any:
    """A small set or dict of integers as a tuple, so that a counter is compared with each, and not hashed."""
    if loops is None or is_compiling() or type(collection) not in (set, frozenset, dict, range):
        return collection
    is_milestones = len(collection) <= _MOST_MILESTONES and all(type(item) is int for item in collection)
    return tuple(collection) if is_milestones else collection


def operand(branch: int, clause: int, position: int, value: Any) -> Any:
    if branches is not None and not is_compiling():
        branches.on_operand(branch, clause, position, value)
    return value


def clause(branch: int, clause: int, value: Any) -> Any:
    if branches is not None and not is_compiling():
        branches.on_clause(branch, clause, value)
    return value


def arm(branch: int, outcome: bool) -> None:
    if branches is not None and not is_compiling():
        branches.on_arm(branch, outcome)

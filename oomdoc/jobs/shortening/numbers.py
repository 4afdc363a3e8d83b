"""Numbers that know how they change from round to round of a loop, and so foresee when a test on them will flip.

A job's step counter is swapped for a `TracedInt` of the same value. `step % 500 == 0` then gives the usual answer, and
also leaves a `Comparison` in the round, from which `first_new_outcome` works out how many rounds away the other answer
is. This holds in any code that the number reaches, a library's too.
"""

import math
import operator
import re
import sys
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy

# From an array of counts of ticks ahead, to how much the number will have changed by each.
Change = Callable[[Any], Any]

_CALLERS = 3  # frames that tell one comparison from another: a helper such as `every(step, n)` serves several
_MAX_COMPARISONS = 512  # in a round. A judgement that bounds the cost
_MAX_DEPTH = 12  # of operations in one number. A sum over many rounds' numbers would grow without end
# Ticks ahead that are searched, in turn. The last is far beyond the steps of an ordinary job, and takes 50 ms.
HORIZONS = (1 << 10, 1 << 15, 1 << 20, 1 << 23)
_FAR_TICKS = numpy.array([1 << 26, 1 << 30])  # at which a test against a total, such as 100 million steps, has flipped
# A progress bar's tests change only what is printed. Many turn on the clock too, and so are foreseen wrongly.
_PROGRESS_BAR = re.compile(r"-packages/(.*/)?((tqdm|rich|progress)/|(tqdm|progress_?bar)\.py)")


class Comparison(NamedTuple):
    outcomes: frozenset[bool]  # that it had in the round
    latest: bool
    ahead: Callable[[Any], Any]  # from an array of counts of ticks, to its outcomes then


@dataclass(eq=False)
class Round:
    """One time round a loop, as its traced numbers know it.

    A round that holds several backward passes has as many ticks, so that a test made for each is foreseen too.
    """

    loop: object
    pass_id: int
    ticks: int = 1
    is_listening: bool = False  # its loop's counters are traced
    comparisons: dict[Hashable, Comparison] = field(default_factory=dict)

    def end(self) -> dict[Hashable, Comparison]:
        """Hand over the comparisons. A copy that the job kept of a traced number is from now on a constant."""
        self.is_listening = False
        comparisons, self.comparisons = self.comparisons, {}
        return comparisons


class _Traced:
    """What `TracedInt` and `TracedFloat` share. To all other code they are the numbers that they stand for."""

    changes: dict[Round, Change]
    divisors: tuple[Any, ...]  # by which a remainder was taken, on the way to this number
    depth: int
    real: Any  # the plain number

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return type(self.real), (self.real,)

    def __hash__(self) -> int:
        return hash(self.real)

    def __bool__(self) -> bool:
        return _compare(operator.ne, self, 0)


class TracedInt(_Traced, int):
    pass


class TracedFloat(_Traced, float):
    pass


def traced(value: int, rates: dict[Round, int]) -> int:
    """The value, which rises by these amounts in each round. What it knows of other loops' rounds stays."""
    changes = _live_changes(value)
    for this_round, rate in rates.items():
        changes[this_round] = lambda ticks, rate=rate, per_round=this_round.ticks: rate * ticks // per_round  # type: ignore[misc]
    return _number(value.real, changes, (), 0)


def is_traced_in(value: Any, this_round: Round) -> bool:
    return isinstance(value, _Traced) and this_round in value.changes


def modulus_of(value: Any) -> Any:
    """Where it wraps round, if it is a remainder, as a position in a ring buffer is."""
    return value.divisors[-1] if isinstance(value, _Traced) and value.divisors else None


def ticks_without_flip(comparisons: list[Comparison], most_ticks: float) -> float:
    """How many ticks are sure to pass before one of these flips. Infinite if none does within `most_ticks`."""
    flip = first_new_outcome(comparisons, int(min(most_ticks, HORIZONS[-1])))
    if flip:
        return flip - 1
    is_yet_to_come = most_ticks > HORIZONS[-1] and any(_first_flip(one, _FAR_TICKS) for one in comparisons)
    return HORIZONS[-1] if is_yet_to_come else math.inf


def first_new_outcome(comparisons: list[Comparison], most_ticks: int) -> int | None:
    """In how many ticks the first of these flips, if that is within `most_ticks` and the last horizon."""
    start = 1
    for horizon in HORIZONS if comparisons else ():
        ticks = numpy.arange(start, min(horizon, most_ticks) + 1)
        flips = [_first_flip(comparison, ticks) for comparison in comparisons] if len(ticks) else []
        if any(flips):
            return min(filter(None, flips))
        start = horizon + 1
    return None


def _first_flip(comparison: Comparison, ticks: Any) -> int | None:
    try:
        with numpy.errstate(all="ignore"):
            flipped = comparison.ahead(ticks) != comparison.latest
    except OverflowError:  # a number past 64 bits, such as a seed
        return None
    return int(ticks[flipped.argmax()]) if flipped.any() else None


def _number(value: Any, changes: dict[Round, Change], divisors: tuple[Any, ...], depth: int) -> Any:
    if not changes or depth > _MAX_DEPTH:
        return value
    number = TracedInt(value) if isinstance(value, int) else TracedFloat(value)
    number.changes, number.divisors, number.depth = changes, divisors, depth
    return number


def _live_changes(value: Any) -> dict[Round, Change]:
    changes = value.changes if isinstance(value, _Traced) else {}
    return {this_round: change for this_round, change in changes.items() if this_round.is_listening}


def _ahead(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> dict[Round, Change]:
    """For each round that either side is traced in, the operation's results at later ticks."""
    left_changes, right_changes = _live_changes(left), _live_changes(right)
    left, right = left.real, right.real

    def in_round(left_change: Change | None, right_change: Change | None) -> Change:
        return lambda ticks: operation(
            left + left_change(ticks) if left_change else left, right + right_change(ticks) if right_change else right
        )

    rounds = left_changes.keys() | right_changes.keys()
    return {one: in_round(left_changes.get(one), right_changes.get(one)) for one in rounds}


def _calculate(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    value = operation(left.real, right.real)
    divisors = (*getattr(left, "divisors", ()), *getattr(right, "divisors", ()))
    if operation in (operator.add, operator.sub) and not _live_changes(right):  # so `step += 1` stays shallow
        return _number(value, _live_changes(left), divisors, getattr(left, "depth", 0))
    if operation is operator.mod:
        divisors = (*divisors, right.real)
    changes: dict[Round, Change] = {
        this_round: lambda ticks, ahead=ahead: ahead(ticks) - value  # type: ignore[misc]
        for this_round, ahead in _ahead(operation, left, right).items()
    }
    return _number(value, changes, divisors, 1 + max(getattr(left, "depth", 0), getattr(right, "depth", 0)))


def _compare(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> bool:
    outcome = bool(operation(left.real, right.real))
    callers = _callers()
    if _PROGRESS_BAR.search(callers[0][0]):
        return outcome
    # A plain side is part of its identity, since one line may compare a counter with each of several milestones.
    constants = tuple(side.real for side in (left, right) if not _live_changes(side))
    key = (callers, constants, getattr(left, "divisors", ()))
    for this_round, ahead in _ahead(operation, left, right).items():
        earlier = this_round.comparisons.get(key)
        if earlier or len(this_round.comparisons) < _MAX_COMPARISONS:
            outcomes = frozenset([outcome, *(earlier.outcomes if earlier else ())])
            this_round.comparisons[key] = Comparison(outcomes, outcome, ahead)
    return outcome


def _callers() -> tuple[Any, ...]:
    frame: Any = sys._getframe(3)
    found: list[tuple[str, int, int]] = []
    while frame and len(found) < _CALLERS:
        found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_lasti))
        frame = frame.f_back
    return tuple(found)


def _method(apply: Callable[..., Any], operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(number: Any, other: Any) -> Any:
        if not issubclass(type(other), int | float):  # a tensor or a list has its own way
            return NotImplemented
        return apply(operation, other, number) if is_reflected else apply(operation, number, other)

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    setattr(_Traced, f"__{_name}__", _method(_calculate, getattr(operator, _name)))
    setattr(_Traced, f"__r{_name}__", _method(_calculate, getattr(operator, _name), is_reflected=True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Traced, f"__{_name}__", _method(_compare, getattr(operator, _name)))

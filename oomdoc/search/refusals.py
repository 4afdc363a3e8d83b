"""The largest value that fits, for a job that refuses some values. A refusal is a rule to learn, and no limit."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from oomdoc.record.outcome_kinds import FITS, MEMORY, MODEL
from oomdoc.search.bisection import SEARCH, Ceiling, Reading, Search

TryAt = Callable[[int], Reading]
Allowed = Sequence[int]  # the values that a rule allows, in order


def search_within_rule(
    search: Search, try_at: TryAt, known: Mapping[int, Reading], given: int, guess: int, trusted: bool = False
) -> Ceiling:
    """As `Search.run`. At each refusal it goes on under the loosest rule that explains them all.

    `given` is a value that the job takes. Only when no rule is left is a refusal taken for the job's own limit.
    """
    readings = dict(known)

    def try_and_keep(value: int) -> Reading:
        if value not in readings:
            readings[value] = try_at(value)
        return readings[value]

    def try_until_refused(value: int) -> Reading:
        reading = try_and_keep(value)
        return Reading(SEARCH) if reading.outcome == MODEL else reading

    for allowed in _rules(given, search.lowest, search.highest):
        if not _explains(allowed, readings):
            continue
        ceiling = _search_among(allowed, search, try_until_refused, readings, guess, trusted)
        if ceiling.value and ceiling.limit != SEARCH and ceiling.value + 1 not in allowed:
            try_and_keep(ceiling.value + 1)  # the rule is a guess, so it is tested where it matters
        might_hide_all = ceiling.allowed and not ceiling.value and ceiling.limit != SEARCH
        if _explains(allowed, readings) and not might_hide_all:
            return ceiling
    return _with_limits(search, try_and_keep, readings, given)


def nearest_allowed(allowed: Allowed, value: int) -> int:
    """The largest allowed value up to this one, or else the smallest."""
    return allowed[max(0, bisect.bisect_right(allowed, value) - 1)]


def _rules(given: int, lowest: int, highest: int) -> Iterator[Allowed]:
    """The rules that allow `given`, from the loosest: any value, multiples of a number, and shares of a total."""
    divisors = _divisors(given)
    for step in divisors:
        yield _multiples(step, lowest, highest)
    doublings = [given << power for power in range(1, (highest // given).bit_length())]
    yield [value for value in (*divisors, *doublings) if value >= lowest]


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _multiples(step: int, lowest: int, highest: int) -> range:
    return range(-(-lowest // step) * step, highest + 1, step)


def _explains(allowed: Allowed, readings: Mapping[int, Reading]) -> bool:
    """Whether a rule allows all that fitted and nothing that was refused. Running out may come before a refusal."""
    fitted = (value for value, reading in readings.items() if reading.outcome == FITS)
    refused = (value for value, reading in readings.items() if reading.outcome == MODEL)
    return (
        bool(allowed) and all(value in allowed for value in fitted) and not any(value in allowed for value in refused)
    )


def _search_among(
    allowed: Allowed, search: Search, try_at: TryAt, readings: Mapping[int, Reading], guess: int, trusted: bool
) -> Ceiling:
    """Run the search over the positions of the allowed values."""
    narrowed = dataclasses.replace(search, lowest=0, highest=len(allowed) - 1, load=lambda at: search.load(allowed[at]))
    known = {allowed.index(value): reading for value, reading in readings.items() if value in allowed}
    first = allowed.index(nearest_allowed(allowed, guess))
    found = narrowed.run(lambda at: try_at(allowed[at]), known, first, trusted)
    has_gaps = len(allowed) <= search.highest - search.lowest
    return Ceiling(None if found.value is None else allowed[found.value], found.limit, allowed if has_gaps else None)


def _with_limits(search: Search, try_at: TryAt, readings: Mapping[int, Reading], given: int) -> Ceiling:
    """Search a job that has a least or a greatest value of its own, and perhaps a multiple as well.

    The steps start as coarse as `given` allows and are halved, so that a multiple is never taken for the limit.
    """

    def too_small_fits(value: int) -> Reading:
        reading = try_at(value)
        is_below_all = value < given and not any(low < value and readings[low].outcome == FITS for low in readings)
        return Reading(FITS, search.capacity_bytes) if reading.outcome == MODEL and is_below_all else reading

    best = Ceiling(None, MEMORY)
    step = given & -given  # the largest power of two in it
    while step:
        start = best.value or search.lowest
        allowed = _multiples(step, start, search.highest)
        known = {value: too_small_fits(value) for value in list(readings) if value in allowed}
        found = _search_among(allowed, search, too_small_fits, known, start + step, False) if allowed else best
        has_fitted = found.value is not None and readings[found.value].outcome == FITS
        if has_fitted and found.value != best.value:
            best = dataclasses.replace(found, allowed=_multiples(step, search.lowest, search.highest))
        step //= 2
    return best

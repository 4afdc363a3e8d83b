"""The largest batch and the largest size, by searching with real trials."""

import dataclasses
import math
from dataclasses import dataclass

from oomdoc.jobs.plan import Size
from oomdoc.record.cards import Card
from oomdoc.record.nccl import with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import CRASH, DISTURBED, FITS, MODEL, TIMEOUT, USAGE
from oomdoc.search import bisection
from oomdoc.search.bisection import Ceiling, Reading, Search
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

MAX_BATCH = 1 << 20
MAX_SIDES = {1: 1 << 22, 2: 1 << 16, 3: 1 << 12}  # by the number of sides
_MULTIPLES = (8, 16, 32, 64, 14, 128, 28, 56)
_SAFE_SHARE = 0.9
_REAL_TRIALS = {"batch": 4, "size": 3}


@dataclass(frozen=True)
class SizeCeiling:
    size: Size | None
    limit: str
    multiple: int


def _reading(outcome: Outcome) -> Reading:
    if outcome.kind in (TIMEOUT, CRASH, DISTURBED):
        return Reading(bisection.SEARCH)
    return Reading(MODEL if outcome.kind == USAGE else outcome.kind, outcome.training_bytes)


def _impatient(options: Options, base: Outcome) -> Options:
    """A model that loops over its input in Python could take hours at the sizes that a search tries."""
    return dataclasses.replace(options, timeout_seconds=min(options.timeout_seconds, max(30, 20 * base.seconds)))


def _first_guess(finder: Search, value: int, base: Outcome) -> int:
    """`base` ran `value` to the end, if need be on an unlimited card."""
    if not base.fits:
        return value // 2
    return finder.predict((0, base.resting_bytes), (finder.load(value), base.training_bytes))


def largest_batch(
    runner: Runner,
    options: Options,
    on_card: Outcome | None,
    base: Outcome,
    seed: int | None = None,
    card: Card | None = None,
    tolerance: float = Search.tolerance,
    most: int | None = None,
) -> Ceiling:
    batch, options = options.batch or 1, _impatient(options, base)
    capacity_bytes = with_nccl(card or runner.card, options).usable_bytes
    budget = _REAL_TRIALS["batch"] if runner.is_real or options.compile else None
    finder = Search(
        options.accumulate, max(most or MAX_BATCH, batch), capacity_bytes, tolerance=tolerance, trial_budget=budget
    )

    def try_at(value: int) -> Reading:
        return _reading(runner.run(dataclasses.replace(options, batch=value), card))

    known = {batch: _reading(on_card)} if on_card else {}
    guess = _first_guess(finder, batch, base) if seed is None else seed
    return finder.run(try_at, known, guess, trusted=seed is not None)


def safe_batch(ceiling: int) -> int:
    """A round batch with room for what varies between runs: workspaces, the cache's layout, a desktop."""
    most = max(1, math.floor(ceiling * _SAFE_SHARE))
    step = 1 << max(0, most.bit_length() - 4)
    return most // step * step


class _Sizes:
    """The sizes that keep the aspect ratio, in steps of `multiple` from the given one along its longest side."""

    def __init__(self, given: Size, multiple: int) -> None:
        self.given, self.multiple = given, multiple
        self.index = -(-max(given) // multiple)
        self.highest = max(self.index, MAX_SIDES[len(given)] // multiple)

    def __getitem__(self, index: int) -> Size:
        steps, longest = index - self.index, max(self.given)
        sides = (side + round(steps * side / longest) * self.multiple for side in self.given)
        return tuple(max(side, (given - 1) % self.multiple + 1) for side, given in zip(sides, self.given, strict=True))

    def index_of(self, size: Size) -> int:
        return self.index + (max(size) - max(self.given)) // self.multiple

    def load(self, index: int) -> float:
        return float(index * self.multiple) ** len(self.given)


def largest_size(
    runner: Runner, options: Options, on_card: Outcome, base: Outcome, seed: SizeCeiling | None = None
) -> SizeCeiling:
    assert options.size
    given = options.size
    options = _impatient(options, base)
    multiple = seed.multiple if seed else 1 if len(given) == 1 else _MULTIPLES[0]
    found, refused = _search_sizes(
        runner, options, on_card, base, _Sizes(given, multiple), seed, stop_if_refused=not seed
    )
    if not refused:
        return found
    # The model refused a size: it may want a coarser multiple, or have a limit, or take one size only.
    for multiple in _multiples_to_try(given, found.multiple):
        sizes = _Sizes(given, multiple)
        neighbours = [sizes[index] for index in (sizes.index + 1, sizes.index - 1) if index > 0]
        small = dataclasses.replace(options, batch=min(options.batch or 1, 2), accumulate=1)
        for size in neighbours[:1] if on_card.fits else neighbours[1:]:
            if _reading(runner.run(dataclasses.replace(small, size=size))).outcome != MODEL:
                return _search_sizes(runner, options, on_card, base, sizes, None, stop_if_refused=False)[0]
    return SizeCeiling(given if on_card.fits else None, MODEL, 1)


def _multiples_to_try(given: Size, first: int) -> list[int]:
    extras = (2, 4) if len(given) == 1 else ()
    return list(dict.fromkeys([first, *extras, *_MULTIPLES, min(given)]))


def _search_sizes(
    runner: Runner,
    options: Options,
    on_card: Outcome,
    base: Outcome,
    sizes: _Sizes,
    seed: SizeCeiling | None,
    stop_if_refused: bool,
) -> tuple[SizeCeiling, bool]:
    is_costly = runner.is_real or options.compile or (runner.plan and runner.plan.script)
    budget = _REAL_TRIALS["size"] if is_costly else None
    finder = Search(1, sizes.highest, with_nccl(runner.card, options).usable_bytes, sizes.load, trial_budget=budget)
    refused: set[int] = set()

    def try_at(index: int) -> Reading:
        reading = _reading(runner.run(dataclasses.replace(options, size=sizes[index])))
        if reading.outcome != MODEL:
            return reading
        refused.add(index)
        if stop_if_refused:
            return Reading(bisection.SEARCH)
        # Below the given size, a refusal means "too small", so look higher.
        return Reading(FITS, runner.card.usable_bytes) if index < sizes.index else reading

    guess = sizes.index_of(seed.size) if seed and seed.size else 1 if seed else _first_guess(finder, sizes.index, base)
    known = {sizes.index: _reading(on_card)}
    # A batch has its safe one beside it. A size has not, so where trials are cheap, one a little smaller is tried too.
    ceiling = finder.run(try_at, known, guess, bool(seed)) if budget else finder.run_from_below(try_at, known, guess)
    size = sizes[ceiling.value] if ceiling.value and ceiling.value not in refused else None
    return SizeCeiling(size, ceiling.limit, sizes.multiple), stop_if_refused and bool(refused)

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
from oomdoc.search.predicting import likely_batch
from oomdoc.search.refusals import nearest_allowed, search_within_rule
from oomdoc.trace.lives import Trace
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

# Where a search ends if memory never stops it. Chosen to be far beyond ordinary jobs.
MAX_BATCH = 1 << 20
MAX_SIDES = {1: 1 << 22, 2: 1 << 16, 3: 1 << 12}  # by the number of sides
_MULTIPLES = (8, 16, 32, 64, 14, 128, 28, 56)  # that strides and patches commonly demand of a side, in the order tried
_SAFE_SHARE = 0.9  # of the ceiling. A judgement, which docs/reference/accuracy.md checks against real runs
_ROUND_BATCH_BITS = 4  # a round batch has only this many leading binary digits, so rounding moves it by under an eighth
# Where trials are costly, a search settles for its loose tolerance after this many. Both trade precision for time.
_COSTLY_BATCH_TRIALS = 4
_COSTLY_SIZE_TRIALS = 3
# A search's trial may take this many times as long as the job's own did, or this long. Both are judgements.
_TIMEOUT_FACTOR = 20
_LEAST_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class SizeCeiling:
    size: Size | None
    limit: str
    multiple: int


def _reading(outcome: Outcome) -> Reading:
    if outcome.kind in (TIMEOUT, CRASH, DISTURBED):
        return Reading(bisection.SEARCH)
    return Reading(MODEL if outcome.kind == USAGE else outcome.kind, outcome.training_bytes)


def _with_short_timeout(options: Options, base: Outcome) -> Options:
    """Limit each trial's time. A model that loops over its input in Python could take hours at a search's sizes."""
    enough_seconds = max(_LEAST_TIMEOUT_SECONDS, _TIMEOUT_FACTOR * base.seconds)
    return dataclasses.replace(options, timeout_seconds=min(options.timeout_seconds, enough_seconds))


def _first_guess(search: Search, value: int, base: Outcome) -> int:
    """Predict the ceiling from `base`, a run of `value` to the end, if need be on an unlimited card."""
    if not base.fits:
        return value // 2
    return search.predict((0, base.resting_bytes), (search.load(value), base.training_bytes))


def largest_batch(
    runner: Runner,
    options: Options,
    on_card: Outcome | None,
    base: Outcome,
    seed: int | None = None,
    card: Card | None = None,
    tolerance: float = Search.tolerance,
    most: int | None = None,
    trace: Trace | None = None,
) -> Ceiling:
    """Search for the largest batch, of at most `most`, on `card` or else on the runner's own.

    `on_card` is the given batch's trial on that card, if there was one, and `base` its run to the end. A `seed` is
    expected to be the answer. With the `trace` of a job that ran out, the search starts where its replay ends.
    """
    batch = options.batch or 1
    options = _with_short_timeout(options, base)
    capacity_bytes = with_nccl(card or runner.card, options).usable_bytes
    budget = _COSTLY_BATCH_TRIALS if runner.is_real or options.compile else None
    search = Search(
        options.accumulate, max(most or MAX_BATCH, batch), capacity_bytes, tolerance=tolerance, trial_budget=budget
    )

    def try_at(value: int) -> Reading:
        return _reading(runner.run(dataclasses.replace(options, batch=value), card))

    known = {batch: _reading(on_card)} if on_card else {}
    guess = _first_guess(search, batch, base) if seed is None else seed
    if trace:
        guess = likely_batch(trace, batch, search, guess)
    return search_within_rule(search, try_at, known, batch, guess, trusted=seed is not None)


def safe_batch(ceiling: int) -> int:
    """A round batch with room for what varies between runs: workspaces, the cache's layout, a desktop."""
    most = max(1, math.floor(ceiling * _SAFE_SHARE))
    step = rounding_step(most)
    return most // step * step


def taken_batch(ceiling: Ceiling, batch: int) -> int:
    """This batch or, if the job would refuse it, the next smaller one that it takes."""
    return nearest_allowed(ceiling.allowed, batch) if ceiling.allowed else batch


def rounding_step(batch: int) -> int:
    """The distance between round batches near this one."""
    return 1 << max(0, batch.bit_length() - _ROUND_BATCH_BITS)


class _Sizes:
    """The sizes that keep the aspect ratio, in steps of `multiple` from the given one along its longest side."""

    def __init__(self, given: Size, multiple: int) -> None:
        self.given = given
        self.multiple = multiple
        self.index = -(-max(given) // multiple)  # of the given size
        self.highest = max(self.index, MAX_SIDES[len(given)] // multiple)

    def __getitem__(self, index: int) -> Size:
        steps = index - self.index
        longest = max(self.given)
        sides = []
        for given_side in self.given:
            side = given_side + round(steps * given_side / longest) * self.multiple
            least_side = (given_side - 1) % self.multiple + 1  # the smallest above zero that whole steps reach
            sides.append(max(side, least_side))
        return tuple(sides)

    def index_of(self, size: Size) -> int:
        return self.index + (max(size) - max(self.given)) // self.multiple

    def load(self, index: int) -> float:
        return float(index * self.multiple) ** len(self.given)


def largest_size(
    runner: Runner, options: Options, on_card: Outcome, base: Outcome, seed: SizeCeiling | None = None
) -> SizeCeiling:
    """Search for the largest size at the given batch. The arguments are as for `largest_batch`."""
    assert options.size
    given = options.size
    options = _with_short_timeout(options, base)
    finest_multiple = 1 if len(given) == 1 else _MULTIPLES[0]
    multiple = seed.multiple if seed else finest_multiple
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
    """The ceiling among `sizes`, and whether the search stopped because the model refused one of them."""
    is_costly = runner.is_real or options.compile or (runner.plan and runner.plan.script)
    budget = _COSTLY_SIZE_TRIALS if is_costly else None
    search = Search(1, sizes.highest, with_nccl(runner.card, options).usable_bytes, sizes.load, trial_budget=budget)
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

    if seed and seed.size:
        guess = sizes.index_of(seed.size)
    elif seed:  # which found that no size fits
        guess = 1
    else:
        guess = _first_guess(search, sizes.index, base)
    known = {sizes.index: _reading(on_card)}
    # A batch has its safe one beside it. A size has not, so where trials are cheap, one a little smaller is tried too.
    ceiling = search.run(try_at, known, guess, bool(seed)) if budget else search.run_from_below(try_at, known, guess)
    size = sizes[ceiling.value] if ceiling.value and ceiling.value not in refused else None
    return SizeCeiling(size, ceiling.limit, sizes.multiple), stop_if_refused and bool(refused)

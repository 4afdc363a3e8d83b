"""A model may choose its path by chance, as with LayerDrop. A long job meets the largest, so every trial runs that."""

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
from torch import nn

from oomdoc.jobs.model.inputs.attempts import Attempt, Trier
from oomdoc.jobs.model.random_draws import Draw, Draws, DrawSite, own_generators, seed_everything, seed_own_generators
from oomdoc.jobs.plan import FixedDraw, Plan
from oomdoc.record.schema import LeftOut
from oomdoc.system import frames
from oomdoc.system.units import first_few

# Shares of a draw's range.
_LOWEST = 1e-6  # 0 itself would pass `> 0.0`, which a real draw never fails
_HIGHEST = 1 - 1e-6
_BETWEEN = (0.25, 0.5, 0.75)
# Judgements, which trade a thorough search against the calls of the model that it takes.
_MAX_OUTCOMES = 12  # of one draw, that are each tried
_MAX_PLACES = 24  # lines that draw
_SEEDS = 6  # with which the fixed path is run, to see whether chance still changes it
# Judgements too. A path's cost is the count of elements that it makes.
_SAME_COST_SHARE = 0.002  # a draw that changes the cost by less is not worth fixing
_STEADY_COST_SHARE = 0.05  # if seeds still change it by more, the figures are only a lower bound


class RandomPaths:
    """Notes the model's random draws during planning, and finds how they must fall for its largest path.

    `make_plan` enters one before the model is first called, so that a model that draws nothing costs no further call.
    Once the inputs are known, and before leaving it, it calls `with_largest_path`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._draws = Draws()

    def __enter__(self) -> "RandomPaths":
        self._states = _generator_states()
        self._undo = self._draws.install(self._model)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def with_largest_path(self, plan: Plan, trier: Trier) -> Plan:
        draws = set(self._draws.seen)
        has_other_sources = _generator_states() != self._states or own_generators(self._model) or trier.calls_differ
        if not draws and not has_other_sources:
            return plan
        search = _Search(plan, trier, self._draws)
        draws = search.steering_draws(draws)
        if not draws and not has_other_sources:
            return plan
        fixed = search.largest_path(draws)
        plan = dataclasses.replace(plan, fixed_draws=fixed, notes=(*plan.notes, *_notes(fixed)))
        if search.is_steady(fixed):
            return plan
        return dataclasses.replace(
            plan, left_out=(*plan.left_out, _largest_step_left_out(self._model, search.unfixed_places(fixed)))
        )


def count_detours(plan: Plan) -> int:
    """How many steps a trial spends on paths through other layers, before it takes the largest."""
    return max((len(draw.other_path_shares) for draw in plan.fixed_draws), default=0)


def largest_paths(model: nn.Module, plan: Plan) -> Iterator[None]:
    """Yield before each step, for ever, with the draws set so that the model takes its largest path.

    Paths through other layers first get a step each, since those layers get optimizer state too.
    """
    seed_own_generators(model)
    largest = {(draw.file, draw.line): draw.share for draw in plan.fixed_draws}
    draws = Draws()
    if largest:
        draws.install(model)
    for turn in itertools.count():
        other_path_shares = {
            (draw.file, draw.line): draw.other_path_shares[turn]
            for draw in plan.fixed_draws
            if turn < len(draw.other_path_shares)
        }
        draws.shares = largest | other_path_shares
        yield


class _Search:
    """Calls the model with its draws fixed in different ways, and compares the costs.

    `RandomPaths.with_largest_path` makes one. It calls `steering_draws`, `largest_path` and `is_steady` in that order,
    and then `unfixed_places` if the path is not steady.
    """

    def __init__(self, plan: Plan, trier: Trier, draws: Draws) -> None:
        self._plan = plan
        self._trier = trier
        self._draws = draws
        self._per_sample: set[DrawSite] = set()

    def steering_draws(self, draws: set[Draw]) -> set[Draw]:
        """Leave out the draws that give a number for each sample or token, which even out over a real batch."""
        if any(draw.numbers > 1 for draw in draws):
            at_each_batch = []
            for batch in self._trier.batches:
                self._attempt({}, batch=batch)
                at_each_batch.append(set(self._draws.seen))
            unchanged = set.intersection(*at_each_batch)
            self._per_sample = {draw.place for draw in draws - unchanged if draw.numbers > 1}
        return {draw for draw in draws if draw.place not in self._per_sample}

    def largest_path(self, draws: set[Draw]) -> tuple[FixedDraw, ...]:
        """Fix one line's draw at a time to its costliest outcome. A path that this opens may hold further draws."""
        in_order = sorted(draws, key=lambda draw: draw.place)
        waiting = {draw.place: draw.outcomes for draw in in_order if draw.outcomes != 0}
        shares: dict[DrawSite, float] = {}
        tried: list[DrawSite] = []
        fixed = []
        while len(tried) < _MAX_PLACES:
            place = next((site for site in waiting if site not in tried), None)
            if not place:
                break
            tried.append(place)
            paths = self._paths(place, waiting, shares)
            costs = [attempt.elements_made for attempt in paths.values()]
            if len(paths) < 2:
                continue
            share = max(paths, key=lambda option: paths[option].elements_made)
            other_path_shares = _detours(paths, share)
            shares[place] = share  # even if it changes nothing, so that the next comparison is a fair one
            if other_path_shares or min(costs) < (1 - _SAME_COST_SHARE) * max(costs):
                fixed.append(FixedDraw(*place, share, other_path_shares))
        return tuple(fixed)

    def is_steady(self, fixed: tuple[FixedDraw, ...]) -> bool:
        """Whether the cost stays about the same from seed to seed, once these draws are fixed."""
        shares = {(draw.file, draw.line): draw.share for draw in fixed}
        attempts = [self._attempt(shares, seed) for seed in range(1, _SEEDS + 1)]
        costs = [attempt.elements_made for attempt in attempts if not attempt.error]
        return min(costs, default=0) >= (1 - _STEADY_COST_SHARE) * max(costs, default=0)

    def unfixed_places(self, fixed: tuple[FixedDraw, ...]) -> list[DrawSite]:
        drawn = {draw.place for draw in self._draws.seen}
        return sorted(drawn - self._per_sample - {(draw.file, draw.line) for draw in fixed})

    def _paths(
        self, place: DrawSite, waiting: dict[DrawSite, int | None], shares: dict[DrawSite, float]
    ) -> dict[float, Attempt]:
        """Try this line's outcomes, and return the calls that ran, by share. New draws are added to `waiting`."""
        paths = {}

        def try_each(options: Iterable[float]) -> None:
            for share in options:
                attempt = self._attempt(shares | {place: share})
                if not attempt.error:
                    paths[share] = attempt
                for draw in self._draws.seen:
                    if draw.numbers == 1 and draw.outcomes != 0:
                        waiting.setdefault(draw.place, draw.outcomes)

        count = waiting[place]
        if count and count <= _MAX_OUTCOMES:
            try_each((index + 0.5) / count for index in reversed(range(count)))
            return paths
        try_each((_HIGHEST, _LOWEST))
        if len(paths) == 2 and len({path.elements_made for path in paths.values()}) == 2:
            try_each(_BETWEEN)
        return paths

    def _attempt(self, shares: dict[DrawSite, float], seed: int = 0, batch: int | None = None) -> Attempt:
        seed_everything(seed)
        seed_own_generators(self._trier.model, seed)
        with self._draws.trying(shares):
            return self._trier.attempt_at(self._plan, batch or self._trier.batches[0])


def _detours(paths: dict[float, Attempt], largest: float) -> tuple[float, ...]:
    """The shares whose paths go through layers that the largest path does not."""
    reached = set(paths[largest].layers_done)
    other_path_shares = []
    for share, attempt in paths.items():
        if not attempt.layers_done <= reached:
            reached |= attempt.layers_done
            other_path_shares.append(share)
    return tuple(other_path_shares)


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), position  # type: ignore[union-attr]


def _notes(fixed: tuple[FixedDraw, ...]) -> list[str]:
    places = [f"{frames.shown_path(draw.file).rpartition('/')[2]}:{draw.line}" for draw in fixed]
    return [f"Steps differ by chance ({first_few(places)}), so the largest path was run."] if places else []


def _largest_step_left_out(model: nn.Module, places: list[DrawSite]) -> LeftOut:
    what = "the largest step: steps differ by chance, and it could not be forced"
    code = getattr(type(model).forward, "__code__", None)
    if not places and code:
        places = [(code.co_filename, code.co_firstlineno)]
    file, line = places[0] if places else (None, None)
    return LeftOut("chance", what, file and frames.shown_path(file), line)

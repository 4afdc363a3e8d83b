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

_LOWEST, _HIGHEST = 1e-6, 1 - 1e-6  # 0 itself would pass `> 0.0`, which a real draw never fails
_BETWEEN = (0.25, 0.5, 0.75)
_MAX_OUTCOMES = 12  # of one draw, that are each tried
_MAX_PLACES = 24
_REPEATS = 6
_SAME = 0.002  # of the cost
_STEADY = 0.05


class Chance:
    """Enter it before the model is first called, so that a model that draws nothing costs no further call."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._draws = model, Draws()

    def __enter__(self) -> "Chance":
        self._states = _generator_states()
        self._undo = self._draws.install(self._model)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def at_its_worst(self, plan: Plan, trier: Trier) -> Plan:
        draws = set(self._draws.seen)
        has_other_sources = _generator_states() != self._states or own_generators(self._model) or trier.calls_differ
        if not draws and not has_other_sources:
            return plan
        search = _Search(plan, trier, self._draws)
        draws = search.steering(draws)
        if not draws and not has_other_sources:
            return plan
        fixed = search.largest_path(draws)
        plan = dataclasses.replace(plan, fixed_draws=fixed, notes=(*plan.notes, *_notes(fixed)))
        if search.is_steady(fixed):
            return plan
        return dataclasses.replace(plan, left_out=(*plan.left_out, _not_met(self._model, search.loose_places(fixed))))


def count_detours(plan: Plan) -> int:
    return max((len(draw.detours) for draw in plan.fixed_draws), default=0)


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
        detours = {(draw.file, draw.line): draw.detours[turn] for draw in plan.fixed_draws if turn < len(draw.detours)}
        draws.shares = largest | detours
        yield


class _Search:
    def __init__(self, plan: Plan, trier: Trier, draws: Draws) -> None:
        self._plan, self._trier, self._draws = plan, trier, draws
        self._per_sample: set[DrawSite] = set()

    def steering(self, draws: set[Draw]) -> set[Draw]:
        """Without those that give a number for each sample or token, which even out over a real batch."""
        if any(each.numbers > 1 for each in draws):
            at_each_batch = []
            for batch in self._trier.batches:
                self._attempt({}, batch=batch)
                at_each_batch.append(set(self._draws.seen))
            unchanged = set.intersection(*at_each_batch)
            self._per_sample = {each.place for each in draws - unchanged if each.numbers > 1}
        return {each for each in draws if each.place not in self._per_sample}

    def largest_path(self, draws: set[Draw]) -> tuple[FixedDraw, ...]:
        """One line at a time. A path that is opened may hold further draws."""
        waiting = {
            each.place: each.outcomes for each in sorted(draws, key=lambda each: each.place) if each.outcomes != 0
        }
        shares: dict[DrawSite, float] = {}
        tried: list[DrawSite] = []
        fixed = []
        while (place := next((each for each in waiting if each not in tried), None)) and len(tried) < _MAX_PLACES:
            tried.append(place)
            paths = self._paths(place, waiting, shares)
            costs = [each.elements_made for each in paths.values()]
            if len(paths) < 2:
                continue
            share = max(paths, key=lambda each: paths[each].elements_made)
            detours = _detours(paths, share)
            shares[place] = share  # even if it changes nothing, so that the next comparison is a fair one
            if detours or min(costs) < (1 - _SAME) * max(costs):
                fixed.append(FixedDraw(*place, share, detours))
        return tuple(fixed)

    def is_steady(self, fixed: tuple[FixedDraw, ...]) -> bool:
        shares = {(each.file, each.line): each.share for each in fixed}
        attempts = [self._attempt(shares, seed) for seed in range(1, _REPEATS + 1)]
        costs = [each.elements_made for each in attempts if not each.error]
        return min(costs, default=0) >= (1 - _STEADY) * max(costs, default=0)

    def loose_places(self, fixed: tuple[FixedDraw, ...]) -> list[DrawSite]:
        drawn = {each.place for each in self._draws.seen}
        return sorted(drawn - self._per_sample - {(each.file, each.line) for each in fixed})

    def _paths(
        self, place: DrawSite, waiting: dict[DrawSite, int | None], shares: dict[DrawSite, float]
    ) -> dict[float, Attempt]:
        """By how the draw falls, the calls that ran. Draws that they come upon join those that are waiting."""
        paths = {}

        def try_each(options: Iterable[float]) -> None:
            for share in options:
                if not (attempt := self._attempt(shares | {place: share})).error:
                    paths[share] = attempt
                for each in self._draws.seen:
                    if each.numbers == 1 and each.outcomes != 0:
                        waiting.setdefault(each.place, each.outcomes)

        if (count := waiting[place]) and count <= _MAX_OUTCOMES:
            try_each((index + 0.5) / count for index in reversed(range(count)))
            return paths
        try_each((_HIGHEST, _LOWEST))
        if len(paths) == 2 and len({each.elements_made for each in paths.values()}) == 2:
            try_each(_BETWEEN)
        return paths

    def _attempt(self, shares: dict[DrawSite, float], seed: int = 0, batch: int | None = None) -> Attempt:
        seed_everything(seed)
        seed_own_generators(self._trier.model, seed)
        with self._draws.trying(shares):
            return self._trier.attempt_at(self._plan, batch or self._trier.batches[0])


def _detours(paths: dict[float, Attempt], largest: float) -> tuple[float, ...]:
    reached, detours = set(paths[largest].layers_done), []
    for share, attempt in paths.items():
        if not attempt.layers_done <= reached:
            reached |= attempt.layers_done
            detours.append(share)
    return tuple(detours)


def _generator_states() -> tuple[Any, ...]:
    _, keys, *position = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), position  # type: ignore[union-attr]


def _notes(fixed: tuple[FixedDraw, ...]) -> list[str]:
    places = [f"{frames.shown_path(each.file).rpartition('/')[2]}:{each.line}" for each in fixed]
    return [f"Steps differ by chance ({first_few(places)}), so the largest path was run."] if places else []


def _not_met(model: nn.Module, places: list[DrawSite]) -> LeftOut:
    what = "the largest step: steps differ by chance, and it could not be forced"
    if not places and (code := getattr(type(model).forward, "__code__", None)):
        places = [(code.co_filename, code.co_firstlineno)]
    file, line = places[0] if places else (None, None)
    return LeftOut("chance", what, file and frames.shown_path(file), line)

"""The largest value that fits, as a pure function of "run this trial": predict, step out, then bisect."""

import bisect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from oomdoc.record.outcome_kinds import FITS, MEMORY

SEARCH = "search"
_AIM = 0.98  # allocated memory seldom gets nearer to the card's capacity than this
_FIRST_STRIDE = 0.03
_CHECKED_SHARE = 0.92
_COARSE_FROM, _COARSENING = 50_000, 15  # such batches count nodes or rows, and are slow to make


@dataclass(frozen=True)
class Reading:
    outcome: str  # FITS, MEMORY, SEARCH to give up, or whatever else stopped the trial
    demand_bytes: int = 0


@dataclass(frozen=True)
class Ceiling:
    value: int | None  # it was tried, and it fitted
    limit: str  # what stopped the next one up


@dataclass(frozen=True)
class Search:
    lowest: int
    highest: int
    capacity_bytes: int
    load: Callable[[int], float] = float  # what memory is about proportional to
    tolerance: float = 0.002  # of the load, where memory is the limit
    trial_budget: int | None = None  # past it, an answer within `loose_tolerance` will do
    loose_tolerance: float = 0.06

    def predict(self, first: tuple[float, int], second: tuple[float, int], share: float = _AIM) -> int:
        """Where the line through two points of (load, demand) reaches that share of the capacity."""
        slope = (second[1] - first[1]) / (second[0] - first[0])
        load = second[0] + (share * self.capacity_bytes - second[1]) / slope if slope > 0 else 16 * second[0]
        return self._value_at(load)

    def run(
        self, try_at: Callable[[int], Reading], known: Mapping[int, Reading], guess: int, trusted: bool = False
    ) -> Ceiling:
        """A `trusted` guess is expected to be the answer itself, so its neighbour is tried next."""
        readings, trials, stride, direction = dict(known), 0, 0.0 if trusted else _FIRST_STRIDE, 0
        has_tried_brim = False  # where demand would fill the card. Only once: it may include optional workspaces
        while True:
            fitted = sorted(value for value, reading in readings.items() if reading.outcome == FITS)
            low = fitted[-1] if fitted else self.lowest - 1
            high = min((value for value in readings if value > low), default=self.highest + 1)
            limit = readings[high].outcome if high in readings else SEARCH
            gave_up = high in readings and limit == SEARCH
            if high - low <= 1 or gave_up or (fitted and limit == MEMORY and self._is_close(low, high, trials)):
                return Ceiling(low if fitted else None, limit)
            if not low < guess < high:
                is_bracketed = bool(fitted) and high in readings
                guess = self._middle(low, high) if is_bracketed else min(max(guess, low + 1), high - 1)
            reading = readings[guess] = try_at(guess)
            trials += 1
            heading = 1 if reading.outcome == FITS else -1
            has_turned, direction = direction not in (0, heading), heading if direction in (0, heading) else 2
            has_room = heading > 0 and reading.demand_bytes < 0.85 * self.capacity_bytes
            if has_room and fitted and stride and not has_turned:
                earlier = (self.load(low), readings[low].demand_bytes)
                following = self.predict(earlier, (self.load(guess), reading.demand_bytes))
                direction = 0
            elif has_turned:
                following = guess  # so, the middle
            elif heading < 0 and reading.outcome != MEMORY and stride:
                following = self._middle(low, guess)
            else:
                following = self._value_at(self.load(guess) * (1 + stride) ** heading)
                stride = 2 * stride or _FIRST_STRIDE
                if heading > 0 and fitted and not has_tried_brim and reading.demand_bytes > readings[low].demand_bytes:
                    points = (self.load(low), readings[low].demand_bytes), (self.load(guess), reading.demand_bytes)
                    if (brim := self.predict(*points, share=1) + 1) < following:
                        following, has_tried_brim = brim, True
            guess = following if has_turned else max(following, guess + 1) if heading > 0 else min(following, guess - 1)

    def run_from_below(self, try_at: Callable[[int], Reading], known: Mapping[int, Reading], guess: int) -> Ceiling:
        """As `run`, but a value that fits by luck, above others that do not, is passed over."""
        readings = dict(known)

        def noting(value: int) -> Reading:
            readings[value] = try_at(value)
            return readings[value]

        ceiling = self.run(noting, known, guess)
        if not ceiling.value or ceiling.limit != MEMORY:
            return ceiling
        lower = self._value_at(_CHECKED_SHARE * self.load(ceiling.value))
        is_vouched_for = any(value >= lower and reading.outcome == FITS for value, reading in known.items())
        if is_vouched_for or lower in readings or noting(lower).outcome != MEMORY:
            return ceiling
        return self.run(try_at, {value: each for value, each in readings.items() if value <= lower}, lower - 1)

    def _is_close(self, low: int, high: int, trials: int) -> bool:
        is_over_budget = self.trial_budget is not None and trials >= self.trial_budget
        tolerance = min(self.tolerance * (_COARSENING if low >= _COARSE_FROM else 1), self.loose_tolerance)
        return self.load(high) <= self.load(low) * (1 + (self.loose_tolerance if is_over_budget else tolerance))

    def _middle(self, low: int, high: int) -> int:
        middle = math.isqrt(low * high) if 0 < 4 * low < high else (low + high) // 2
        return min(max(middle, low + 1), high - 1)

    def _value_at(self, load: float) -> int:
        values = range(self.lowest, self.highest + 1)
        return values[max(0, bisect.bisect_right(values, load, key=self.load) - 1)]

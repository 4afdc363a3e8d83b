"""How much of a script a trial runs, and the limits that the clock sets on it. Needs no torch."""

import enum
from collections.abc import Mapping

# A trial that repeats a baseline's gives up only where that did, or after this many times as long.
_REPEATING_FACTOR = 10


class Route(enum.Enum):
    """From the cheapest. Each leaves out the steps that only repeat. The values are those in a record."""

    FIRST_STEPS = "first steps"  # which show the job's settings and its batch
    INTO_SECOND_EPOCH = "into the second epoch"
    SOME_EPOCHS = "some epochs"  # to the job's end, by the epochs that its own counters single out
    WHOLE = "whole"  # to its end, by every epoch. A cheap job is not shortened at all


class Patience:
    """Makes all of a trial's decisions that depend on the clock, so that a slower machine can repeat them.

    `ScriptRun` makes one. Whatever reads data or runs rounds for a limited time asks `has_run_out` as it goes. `limits`
    then says how far each got, and `check` hands a baseline's limits to its own trials.
    """

    def __init__(self, earlier_limits: Mapping[str, int] | None) -> None:
        self.limits: dict[str, int] = {}
        self._earlier_limits = earlier_limits

    def has_run_out(self, task: str, count: int, seconds: float, allowed_seconds: float) -> bool:
        """Whether to give up a task that has got to `count` in so many seconds."""
        if task in self.limits:
            return True
        if self._earlier_limits is None:
            is_over = seconds > allowed_seconds
        elif task in self._earlier_limits:
            is_over = count >= self._earlier_limits[task]
        else:
            is_over = seconds > _REPEATING_FACTOR * allowed_seconds
        if is_over:
            self.limits[task] = count
        return is_over

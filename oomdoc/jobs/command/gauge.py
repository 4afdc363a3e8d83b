"""A trial's peaks, with what a leak would have added had its epoch not been cut short."""

import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

from oomdoc.compat import patches
from oomdoc.engines.meter import Meter
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP

STEPS_TO_PROVE_GROWTH = 8


def is_growing(resting_bytes: Sequence[int]) -> bool:
    """Readings at the same point of each step. The first is of another batch, and before the optimizer's state."""
    return len(resting_bytes) > 2 and all(rise >= MIN_BYTES_PER_STEP for rise in _rises(resting_bytes))


def _rises(resting_bytes: Sequence[int]) -> list[int]:
    return [later - earlier for earlier, later in itertools.pairwise(resting_bytes[1:])]


class Gauge:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.allocated_bytes = self.reserved_bytes = 0
        self.training_bytes = 0  # without the optimizer's step, and with what is projected
        self.projected_bytes = 0  # the allocated peak, with what is projected
        self.in_optimizer = self.is_churning = False
        self._recent_bytes = self._step_bytes = self._churn = 0
        self._leaked_bytes = self._kept_above_bytes = 0
        patches.RESET_PEAKS.wrap(self._before_reset)

    def read(self) -> int:
        """What is allocated now."""
        torch.cuda.reset_peak_memory_stats(self._meter.index)
        now_bytes = self._meter.allocated_bytes()
        if now_bytes < self._kept_above_bytes:  # the script has let go of what it collected
            self._leaked_bytes = 0
        return now_bytes

    def end_step(self) -> int:
        now_bytes = self.read()
        self._step_bytes, self._recent_bytes = self._recent_bytes, 0
        churn = self._meter.churn()
        self.is_churning, self._churn = churn > self._churn, churn
        return now_bytes

    def project(self, resting_bytes: Sequence[int], steps_left: int) -> int:
        """Count the growth of these readings for that many more steps, and return it."""
        self._leaked_bytes = statistics.median_low(_rises(resting_bytes)) * steps_left
        self._kept_above_bytes = (resting_bytes[1] + resting_bytes[-1]) // 2
        self._note(self._step_bytes)
        return self._leaked_bytes

    def _before_reset(self, reset: Callable[[int], None], device: int) -> None:
        stats = self._meter.stats()
        peak_bytes = stats["allocated_bytes"]["all"]["peak"]
        self.allocated_bytes = max(self.allocated_bytes, peak_bytes)
        self.reserved_bytes = max(self.reserved_bytes, stats["reserved_bytes"]["all"]["peak"])
        self._recent_bytes = max(self._recent_bytes, peak_bytes)
        self._note(peak_bytes)
        reset(device)

    def _note(self, peak_bytes: int) -> None:
        self.projected_bytes = max(self.projected_bytes, peak_bytes + self._leaked_bytes)
        if not self.in_optimizer:
            self.training_bytes = max(self.training_bytes, peak_bytes + self._leaked_bytes)

"""Follows the tensors from the start that no operation seems to use."""

import dataclasses
from collections.abc import Callable

import torch

from oomdoc.system.units import MIB
from oomdoc.watcher.holders.inspection import Inspection, Suspect
from oomdoc.watcher.observations import Holding
from oomdoc.watcher.usage import UsageTracker

IDLE_SHARE, MIN_IDLE_BYTES = 0.1, 16 * MIB
_MAX_STEPS = 1000


class IdleWatch:
    def __init__(self, addresses_of: Callable[[torch.Tensor], list[int]]) -> None:
        self.is_running = True
        self._usage = UsageTracker(addresses_of)
        self._suspects: list[Suspect] = []
        self._touched_in_first_step: set[int] = set()

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self._usage.stop()

    def end_first_step(self) -> None:
        """A checkpoint may have been loaded after a first call of the model."""
        self._touched_in_first_step, self._usage.touched = self._usage.touched, set()

    def suspect(self, look: Inspection, has_run: bool) -> None:
        touched = self._usage.touched | (set() if has_run else self._touched_in_first_step)
        self._suspects = look.untouched(touched, last_step=int(has_run))

    def review(self, peak_bytes: int, steps: int, may_be_gone: bool = False) -> list[Holding]:
        """A tensor that was used or freed is cleared. At the very end a script's variables are gone anyway."""
        touched, least_bytes = self._usage.touched, max(MIN_IDLE_BYTES, IDLE_SHARE * peak_bytes)
        remaining = []
        for holding, tensors in self._suspects:
            idle = [each for each in tensors if each[0] not in touched and (may_be_gone or each[2]() is not None)]
            if (size := sum(each[1] for each in idle)) >= least_bytes:
                remaining.append((dataclasses.replace(holding, bytes=size, blocks=len(idle)), idle))
        touched.clear()
        self._suspects = remaining
        if not remaining or steps > _MAX_STEPS:
            self.stop()
        return [holding for holding, _ in remaining]

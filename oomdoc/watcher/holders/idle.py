"""Follows the tensors from the start that no operation seems to use."""

import dataclasses
from collections.abc import Callable

import torch

from oomdoc.system.units import MIB
from oomdoc.watcher.holders.inspection import IdleCandidate, Inspection
from oomdoc.watcher.observations import Holding
from oomdoc.watcher.usage import UsageTracker

# These are judgements. Following a candidate slows every operation, so it must be large, and is not followed for ever.
IDLE_SHARE = 0.1  # of the peak
MIN_IDLE_BYTES = 16 * MIB
_MAX_STEPS = 1000


class IdleWatch:
    """Finds the large tensors that stay on the card and are never used.

    `Watcher` makes one at the first call of a model, which starts tracking what operations touch. It then calls
    `end_first_step`, `choose` at its first look, and `review` after each later step. This stops itself once no
    candidate is left.
    """

    def __init__(self, addresses_of: Callable[[torch.Tensor], list[int]]) -> None:
        self.is_running = True
        self._usage = UsageTracker(addresses_of)
        self._candidates: list[IdleCandidate] = []
        self._touched_in_first_step: set[int] = set()

    def stop(self) -> None:
        if self.is_running:
            self.is_running = False
            self._usage.stop()

    def end_first_step(self) -> None:
        """Set aside what the first step touched, since a checkpoint may be loaded after a model's first call."""
        self._touched_in_first_step = self._usage.touched
        self._usage.touched = set()

    def choose(self, look: Inspection, has_run: bool) -> None:
        """Choose the tensors to follow. Once the job `has_run` a few steps, a use in the very first is ignored."""
        touched = self._usage.touched | (set() if has_run else self._touched_in_first_step)
        self._candidates = look.untouched(touched, has_run)

    def review(self, peak_bytes: int, steps: int, may_be_gone: bool = False) -> list[Holding]:
        """Clear the candidates that were used or freed, and return the rest.

        At the very end a script's variables `may_be_gone` anyway, so being freed clears none.
        """
        touched = self._usage.touched
        least_bytes = max(MIN_IDLE_BYTES, IDLE_SHARE * peak_bytes)
        remaining = []
        for holding, tensors in self._candidates:
            unused = [tensor for tensor in tensors if tensor.address not in touched]
            idle = [tensor for tensor in unused if may_be_gone or tensor.reference() is not None]
            size = sum(tensor.bytes for tensor in idle)
            is_data_set = len(unused) < len(tensors) and len(holding.origins) == 1  # the rest awaits its turn
            if size >= least_bytes and not is_data_set:
                remaining.append((dataclasses.replace(holding, bytes=size, blocks=len(idle)), idle))
        touched.clear()
        self._candidates = remaining
        if not remaining or steps > _MAX_STEPS:
            self.stop()
        return [holding for holding, _ in remaining]

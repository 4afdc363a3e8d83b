"""Leaves out those micro-batches of a transformers Trainer that only repeat. It still loads them all, as it would."""

from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.jobs.shortening.progress import Progress
from oomdoc.jobs.shortening.sizes import elements_in

_FIRST_RUN = 2  # of each step. The second is the first to meet gradients


class TrainersMicroBatches:
    """Runs a step's first two micro-batches, its last, and any that is larger than the second and those since.

    `ScriptRun` makes one, which patches the Trainer once that is imported.
    """

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._count = 0  # in the step under way
        self._most_elements = 0
        patches.TRAINER_MICRO_BATCH.wrap_on_import(self._take)

    def _take(self, take: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_last = trainer.accelerator.sync_gradients
        elements = elements_in(inputs)
        self._count += 1
        is_repeat = self._count > _FIRST_RUN and elements <= self._most_elements and not is_last
        self._most_elements = max(self._most_elements, elements) if self._count > _FIRST_RUN else elements
        if is_last:
            self._count = 0
        # One that makes its own inputs, as GRPO does by generating, may do so in any micro-batch.
        if not is_repeat or patches.makes_own_inputs(trainer):
            return take(trainer, model, inputs, *args, **kwargs)
        self._progress.left_out_backwards += 1
        return torch.zeros((), device=trainer.args.device)

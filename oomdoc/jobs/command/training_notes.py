"""Notes how a script trains in its first steps: its loss, its learning rates, its clipping, and what it draws."""

import dataclasses
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat import patches
from oomdoc.compat.modules import BatchNorm
from oomdoc.compat.tensors import version_of
from oomdoc.jobs.command.loss_graph import LossGraph
from oomdoc.jobs.command.main_model import MainModel
from oomdoc.jobs.command.pooling import Pooling
from oomdoc.jobs.command.training import Training
from oomdoc.jobs.shortening.progress import Progress
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import ModelCall, StepListener

_STEPS = 2  # that are compared. Every route runs as many, and the second shows a schedule's slope
_BACKWARDS = 3  # whose graphs are counted. A graph that grows from step to step has done so by then


class TrainingNotes(StepListener):
    """`ScriptRun` makes one where the options ask for it, adds it to the listeners, and takes its `result`."""

    def __init__(self, progress: Progress, main_model: MainModel) -> None:
        self._progress = progress
        self._main_model = main_model
        self._noted = Training()
        self._steps = 0  # of training or, in a job that has no optimizer, of evaluation
        self._buffer_versions: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._states_at_call: object = None
        self._states_at_step: object = None
        self._counts_at_step = (0, 0, 0, 0)
        self._pooling = Pooling()
        self._pooling.__enter__()  # for good, since the trial's process is thrown away
        for point in patches.CLIP_GRADIENTS:
            point.wrap_on_import(self._clip)

    def result(self) -> Training:
        loops = self._progress.tracker.seen.loops.values()
        evaluation_steps = sum(loop.all_steps for loop in loops if not loop.is_training)
        return dataclasses.replace(
            self._noted,
            evaluation_steps=evaluation_steps,
            pools_batch=self._pooling.was_seen,
            may_pool_outside_torch=self._pooling.may_be_outside_torch,
        )

    def on_call(self, call: ModelCall) -> None:
        self._pooling.rows = next(iter(self._main_model.input_shapes), (0,))[0] if self._steps < _STEPS else 0
        if self._steps >= _STEPS:
            return
        if any(isinstance(layer, BatchNorm) and layer.training for layer in call.model.modules()):
            self._note(has_batch_norm=True)
        version = sum(map(version_of, call.model.buffers()))
        if self._buffer_versions.setdefault(call.model, version) != version:
            self._note(changes_buffers=True)
        if call.wants_gradients and self._main_model.is_it(call.model):
            self._states_at_call = _other_generators()
            self._pooling.set_before_backward(True)

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        if self._states_at_call and self._states_at_call != _other_generators():
            self._note(draws_outside_torch=True)
        self._states_at_call = None
        self._pooling.set_before_backward(False)
        sizes = self._noted.graph_sizes
        if len(sizes) < _BACKWARDS:
            graph = LossGraph(losses)
            self._note(graph_sizes=(*sizes, len(graph)))
            if not sizes:
                self._note(graph=graph.operations(), terms=graph.terms())

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._steps < _STEPS:
            groups, noted = optimizer.param_groups, self._noted
            self._note(rates=(*noted.rates, *(float(group.get("lr") or 0) for group in groups)))
            self._note(decays=(*noted.decays, *(float(group.get("weight_decay") or 0) for group in groups)))

    def on_step(self, loop: Loop) -> None:
        if self._steps >= _STEPS or (self._progress.tracker.optimizers and not loop.is_training):
            return
        self._steps += 1
        states = _other_generators(), torch.get_rng_state().tolist(), torch.cuda.get_rng_state().tolist()
        if self._states_at_step and self._states_at_step != states:
            self._note(draws_at_random=True)
        self._states_at_step = states
        # The first step may be cut short, as by `if step % 4 == 0`, so the last one counts.
        self._note_last_step()

    def _note_last_step(self) -> None:
        progress, model = self._progress, self._main_model
        counts = progress.backwards, progress.tracker.backwards, model.input_rows, model.input_elements
        backwards, run, rows, elements = (now - then for now, then in zip(counts, self._counts_at_step, strict=True))
        self._counts_at_step = counts
        run = max(1, run)  # which is fewer, where some micro-batches were left out
        self._note(backwards_per_step=backwards, rows_per_backward=rows / run, elements_per_backward=elements / run)

    def _clip(self, clip: Callable[..., Any], weights: Any = None, *args: Any, **kwargs: Any) -> Any:
        limit = args[0] if args else kwargs.get("max_norm", kwargs.get("clip_value", 0))
        if self._steps < _STEPS:
            self._note(clipping=(*self._noted.clipping, float(limit)))
        return clip(kwargs.pop("parameters", weights), *args, **kwargs)

    def _note(self, **facts: Any) -> None:
        self._noted = dataclasses.replace(self._noted, **facts)


def _other_generators() -> object:
    """The states of Python's and NumPy's, which checkpointing does not restore."""
    _, keys, position, *_ = numpy.random.get_state()
    return random.getstate(), keys.tobytes(), position

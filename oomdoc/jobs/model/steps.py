"""The kinds of step that a placed model can take."""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.model.generation import generate
from oomdoc.jobs.model.libraries import lightning
from oomdoc.jobs.model.losses import guess_loss, leaves_unused, shape_of, stated_loss
from oomdoc.jobs.model.optimizers import choose_optimizers
from oomdoc.jobs.model.placing import PlacedModel
from oomdoc.jobs.plan import Plan, Size, micro_batch_of
from oomdoc.system.errors import models_fault

_SKIPS_ALLOWED = 2  # optimizer steps that fp16's scaler may skip before one is forced. A judgement: each takes time


class Step(abc.ABC):
    """One step of a model that has been placed on the card, with the optimizers that it needs.

    `step_for` makes one. Planning then calls `try_forward` on copies of the model, and a trial's loop calls `run`.
    """

    wants_gradients = False

    def __init__(self, setup: PlacedModel) -> None:
        self.setup = setup
        self.steps = 0
        self.input_bytes = 0
        # What planning learns:
        self.last_tried = setup.model
        self.last_plan = setup.plan
        self.leaves_parameters_unused = False
        self.guessed_loss = ""
        self.guessed_optimizer = ""
        self._steps_itself = setup.uses_training_step and not getattr(setup.model, "automatic_optimization", True)
        self.optimizers = self._make_optimizers()
        if lightning.is_lightning(setup.model):
            lightning.replace_trainer(setup.model, self.optimizers)

    def run(self, batch: int, size: Size | None, begin_forward: Callable[[bool], None]) -> None:
        """Take one step, from building the batch to the update. `begin_forward` is the step tracker's."""
        setup = self.setup
        parts = setup.micro_batches
        self.steps += 1
        micro_batch = micro_batch_of(batch, parts)
        for part in range(min(parts, 2)):  # every micro-batch after the first is like the second
            data = setup.build_batch(setup.plan, micro_batch, size)
            self.input_bytes = sum(first.numel() * first.element_size() for first in _tensors_of(data)[:1])
            self._label_inputs(data)
            if not part and not self._steps_itself:
                for optimizer in self.optimizers:
                    optimizer.zero_grad()
            begin_forward(self.wants_gradients)
            loss, output = self._forward(setup.call, data)
            if setup.plan.keeps_batch and size != setup.plan.size and shape_of(output)[:1] != (micro_batch,):
                message = f"at this size the model makes {shape_of(output)} of {micro_batch} samples"
                raise models_fault(ValueError(message))
            if loss is not None:
                loss = loss / parts if parts > 1 else loss
                self._backward(loss)
                del output
        if loss is not None:
            self._step_optimizers()

    def try_forward(self, model: nn.Module, plan: Plan, batch: Any) -> Any:
        """A forward pass and its loss on a copy of the model, to see whether it takes this batch."""
        self.setup.plan = plan
        if self.setup.uses_training_step:
            lightning.attach(model, self.optimizers)
        loss, output = self._forward(functools.partial(self.setup.output_of, model), batch)
        self.last_tried, self.last_plan = model, plan
        self.leaves_parameters_unused = self._steps_itself or (loss is not None and leaves_unused(loss, model))
        return output

    @abc.abstractmethod
    def _forward(self, call: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        """The loss if there is one, and the output, which a usual loop keeps until backward has run."""

    def _make_optimizers(self) -> list[Optimizer]:
        return []

    def _backward(self, loss: torch.Tensor) -> None:
        loss.backward()

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.setup.autocast_dtype
        return self.setup.meter.autocast(dtype) if dtype else contextlib.nullcontext()

    def _label_inputs(self, data: Any) -> None:
        if self.setup.recorder:
            self.setup.recorder.label_inputs(data)


class Inference(Step):
    """A forward pass with no gradients, for --inference."""

    def _forward(self, call: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        with self._autocast(), torch.no_grad():
            return None, call(batch)


class Generation(Step):
    """One request to a model that writes text, for --generate."""

    def _forward(self, call: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        options = self.setup.options
        with self._autocast():
            return None, generate(self.setup.model, batch, options.generate or 1, options.static_cache)


class Training(Step):
    """A forward pass, a loss, a backward pass and an update."""

    wants_gradients = True

    def __init__(self, setup: PlacedModel) -> None:
        self._optimizer_steps = 0
        super().__init__(setup)
        # A low first scale, so that no step is lost to finding it.
        self._scaler = torch.amp.GradScaler(init_scale=1.0) if setup.autocast_dtype == torch.float16 else None

    def _make_optimizers(self) -> list[Optimizer]:
        setup = self.setup
        optimizers, self.guessed_optimizer = choose_optimizers(setup.target, setup.model, setup.options.optimizer)
        for optimizer in optimizers:
            for effect in setup.effects:
                effect.on_optimizer(optimizer)
        optimizers[0].register_step_post_hook(self._count_optimizer_step)
        return optimizers

    def _count_optimizer_step(self, *_: Any) -> None:
        self._optimizer_steps += 1

    def _forward(self, call: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        with self._autocast():
            output = call(batch)
            if self._steps_itself:
                return None, output
            if self.setup.uses_training_step:
                return stated_loss(output, "training_step()"), output
            if "compute_loss" in self.setup.target.hooks:
                return stated_loss(output, "compute_loss()"), output
            loss, self.guessed_loss = guess_loss(output, _tensors_of(batch), self._label_inputs)
        return loss, output

    def _backward(self, loss: torch.Tensor) -> None:
        (self._scaler.scale(loss) if self._scaler else loss).backward()

    def _step_optimizers(self) -> None:
        if not self._scaler:
            return super()._step_optimizers()
        for optimizer in self.optimizers:
            self._scaler.step(optimizer)
            if self.steps - self._optimizer_steps > _SKIPS_ALLOWED:
                optimizer.step()  # random data may overflow for ever, and only the memory matters
        self._scaler.update()


def step_for(setup: PlacedModel) -> Step:
    if setup.options.generate:
        return Generation(setup)
    return Inference(setup) if setup.options.inference else Training(setup)


def _tensors_of(batch: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(batch) if isinstance(value, torch.Tensor)]

"""Placing a model on the device, with the points at which fixes change it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from oomdoc.engines.meter import Meter
from oomdoc.jobs.model.inputs.batches import call_model, make_batch, moved
from oomdoc.jobs.model.inputs.graph_batches import as_taken
from oomdoc.jobs.model.libraries import lightning
from oomdoc.jobs.model.libraries.quantizing import quantization_for, quantize
from oomdoc.jobs.model.loading.target import Target
from oomdoc.jobs.model.moving import ids_of, move
from oomdoc.jobs.plan import Plan, Size
from oomdoc.record.options import Options
from oomdoc.watcher.attribution.recorder import Recorder


class PlacingEffect(Protocol):
    """The part of a fix that changes a model, before and after its move to the device, or its optimizer."""

    def before_placing(self, setup: "PlacedModel") -> None: ...
    def after_placing(self, setup: "PlacedModel") -> None: ...
    def on_optimizer(self, optimizer: torch.optim.Optimizer) -> None: ...


class WholeStep(nn.Module):
    """Makes a function of the model into a module, since DDP and FSDP only act when their module is called."""

    def __init__(self, model: nn.Module, function: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._function = function

    def forward(self, batch: Any) -> Any:
        return self._function(self.model, batch)


class PlacedModel:
    """Places a model on the device, and then builds its batches and calls it.

    `make_plan` and `ModelRun.run` each make one. The constructor calls the fixes' `before_placing`, moves the model,
    and calls their `after_placing`. A `Step` then uses `build_batch` and `call` for each batch.

    A flag beats a hook, a hook beats what the file does for itself, and that beats a guess.
    """

    def __init__(
        self,
        target: Target,
        model: nn.Module,
        options: Options,
        plan: Plan,
        meter: Meter,
        recorder: Recorder | None = None,
        effects: Sequence[PlacingEffect] = (),
    ) -> None:
        self.target = target
        self.model = model
        self.options = options
        self.plan = plan
        self.meter = meter
        self.recorder = recorder
        self.effects = effects
        self.uses_batch_hook = "build_batch" in target.hooks and not options.inputs
        self.uses_training_step = (
            lightning.is_lightning(model)
            and "compute_loss" not in target.hooks
            and not (options.inference and lightning.has_forward(model))
        )
        # For effects to set:
        self.dtype: torch.dtype | None = None  # that the weights are cast to
        self.autocast_dtype: torch.dtype | None = None
        self.micro_batches = 1
        self.call: Callable[[Any], Any] = functools.partial(self.output_of, model)
        self._place_model()

    def _place_model(self) -> None:
        self.model.train(not self.options.inference)
        config = getattr(self.model, "config", None)
        for part in (config, getattr(config, "text_config", None)):
            if not self.options.inference and hasattr(part, "use_cache"):
                part.use_cache = False  # type: ignore[union-attr]  # the key-value cache is for generating
        own_dtype = next((weight.dtype for weight in self.model.parameters() if weight.is_floating_point()), None)
        for effect in self.effects:
            effect.before_placing(self)
        self._input_dtype = self.dtype or own_dtype
        if quantization := quantization_for(self.options, self.target.quantization_config):
            quantize(self.model, quantization, self.meter.device, self.dtype)
        self.place(self.model)
        for effect in self.effects:
            effect.after_placing(self)

    def place(self, module: nn.Module) -> None:
        move(module, self.meter.device, self.dtype, staying=ids_of(self.model, self.plan.on_host))

    def whole_step(self) -> WholeStep:
        return WholeStep(self.model, self.output_of)

    def build_batch(self, plan: Plan, batch: int, size: Size | None = None) -> Any:
        size = size or plan.size
        if plan.feed and self.target.feed and size:
            return self.target.feed.batch(self.model, plan, batch, size, self.meter.device)
        if not self.uses_batch_hook:
            made = make_batch(plan, batch, size, self.meter.device)
            return made if self._input_dtype == torch.float32 else moved(made, None, self._input_dtype)
        with self.meter.making_data():
            made = self.target.hooks["build_batch"](batch, size or plan.hook_size)
        return moved(made, self.meter.device, None if self.autocast_dtype else self.dtype)

    def output_of(self, model: nn.Module, batch: Any) -> Any:
        batch = as_taken(batch, self.plan)
        if hook := self.target.hooks.get("compute_loss"):
            return hook(model, batch)
        if self.uses_training_step:
            return lightning.training_step(model, batch)
        return call_model(model, batch, self.plan.passed)

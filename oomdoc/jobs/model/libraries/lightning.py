"""A LightningModule's own training step and optimizers, without a Trainer."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from oomdoc.compat import patches
from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.model.moving import has_weights
from oomdoc.system.errors import UsageError, models_fault


def is_lightning(model: nn.Module) -> bool:
    """Whether it has a training step of its own: LightningModule's only raises."""
    return _overrides(model, "training_step") and hasattr(model, "configure_optimizers")


def _overrides(model: nn.Module, method: str) -> bool:
    function = getattr(type(model), method, None)
    return callable(function) and not function.__module__.startswith(("lightning.", "pytorch_lightning.", "torch.nn."))


def has_forward(model: nn.Module) -> bool:
    return _overrides(model, "forward")


class _Anything:
    """Takes any call and does nothing, as a logger or a scheduler may here."""

    def __getattr__(self, name: str) -> "_Anything":
        if name.startswith("__"):
            raise models_fault(AttributeError(name))
        return self

    def __call__(self, *_: Any, **__: Any) -> "_Anything":
        return self

    __getitem__ = __call__

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class _Trainer(_Anything):
    """A stand-in for the Trainer, which answers as one would in a single-GPU run. The lengths are arbitrary."""

    max_epochs = max_steps = estimated_stepping_batches = num_training_batches = 1000
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    current_epoch = global_step = global_rank = local_rank = 0
    training = is_global_zero = True
    is_last_batch = sanity_checking = validating = testing = barebones = False


def complete(model: Any) -> None:
    """Run the hooks in which a LightningModule may build its layers."""
    if is_lightning(model) and hasattr(model, "_trainer"):
        attach(model)
        if not has_weights(model):
            model.setup("fit")
        getattr(model, "configure_model", lambda: None)()


def attach(model: Any, optimizers: list[torch.optim.Optimizer] | None = None) -> None:
    """Give the model a stand-in for its Trainer."""
    model._trainer = _Trainer()
    model._trainer.optimizers = optimizers or _Anything()


def replace_trainer(model: Any, optimizers: list[torch.optim.Optimizer]) -> None:
    """Replace the methods that need a Trainer. They become plain functions, so the model's copies share them."""
    attach(model, optimizers)
    schedulers = [_Anything()] * getattr(model, "_oomdoc_schedulers", 1)
    model.log = model.log_dict = model.print = model.clip_gradients = lambda *_, **__: None
    model.optimizers = lambda *_, **__: optimizers[0] if len(optimizers) == 1 else optimizers
    model.lr_schedulers = lambda: schedulers if len(schedulers) > 1 else _Anything()
    model.manual_backward = lambda loss, *args, **kwargs: loss.backward(*args, **kwargs)


def training_step(model: Any, batch: Any) -> Any:
    parameters = inspect.signature(model.training_step).parameters
    if "optimizer_idx" in parameters and parameters["optimizer_idx"].default is inspect.Parameter.empty:
        raise UsageError(
            f"{type(model).__name__}.training_step takes optimizer_idx, which Lightning 2 dropped. "
            "Use manual optimization, or define compute_loss()."
        )
    return model.training_step(batch, 0) if len(parameters) > 1 else model.training_step(batch)


def own_optimizers(model: Any) -> list[torch.optim.Optimizer]:
    """The optimizers that `configure_optimizers` makes, even if it then fails on a schedule that needs the data."""
    made: list[torch.optim.Optimizer] = []

    def remembering(original: Any, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        made.append(optimizer)

    try:
        with patches.OPTIMIZER_INIT.wrap(remembering):
            returned = tree_leaves(model.configure_optimizers())
    except Exception:
        if not made:
            raise
        return made
    model._oomdoc_schedulers = sum(hasattr(value, "optimizer") for value in returned)
    return [value for value in returned if isinstance(value, torch.optim.Optimizer)]

"""Which optimizer trains the model, and optimizers by name."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.figures import optimizer_name
from oomdoc.jobs.model.libraries import lightning
from oomdoc.jobs.model.loading.target import Target
from oomdoc.system.errors import UsageError
from oomdoc.watcher.weights import weights_in

DEFAULT_OPTIMIZER = "AdamW"
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
    "adam-fused": ("Adam", {"fused": True}),
    "adamw-fused": ("AdamW", {"fused": True}),
}
_OF_BITSANDBYTES = {"adamw-8bit": "AdamW8bit", "paged-adamw-8bit": "PagedAdamW8bit"}
_NOT_A_PLAIN_STEP = ("Optimizer", "LBFGS")
_LEARNING_RATE = 1e-4  # arbitrary: it has no effect on memory


def choose_optimizers(target: Target, model: nn.Module, flag: str | None) -> tuple[list[torch.optim.Optimizer], str]:
    """Choose by the flag, a hook, the file or a guess, in that order. Also returns the name of a guessed one."""
    trained = [weight for weight in model.parameters() if weight.requires_grad] or list(model.parameters())
    hook = target.hooks.get("build_optimizer")
    if flag and getattr(model, "automatic_optimization", True):
        return [make_optimizer(flag, trained)], ""
    if hook:
        own = _from_hook(hook(model))
    elif lightning.is_lightning(model):
        own = lightning.own_optimizers(model)
    else:
        own = []
    if flag:  # its training step expects as many optimizers as it made
        return [make_optimizer(flag, weights_in(optimizer)) for optimizer in own] or [make_optimizer(flag, trained)], ""
    ids = set(map(id, model.parameters()))
    in_file = [optimizer for optimizer in target.optimizers if ids & set(map(id, weights_in(optimizer)))]
    # LoRA freezes the weights that the file's own optimizers hold.
    trains_any = any(weight.requires_grad for optimizer in in_file for weight in weights_in(optimizer))
    if own:
        return _steppable(own), ""
    if trains_any:
        return _steppable(in_file), ""
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    default = "SGD" if is_sparse else DEFAULT_OPTIMIZER  # AdamW refuses an embedding's sparse gradients
    guess = target.script_optimizer(model) if target.script_optimizer else make_optimizer(default, trained)
    return [guess], optimizer_name(guess)


def _from_hook(returned: Any) -> list[torch.optim.Optimizer]:
    if found := [value for value in tree_leaves(returned) if isinstance(value, torch.optim.Optimizer)]:
        return found
    raise UsageError(f"build_optimizer() returned a {type(returned).__name__}. Return a torch.optim.Optimizer.")


def _steppable(optimizers: list[torch.optim.Optimizer]) -> list[torch.optim.Optimizer]:
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise UsageError("LBFGS runs the model inside its step. Measure it with `oomdoc run`, or give --optimizer.")
    return optimizers


def make_optimizer(name: str, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
    if name.lower() in _OF_BITSANDBYTES:
        import bitsandbytes

        return getattr(bitsandbytes.optim, _OF_BITSANDBYTES[name.lower()])(parameters, lr=_LEARNING_RATE)
    classes = {
        key.lower(): value
        for key, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, torch.optim.Optimizer) and key not in _NOT_A_PLAIN_STEP
    }
    class_name, settings = _VARIANTS.get(name.lower(), (name, {}))
    if class_name.lower() not in classes:
        known = ", ".join(sorted([*classes, *_VARIANTS, *_OF_BITSANDBYTES]))
        raise UsageError(f"--optimizer {name} is not known. Choose from {known}, or define build_optimizer().")
    return classes[class_name.lower()](parameters, lr=_LEARNING_RATE, **settings)  # type: ignore[call-arg]

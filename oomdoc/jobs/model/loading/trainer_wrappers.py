"""Modules whose `train()` starts a whole job, as a library's wrapper or a hand-written solver does."""

import inspect
import re
import types

from torch import nn

from oomdoc.jobs.model.inputs.layouts import named_parameters
from oomdoc.jobs.model.moving import has_weights

_MODE = re.compile(r"(\w*mode|(is_?)?train(ing)?|flag)$")


def without_trainer_wrapper(model: nn.Module, notes: list[str]) -> nn.Module:
    """The network to probe, on which `train(mode)` is safe to call."""
    name = type(model).__name__
    if _starts_a_job(model):
        inner = _only_network_of(model)
        probed = f"the {type(inner).__name__} in it" if inner else "its forward()"
        note = f"{name}.train() starts a job of its own, so {probed} was probed instead."
        if note not in notes:
            notes.append(note)
        if inner and not any(weight.requires_grad for weight in inner.parameters()):
            for weight in inner.parameters():  # loaded for predicting: the job would unfreeze it
                weight.requires_grad_(weight.is_floating_point())
        model = inner or model
    for module in filter(_starts_a_job, model.modules()):
        vars(module)["train"] = types.MethodType(nn.Module.train, module)
    return model


def _starts_a_job(module: nn.Module) -> bool:
    """Whether its `train` does more than set the mode. An override that keeps BatchNorm frozen, say, does not."""
    train = type(module).train
    if train is nn.Module.train:
        return False
    parameters = named_parameters(train)[1:]
    if not parameters:  # it passes everything on, or cannot take a mode at all
        return not any(
            parameter.kind is parameter.VAR_POSITIONAL for parameter in inspect.signature(train).parameters.values()
        )
    first, *others = parameters
    is_mode = _MODE.match(first.name) or isinstance(first.default, bool) or first.annotation in (bool, "bool")
    return not is_mode or any(parameter.default is parameter.empty for parameter in others)


def _only_network_of(wrapper: nn.Module) -> nn.Module | None:
    """The one child that holds the wrapper's weights, if the wrapper has no `forward` of its own."""
    if type(wrapper).forward is not nn.Module.forward:
        return None
    networks = [child for child in wrapper.children() if has_weights(child)]
    return networks[0] if len(networks) == 1 else None

"""Modules whose `train()` starts a whole job, as a library's front object or a hand-written solver does."""

import inspect
import re
import types

from torch import nn

from oomdoc.jobs.model.inputs.layouts import named_parameters

_MODE = re.compile(r"(\w*mode|(is_?)?train(ing)?|flag)$")


def without_trainer_wrapper(model: nn.Module, notes: list[str]) -> nn.Module:
    """The network to probe, on which `train(mode)` is safe to call."""
    name = type(model).__name__
    if _starts_a_job(model):
        inner = _only_network_of(model)
        probed = f"the {type(inner).__name__} in it" if inner else "its forward()"
        note = f"{name}.train() starts a job of its own, so {probed} was probed instead."
        notes += [note] if note not in notes else []
        if inner and not any(each.requires_grad for each in inner.parameters()):
            for weight in inner.parameters():  # loaded for predicting: the job would unfreeze it
                weight.requires_grad_(weight.is_floating_point())
        model = inner or model
    for module in filter(_starts_a_job, model.modules()):
        vars(module)["train"] = types.MethodType(nn.Module.train, module)
    return model


def _starts_a_job(module: nn.Module) -> bool:
    """An override that takes the mode, to keep BatchNorm frozen for instance, is the usual kind."""
    train = type(module).train
    if train is nn.Module.train:
        return False
    parameters = named_parameters(train)[1:]
    if not parameters:  # it passes everything on, or cannot take a mode at all
        return not any(each.kind is each.VAR_POSITIONAL for each in inspect.signature(train).parameters.values())
    first, *others = parameters
    is_mode = _MODE.match(first.name) or isinstance(first.default, bool) or first.annotation in (bool, "bool")
    return not is_mode or any(each.default is each.empty for each in others)


def _only_network_of(front: nn.Module) -> nn.Module | None:
    """Where the front has no `forward`, the part that holds its weights."""
    if type(front).forward is not nn.Module.forward:
        return None
    networks = [each for each in front.children() if next(each.parameters(), None) is not None]
    return networks[0] if len(networks) == 1 else None

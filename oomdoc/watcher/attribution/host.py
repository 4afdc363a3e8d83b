"""Weights and optimizer state that a job keeps off the card: offloaded, or in memory that the driver pages."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from oomdoc.compat.tensors import tree_leaves
from oomdoc.watcher.weights import own_part, weights_in


def host_bytes(modules: Sequence[nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> int:
    tensors: list[torch.Tensor] = []
    for module in modules:
        is_offloaded = hasattr(module, "_hf_hook")  # accelerate leaves a meta tensor where the weight was
        tensors += [each for each in module.parameters(recurse=False) if is_offloaded or each.device.type != "meta"]
    for optimizer in optimizers:
        tensors += weights_in(optimizer)
        state = tree_leaves([*optimizer.state, *optimizer.state.values()])
        tensors += [each for each in state if isinstance(each, torch.Tensor) and each.dim()]  # not the count of steps
    parts = map(own_part, {id(each): each for each in tensors if not nn.parameter.is_lazy(each)}.values())
    return sum(each.numel() * each.element_size() for each in parts if each.device.type != "cuda")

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
        weights = module.parameters(recurse=False)
        tensors += [weight for weight in weights if is_offloaded or weight.device.type != "meta"]
    for optimizer in optimizers:
        tensors += weights_in(optimizer)
        state = tree_leaves([*optimizer.state, *optimizer.state.values()])
        tensors += [leaf for leaf in state if isinstance(leaf, torch.Tensor) and leaf.dim()]  # not the count of steps
    distinct = {id(tensor): tensor for tensor in tensors if not nn.parameter.is_lazy(tensor)}
    parts = map(own_part, distinct.values())
    return sum(part.numel() * part.element_size() for part in parts if part.device.type != "cuda")

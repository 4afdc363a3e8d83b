"""Weights as a model's author counts them, however they are packed or sharded."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_QUANTIZATION_PARTS = ("quant_state", "state", "state2", "absmax", "code", "offset", "SCB")  # bitsandbytes' names
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def true_elements(weight: torch.Tensor) -> int:
    """A DTensor's own `numel` is already that of the whole."""
    if nn.parameter.is_lazy(weight):
        return 0
    if shape := getattr(getattr(weight, "quant_state", None), "shape", None):  # bitsandbytes packs two to a byte
        return math.prod(shape)
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves an empty tensor in its place


def count_parameters(weights: Iterable[torch.Tensor]) -> int:
    """A weight that is shared counts once."""
    return sum(map(true_elements, {id(each): each for each in weights}.values()))


def weights_in(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def optimized_weights(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, torch.Tensor]:
    """By their ids."""
    return {id(each): each for optimizer in optimizers for each in weights_in(optimizer)}


def precision_of(model: nn.Module) -> str:
    """That of its largest weight, as --precision names it."""
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each) and each.is_floating_point()]
    return _PRECISIONS.get(max(weights, key=torch.numel, default=torch.empty(0)).dtype, "fp32")


def scales_of(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that a quantised layer keeps to unpack its weight, each with that weight."""
    for weight in module.parameters(recurse=False):
        if type(weight).__module__.startswith("bitsandbytes"):
            yield from ((each, weight) for owner in (module, weight) for each in _parts_of(owner))


def _parts_of(owner: object) -> Iterator[torch.Tensor]:
    for name in _QUANTIZATION_PARTS:
        if isinstance(part := getattr(owner, name, None), torch.Tensor):
            yield part
        elif part is not None:
            yield from _parts_of(part)


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of one that DeepSpeed or FSDP has sharded."""
    shard = getattr(tensor, "ds_tensor", None)
    return shard if shard is not None else tensor.to_local() if hasattr(tensor, "to_local") else tensor

"""Weights as a model's author counts them, however they are packed or sharded."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_QUANTIZATION_PARTS = ("quant_state", "state", "state2", "absmax", "code", "offset", "SCB")  # bitsandbytes' names
_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def true_elements(weight: torch.Tensor) -> int:
    """Count a weight's elements as they were before packing or sharding. A DTensor's `numel` already does."""
    if nn.parameter.is_lazy(weight):
        return 0
    quantization = getattr(weight, "quant_state", None)
    if shape := getattr(quantization, "shape", None):  # bitsandbytes packs two to a byte
        return math.prod(shape)
    return getattr(weight, "ds_numel", weight.numel())  # ZeRO-3 leaves an empty tensor in its place


def count_parameters(weights: Iterable[torch.Tensor]) -> int:
    """Count the elements of these weights. One that is shared counts once."""
    return sum(map(true_elements, {id(weight): weight for weight in weights}.values()))


def weights_in(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def optimized_weights(optimizers: Iterable[torch.optim.Optimizer]) -> dict[int, torch.Tensor]:
    """The weights that these optimizers train, by their ids."""
    return {id(weight): weight for optimizer in optimizers for weight in weights_in(optimizer)}


def precision_of(model: nn.Module) -> str:
    """The precision of a model's largest weight, as --precision names it."""
    weights = [
        weight for weight in model.parameters() if not nn.parameter.is_lazy(weight) and weight.is_floating_point()
    ]
    largest = max(weights, key=torch.numel, default=torch.empty(0))
    return _PRECISIONS.get(largest.dtype, "fp32")


def scales_of(module: nn.Module) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tensors that a quantised layer keeps to unpack its weight, each with that weight."""
    for weight in module.parameters(recurse=False):
        if type(weight).__module__.startswith("bitsandbytes"):
            yield from ((scale, weight) for owner in (module, weight) for scale in _parts_of(owner))


def _parts_of(owner: object) -> Iterator[torch.Tensor]:
    for name in _QUANTIZATION_PARTS:
        part = getattr(owner, name, None)
        if isinstance(part, torch.Tensor):
            yield part
        elif part is not None:
            yield from _parts_of(part)


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor that DeepSpeed or FSDP has sharded. Any other tensor is returned whole."""
    shard = getattr(tensor, "ds_tensor", None)
    if shard is not None:
        return shard
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor

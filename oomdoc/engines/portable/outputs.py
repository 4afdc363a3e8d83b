"""The outputs of the CUDA kernels whose meta kernels are missing, or lay them out differently."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomdoc.compat.dispatch import OpOverload
from oomdoc.compat.tensors import suggest_memory_format
from oomdoc.engines.portable import shapes
from oomdoc.system.errors import models_fault


def convolution_layout(image: Tensor, weight: Tensor) -> torch.memory_format:
    """Channels last if either tensor is, and otherwise contiguous."""
    layout = suggest_memory_format(image)
    return layout if layout != torch.contiguous_format else suggest_memory_format(weight)


def _in_layout(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if tensor.dim() < 4 or tensor.is_contiguous(memory_format=layout):
        return tensor
    return torch.empty_like(tensor, memory_format=layout)


def _convolution(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
    image, weight = args[:2]
    is_transposed = args[6]
    groups = args[8]
    channels = len(weight) if is_transposed else weight.shape[1] * groups
    if image.dim() != weight.dim() or image.shape[1] != channels:  # a meta kernel lets some of these pass
        raise models_fault(
            RuntimeError(
                f"Given groups={groups}, weight of size {list(weight.shape)}, expected input{list(image.shape)} "
                f"to have {channels} channels"
            )
        )
    return _in_layout(shapes.infer(operation, args, kwargs), convolution_layout(image, weight))


def _convolution_backward(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor | None, ...]:
    layout = convolution_layout(*args[1:3])
    gradients = shapes.infer(operation, args, kwargs)
    return tuple(
        _in_layout(gradient, layout) if is_wanted else None
        for gradient, is_wanted in zip(gradients, args[-1], strict=True)
    )


def _heads_inside(like: Tensor, width: int) -> Tensor:
    """A tensor of shape (batch, heads, length, width), laid out in memory as (batch, length, heads, width)."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


def _seeds() -> list[Tensor]:
    return [torch.empty((), dtype=torch.int64, device="cpu") for _ in range(2)]


def _efficient_attention(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    query, _, value, _, trains = args[:5]
    batch, heads, length, _ = query.shape
    padded_length = length + -length % 32  # as the CUDA kernel pads it
    log_sums = query.new_empty(batch, heads, padded_length if trains else 0, dtype=torch.float32)
    return _heads_inside(query, value.shape[-1]), log_sums, *_seeds()


def _efficient_attention_backward(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    bias = args[4]
    wants_bias = args[10][3]
    bias_gradient = None
    if bias is not None and wants_bias:
        length = bias.shape[-1]
        padded_length = length + -length % 16  # as the CUDA kernel pads it
        bias_gradient = bias.new_empty(*bias.shape[:-1], padded_length)[..., :length]
    return *(_heads_inside(part, part.shape[-1]) for part in args[1:4]), bias_gradient


def _flash_attention(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    query, key = args[:2]
    output = _like_for_flash(query)
    log_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
    return output, log_sums, None, None, query.shape[2], key.shape[2], *_seeds(), query.new_empty(0)


def _like_for_flash(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor.transpose(1, 2)).transpose(1, 2)


def _ctc_loss(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    scores = args[0]
    longest_target = max(args[3])
    steps, batch, _ = scores.shape
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * longest_target + 1)


def _grouped_product(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The output of a grouped matrix product. Its meta kernel refuses float32, which CUDA takes."""
    left, right = args[:2]
    groups = (len(args[2]),) if left.dim() == 2 else (len(left),)
    shape = (*(groups if left.dim() == right.dim() else ()), left.shape[-2], right.shape[-1])
    return left.new_empty(shape, dtype=args[4] if len(args) > 4 else None)


MAKERS: dict[str, Callable[[OpOverload, Any, dict[str, Any]], Any]] = {
    "_grouped_mm": _grouped_product,
    "_ctc_loss": _ctc_loss,
    "_ctc_loss_backward": lambda _, args, __: args[1].new_empty(args[1].shape),
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "_scaled_dot_product_efficient_attention": _efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": _efficient_attention_backward,
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_flash_attention_backward": lambda _, args, __: tuple(map(_like_for_flash, args[1:4])),
}

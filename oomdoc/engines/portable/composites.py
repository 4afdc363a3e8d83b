"""Above autograd: the operations that choose other kernels on CUDA than on meta tensors, and so keep other tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomdoc.compat.dispatch import (
    HAS_FUSED_RMS_NORM,
    OpOverload,
    efficient_attention,
    flash_attention,
    log_softmax_kernel,
    run_composite,
    set_kernel,
    softmax_kernel,
    without_overrides,
)
from oomdoc.compat.intercept import Kernel, aten
from oomdoc.engines.portable import memory, recurrent

_HALVES = (torch.float16, torch.bfloat16)
# torch's own conditions for its attention kernels.
_FLASH_MAX_WIDTH = 256  # of a head
_ALIGNMENT_ELEMENTS = 8  # flash attention pads a head to this multiple, and the other kernel a mask's rows

_libraries: list[torch.library.Library] = []


def install() -> None:
    library = torch.library.Library("aten", "FRAGMENT")
    for operation in _choices():
        set_kernel(library, operation, "AutogradMeta", _kernel(operation), takes_keys=False)
    _libraries.append(library)


def _kernel(operation: OpOverload) -> Kernel:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_overrides():
            return decompose(operation, args, kwargs)

    return kernel


def decompose(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a composite operation as CUDA would, or else by the kernel that all devices share.

    Each function of `_choices` returns None where CUDA has no path of its own.
    """
    choose = _choices().get(operation)
    result = choose(*args, **kwargs) if choose else None
    if result is None:
        return run_composite(operation, *args, **kwargs)
    return result


def _dropout(tensor: Tensor, probability: float, train: bool) -> Tensor | None:
    """Use the fused kernel, which keeps a mask of one byte an element."""
    return torch.native_dropout(tensor, probability, True)[0] if train and 0 < probability < 1 else None


def _linear(tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """Add the bias in place, where it cannot be fused."""
    is_fused = tensor.dim() == 2 or tensor.is_contiguous()
    return None if is_fused or bias is None else torch.matmul(tensor, weight.t()).add_(bias)


def _softmax(kernel: Kernel, tensor: Tensor, dimension: int, dtype: torch.dtype | None = None) -> Tensor | None:
    """Go from float16 to float32 with no copy in between."""
    return kernel(tensor, dimension, True) if (tensor.dtype, dtype) == (torch.float16, torch.float32) else None


def _ctc_loss(scores: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, *settings: Any) -> Tensor:
    """Pass the lengths as lists, since only CUDA's path takes them from either device."""
    lists = (tensor.cpu().reshape(-1).tolist() for tensor in (lengths, target_lengths))
    return torch.ops.aten.ctc_loss.IntList(scores, targets, *lists, *settings)


class _FusedRmsNorm(torch.autograd.Function):
    """Allocates and saves what CUDA's fused kernel does: the input, the weight and a float32 for each row."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: Tensor | None, rank: int) -> Tensor:
        output = tensor.new_empty(tensor.shape)
        context.save_for_backward(tensor, weight, tensor.new_empty(tensor.shape[:-rank], dtype=torch.float32))
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tensor, weight, _ = context.saved_tensors
        return tensor.new_empty(tensor.shape), None if weight is None else torch.empty_like(weight), None


def _rms_norm(tensor: Tensor, shape: list[int], weight: Tensor | None = None, *_: Any) -> Tensor | None:
    is_fused = HAS_FUSED_RMS_NORM and (weight is None or weight.dtype == tensor.dtype)
    fits = list(tensor.shape[-len(shape) :]) == list(shape)
    return _FusedRmsNorm.apply(tensor, weight, len(shape)) if is_fused and fits else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Flash or memory-efficient attention where CUDA would take it. Neither keeps the quadratic scores."""
    parts = (query, key, value)
    capability = memory.current().card.compute_capability
    if not all(part.dim() == 4 and part.stride(-1) == 1 and part.dtype == query.dtype for part in parts):
        return None
    if not query.shape[0] == key.shape[0] == value.shape[0] or key.shape[1:3] != value.shape[1:3]:
        return None
    width = query.shape[-1]
    is_half = query.dtype in _HALVES
    same_heads = query.shape[1] == key.shape[1]
    if key.shape[-1] != width or not all(part.numel() for part in parts):
        return None
    if (
        torch.backends.cuda.flash_sdp_enabled()
        and capability >= 80
        and is_half
        and mask is None
        and width == value.shape[-1] <= _FLASH_MAX_WIDTH
        and (same_heads or enable_gqa)
        and (not is_causal or query.shape[2] == key.shape[2])
    ):
        padding = -width % _ALIGNMENT_ELEMENTS
        padded = [torch.nn.functional.pad(part, (0, padding)) if padding else part for part in parts]
        output = flash_attention(*padded, dropout, is_causal, scale=scale)[0]
        return output[..., :width] if padding else output
    alignment = _efficient_alignment(is_half, capability)
    if (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and capability >= (80 if query.dtype == torch.bfloat16 else 50)
        and (is_half or query.dtype == torch.float32)
        and same_heads
        and width % alignment == value.shape[-1] % alignment == 0
        and (mask is None or mask.stride(-1) == 1)
    ):
        bias = None if mask is None else _attention_bias(mask, query, key)
        trains = torch.is_grad_enabled() and any(part.requires_grad for part in parts)
        return efficient_attention(*parts, bias, trains, dropout, is_causal, scale=scale)[0]
    return None


def _efficient_alignment(is_half: bool, capability: int) -> int:
    """What a head's width must be a multiple of, for memory-efficient attention."""
    if is_half and capability >= 70:
        return 8
    return 4 if capability >= 80 else 1


def _attention_bias(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask as the memory-efficient kernel takes it: in floats, with aligned rows, for every head."""
    if mask.dtype == torch.bool:
        mask = mask.new_empty(mask.shape, dtype=query.dtype)
    if any(stride % _ALIGNMENT_ELEMENTS for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        padding = _ALIGNMENT_ELEMENTS - length % _ALIGNMENT_ELEMENTS
        mask = torch.nn.functional.pad(mask, (0, padding))[..., :length]
    return mask.expand(*query.shape[:3], key.shape[2])


@functools.cache
def _choices() -> dict[OpOverload, Callable[..., Any]]:
    choices: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "linear": _linear,
        "ctc_loss.Tensor": _ctc_loss,
        "softmax.int": functools.partial(_softmax, softmax_kernel),
        "log_softmax.int": functools.partial(_softmax, log_softmax_kernel),
        "rms_norm": _rms_norm,
        "scaled_dot_product_attention": _attention,
        **recurrent.KERNELS,
    }
    return {aten(name): choose for name, choose in choices.items()}

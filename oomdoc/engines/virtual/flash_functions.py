"""The functions of the flash-attn package, on the copy of its kernels that torch contains.

They keep that package's names and parameters. Windows, biases and caps change only values, and so are not passed on.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from oomdoc.compat.dispatch import flash_attention_forward
from oomdoc.system.errors import models_fault

# flash-attn 2's own limits.
_AMPERE = 8
_HEAD_MULTIPLE = 8

was_called = False


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: Any,
    return_attn_probs: bool = False,
    **__: Any,
) -> Any:
    """Attend over tensors of batch × length × heads × head size."""
    return _attend(q, k, v, (None, None, q.shape[1], k.shape[1]), dropout_p, causal, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    *_: Any,
    return_attn_probs: bool = False,
    **__: Any,
) -> Any:
    """Attend over sequences that lie end to end, in tensors of tokens × heads × head size."""
    lengths = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
    return _attend(q, k, v, lengths, dropout_p, causal, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_with_kvcache(q: Tensor, *_: Any, return_softmax_lse: bool = False, **__: Any) -> Any:
    """Attend to a cache. That is updated in place, so only the results take memory."""
    _start_call(q)
    batch, length, heads, _size = q.shape
    output = torch.empty_like(q)
    row_sums = q.new_empty((batch, heads, length), dtype=torch.float32)
    return (output, row_sums) if return_softmax_lse else output


def _attend(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[Any, ...], dropout: float, is_causal: bool, wants_sums: bool
) -> Any:
    _start_call(q)
    head_size = q.shape[-1]
    padding = -head_size % _HEAD_MULTIPLE
    inputs = [F.pad(tensor, (0, padding)) if padding else tensor for tensor in (q, k, v)]
    inputs = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in inputs]
    wants_scores = wants_sums and dropout > 0
    output, row_sums, *_, scores = flash_attention_forward(*inputs, *lengths, dropout, is_causal, wants_scores)
    output = output[..., :head_size] if padding else output
    return (output, row_sums, scores) if wants_sums else output


def _start_call(q: Tensor) -> None:
    """Note the call for the report, and refuse what flash-attn would, in its words."""
    global was_called
    was_called = True
    if not q.is_cuda:
        raise models_fault(RuntimeError("q must be on CUDA"))
    if torch.cuda.get_device_capability(q.device)[0] < _AMPERE:
        raise models_fault(RuntimeError("FlashAttention only supports Ampere GPUs or newer."))
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise models_fault(RuntimeError("FlashAttention only support fp16 and bf16 data type"))


# flash_attn.bert_padding


def index_first_axis(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices)


def index_put_first_axis(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_put_((indices,), rows)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Drop a batch's padding. Returns the tokens, their places, each sequence's start, the longest, and each length."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    places = kept.flatten().nonzero().flatten()
    lengths = kept.sum(-1, dtype=torch.int32)
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), places)
    return tokens, places, starts, int(lengths.max()), attention_mask.sum(-1, dtype=torch.int32)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))

"""Findings that one breakdown shows, for a model and for a script alike."""

from oomdoc.record.schema import Finding
from oomdoc.system.units import MIB, counted, format_bytes, format_shape
from oomdoc.watcher.evidence import Breakdown

_ATTENTION_SHARE, _CHECKPOINTING_SHARE = 0.3, 0.25
_MIN_ATTENTION_BYTES, _MIN_CHECKPOINTING_BYTES = 512 * MIB, 16 * MIB

_FUSED = "F.scaled_dot_product_attention"
_OBSTACLES = {  # why attention was not fused, and the cure
    "disabled": ("the memory-efficient kernel is switched off", "Remove the sdpa_kernel() or enable_*_sdp() setting."),
    "dimensions": ("its inputs have {} dimensions, not 4", "Shape them as batch × heads × length × head size."),
    "dtype": ("no fused kernel takes {} on this card", "Use float16 or float32 for attention."),
    "strides": ("the last dimension of an input or the mask is not contiguous", "Call .contiguous() on it."),
    "batches": ("queries and keys have batches of {}", "expand() them to the same batch."),
    "head_size": ("the head size, {}, is no multiple of 8", "Make the head size a multiple of 8, or pad it to one."),
    "grouped_heads": (
        "only the flash kernel takes grouped heads, and it needs half precision and no mask",
        "In place of enable_gqa, repeat the keys and values for each head, with repeat_interleave().",
    ),
    "need_weights": (
        "nn.MultiheadAttention was asked for its weights, as it is by default",
        "Call it with need_weights=False.",
    ),
    "fast_path": (
        "in evaluation, nn.MultiheadAttention and nn.TransformerEncoderLayer take a path of their own",
        "Call torch.backends.mha.set_fastpath_enabled(False), and pass need_weights=False.",
    ),
    "eager": (
        "the model runs its eager attention",
        'Load it with attn_implementation="sdpa", and do not ask for output_attentions.',
    ),
    "by_hand": ("it is written out as a product and a softmax", f"Use {_FUSED}, which never makes that matrix."),
}


def needed_bytes(parts: Breakdown) -> int:
    """Its tensors, with the one that could not be made."""
    return parts.peak.allocated_bytes + (parts.request.bytes if parts.request else 0)


def large_loss(parts: Breakdown, language_cure: str) -> Finding | None:
    """For a job that does not fit. Many that do fit have a loss larger than their model, and come to no harm."""
    loss = parts.loss
    if not loss or loss.bytes <= needed_bytes(parts) / 2:
        return None
    subject = "The logits and their loss need" if loss.vocabulary else "The loss needs"
    largest = f", the largest {format_shape(loss.shape)}" if loss.shape else ""
    where = f", in {loss.function}" if loss.function else ""
    return Finding(
        "large_loss",
        f"{subject} {format_bytes(loss.bytes)}: more than the model and all else, at "
        f"{format_bytes(needed_bytes(parts) - loss.bytes)}.",
        *loss.place,
        evidence=f"{counted(loss.tensors, 'tensor')}{largest}{where}."
        + (f" Each position has {loss.vocabulary:,} scores." if loss.vocabulary else ""),
        cure=language_cure
        if loss.vocabulary
        else "Compute the loss in chunks or on a smaller output, or run it under torch.utils.checkpoint.",
        bytes=loss.bytes,
    )


def attention_fallback(parts: Breakdown, is_short: bool) -> Finding | None:
    use = parts.attention
    if not use or use.bytes < _ATTENTION_SHARE * needed_bytes(parts):
        return None
    is_chosen = any(name in ("by_hand", "eager") for name, _ in use.obstacles)
    if not is_short and (is_chosen or use.bytes < _MIN_ATTENTION_BYTES):
        return None
    reasons = " and ".join(_OBSTACLES[name][0].format(value) for name, value in use.obstacles)
    return Finding(
        "attention_fallback",
        f"Attention makes whole {format_shape(use.lengths)} matrices of scores, {format_bytes(use.bytes)} of them, "
        f"because {reasons or 'no fused kernel took its inputs'}.",
        *use.place,
        evidence="They grow with the square of the length. A fused kernel needs none.",
        cure=" ".join(_OBSTACLES[name][1] for name, _ in use.obstacles)
        or "Run it under torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), which says what it refuses.",
        bytes=use.bytes,
        caution=not is_short,
    )


def checkpointing_off(parts: Breakdown) -> Finding | None:
    idle = parts.idle_checkpointing
    if not idle or idle.bytes < max(_MIN_CHECKPOINTING_BYTES, _CHECKPOINTING_SHARE * parts.peak.allocated_bytes):
        return None
    return Finding(
        "checkpointing_off",
        f"Checkpointing is switched on in {idle.module}, but not in effect: it keeps {format_bytes(idle.bytes)} "
        "of activations.",
        *idle.place,
        evidence="It ran in eval mode, where checkpointing is skipped. from_pretrained() returns a model in that mode."
        if idle.in_eval_mode
        else "The switch is set, and no layer ran under a checkpoint.",
        cure="Call train() on it, even if it is frozen. To keep dropout off, call eval() on those layers alone."
        if idle.in_eval_mode
        else "Use the model's own method, such as gradient_checkpointing_enable(), or torch.utils.checkpoint.",
        bytes=idle.bytes,
    )

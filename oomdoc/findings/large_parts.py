"""One part of a job that is too large: its loss, a layer, or a tensor that kernels cannot index."""

import math

from oomdoc.findings.requests import has_accidental_broadcast
from oomdoc.findings.wording import joined
from oomdoc.record.schema import Finding
from oomdoc.system.units import counted, format_bytes, format_shape
from oomdoc.watcher.case import Case

MAX_INDEX = 2**31 - 1  # of a kernel that counts in 32 bits
_LARGE_SHARE = 0.3  # of all tensors, for one layer. A judgement: with less, shrinking it alone would seldom do


def large_loss(case: Case) -> Finding | None:
    """Report a loss that outweighs all else, in a job that does not fit.

    Many that do fit have a loss larger than their model, and come to no harm.
    """
    loss = case.parts.loss
    if not case.is_short or not loss or loss.bytes <= case.needed_bytes / 2 or has_accidental_broadcast(case):
        return None
    subject = "The logits and their loss need" if loss.vocabulary else "The loss needs"
    largest = f", the largest {format_shape(loss.shape)}" if loss.shape else ""
    where = f", in {loss.function}" if loss.function else ""
    evidence = f"{counted(loss.tensors, 'tensor')}{largest}{where}."
    cure = "Compute the loss in chunks or on a smaller output, or run it under torch.utils.checkpoint."
    if loss.vocabulary:
        evidence += f" Each position has {loss.vocabulary:,} scores."
        cure = _logits_cure(case)
    return Finding(
        "large_loss",
        f"{subject} {format_bytes(loss.bytes)}: more than the model and all else, at "
        f"{format_bytes(case.needed_bytes - loss.bytes)}.",
        *loss.place,
        evidence=evidence,
        cure=cure,
        bytes=loss.bytes,
    )


def _logits_cure(case: Case) -> str:
    if case.trials and case.trials.is_inference:
        return "Ask only for the logits that you need, as with logits_to_keep=1, or score a few positions at a time."
    if case.trials and case.trials.is_model:
        return "Use --chunked-loss, which makes the logits of a few positions at a time."
    return joined(
        "Make the logits and their loss a few positions at a time, each chunk under torch.utils.checkpoint.",
        None if case.trials else "`oomdoc probe --chunked-loss` measures that.",
    )


def large_layer(case: Case) -> Finding | None:
    """The layer to blame where not even the smallest batch fits."""
    parts = case.trials.smallest_parts if case.trials else None
    if not case.trials or not parts or not parts.modules:
        return None
    layer = parts.modules[0]
    share = layer.bytes / parts.peak.allocated_bytes
    if share < _LARGE_SHARE:
        return None
    tensor = next((candidate for candidate in parts.tensors if candidate.module == layer.name), None)
    is_weights = tensor is not None and tensor.category in ("parameters", "gradients", "optimizer")
    shape = f" ({format_shape(layer.shape)})" if layer.shape else ""
    if is_weights:
        evidence = f"Its weights{shape} also need gradients and optimizer state, at any batch."
        cure = "Give it fewer inputs: pool before flattening, or make it narrower."
    else:
        evidence = f"Its result{shape} grows with the batch and the size."
        cure = "Use a smaller batch or size, crop the input into patches, or downsample before this layer."
    return Finding(
        "large_layer",
        f"{layer.name} alone takes {format_bytes(layer.bytes)} at batch {case.trials.smallest_batch}, "
        f"{share:.0%} of all tensors.",
        layer.file,
        layer.line,
        evidence=evidence,
        cure=cure,
        bytes=layer.bytes,
    )


def index_limit(case: Case) -> Finding | None:
    tensor = case.parts.most_elements
    elements = math.prod(tensor.shape) if tensor and tensor.shape else 0
    cure = "Use a smaller batch or size, or accumulate micro-batches. A larger card does not lift this limit."
    failure = case.failure
    if failure and not case.ran_out:
        return Finding(
            "index_limit",
            "A CUDA kernel was given more elements than it can index.",
            failure.file,
            failure.line,
            evidence=failure.message,
            cure=cure,
        )
    if not tensor or not tensor.shape or elements <= MAX_INDEX:
        return None
    return Finding(
        "index_limit",
        f"{tensor.module or tensor.operation or 'One operation'} makes a tensor of {elements:,} elements "
        f"({format_shape(tensor.shape)}), past the {MAX_INDEX:,} that many kernels can index.",
        tensor.file,
        tensor.line,
        evidence="PyTorch splits many large operations, but not all.",
        cure=cure,
        bytes=tensor.bytes,
        caution=True,
    )

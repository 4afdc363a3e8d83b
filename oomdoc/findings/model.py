"""Findings about a model at a given batch and size."""

import math
from collections.abc import Sequence

from oomdoc.record.schema import Device, Finding, LineUse, Peak
from oomdoc.system.units import format_bytes, format_shape
from oomdoc.trials.outcome import INDEX, Outcome
from oomdoc.watcher.evidence import Breakdown

MAX_INDEX = 2**31 - 1
_LARGE_SHARE = 0.3
_NOTABLE_OTHERS_SHARE = 0.05


def large_layer(parts: Breakdown, batch: int) -> Finding | None:
    """The layer to blame where not even the smallest batch fits."""
    if not parts.modules:
        return None
    layer = parts.modules[0]
    share = layer.bytes / parts.peak.allocated_bytes
    if share < _LARGE_SHARE:
        return None
    tensor = next((each for each in parts.tensors if each.module == layer.name), None)
    is_weights = tensor is not None and tensor.category in ("parameters", "gradients", "optimizer")
    shape = f" ({format_shape(layer.shape)})" if layer.shape else ""
    return Finding(
        "large_layer",
        f"{layer.name} alone takes {format_bytes(layer.bytes)} at batch {batch}, {share:.0%} of all tensors.",
        layer.file,
        layer.line,
        evidence=f"Its weights{shape} also need gradients and optimizer state, at any batch."
        if is_weights
        else f"Its result{shape} grows with the batch and the size.",
        cure="Give it fewer inputs: pool before flattening, or make it narrower."
        if is_weights
        else "Use a smaller batch or size, crop the input into patches, or downsample before this layer.",
        bytes=layer.bytes,
    )


def leak(growing_lines: Sequence[LineUse], fits: bool) -> Finding | None:
    """Where even the first steps do not fit, it is not the cause."""
    if not growing_lines:
        return None
    step_bytes = sum(use.bytes for use in growing_lines)
    return Finding(
        "leak",
        f"The model keeps {format_bytes(step_bytes)} more after every step, so a long job needs more than this.",
        growing_lines[0].file,
        growing_lines[0].line,
        cure="Keep tensor.detach().cpu(), or clear it as you go. `oomdoc run` on the script names the variable.",
        bytes=step_bytes,
        caution=not fits,
    )


def index_limit(parts: Breakdown | None, outcome: Outcome) -> Finding | None:
    tensor = parts and parts.most_elements
    elements = math.prod(tensor.shape) if tensor and tensor.shape else 0
    cure = "Use a smaller batch or size, or accumulate micro-batches. A larger card does not lift this limit."
    if outcome.kind == INDEX and outcome.failure:
        failure = outcome.failure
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


def fragmented(need: Peak) -> Finding:
    """For a job that ran out, and then fitted with expandable segments."""
    return Finding(
        "fragmentation",
        f"The tensors, {format_bytes(need.allocated_bytes)}, would fit, but the unused memory lay in pieces.",
        cure="Use --expandable-segments: with it, the job fitted.",
    )


def other_process(device: Device, is_cause: bool) -> Finding | None:
    """A fault only if the job failed because of them."""
    held_bytes = device.other_processes_bytes
    if not held_bytes or (not is_cause and held_bytes < _NOTABLE_OTHERS_SHARE * (device.total_bytes or 0)):
        return None
    if not is_cause and device.index is None:  # the user said so, with --free
        return None
    holders = [
        " ".join(filter(None, [each.name or "process", str(each.pid), each.bytes and f"({format_bytes(each.bytes)})"]))  # type: ignore[list-item]
        for each in device.other_processes[:4]
    ]
    return Finding(
        "other_process",
        f"Other processes hold {format_bytes(held_bytes)} of the card's {format_bytes(device.total_bytes or 0)}."
        + (" That is why it does not fit." if is_cause else ""),
        evidence=f"Held by: {', '.join(holders)}." if holders else None,
        cure="See nvidia-smi; stop them, or pick another card with CUDA_VISIBLE_DEVICES.",
        bytes=held_bytes,
        caution=not is_cause,
    )

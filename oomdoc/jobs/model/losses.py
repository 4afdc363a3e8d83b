"""A realistic loss for whatever a model returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from oomdoc.system.errors import UsageError, models_fault

OWN_LOSS = "the model's own"
_FEATURE_NAMES = ("hidden", "feature", "embed", "pooler", "sample", "recon")

MakeTarget = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]


def guess_loss(output: Any, inputs: list[torch.Tensor], note_target: Callable[[Any], None]) -> tuple[torch.Tensor, str]:
    """Guess a loss, and describe it. Targets are made here, since only the output tells their shape."""
    tensors = [(name, tensor) for name, tensor in _tensors_in(output) if tensor.requires_grad and tensor.numel()]
    if not tensors:
        raise models_fault(
            ValueError(
                "nothing that the model returns has a gradient. Unfreeze it, define compute_loss(), or use --inference"
            )
        )
    own = [tensor for name, tensor in tensors if name == "loss"]
    if own:
        return own[0].mean(), OWN_LOSS
    scalars = [tensor for _, tensor in tensors if not tensor.dim()]
    was_given_labels = any(not tensor.is_floating_point() for tensor in inputs[1:])
    if len(scalars) == len(tensors) or (scalars and was_given_labels):
        return sum(scalars[1:], scalars[0]), OWN_LOSS
    name, main = next((name, tensor) for name, tensor in tensors if tensor.dim())

    def target(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        for label in inputs[1:]:  # the batch's own, where it has one
            if label.shape == shape and label.dtype == dtype and label.device == main.device:
                return label if dtype.is_floating_point else label.data.zero_()
        made = torch.zeros(shape, dtype=dtype, device=main.device)  # class 0 is always in range
        note_target(made)
        return made

    loss, description = _loss_for(main.abs() if main.is_complex() else main, name, inputs, target)
    for _, other in tensors:  # so that every branch gets its gradients
        if other is not main:
            loss = loss + other.mean().real
    return loss, description


def stated_loss(output: Any, source: str) -> torch.Tensor:
    """The loss in what `compute_loss` or `training_step` returned."""
    tensors = [(name, tensor) for name, tensor in _tensors_in(output) if tensor.requires_grad]
    if not tensors:
        raise UsageError(
            f"{source} returned a {type(output).__name__} with no gradient. Return the loss tensor itself, "
            "or use --inference."
        )
    named = [tensor for name, tensor in tensors if name == "loss"]
    scalars = [tensor for _, tensor in tensors if not tensor.dim()]
    if not named and isinstance(output, Mapping) and scalars:
        return sum(scalars[1:], scalars[0])
    loss = (named or scalars or [tensors[0][1]])[0]
    return loss.mean() if loss.dim() else loss


def leaves_unused(loss: torch.Tensor, model: torch.nn.Module) -> bool:
    """Whether some trained weight has no part in the loss."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    reached = {id(getattr(node, "variable", None)) for node in seen}
    return any(weight.requires_grad and id(weight) not in reached for weight in model.parameters())


def shape_of(output: Any) -> tuple[int, ...]:
    """The shape of the first thing that a model returned, other than a number."""
    return next((tuple(tensor.shape) for _, tensor in _tensors_in(output) if not tensor.is_nested and tensor.dim()), ())


def _tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in a nested output, with the key or field that holds it."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors_in(item, str(key))
    elif isinstance(value, tuple | list):
        for key, item in zip(getattr(value, "_fields", [name] * len(value)), value, strict=True):
            yield from _tensors_in(item, key)
    elif dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        yield from _tensors_in(vars(value))


def _loss_for(
    output: torch.Tensor, name: str, inputs: list[torch.Tensor], target: MakeTarget
) -> tuple[torch.Tensor, str]:
    axis = _class_axis(output, name, inputs) if inputs else None
    if axis is None:
        dtype = torch.float32 if torch.is_autocast_enabled() else output.dtype
        return F.mse_loss(output, target(output.shape, dtype)), "mean squared error"
    labels = target((*output.shape[:axis], *output.shape[axis + 1 :]), torch.int64)
    loss = F.nll_loss if _last_operation(output).startswith("LogSoftmax") else F.cross_entropy
    if axis == 2:  # scores for each token
        return loss(output.flatten(0, 1), labels.flatten()), "cross-entropy"
    return loss(output, labels), "cross-entropy"


def _class_axis(output: torch.Tensor, name: str, inputs: list[torch.Tensor]) -> int | None:
    """Which dimension holds the scores of classes, if the output looks like scores at all."""
    given = inputs[0]
    has_tokens = any(tensor.dim() == 2 and not tensor.is_floating_point() for tensor in inputs)
    is_squashed = _last_operation(output).startswith(("Tanh", "Sigmoid"))
    if output.dim() < 2 or is_squashed or any(word in name for word in _FEATURE_NAMES):
        return None
    # An axis of 0 stands for none.
    if not given.is_floating_point():
        axis = 2 if output.dim() == 3 else 1
    elif output.dim() == 2:
        axis = 1 if output.shape[1] != given.shape[1:].numel() else 0
    elif output.dim() == given.dim() and output.shape[-1] <= given.shape[-1]:  # a class for each pixel or sample
        axis = 1 if output.shape[1] != given.shape[1] else 0
    else:
        axis = 2 if output.dim() == 3 and ("logits" in name or has_tokens) else 0
    return axis if axis and output.shape[axis] > 1 else None


def _last_operation(output: torch.Tensor) -> str:
    return "" if torch.compiler.is_compiling() else type(output.grad_fn).__name__

"""Recurrent layers as cuDNN runs them: one kernel for all the steps, which keeps its gates in a reserve.

The sizes are the virtual device's, from its recurrent.c.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomdoc.system.errors import models_fault
from oomdoc.system.units import MIB

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}
_KEPT_VECTORS = {"lstm": 5, "gru": 6, "rnn_tanh": 1, "rnn_relu": 1}  # for each step of a cell
_WORKSPACE_BYTES_PER_SLICE = 8 * MIB  # a slice is one direction of one layer


class _Recurrence(torch.autograd.Function):
    """Allocates and saves what cuDNN's kernel does. `_workspace` is unused, but is held until each pass returns."""

    @staticmethod
    def forward(context: Any, sizes: tuple[int, int, int, int], sequence: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        output_width, state_count, reserve_elements, context.workspace_elements = sizes
        sequence = sequence.contiguous()
        output = sequence.new_empty(*sequence.shape[:-1], output_width)
        states = [state.new_empty(state.shape) for state in rest[:state_count]]
        _workspace = sequence.new_empty(context.workspace_elements)
        context.save_for_backward(output, sequence.new_empty(reserve_elements), sequence, *rest)
        return output, *states

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradient = gradient.contiguous()
        inputs = context.saved_tensors[2:]
        _workspace = gradient.new_empty(context.workspace_elements)
        return None, *(tensor.new_empty(tensor.shape) for tensor in inputs)


def _run(kind: str, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """Run all the layers as one kernel. The sizes here count elements."""
    _, layers, dropout, train, bidirectional = settings
    states = [state] if isinstance(state, Tensor) else list(state)
    if sequence.dtype != weights[0].dtype and not torch.is_autocast_enabled():
        raise models_fault(RuntimeError(f"input is {sequence.dtype}, and the layer's weights are {weights[0].dtype}"))
    tensors = [sequence, *states, *weights]
    if torch.is_autocast_enabled():  # always to float16, whatever autocast's own type
        tensors = [tensor.to(torch.float16) for tensor in tensors]
    directions = 2 if bidirectional else 1
    has_dropout = train and dropout > 0 and layers > 1
    steps = math.prod(sequence.shape[:-1])  # summed over the batch
    element_bytes = tensors[0].element_size()
    input_width = sequence.shape[-1]
    output_width = states[0].shape[-1]
    hidden_width = states[-1].shape[-1]
    has_projection = output_width < hidden_width

    # The reserve, which training keeps for backward: each cell's vectors, and the output of each layer but the last.
    cell = _KEPT_VECTORS[kind] * hidden_width
    if has_projection:
        cell += hidden_width + output_width
    between_layers = steps * directions * (layers - 1) * hidden_width
    reserve = steps * directions * layers * cell + between_layers
    if has_dropout:
        reserve += between_layers // 8 // element_bytes  # a mask of one bit an element

    # The workspace: the larger of what each pass uses for a step, the states, a copy of the weights, and a flat amount.
    forward_vectors = _GATES[kind]
    backward_vectors = 0
    if has_projection:
        forward_vectors += 1
    if bidirectional:
        forward_vectors += 2
        backward_vectors = 4 if layers > 1 else 2
    elif layers == 1:
        backward_vectors = 1
    per_step = directions * hidden_width * forward_vectors
    if train:
        per_step = max(per_step, directions**2 * input_width + hidden_width * backward_vectors)
    if has_dropout:
        per_step += directions * hidden_width
    workspace = steps * per_step
    workspace += states[-1].numel() * (_GATES[kind] + 2) + sum(weight.numel() for weight in weights)
    workspace += layers * directions * _WORKSPACE_BYTES_PER_SLICE // element_bytes

    sizes = (output_width * directions, len(states), reserve if train else 0, workspace)
    return _Recurrence.apply(sizes, *tensors)


def _padded(kind: str, sequence: Tensor, *args: Any) -> tuple[Tensor, ...]:
    batch_first = args[-1]
    output, *states = _run(kind, sequence.transpose(0, 1) if batch_first else sequence, *args[:-1])
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(kind: str, sequence: Tensor, batch_sizes: Tensor, *args: Any) -> tuple[Tensor, ...]:
    return _run(kind, sequence, *args)


KERNELS: dict[str, Callable[..., Any]] = {
    f"{kind}.{overload}": functools.partial(kernel, kind)
    for kind in _GATES
    for overload, kernel in (("input", _padded), ("data", _packed))
}

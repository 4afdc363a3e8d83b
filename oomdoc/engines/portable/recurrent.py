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
_WORKSPACE_BYTES_PER_SLICE = 8 * MIB


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, sizes: tuple[int, int, int, int], sequence: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        output_width, state_count, reserve_elements, context.workspace_elements = sizes
        sequence = sequence.contiguous()
        output = sequence.new_empty(*sequence.shape[:-1], output_width)
        states = [each.new_empty(each.shape) for each in rest[:state_count]]
        _workspace = sequence.new_empty(context.workspace_elements)
        context.save_for_backward(output, sequence.new_empty(reserve_elements), sequence, *rest)
        return output, *states

    @staticmethod
    def backward(context: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradient, inputs = gradient.contiguous(), context.saved_tensors[2:]
        _workspace = gradient.new_empty(context.workspace_elements)
        return None, *(each.new_empty(each.shape) for each in inputs)


def _run(kind: str, sequence: Tensor, state: Any, weights: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    _, layers, dropout, train, bidirectional = settings
    states = [state] if isinstance(state, Tensor) else list(state)
    if sequence.dtype != weights[0].dtype and not torch.is_autocast_enabled():
        raise models_fault(RuntimeError(f"input is {sequence.dtype}, and the layer's weights are {weights[0].dtype}"))
    tensors = [sequence, *states, *weights]
    if torch.is_autocast_enabled():  # always to float16, whatever autocast's own type
        tensors = [each.to(torch.float16) for each in tensors]
    directions, has_dropout = 1 + bidirectional, train and dropout > 0 and layers > 1
    steps, inputs, element_bytes = math.prod(sequence.shape[:-1]), sequence.shape[-1], tensors[0].element_size()
    outputs, hidden = states[0].shape[-1], states[-1].shape[-1]  # they differ where there is a projection

    cell = _KEPT_VECTORS[kind] * hidden + (hidden + outputs if outputs < hidden else 0)
    between_layers = steps * directions * (layers - 1) * hidden
    reserve = steps * directions * layers * cell + between_layers + has_dropout * between_layers // 8 // element_bytes

    forward = directions * hidden * (_GATES[kind] + 2 * bidirectional + (outputs < hidden))
    backward = directions**2 * inputs + hidden * ((4 if layers > 1 else 2) if bidirectional else layers == 1)
    workspace = steps * (max(forward, train * backward) + has_dropout * directions * hidden)
    workspace += states[-1].numel() * (_GATES[kind] + 2) + sum(each.numel() for each in weights)
    workspace += layers * directions * _WORKSPACE_BYTES_PER_SLICE // element_bytes
    return _Recurrence.apply((outputs * directions, len(states), reserve * train, workspace), *tensors)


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

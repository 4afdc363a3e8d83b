"""A log of the operations that allocated, which gives blocks their shapes and tells workspaces from tensors."""

import contextlib
import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from oomdoc.compat.autograd import Node, current_node
from oomdoc.compat.dispatch import OpOverload, without_overrides
from oomdoc.compat.intercept import Interception, Kernel, aten, cuda_operations, tensors_in
from oomdoc.compat.tensors import tree_map
from oomdoc.system.units import Shape

# Judgements, which trade how much of a long step is described against host memory and speed.
MAX_CALLS = 100_000  # the latest are kept
_MAX_CALLS_SEEN = 5 * MAX_CALLS  # logging ends after this many
MAX_INPUT_SHAPES = 4  # for each call

# By name: mostly in-place and `out=` forms, which make no result of their own.
_UNLOGGED = re.compile(r"_(\.|$)|out|_foreach|^empty|_local_scalar|^pow.Scalar|\.(values|dim_m|grad_|unary)|^equal")
_LOGGED_ANYWAY = re.compile(r"dropout($|_backward$)|m[mv]\.out$")
_ARITHMETIC = ("add", "sub", "mul", "div", "remainder", "fmod", "floor_divide")


@dataclass(frozen=True, slots=True)
class OperationCall:
    """One call of an operation. Its clocks are `Meter.clock` before and after it, and so enclose its allocations."""

    name: str
    first_clock: int
    last_clock: int
    input_shapes: tuple[Shape, ...]
    outputs: tuple[tuple[int, Shape, str], ...]  # address, shape, dtype
    node: Node
    failed: bool = False
    wanted: tuple[tuple[Shape, str], ...] = ()  # what a call that ran out would have made


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class OperationLog:
    """Records the calls of CUDA's kernels in `calls`.

    `Meter.start_logging_operations` makes one, which intercepts the kernels at once. The job's operations then add
    themselves until `stop`, and `calls` can still be read afterwards.
    """

    def __init__(self, clock: Callable[[], int], addresses_of: Callable[[torch.Tensor], list[int]]) -> None:
        self.calls: deque[OperationCall] = deque(maxlen=MAX_CALLS)
        self._clock = clock
        self._addresses_of = addresses_of
        self._calls_seen = 0
        operations = cuda_operations(lambda name: _LOGGED_ANYWAY.search(name) or not _UNLOGGED.search(name))
        self._interception: Interception | None = Interception(
            [*operations, aten("clone"), aten("_to_copy")], self._wrap
        )

    @property
    def is_running(self) -> bool:
        return self._interception is not None

    def stop(self) -> None:
        if self._interception:
            self._interception.remove()
            self._interception = None

    def _wrap(self, operation: OpOverload, native: Kernel) -> Kernel:
        name = operation.overloadpacket.__name__
        native = exact_with_numbers(operation, native)

        def kernel(*args: Any, **kwargs: Any) -> Any:
            self._calls_seen += 1
            if self._calls_seen > _MAX_CALLS_SEEN:  # a script in which no step ends must not stay slow
                return native(*args, **kwargs)
            with without_overrides():
                first_clock = self._clock()
                result = None
                wanted = None
                try:
                    result = native(*args, **kwargs)
                    return result
                except torch.cuda.OutOfMemoryError:
                    wanted = _on_meta(operation, args, kwargs)
                    raise
                finally:
                    self._log(name, first_clock, args, result, wanted)

        return kernel

    def _log(self, name: str, first_clock: int, args: Any, result: Any, wanted: Any) -> None:
        outputs = tuple(
            (address, tuple(tensor.size()), dtype_name(tensor.dtype))
            for tensor in tensors_in(result)
            if not tensor.is_nested
            for address in self._addresses_of(tensor)
        )
        inputs = tensors_in(args)[:MAX_INPUT_SHAPES]
        shapes = tuple(_unexpanded_shape(tensor) for tensor in inputs if not tensor.is_nested)
        wanted_shapes: tuple[tuple[Shape, str], ...] = ()
        if wanted:
            wanted_shapes = tuple((tuple(tensor.shape), dtype_name(tensor.dtype)) for tensor in tensors_in(wanted))
        failed = result is None
        self.calls.append(
            OperationCall(name, first_clock, self._clock(), shapes, outputs, current_node(), failed, wanted_shapes)
        )


def _on_meta(operation: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """The results that a failed operation would have made, as meta tensors, and then its arguments.

    The arguments are there because many operations start by copying one. If it cannot run on meta, they are all.
    """

    def on_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        return torch.device("meta") if isinstance(value, torch.device) else value

    with contextlib.suppress(Exception):  # not every operation runs on meta tensors
        args, kwargs = tree_map(on_meta, (args, kwargs))
        name = operation.overloadpacket.__name__
        if name == "cudnn_convolution":
            image, weight, padding, stride, dilation, groups = args[:6]
            return [torch.convolution(image, weight, None, stride, padding, dilation, False, [0], groups), args]
        if name == "cudnn_convolution_transpose":
            image, weight, padding, output_padding, stride, dilation, groups = args[:7]
            return [
                torch.convolution(image, weight, None, stride, padding, dilation, True, output_padding, groups),
                args,
            ]
        return [operation(*args, **kwargs), args]
    return [tensor for tensor in tensors_in(args) if not tensor.is_nested]


def _unexpanded_shape(tensor: torch.Tensor) -> Shape:
    """A tensor's shape before it was broadcast, as losses do to their arguments before the kernel sees them."""
    if tensor.layout != torch.strided:
        return tuple(tensor.shape)
    return tuple(side if stride else 1 for side, stride in zip(tensor.size(), tensor.stride(), strict=True))


def exact_with_numbers(operation: OpOverload, native: Kernel) -> Kernel:
    """Wrap an arithmetic kernel so that a float which meets a scalar tensor keeps its precision.

    Turning the number in `half_scalar * 1e5` into a tensor would round it. The `out=` form takes it as it is.
    """
    name = operation.overloadpacket.__name__
    if name not in _ARITHMETIC:
        return native

    def call(left: Any, right: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(right, float) and isinstance(left, torch.Tensor) and not left.dim() and left.is_floating_point():
            return getattr(torch, name)(left, right, *args, **kwargs, out=torch.empty_like(left))
        return native(left, right, *args, **kwargs)

    return call

"""Skip the initialisation of large weights on the CPU, so that a model never takes up much host memory."""

import contextlib
import functools
import math
import mmap
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.compat.dispatch import OpOverload
from oomdoc.compat.intercept import Interception, Kernel, aten
from oomdoc.engines.policy import make_up
from oomdoc.system import frames

_MIN_ELEMENTS = 1 << 16
_MAP_NORESERVE = 0x4000
_RANDOM_ELEMENTS = 1_000_003  # a prime, so that rows do not repeat when they are tiled
_WEIGHT_DEVIATION = 0.02  # transformers' default
_RANDOM_FILLS = ("normal_", "uniform_")
_FOLLOW_UPS = ("erfinv_", "clamp_", "mul_.Tensor", "div_.Tensor", "add_.Tensor", "fill_.Scalar", "zero_", "copy_")
_SCALINGS = ("mul.Tensor", "div.Tensor")
_INITIALISERS = ("__init__", "reset_parameters", "_init_weights", "init_weights")

_hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_making_data = False


def install() -> contextlib.ExitStack:
    """Skip the random fills, which is where the time goes: for good, unless the result is closed."""
    undo = contextlib.ExitStack()
    undo.callback(Interception(map(aten, _RANDOM_FILLS), _wrap, "CPU").remove)
    for initialiser in patches.INITIALISERS_THAT_READ:  # these loop on, or decompose, their values
        undo.enter_context(initialiser.wrap(_initialise_unless_large))
    return undo


def build_with_shared_values(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """For a real card: a model whose large weights are views of one random tensor, the size of the largest.

    Each gets memory of its own as it moves to the card.
    """
    with install(), building():
        model = build()
    weights = [each for each in model.parameters() if _is_large(each) and each.device.type == "cpu"]
    for dtype in {each.dtype for each in weights}:
        alike = [each for each in weights if each.dtype == dtype]
        repeats = math.ceil(max(each.numel() for each in alike) / _RANDOM_ELEMENTS)
        values = torch.randn(_RANDOM_ELEMENTS).mul_(_WEIGHT_DEVIATION).to(dtype).repeat(repeats)
        for each in alike:
            each.data = values[: each.numel()].view(each.shape)
    return model


@contextlib.contextmanager
def building() -> Iterator[None]:
    """While a model is built: also whatever would touch those weights afterwards."""
    interception = Interception(map(aten, _FOLLOW_UPS + _SCALINGS), _wrap, "CPU")
    try:
        yield
    finally:
        interception.remove()


@contextlib.contextmanager
def making_data() -> Iterator[None]:
    """While a batch is built: its random values would never be read either."""
    global _making_data
    _making_data = True
    try:
        yield
    finally:
        _making_data = False


def weight(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """In place of one from a checkpoint. A large one is untouched pages, which a fork need not count."""
    if (elements := math.prod(shape)) < _MIN_ELEMENTS:
        small = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        make_up(small)
        return small
    _skip_conversions()
    pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, tuple(shape))  # type: ignore[call-overload]
    _hollow.add(tensor.untyped_storage())
    return tensor


@functools.cache
def _skip_conversions() -> None:
    """For the life of the process, since a script may call `half()` at any time."""
    Interception([aten("copy_")], _wrap, "CPU")


def _is_large(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.numel() >= _MIN_ELEMENTS and tensor.is_floating_point()


def _is_weight(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad or _making_data:
        return True
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name in _INITIALISERS and frames.origin_of(frame.f_code.co_filename) != frames.PLUMBING:
            return isinstance(frame.f_locals.get("self"), torch.nn.Module)
        frame = frame.f_back
    return False


def _wrap(operation: OpOverload, native: Kernel) -> Kernel:
    name = operation.overloadpacket.__name__

    def kernel(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if name == "copy_" else tensor
        if not _is_large(tensor) or not _is_large(source):
            return native(tensor, *args, **kwargs)
        if not (source.untyped_storage() in _hollow or (name in _RANDOM_FILLS and _is_weight(tensor))):
            return native(tensor, *args, **kwargs)
        if not name.endswith("_"):
            if isinstance(args[0], torch.Tensor):
                return native(tensor, *args, **kwargs)
            tensor = torch.empty_like(tensor)
        _hollow.add(tensor.untyped_storage())
        return tensor

    return kernel


def _initialise_unless_large(initialise: Kernel, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor if tensor.is_cuda or _is_large(tensor) else initialise(tensor, *args, **kwargs)

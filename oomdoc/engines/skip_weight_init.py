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

_MIN_ELEMENTS = 1 << 16  # as `policy.MAX_FRESH_FLOATS`: smaller tensors are cheap, and a program may read them
_MAP_NORESERVE = 0x4000  # Linux's flag for mmap
_RANDOM_ELEMENTS = 1_000_003  # a prime, so that rows do not repeat when they are tiled
_WEIGHT_DEVIATION = 0.02  # transformers' default
_RANDOM_FILLS = ("normal_", "uniform_")
_FOLLOW_UPS = ("erfinv_", "clamp_", "mul_.Tensor", "div_.Tensor", "add_.Tensor", "fill_.Scalar", "zero_", "copy_")
_SCALINGS = ("mul.Tensor", "div.Tensor")
_INITIALISERS = ("__init__", "reset_parameters", "_init_weights", "init_weights")

_uninitialised: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # whose writes were skipped
_making_data = False


def install() -> contextlib.ExitStack:
    """Skip the random fills, which is where the time goes: for good, unless the result is closed."""
    undo = contextlib.ExitStack()
    undo.callback(Interception(map(aten, _RANDOM_FILLS), _wrap, "CPU").remove)
    for initialiser in patches.INITIALISERS_THAT_READ:  # these loop on, or decompose, their values
        undo.enter_context(initialiser.wrap(_initialise_unless_large))
    return undo


def build_with_shared_values(build: Callable[[], torch.nn.Module]) -> torch.nn.Module:
    """Build a model for a real card, whose large weights are views of one random tensor the size of the largest.

    Each gets memory of its own as it moves to the card.
    """
    with install(), building():
        model = build()
    weights = [parameter for parameter in model.parameters() if _is_large(parameter) and parameter.device.type == "cpu"]
    for dtype in {parameter.dtype for parameter in weights}:
        alike = [parameter for parameter in weights if parameter.dtype == dtype]
        repeats = math.ceil(max(parameter.numel() for parameter in alike) / _RANDOM_ELEMENTS)
        values = torch.randn(_RANDOM_ELEMENTS).mul_(_WEIGHT_DEVIATION).to(dtype).repeat(repeats)
        for parameter in alike:
            parameter.data = values[: parameter.numel()].view(parameter.shape)
    return model


@contextlib.contextmanager
def building() -> Iterator[None]:
    """While a model is built, also skip the operations that would touch its uninitialised weights."""
    interception = Interception(map(aten, _FOLLOW_UPS + _SCALINGS), _wrap, "CPU")
    try:
        yield
    finally:
        interception.remove()


@contextlib.contextmanager
def making_data() -> Iterator[None]:
    """While a batch is built, skip its large random fills too, since their values would never be read."""
    global _making_data
    _making_data = True
    try:
        yield
    finally:
        _making_data = False


def weight(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A stand-in for a checkpoint's tensor. A large one is untouched pages, which a fork need not count."""
    elements = math.prod(shape)
    if elements < _MIN_ELEMENTS:
        small = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        make_up(small)
        return small
    _skip_conversions()
    pages = mmap.mmap(-1, elements * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(torch.frombuffer(pages, dtype=torch.uint8).untyped_storage(), 0, tuple(shape))  # type: ignore[call-overload]
    _uninitialised.add(tensor.untyped_storage())
    return tensor


@functools.cache
def _skip_conversions() -> None:
    """Skip copies of uninitialised weights for the life of the process, as a script may call `half()` at any time."""
    Interception([aten("copy_")], _wrap, "CPU")


def _is_large(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.numel() >= _MIN_ELEMENTS and tensor.is_floating_point()


def _is_weight(tensor: torch.Tensor) -> bool:
    """Whether a tensor is trainable, is being made by a module's initialiser, or is made under `making_data`."""
    if tensor.requires_grad or _making_data:
        return True
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name in _INITIALISERS and frames.origin_of(frame.f_code.co_filename) != frames.PLUMBING:
            return isinstance(frame.f_locals.get("self"), torch.nn.Module)
        frame = frame.f_back
    return False


def _wrap(operation: OpOverload, native: Kernel) -> Kernel:
    """Wrap a kernel so that it skips its work on large weights, and marks its result as uninitialised."""
    name = operation.overloadpacket.__name__

    def kernel(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = args[0] if name == "copy_" else tensor
        if not _is_large(tensor) or not _is_large(source):
            return native(tensor, *args, **kwargs)
        if not (source.untyped_storage() in _uninitialised or (name in _RANDOM_FILLS and _is_weight(tensor))):
            return native(tensor, *args, **kwargs)
        if not name.endswith("_"):
            if isinstance(args[0], torch.Tensor):
                return native(tensor, *args, **kwargs)
            tensor = torch.empty_like(tensor)
        _uninitialised.add(tensor.untyped_storage())
        return tensor

    return kernel


def _initialise_unless_large(initialise: Kernel, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor if tensor.is_cuda or _is_large(tensor) else initialise(tensor, *args, **kwargs)

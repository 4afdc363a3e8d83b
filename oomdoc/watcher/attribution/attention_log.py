"""Notes each call of `scaled_dot_product_attention` that no fused kernel took, and why none did."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from oomdoc.compat.dispatch import math_attention, remove_kernels, run_composite, set_kernel
from oomdoc.engines.operations import dtype_name
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape

MIN_SCORES = 2**22  # elements, or 16 MiB in float32. A judgement: a smaller matrix is not worth a finding
_MAX_NOTED = 256  # shapes. It bounds the log of a job whose lengths vary; the smallest go first
_HEAD_ALIGNMENT_BYTES = 16  # the memory-efficient kernel needs a head's size to be a multiple of this


class Scores(NamedTuple):
    """A matrix of attention scores that was built whole, and what kept it from a fused kernel."""

    shape: Shape
    place: Place
    obstacles: tuple[tuple[str, str], ...]


class FallbackLog:
    """Logs the calls of the kernel that `scaled_dot_product_attention` falls back to. The fused ones pay nothing.

    The `Recorder` makes one, which replaces that kernel until `stop`. A `History` copies what is in `seen`.
    """

    def __init__(self) -> None:
        self.seen: dict[Shape, Scores] = {}
        self._library = torch.library.Library("aten", "FRAGMENT")
        for key in ("AutogradCUDA", "CUDA"):
            set_kernel(self._library, math_attention, key, self._kernel, takes_keys=False)

    def stop(self) -> None:
        remove_kernels(self._library)

    def _kernel(self, query: Any, key: Any, value: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if type(query) is torch.Tensor and not query.is_nested:
            shape = (*query.shape[:-1], key.shape[-2])
            if math.prod(shape) >= MIN_SCORES and shape not in self.seen:
                if len(self.seen) == _MAX_NOTED:
                    del self.seen[min(self.seen, key=math.prod)]
                place = frames.users_place() or Place()
                obstacles = tuple(_obstacles(query, key, value, mask)) or tuple(_older_obstacles(query, key))
                self.seen[shape] = Scores(shape, place, obstacles)
        return run_composite(math_attention, query, key, value, mask, *args, **kwargs)


def _obstacles(query: Any, key: Any, value: Any, mask: Any) -> Iterator[tuple[str, str]]:
    """Yield what stops the memory-efficient kernel in every torch. Of the fused kernels, it accepts the most."""
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        yield "disabled", ""
    if query.dim() > 4:
        yield "dimensions", str(query.dim())
    is_old_card = torch.cuda.get_device_capability(query.device) < (8, 0)
    if query.dtype == torch.float64 or (query.dtype == torch.bfloat16 and is_old_card):
        yield "dtype", dtype_name(query.dtype)
    if any(tensor is not None and tensor.stride(-1) != 1 for tensor in (query, key, value, mask)):
        yield "strides", ""
    head_sizes = (query.shape[-1], value.shape[-1])
    unaligned = [size for size in head_sizes if size * query.element_size() % _HEAD_ALIGNMENT_BYTES]
    if unaligned:
        yield "head_size", str(unaligned[0])


def _older_obstacles(query: Any, key: Any) -> Iterator[tuple[str, str]]:
    """Yield the obstacles that some versions of torch overcome. They are blamed only where nothing else is."""
    if query.dim() != 4:
        yield "dimensions", str(query.dim())
    elif query.shape[0] != key.shape[0]:
        yield "batches", f"{query.shape[0]} and {key.shape[0]}"
    elif query.shape[1] != key.shape[1]:
        yield "grouped_heads", ""

"""Operations whose result has a shape that depends on values."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.compat.dispatch import OpOverload, keys_below_backend_select
from oomdoc.compat.intercept import Kernel
from oomdoc.engines.virtual.contents import STORE

READ_BACK = "a count that a kernel returns"

_expecting = threading.local()
_kept_alive: list[object] = []


def install() -> None:
    suppression = torch.library.Library("torchvision", "IMPL")
    suppression.impl("nms", _keep_every_box, "BackendSelect", with_keyset=True)
    callback = ctypes.CFUNCTYPE(None)(_on_read_back)
    device_hook = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "oomdoc_on_read_back")
    device_hook.value = ctypes.cast(callback, ctypes.c_void_p).value
    _kept_alive.extend([suppression, callback])
    patches.LBFGS_GATHER.wrap(_gather_and_note)


def _gather_and_note(gather: Kernel, optimizer: torch.optim.LBFGS) -> torch.Tensor:
    STORE.note_guess("LBFGS")  # its history grows only while the loss really falls
    return gather(optimizer)


@contextlib.contextmanager
def expecting_read_back() -> Iterator[None]:
    """Mark the reads from the device inside it as deciding no shape, so that they are not reported as guesses."""
    before = getattr(_expecting, "read_back", False)
    _expecting.read_back = True
    try:
        yield
    finally:
        _expecting.read_back = before


def _on_read_back() -> None:
    if not getattr(_expecting, "read_back", False):
        STORE.note_guess(READ_BACK)


def from_values(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Compute `nonzero` or `unique` on the CPU, in place of the device."""
    out = kwargs.get("out")
    if out is None:
        return STORE.shape_from_values(operation, args, kwargs)
    result = STORE.shape_from_values(torch.ops.aten.nonzero.default, args, {})
    return out.resize_(result.shape).copy_(result)


def _keep_every_box(keys: Any, boxes: torch.Tensor, *args: Any) -> torch.Tensor:
    """Non-maximum suppression that suppresses nothing, which bounds what a detector can need."""
    if not boxes.is_cuda:
        below = keys_below_backend_select(keys)
        return torch.ops.torchvision.nms.default.redispatch(below, boxes, *args)
    STORE.note_guess("nms")
    return torch.arange(len(boxes), device=boxes.device)

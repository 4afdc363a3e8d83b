"""Operations whose result has a shape that depends on values, and a record of where such a shape was guessed."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.compat.dispatch import OpOverload, keys_below_backend_select
from oomdoc.compat.intercept import Kernel
from oomdoc.engines.policy import MAX_INTEGERS, Values
from oomdoc.engines.virtual import contents
from oomdoc.engines.virtual.contents import is_certain, readable, state_of
from oomdoc.system import frames

guessed: dict[tuple[str, int], str] = {}  # the lines where a shape depended on made-up values

READ_BACK = "a count that a kernel returns"

_MAX_GUESSES = 100
_expecting = threading.local()
_forever: list[object] = []


def install() -> None:
    suppression = torch.library.Library("torchvision", "IMPL")
    suppression.impl("nms", _keep_every_box, "BackendSelect", with_keyset=True)
    callback = ctypes.CFUNCTYPE(None)(_on_read_back)
    ctypes.c_void_p.in_dll(ctypes.CDLL(None), "oomdoc_on_read_back").value = ctypes.cast(
        callback, ctypes.c_void_p
    ).value
    _forever.extend([suppression, callback])
    patches.LBFGS_GATHER.wrap(_gather_and_note)


def _gather_and_note(gather: Kernel, optimizer: torch.optim.LBFGS) -> torch.Tensor:
    note_guess("LBFGS")  # its history grows only while the loss really falls
    return gather(optimizer)


@contextlib.contextmanager
def expecting_read_back() -> Iterator[None]:
    """Around a read from the device that decides no shape."""
    before, _expecting.read_back = getattr(_expecting, "read_back", False), True
    try:
        yield
    finally:
        _expecting.read_back = before


def _on_read_back() -> None:
    if not getattr(_expecting, "read_back", False):
        note_guess(READ_BACK)


def note_guess(operation_name: str) -> None:
    stack = list(frames.live_stack(sys._getframe()))
    if any(frame["filename"].endswith("_tensor_str.py") for frame in stack):  # only printing
        return
    if len(guessed) < _MAX_GUESSES:
        frame = frames.telling_frame(stack) or {"filename": "the backward pass", "line": 0}  # it has no Python stack
        guessed.setdefault((frame["filename"], frame["line"]), operation_name)


def from_values(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """`nonzero` and `unique`, which the CPU computes in place of the device."""
    tensor = args[0]
    if (out := kwargs.get("out")) is not None:
        result = from_values(torch.ops.aten.nonzero.default, native, args, {})
        return out.resize_(result.shape).copy_(result)
    state, exact = state_of(tensor), is_certain(tensor)
    if not exact:
        note_guess(operation.overloadpacket.__name__.strip("_2"))
    is_nonzero = operation.overloadpacket is torch.ops.aten.nonzero
    if is_nonzero and tensor.numel() > MAX_INTEGERS and not isinstance(state, Values):
        count = 0 if state and not state.value else tensor.numel()
        return torch.empty(tensor.dim(), count, dtype=torch.int64, device=tensor.device).t()
    computed = operation(readable(tensor), *args[1:], **kwargs)
    if isinstance(computed, torch.Tensor):
        return contents.uploaded(computed, tensor.device, exact)
    return tuple(contents.uploaded(each, tensor.device, exact) for each in computed)


def _keep_every_box(keys: Any, boxes: torch.Tensor, *args: Any) -> torch.Tensor:
    """Non-maximum suppression that suppresses nothing, which bounds what a detector can need."""
    if not boxes.is_cuda:
        below = keys_below_backend_select(keys)
        return torch.ops.torchvision.nms.default.redispatch(below, boxes, *args)
    note_guess("nms")
    return torch.arange(len(boxes), device=boxes.device)

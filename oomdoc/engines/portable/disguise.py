"""At the Python surface: `cuda` means the modelled card, and a meta tensor on it says that it is on `cuda:0`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from oomdoc.compat.tensors import become, can_swap_data, constructors, default_device
from oomdoc.engines.portable import memory
from oomdoc.engines.portable.dispatch import Dispatcher
from oomdoc.engines.portable.shapes import META
from oomdoc.engines.value_store import CPU
from oomdoc.system.errors import models_fault

CUDA = torch.device("cuda", 0)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)


def _is_on_card(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and memory.current().resident(tensor) is not None


def _type_of(device: Any) -> str | None:
    if isinstance(device, torch.device):
        return device.type
    if isinstance(device, str):
        return device.partition(":")[0]
    return "cuda" if type(device) is int else None


class Disguise(TorchFunctionMode):
    """Turns requests for `cuda` into meta tensors, and has those tensors answer as if they were on `cuda:0`.

    `runtime.prepare` makes one and enters it for the life of the process, and again inside each backward. torch then
    passes it every call of its Python functions, before `Dispatcher` sees the operations that they run.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if handler := _HANDLERS.get(function):
            return handler(*args, **kwargs)
        device = kwargs.get("device")
        if device is None:
            default = default_device()
            if default and function in constructors():
                device = default
        if device is None and function is Tensor.new_tensor and _is_on_card(args[0]):
            device = CUDA
        if device is None:
            return function(*args, **kwargs)
        return _on_device(_type_of(device), function, args, kwargs)


def _on_device(kind: str | None, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a function that was given a device of this kind, with the modelled card in place of `cuda`."""
    if kind == "meta":
        before = Dispatcher.wants_meta
        Dispatcher.wants_meta = True
        try:
            return function(*args, **kwargs)
        finally:
            Dispatcher.wants_meta = before
    if kind != "cuda":
        return function(*args, **kwargs)
    if function in _FROM_DATA and not _is_on_card(args[-1] if args else None):  # on meta, the data would be dropped
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = function(*args, **{**kwargs, "device": CPU}).to(META)
        return tensor.requires_grad_() if requires_grad else tensor
    return function(*args, **{**kwargs, "device": META})


def _to(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    target = kwargs.get("device", args[0] if args else None)
    device = target.device if isinstance(target, Tensor) else target
    kind = "cuda" if _is_on_card(target) else _type_of(device)
    if kind == "meta":
        return _on_device(kind, Tensor.to, (tensor, *args), kwargs)
    if kind == "cuda" and tensor.is_meta and not _is_on_card(tensor):
        raise models_fault(NotImplementedError("Cannot copy out of meta tensor; no data!"))
    if kind == "cuda" and "device" in kwargs:
        kwargs["device"] = META
    elif kind == "cuda" and not isinstance(target, Tensor):
        args = (META, *args[1:])
    return tensor.to(*args, **kwargs)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return _to(tensor, CUDA, **kwargs)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    if dtype is None:
        return tensor.type().replace(".meta.", ".cuda.") if _is_on_card(tensor) else tensor.type()
    name = dtype if isinstance(dtype, str) else f"{getattr(dtype, '__module__', '')}.{getattr(dtype, '__name__', '')}"
    if name.startswith("torch.cuda."):
        return tensor.to(META, getattr(torch, name.rpartition(".")[2]).dtype)
    return tensor.type(dtype, *args, **kwargs)


def _set_data(tensor: Tensor, data: Tensor) -> None:
    """Set `tensor.data`. Modules move this way, so tied weights stay tied and an optimizer keeps its parameters."""
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:  # torch allows that between the CPU and CUDA, but not meta
        become(tensor, data)


def _with_host_indices(index: Any) -> Any:
    """Turn lists in an index into CPU tensors. torch would make them meta tensors, and lose their values."""
    if isinstance(index, list) and index and all(isinstance(item, int) for item in index):
        return torch.tensor(index, device=CPU)
    return tuple(map(_with_host_indices, index)) if type(index) is tuple else index


def _get_item(tensor: Tensor, index: Any) -> Tensor:
    return tensor[_with_host_indices(index) if tensor.is_meta else index]


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    if tensor.is_meta and isinstance(value, int | float):
        value = torch.tensor(value, device=CPU).to(tensor.dtype)
    tensor[_with_host_indices(index) if tensor.is_meta else index] = value


def _if_on_card(function: Any, answer: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    """An entry for `_HANDLERS`, by which `answer` replaces `function` for the tensors on the modelled card."""

    def handler(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (answer if _is_on_card(tensor) else function)(tensor, *args, **kwargs)

    return function, handler


def _data_ptr(tensor: Tensor) -> int:
    return (memory.current().address_of(tensor) or 0) + int(tensor.storage_offset()) * tensor.element_size()


def _can_set_data(tensor: Tensor, data: Tensor) -> bool:
    moves = (tensor.is_cpu and _is_on_card(data)) or (data.is_cpu and _is_on_card(tensor))
    return moves or can_swap_data(tensor, data)


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("training") and not torch.is_grad_enabled():
        note = "The portable engine lacks the fused inference path of torch's transformer layers, which may need less."
        memory.current().notes[note] = None
    return torch.nn.functional.multi_head_attention_forward(*args, **kwargs)


_tensor: Any = Tensor  # for its descriptors
_HANDLERS: dict[Any, Callable[..., Any]] = dict(
    [
        (Tensor.to, _to),
        (Tensor.cuda, _cuda),
        (torch.nn.functional.multi_head_attention_forward, _multi_head_attention),
        (Tensor.type, _type),
        (Tensor.pin_memory, lambda tensor, *_: tensor),
        (Tensor.__getitem__, _get_item),
        (Tensor.__setitem__, _set_item),
        (_tensor.data.__set__, _set_data),
        (can_swap_data, _can_set_data),
        _if_on_card(_tensor.device.__get__, lambda _: CUDA),
        _if_on_card(_tensor.is_cuda.__get__, lambda _: True),
        _if_on_card(_tensor.is_meta.__get__, lambda _: False),
        _if_on_card(Tensor.get_device, lambda _: 0),
        _if_on_card(Tensor.data_ptr, _data_ptr),
        _if_on_card(Tensor.tolist, lambda tensor: tensor.cpu().tolist()),
        _if_on_card(Tensor.__repr__, lambda tensor, **_: repr(tensor.cpu())),
        _if_on_card(Tensor.__format__, lambda tensor, spec: format(tensor.cpu(), spec)),
    ]
)

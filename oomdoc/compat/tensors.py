"""Tensors' insides, and containers of tensors."""

from typing import Any

import torch
import torch.utils._device
from torch._prims_common import suggest_memory_format
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["suggest_memory_format", "tree_leaves", "tree_map"]

storage_id = torch._C._storage_address  # type: ignore[attr-defined]
can_swap_data = torch._has_compatible_shallow_copy_type


def id_of_storage(storage: torch.UntypedStorage) -> int:
    """The same number as `storage_id` gives for its tensors."""
    return storage._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of, if it is a view."""
    return tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been changed in place."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A sparse tensor's indices and values, whether it is coalesced or not."""
    return tensor._indices(), tensor._values()


def storage_over(address: int, size_bytes: int) -> Any:
    """A CPU storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size_bytes)


def become(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """Give a tensor other data, as `tensor.data = data` does, but between any two devices."""
    replacement = torch.Tensor._make_subclass(torch.Tensor, data, tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, replacement)  # type: ignore[attr-defined]


def default_device() -> torch.device | None:
    """The device that `torch.set_default_device` or `with torch.device(...)` has set."""
    return torch.utils._device.CURRENT_DEVICE


def constructors() -> set[Any]:
    """The functions that follow the default device."""
    return torch.utils._device._device_constructors()

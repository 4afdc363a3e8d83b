"""What the virtual device's tensors hold.

Device memory is host memory, so a CPU tensor can alias it. Most storages hold nothing, and their pages are never
touched. One is given values only when the program's course depends on them.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from oomdoc.compat.tensors import storage_id, storage_over
from oomdoc.engines.policy import Constant, State, Values, make_up, storage_elements
from oomdoc.engines.value_store import CPU, ValueStore

_known: dict[int, State] = {}  # by storage id. An entry is dropped when its storage dies


def state_of(tensor: torch.Tensor) -> State:
    return _known.get(storage_id(tensor)) if tensor.is_cuda and tensor.numel() else Values.EXACT


def any_holds_nothing(arguments: Iterable[Any]) -> bool:
    """Whether `state_of` is None for any tensor among a kernel's arguments, or in their lists."""
    for value in arguments:
        if isinstance(value, torch.Tensor):
            if value.is_cuda and _known.get(storage_id(value)) is None and value.numel():
                return True
        elif type(value) is list and any_holds_nothing(value):
            return True
    return False


def forget(tensor: torch.Tensor) -> None:
    if storage_id(tensor) in _known:
        _known[storage_id(tensor)] = None


def remember(tensor: torch.Tensor, state: Values | Constant) -> None:
    key = storage_id(tensor)
    if key not in _known:
        weakref.finalize(tensor.untyped_storage(), _known.pop, key, None).atexit = False
    _known[key] = state


def fills_its_storage(tensor: torch.Tensor) -> bool:
    return tensor.numel() == storage_elements(tensor)


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    on_host = storage_over(storage.data_ptr(), storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return empty.set_(on_host, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values on the CPU, made up now if it has none."""
    if not tensor.is_cuda:
        return tensor
    state = state_of(tensor)
    on_host = alias(tensor)
    if not isinstance(state, Values):
        whole = torch.empty(0, dtype=state.dtype if state else tensor.dtype, device=CPU)
        whole.set_(on_host.untyped_storage())  # type: ignore[call-overload]
        if state:
            whole.fill_(state.value)
        else:
            make_up(whole)
        remember(tensor, Values.EXACT if state else Values.GUESSED)
    return on_host


class _DeviceMemory(ValueStore):
    """Keeps values in the device's own memory. `STORE` is the only one, and lasts as long as the process."""

    def __init__(self) -> None:
        self._guesses: dict[tuple[str, int], str] = {}

    @property
    def guesses(self) -> dict[tuple[str, int], str]:
        return self._guesses

    def state_of(self, tensor: torch.Tensor) -> State:
        return state_of(tensor)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        return readable(tensor)

    def writable(self, tensor: torch.Tensor, is_exact: bool) -> torch.Tensor:
        remember(tensor, Values.EXACT if is_exact else Values.GUESSED)
        return alias(tensor)

    def forget(self, tensor: torch.Tensor) -> None:
        forget(tensor)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, beside: torch.Tensor) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=beside.device)


STORE = _DeviceMemory()

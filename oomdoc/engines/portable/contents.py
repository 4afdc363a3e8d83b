"""What the portable engine's tensors hold. A meta tensor has no memory, so its values lie beside it on the host."""

import torch

from oomdoc.engines.policy import MAX_GUESSED_FLOATS, MAX_INTEGERS, State, Values, is_integral, make_up, most_elements
from oomdoc.engines.portable import memory
from oomdoc.engines.portable.shapes import META
from oomdoc.engines.value_store import CPU, ValueStore


class _HostCopies(ValueStore):
    """Keeps values in host copies. It has no state itself: the copies belong to `memory.current()`."""

    @property
    def guesses(self) -> dict[tuple[str, int], str]:
        return memory.current().guessed_shapes

    def state_of(self, tensor: torch.Tensor) -> State:
        if not tensor.is_meta or not tensor.numel():
            return Values.EXACT
        resident = memory.current().resident(tensor)
        if resident is None or resident.values is None:
            return None
        return Values.EXACT if resident.is_exact else Values.GUESSED

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        resident = memory.current().resident(tensor)
        if resident is not None and resident.values is not None:
            return _view(resident.values, tensor)
        most_kept = MAX_INTEGERS if is_integral(tensor) else MAX_GUESSED_FLOATS
        is_kept = resident is not None and most_elements(tensor) <= most_kept
        made = torch.empty(most_elements(tensor) if is_kept else tensor.shape, dtype=tensor.dtype, device=CPU)
        if made.numel() <= MAX_INTEGERS:  # anything larger is fresh from the system, and all zeros
            make_up(made)
        if resident is None or not is_kept:
            return made
        resident.values = made.untyped_storage()
        resident.is_exact = False
        return _view(resident.values, tensor)

    def writable(self, tensor: torch.Tensor, is_exact: bool) -> torch.Tensor:
        resident = memory.current().resident(tensor)
        assert resident is not None
        if resident.values is None:
            resident.values = torch.UntypedStorage(resident.bytes, device=CPU)
        resident.is_exact = is_exact
        return _view(resident.values, tensor)

    def forget(self, tensor: torch.Tensor) -> None:
        resident = memory.current().resident(tensor)
        if resident is not None:
            resident.values = None

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, beside: torch.Tensor) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=META)
        memory.current().admit(tensor)
        return tensor


def _view(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=CPU)
    return empty.set_(storage, like.storage_offset(), like.size(), like.stride())  # type: ignore[call-overload]


STORE = _HostCopies()

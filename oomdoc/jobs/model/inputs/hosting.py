"""Learn which weights a model keeps on the CPU on purpose, from where it takes the data that meets them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from oomdoc.compat.tensors import become
from oomdoc.jobs.model.moving import weights_by_name
from oomdoc.system.units import first_few, format_bytes

_LOOKUPS = ("embedding", "embedding_bag", "index_select")


def left_on_host(model: nn.Module) -> frozenset[str]:
    """Name the weights on the CPU, if the model's own code has put others on the card. Call it before placing."""
    weights = weights_by_name(model)
    is_split = any(weight.is_cuda for weight in weights.values())
    return frozenset(name for name, weight in weights.items() if is_split and not weight.is_cuda)


class Hosting:
    """Moves weights back to the CPU, for one call of a model whose weights are all on the card.

    `Trier.attempt_at` makes one and calls the model inside `temporarily`. Its follower calls `before` for each
    operation, and `names` then says which weights were moved.

    A weight that meets only data on the CPU goes back there if it is a table, or if the model's code had left it there.
    Any other such meeting is the model's mistake, and fails as it would after `model.cuda()`.
    """

    def __init__(self, model: nn.Module, left: frozenset[str]) -> None:
        self._names = {id(weight): name for name, weight in weights_by_name(model).items()}
        self._left = left
        self._returned: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # each weight, and its data on the card

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._returned)

    def before(self, function: Any, tensors: list[torch.Tensor]) -> None:
        weights = {self._names[id(tensor)]: tensor for tensor in tensors if id(tensor) in self._names}
        data = [tensor for tensor in tensors if id(tensor) not in self._names]
        if not weights or not data or any(tensor.is_cuda or not tensor.dim() for tensor in data):
            return
        is_lookup = getattr(function, "__name__", "") in _LOOKUPS
        for name, weight in weights.items():
            if weight.is_cuda and (name in self._left or (is_lookup and weight.is_floating_point())):
                self._returned[name] = weight, weight.detach()
                become(weight, torch.empty_like(weight, device="cpu") if weight.is_floating_point() else weight.cpu())

    @contextlib.contextmanager
    def temporarily(self) -> Iterator[None]:
        """Put the weights on the card again afterwards, since the next call may be given other inputs."""
        try:
            yield
        finally:
            for weight, on_card in self._returned.values():
                become(weight, on_card)


def hosting_notes(model: nn.Module, names: tuple[str, ...]) -> list[str]:
    if not names:
        return []
    weights = weights_by_name(model)
    size = format_bytes(sum(weights[name].numel() * weights[name].element_size() for name in names))
    return [f"Left on the CPU, where the model uses it: {first_few(names)} ({size})."]

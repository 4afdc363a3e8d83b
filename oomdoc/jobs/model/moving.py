"""Put a model's weights on the device: tied ones stay tied, and those that belong on the CPU stay there."""

from collections.abc import Collection, Iterator

import torch
from torch import nn

from oomdoc.compat.tensors import storage_id


def move(module: nn.Module, device: torch.device, dtype: torch.dtype | None, staying: Collection[int] = ()) -> None:
    """Move a module to the device, and cast it. `staying` holds the ids of the weights to leave as they are."""
    aside = [(owner, name, weight) for owner, name, weight in _slots(module) if id(weight) in staying]
    for owner, name, _ in aside:
        setattr(owner, name, None)
    try:
        _materialise(module, device, dtype)
        module.to(device, dtype)
    finally:
        for owner, name, weight in aside:
            setattr(owner, name, weight)
    if aside:
        _materialise(module, torch.device("cpu"), None)


def has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def weights_by_name(model: nn.Module) -> dict[str, torch.Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def ids_of(model: nn.Module, names: Collection[str]) -> set[int]:
    return {id(weight) for name, weight in weights_by_name(model).items() if name in names} if names else set()


def _slots(module: nn.Module) -> Iterator[tuple[nn.Module, str, torch.Tensor]]:
    """Each place that holds a weight. A tied weight has several."""
    for owner in module.modules():
        for named in (owner.named_parameters, owner.named_buffers):
            yield from ((owner, name, weight) for name, weight in named(recurse=False, remove_duplicate=False))


def _materialise(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    """Give memory to what was built on `meta`. `to_empty` would untie it, and wipe the weights that have values."""
    made: dict[object, torch.Tensor] = {}
    for owner, name, weight in [slot for slot in _slots(module) if slot[2].is_meta]:
        # By storage, since accelerate's init_empty_weights wraps a tied weight in a new Parameter.
        place = (storage_id(weight), weight.storage_offset(), weight.shape, weight.stride())
        if place not in made:
            if weight.is_floating_point():
                data = torch.empty_like(weight, device=device, dtype=dtype)
            else:
                data = torch.zeros_like(weight, device=device)  # it may be read as indices
            made[place] = nn.Parameter(data, weight.requires_grad) if isinstance(weight, nn.Parameter) else data
        setattr(owner, name, made[place])

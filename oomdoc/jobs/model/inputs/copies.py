"""A copy of a model for one call, so that what the call caches, or leaves half done, does not reach the next."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from oomdoc.compat.modules import TABLES
from oomdoc.system import frames


@contextlib.contextmanager
def throwaway_copy(model: nn.Module) -> Iterator[nn.Module]:
    """Yield a copy that shares the weights. A tensor that it caches on a class or in a global is then dropped."""
    unset = [(owner, name) for owner in _shared_owners(model) for name, value in vars(owner).items() if value is None]
    try:
        yield _copied(model)
    finally:
        for owner, name in unset:
            if isinstance(vars(owner).get(name), torch.Tensor):
                setattr(owner, name, None)


def _copied(model: nn.Module) -> nn.Module:
    weights = [weight for weight in [*model.parameters(), *model.buffers()] if not nn.parameter.is_lazy(weight)]
    with contextlib.suppress(Exception):
        return copy.deepcopy(model, {id(weight): weight for weight in weights})
    # It holds something that cannot be copied, such as an open file or the result of weight_norm: share that too.
    parts = [*weights, *model.modules()]
    attributes = [value for module in model.modules() for name, value in vars(module).items() if name not in TABLES]
    kept = {id(part): part for part in parts}
    shared = [*weights, *(value for value in attributes if not _can_be_copied(value, kept))]
    with contextlib.suppress(Exception):
        return copy.deepcopy(model, {id(value): value for value in shared})
    return model


def _can_be_copied(value: Any, kept: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, kept)
    except Exception:
        kept.pop(id(value), None)
        return False
    return True


def _shared_owners(model: nn.Module) -> list[Any]:
    """The user's own classes of layer, and the files that define them."""
    own = list(filter(is_users, set(map(type, model.modules()))))
    return [*own, *{sys.modules[kind.__module__] for kind in own}]


def is_users(kind: type) -> bool:
    """Whether the class is defined in the user's own code."""
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return bool(filename and frames.origin_of(filename) == frames.USER)

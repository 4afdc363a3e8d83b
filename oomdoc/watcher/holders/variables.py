"""The shapes of the tensors that the running code has at hand."""

import re
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from oomdoc.compat.variables import locals_of
from oomdoc.system import frames
from oomdoc.watcher.holders.references import attributes_of
from oomdoc.watcher.observations import Variable

# These are judgements that bound the cost, since the variables are read at many steps.
_MAX_OBJECTS = 2000
_MAX_ITEMS = 64  # of one container
_MAX_DEPTH = 4  # containers, one inside another
_COMPARED_ITEMS = 4  # of a list, whose types show whether it is a record or a collection
_NO_PART_OF_A_BATCH = (nn.Module, nn.Parameter, Optimizer, Dataset, DataLoader, type, types.ModuleType)
_PRIVATE_HOPS = re.compile(r"\._\w+")


def tensor_variables(stack: Iterable[types.FrameType]) -> dict[tuple[str, str], Variable]:
    """Find the tensors in a stack's variables, by function and name, outermost first.

    Of the items of a list, as in `targets[…]['boxes']`, the largest counts.
    """
    found: dict[tuple[str, str], Variable] = {}
    telling = [frame for frame in stack if frames.origin_of(frame.f_code.co_filename) <= frames.LIBRARY]
    queue = deque(
        (frame.f_code.co_name, name, value, 0)
        for frame in reversed(telling)
        for name, value in list(locals_of(frame).items())
        if name != "self" and not str(name).startswith("_")
    )
    for _ in range(_MAX_OBJECTS):
        if not queue:
            break
        function, name, value, depth = queue.popleft()
        kind = type(value)
        if issubclass(kind, _NO_PART_OF_A_BATCH) or (callable(value) and not hasattr(kind, "keys")):
            continue
        if not issubclass(kind, torch.Tensor):
            parts = _parts_of(value) if depth < _MAX_DEPTH else ()
            queue += ((function, name + label, part, depth + 1) for label, part in parts)
        elif not value.is_nested:
            variable = Variable(_PRIVATE_HOPS.sub("", name), tuple(value.shape), is_computed=value.requires_grad)
            if variable.elements >= found.setdefault((function, name), variable).elements:
                found[function, name] = variable
    return found


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield an object's items or attributes, each with its label. The items of a collection share one label."""
    kind = type(value)
    items: Mapping[Any, Any] = value if issubclass(kind, dict) else attributes_of(value)
    if issubclass(kind, list | tuple):
        is_record = issubclass(kind, tuple) or len(set(map(type, value[:_COMPARED_ITEMS]))) > 1
        for index, item in enumerate(value[:_MAX_ITEMS]):
            label = f"[{index}]" if is_record else "[…]"
            yield label, item
    elif len(items) <= _MAX_ITEMS:
        for key, item in list(items.items()):
            if items is not value:
                yield f".{key}", item
            elif type(key) is str:
                yield f"[{key!r}]", item
            else:
                yield "[…]", item

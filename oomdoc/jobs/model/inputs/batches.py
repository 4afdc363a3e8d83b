"""Make a batch on the device, and hand it to the model."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from oomdoc.compat.tensors import tree_map
from oomdoc.jobs.model.inputs.graph_batches import make_structure
from oomdoc.jobs.plan import STRUCTURES, WHOLE, InputSpec, Plan, Size

_BOXES_PER_IMAGE = 8  # a judgement, since the model leaves it open
_BOX_SIDE_SHARE = 0.4  # of the image's side. With the next, it keeps every box inside the image
_BOX_SHIFT_SHARE = 1 / 16  # from one box to the next
_KEYPOINTS = 17  # of a person in COCO
# Low ids are often padding, so they are avoided in all but the smallest tables. Both numbers are judgements.
_LOWEST_ID = 3
_SMALL_TABLE_ENTRIES = 16
WITH_MASKS = 1  # as the `limit` of an input of boxes: what else the detector's targets hold
WITH_KEYPOINTS = 2


def make_batch(plan: Plan, batch: int, size: Size | None, device: torch.device) -> Any:
    text_lengths = [spec.width for spec in plan.inputs if spec.dtype == "int64" and spec.width]
    length = size[0] if size and len(size) == 1 else max(text_lengths, default=1)
    values = [
        make_structure(spec, plan, batch, device)
        if spec.fill in STRUCTURES
        else _make_input(spec, batch, size, length, device)
        for spec in plan.inputs
    ]
    if plan.packing == "bare":
        return values[0]
    if plan.packing == "tuple" or not all(spec.name for spec in plan.inputs):
        return tuple(values)
    return {spec.name: value for spec, value in zip(plan.inputs, values, strict=True)}


def _make_input(spec: InputSpec, batch: int, size: Size | None, length: int, device: torch.device) -> Any:
    if spec.fill in ("none", "constant"):
        return None if spec.fill == "none" else 1
    shape, dtype = spec.shape(batch, size), getattr(torch, spec.dtype)
    if spec.fill == "boxes":
        return [_objects(shape[-2:], spec.limit or 0, device) for _ in range(batch)]
    if spec.fill == "lengths":  # packing a sequence wants them on the CPU
        return torch.full(shape, length, dtype=dtype, device="cpu")
    if spec.fill != "random":
        return torch.full(shape, spec.fill == "ones", dtype=dtype, device=device)
    if dtype.is_floating_point:
        return torch.rand(shape, dtype=dtype, device=device)  # also valid as a probability
    limit = min(spec.limit or 1, torch.iinfo(dtype).max)
    lowest = _LOWEST_ID if limit > _SMALL_TABLE_ENTRIES else min(1, limit - 1)
    return torch.randint(lowest, limit, shape, dtype=dtype, device=device)


def _objects(sides: tuple[int, ...], extras: int, device: torch.device) -> dict[str, torch.Tensor]:
    """One image's targets for a detector. `extras` is `WITH_MASKS`, `WITH_KEYPOINTS` or 0."""
    height, width = sides
    starts = [index * _BOX_SHIFT_SHARE for index in range(_BOXES_PER_IMAGE)]
    corners = [
        [start * width, start * height, (start + _BOX_SIDE_SHARE) * width, (start + _BOX_SIDE_SHARE) * height]
        for start in starts
    ]
    targets = {
        "boxes": torch.tensor(corners, device=device),
        "labels": torch.ones(_BOXES_PER_IMAGE, dtype=torch.int64, device=device),
    }
    if extras == WITH_MASKS:
        targets["masks"] = torch.ones(_BOXES_PER_IMAGE, height, width, dtype=torch.uint8, device=device)
    if extras == WITH_KEYPOINTS:
        targets["keypoints"] = torch.ones(_BOXES_PER_IMAGE, _KEYPOINTS, 3, device=device)
    return targets


def moved(batch: Any, device: torch.device | None, float_dtype: torch.dtype | None) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.to(device, float_dtype if value.is_floating_point() else None)
        return value.to(device) if hasattr(value, "to") else value  # a tokenizer's output, or a graph

    return tree_map(move, batch)


def call_model(model: nn.Module, batch: Any, passed: int | None) -> Any:
    """Spread a batch over `forward`'s parameters. Items that it has no room for are taken to be labels."""
    if passed == WHOLE or not isinstance(batch, Mapping | tuple | list):
        return model(batch)
    if not isinstance(batch, Mapping):
        return model(*batch[:passed])
    parameters = inspect.signature(model.forward).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return model(**batch)
    known = {key: value for key, value in batch.items() if key in parameters}
    if not known:  # such as {"image": ..., "label": ...} for forward(x)
        required = [parameter for parameter in parameters.values() if parameter.default is parameter.empty]
        return model(*list(batch.values())[: len(required)])
    # Positional where possible, since forward hooks and wrappers often pass nothing else on.
    leading = []
    for name, parameter in parameters.items():
        if name not in known or parameter.kind is parameter.KEYWORD_ONLY:
            break
        leading.append(known.pop(name))
    return model(*leading, **known)

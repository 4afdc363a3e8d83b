"""Values for the small tensors that steer a program: masks, indices, `.item()` and shapes from data.

They are computed on the host. Where a value is needed and unknown, it is made up as on the virtual device.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload, schema_of
from oomdoc.compat.intercept import tensors_in
from oomdoc.engines import bounds, policy
from oomdoc.engines.policy import (
    MAX_FRESH_FLOATS,
    MAX_GUESSED_FLOATS,
    MAX_INTEGERS,
    State,
    Values,
    is_integral,
    make_up,
    most_elements,
)
from oomdoc.engines.portable import memory, shapes
from oomdoc.system import frames

CPU = torch.device("cpu")


@functools.cache
def _traits(operation: OpOverload) -> tuple[str, bool, bool]:
    """Its name, whether it is ever computed, and whether it ignores what its first argument holds."""
    name = operation.overloadpacket.__name__
    ignores_first = policy.overwrites(operation) or name.endswith("_like") or name.startswith("new_")
    return name, operation.namespace == "aten" and not policy.NEVER_COMPUTED.search(name), ignores_first


def _state_of(tensor: torch.Tensor) -> Values | None:
    if not tensor.is_meta or not tensor.numel():
        return Values.EXACT
    resident = memory.current().resident(tensor)
    if resident is None or resident.values is None:
        return None
    return Values.EXACT if resident.is_exact else Values.GUESSED


def _is_known(tensor: torch.Tensor) -> bool:
    return _state_of(tensor) is not None


def _is_exact(tensor: torch.Tensor) -> bool:
    return _state_of(tensor) is Values.EXACT


def _view(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=CPU)
    return empty.set_(storage, like.storage_offset(), like.size(), like.stride())  # type: ignore[call-overload]


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values on the host, made up now if it has none."""
    if not tensor.is_meta:
        return tensor
    resident = memory.current().resident(tensor)
    if resident is not None and resident.values is not None:
        return _view(resident.values, tensor)
    is_kept = resident is not None and most_elements(tensor) <= (
        MAX_INTEGERS if is_integral(tensor) else MAX_GUESSED_FLOATS
    )
    made = torch.empty(most_elements(tensor) if is_kept else tensor.shape, dtype=tensor.dtype, device=CPU)
    if made.numel() <= MAX_INTEGERS:  # anything larger is fresh from the system, and all zeros
        make_up(made)
    if resident is None or not is_kept:
        return made
    resident.values, resident.is_exact = made.untyped_storage(), False
    return _view(resident.values, tensor)


def _writable(tensor: torch.Tensor, is_exact: bool) -> torch.Tensor:
    resident = memory.current().resident(tensor)
    assert resident is not None
    if resident.values is None:
        resident.values = torch.UntypedStorage(resident.bytes, device=CPU)
    resident.is_exact = is_exact
    return _view(resident.values, tensor)


def _forget(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if (resident := memory.current().resident(tensor)) is not None:
            resident.values = None


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return readable(value)
    if isinstance(value, list | tuple):
        return [_on_host(each) for each in value]
    return CPU if isinstance(value, torch.device) else value


def _run_on_host(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return operation(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})


def follow(operation: OpOverload, args: Any, kwargs: dict[str, Any], outputs: list[torch.Tensor]) -> None:
    """After an operation: compute its outputs' values if that is worth it, or else forget what it overwrote."""
    name, is_computed, ignores_first = _traits(operation)
    mutates = schema_of(operation).is_mutable
    if is_computed and outputs and all(memory.current().resident(each) is not None for each in outputs):
        fills_all = not mutates or outputs[0].numel() == most_elements(outputs[0])
        inputs = tensors_in(args[1:] if ignores_first and fills_all else args)
        if _is_worth_computing(operation, inputs, outputs):
            try:
                return _compute(operation, args, kwargs, outputs, all(map(_is_exact, inputs)))
            except (RuntimeError, IndexError, TypeError):  # no CPU kernel, or made-up values that make no sense to it
                return _forget(outputs)
        if name in ("all", "any") and outputs[0].numel() <= MAX_INTEGERS:  # checks pass: all is finite, none is NaN
            _writable(outputs[0], is_exact=False).fill_(name == "all")
            return
    if mutates:
        _forget(outputs or tensors_in(args[:1]))


def _is_worth_computing(operation: OpOverload, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    """Within the policy, less what is trained and large constants, which this engine would have to write out."""
    if not is_integral(outputs[-1]):
        is_fresh = not any(each.is_meta for each in inputs)
        if any(each.requires_grad for each in inputs) or (is_fresh and most_elements(outputs[0]) > MAX_FRESH_FLOATS):
            return False
    states: list[State] = [_state_of(each) for each in inputs]
    return policy.is_worth_computing(operation, inputs, states, outputs, lambda each: each.is_meta)


def _compute(operation: OpOverload, args: Any, kwargs: Any, outputs: list[torch.Tensor], is_exact: bool) -> None:
    name, _, ignores_first = _traits(operation)
    mutates = schema_of(operation).is_mutable
    if ignores_first and not mutates:
        shape = args[0].shape if name.endswith("_like") else ()
        args = (torch.empty(shape, dtype=args[0].dtype, device=CPU), *args[1:])
    elif ignores_first and outputs[0].numel() == most_elements(outputs[0]):
        args = (_writable(args[0], is_exact), *args[1:])
    for tensor, computed in zip(outputs, tensors_in(_run_on_host(operation, args, kwargs)), strict=True):
        if not is_exact and computed.is_floating_point():
            computed.nan_to_num_(0.5)
        target = _writable(tensor, is_exact)
        if not mutates:
            target.copy_(computed)


def check_indices(name: str, args: tuple[Any, ...]) -> None:
    name = "_embedding_bag" if name == "embedding" else name  # which on CUDA is an index_select
    if name in bounds.LIMITS:
        bounds.check(name, args, lambda indices: readable(indices) if _is_exact(indices) else None)


def _upload(computed: torch.Tensor, is_exact: bool) -> torch.Tensor:
    tensor = torch.empty(computed.shape, dtype=computed.dtype, device=shapes.META)
    memory.current().admit(tensor)
    _writable(tensor, is_exact).copy_(computed)
    return tensor


def _note_guessed_shape() -> None:
    stack = list(frames.live_stack(sys._getframe()))
    if frame := frames.telling_frame(stack):
        memory.current().guessed_shapes[frame["filename"], frame["line"]] = None


def shape_from_values(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an operation whose result only the values can tell."""
    is_exact = all(map(_is_exact, tensors_in(args)))
    if not is_exact:
        _note_guessed_shape()
    computed = _run_on_host(operation, args, kwargs)
    if isinstance(computed, torch.Tensor):
        return _upload(computed, is_exact)
    return tuple(_upload(each, is_exact) for each in computed)


def _selected_count(mask: torch.Tensor) -> int:
    if not _is_exact(mask):
        _note_guessed_shape()
    is_readable = _is_known(mask) or mask.numel() <= MAX_INTEGERS
    return int(readable(mask).count_nonzero()) if is_readable else mask.numel()


def _nonzero(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if _is_known(args[0]) or args[0].numel() <= MAX_INTEGERS:
        return shape_from_values(operation, args, kwargs)
    return torch.empty(_selected_count(args[0]), args[0].dim(), dtype=torch.int64, device=shapes.META)


def _masked_select(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, mask = args
    repeats = math.prod(torch.broadcast_shapes(tensor.shape, mask.shape)) // max(1, mask.numel())
    return tensor.new_empty(_selected_count(mask) * repeats)


def _item(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return readable(args[0]).item()


def _equal(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return _run_on_host(operation, args, kwargs) if all(map(_is_known, args)) else args[0].shape == args[1].shape


def _keep_every_box(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Non-maximum suppression that suppresses nothing, which bounds what a detector can need."""
    _note_guessed_shape()
    return _upload(torch.arange(len(args[0]), device=CPU), is_exact=False)


def _top_evenly(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Ranking scores that are too many to make up still gives every expert its share of the tokens."""
    result = shapes.infer(operation, args, kwargs)
    scores, indices, dimension = args[0], result[1], args[2] if len(args) > 2 else -1
    if most_elements(scores) > MAX_GUESSED_FLOATS and indices.numel() <= MAX_INTEGERS:
        memory.current().admit(result[0])
        memory.current().admit(indices)
        policy.pick_evenly(_writable(indices, is_exact=False).movedim(dimension, -1), scores.shape[dimension])
    return result


READERS: dict[str, Callable[[OpOverload, Any, dict[str, Any]], Any]] = {
    "_local_scalar_dense": _item,
    "equal": _equal,
    "allclose": lambda operation, args, kwargs: not _is_known(args[0]) or _run_on_host(operation, args, kwargs),
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,  # so that an encoder takes its padded path
    "nonzero": _nonzero,
    "masked_select": _masked_select,
    "nms": _keep_every_box,
    "topk": _top_evenly,
    **dict.fromkeys(
        ("_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"), shape_from_values
    ),
}

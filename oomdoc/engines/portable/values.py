"""When the portable engine computes values on the host: for masks, indices, `.item()` and shapes from data."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload, schema_of
from oomdoc.compat.intercept import tensors_in
from oomdoc.engines import bounds, policy
from oomdoc.engines.policy import MAX_FRESH_FLOATS, MAX_GUESSED_FLOATS, MAX_INTEGERS, is_integral, most_elements
from oomdoc.engines.portable import memory, shapes
from oomdoc.engines.portable.contents import STORE
from oomdoc.engines.value_store import CANNOT_COMPUTE, CPU


def follow(operation: OpOverload, args: Any, kwargs: dict[str, Any], outputs: list[torch.Tensor]) -> None:
    """After an operation: compute its outputs' values if that is worth it, or else forget what it overwrote."""
    name, is_computed, ignores_first = _traits(operation)
    mutates = schema_of(operation).is_mutable
    if is_computed and outputs and all(memory.current().resident(output) is not None for output in outputs):
        fills_all = not mutates or outputs[0].numel() == most_elements(outputs[0])
        inputs = tensors_in(args[1:] if ignores_first and fills_all else args)
        if _is_worth_computing(operation, inputs, outputs):
            _compute(operation, args, kwargs, outputs, all(map(STORE.is_certain, inputs)))
            return
        if name in ("all", "any"):
            STORE.guess_all_or_any(name, None, outputs[0])
            return
    if mutates:
        for tensor in outputs or tensors_in(args[:1]):
            STORE.forget(tensor)


def check_indices(name: str, args: tuple[Any, ...]) -> None:
    name = "_embedding_bag" if name == "embedding" else name  # which on CUDA is an index_select
    if name in bounds.LIMITS:
        STORE.check_indices(name, args)


@functools.cache
def _traits(operation: OpOverload) -> tuple[str, bool, bool]:
    """Its name, whether it is ever computed, and whether it ignores what its first argument holds."""
    name = operation.overloadpacket.__name__
    ignores_first = policy.overwrites(operation) or name.endswith("_like") or name.startswith("new_")
    return name, operation.namespace == "aten" and not policy.NEVER_COMPUTED.search(name), ignores_first


def _is_worth_computing(operation: OpOverload, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    """The policy's answer, but no for what is trained and for large constants, which this engine would write out."""
    if not is_integral(outputs[-1]):
        is_fresh = not any(tensor.is_meta for tensor in inputs)
        is_large_constant = is_fresh and most_elements(outputs[0]) > MAX_FRESH_FLOATS
        if is_large_constant or any(tensor.requires_grad for tensor in inputs):
            return False
    states = [STORE.state_of(tensor) for tensor in inputs]
    return policy.is_worth_computing(operation, inputs, states, outputs, lambda tensor: tensor.is_meta)


def _compute(operation: OpOverload, args: Any, kwargs: Any, outputs: list[torch.Tensor], is_exact: bool) -> None:
    name, _, ignores_first = _traits(operation)
    overwritten = []
    if ignores_first and not schema_of(operation).is_mutable:
        shape = args[0].shape if name.endswith("_like") else ()
        args = (torch.empty(shape, dtype=args[0].dtype, device=CPU), *args[1:])
    elif ignores_first and outputs[0].numel() == most_elements(outputs[0]):
        overwritten = [id(args[0])]
    try:
        STORE.keep(operation, outputs, STORE.run_on_host(operation, args, kwargs, overwritten), is_exact)
    except CANNOT_COMPUTE:
        for tensor in outputs:
            STORE.forget(tensor)


def _masked_select(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, mask = args
    if not STORE.is_certain(mask):
        STORE.note_guess("masked_select")
    is_readable = STORE.state_of(mask) or mask.numel() <= MAX_INTEGERS
    count = int(STORE.readable(mask).count_nonzero()) if is_readable else mask.numel()
    repeats = math.prod(torch.broadcast_shapes(tensor.shape, mask.shape)) // max(1, mask.numel())
    return tensor.new_empty(count * repeats)


def _equal(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return STORE.run_on_host(operation, args, kwargs) if STORE.can_compare(args) else args[0].shape == args[1].shape


def _all_close(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return STORE.state_of(args[0]) is None or STORE.run_on_host(operation, args, kwargs)


def _keep_every_box(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Non-maximum suppression that suppresses nothing, which bounds what a detector can need."""
    STORE.note_guess("nms")
    return STORE.uploaded(torch.arange(len(args[0]), device=CPU), args[0], is_exact=False)


def _top_k(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `topk`, with even picks among many scores. Scores that are few enough are made up afterwards, by `follow`."""
    result = shapes.infer(operation, args, kwargs)
    if most_elements(args[0]) > MAX_GUESSED_FLOATS and result[1].numel() <= MAX_INTEGERS:
        for tensor in result:
            memory.current().admit(tensor)
        STORE.guess_ranking(operation, args, kwargs, result[1])
    return result


_SHAPED_BY_VALUES = (
    "nonzero",
    "_unique",
    "_unique2",
    "unique_dim",
    "unique_consecutive",
    "bincount",
    "repeat_interleave",
)
# The operations that make their own results, since they read values.
READERS: dict[str, Callable[[OpOverload, Any, dict[str, Any]], Any]] = {
    "_local_scalar_dense": lambda operation, args, kwargs: STORE.item(args[0]),
    "equal": _equal,
    "allclose": _all_close,
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,  # so that an encoder takes its padded path
    "masked_select": _masked_select,
    "nms": _keep_every_box,
    "topk": _top_k,
    **dict.fromkeys(_SHAPED_BY_VALUES, STORE.shape_from_values),
}

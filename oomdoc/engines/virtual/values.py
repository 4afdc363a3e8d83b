"""Give tensors values where a program's course depends on them: masks, indices, `.item()`, shapes from data.

Every operation still runs on the device, which allocates as usual. Where it is worth it, the CPU kernel then fills
in the result. engines/policy.py says where.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.autograd import in_plain_backward
from oomdoc.compat.dispatch import OpOverload, schema_of, without_overrides
from oomdoc.compat.intercept import Interception, Kernel, aten, cuda_operations, taking_numbers, tensors_in
from oomdoc.engines import bounds, policy
from oomdoc.engines.policy import (
    MAX_FRESH_FLOATS,
    MAX_INTEGERS,
    NEVER_COMPUTED,
    Constant,
    Values,
    is_integral,
    make_up,
    storage_elements,
)
from oomdoc.engines.value_store import CANNOT_COMPUTE
from oomdoc.engines.virtual import checks, contents, libraries, shapes, sparse
from oomdoc.engines.virtual.contents import STORE, any_holds_nothing, readable, state_of

# Not computed either, but they add to a tensor that was just filled, whose values must then be forgotten.
_ACCUMULATE = ("addmm_", "addbmm_", "baddbmm_", "baddbmm", "max_unpool2d", "max_unpool3d", "unfold_backward")
_RANKS = ("topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "mode", "median", "multinomial")


def install() -> None:
    def wanted(name: str) -> bool:
        return name.partition(".")[0] in (*bounds.LIMITS, *_ACCUMULATE) or not NEVER_COMPUTED.search(name)

    Interception([*cuda_operations(wanted), *map(aten, ("copy_", "cummax", "cummin"))], _wrap)
    torch.distributions.Distribution.set_default_validate_args(False)  # made-up probabilities do not sum to one
    for part in (shapes, sparse, libraries):
        part.install()


def _wrap(operation: OpOverload, native: Kernel) -> Kernel:
    """Wrap a kernel in the handler for its kind of operation, and in the check of its indices if it has one."""
    name = operation.overloadpacket.__name__
    handler: Callable[..., Any] = _HANDLERS.get(name, _compute)
    if name in _RANKS:
        handler = _rank
    elif "unique" in name or name == "nonzero":
        handler = shapes.from_values
    elif NEVER_COMPUTED.search(name):
        handler = _forget_results
    has_bounds = name in bounds.LIMITS
    is_arithmetic = handler is _compute and not policy.overwrites(operation)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_overrides():
            if has_bounds:
                STORE.check_indices(name, args)
            if not (is_arithmetic and any_holds_nothing(args)):
                return handler(operation, native, args, kwargs)
            # Nearly every call ends here, since floats that come of a tensor without values have none.
            result = native(*args, **kwargs)
            if isinstance(result, torch.Tensor) and result.is_floating_point():
                contents.forget(result)
                return result
            return _compute(operation, _returning(result), args, kwargs)

    return kernel


def _returning(result: Any) -> Kernel:
    """A stand-in for a kernel that has already run, or that need not."""
    return lambda *_, **__: result


@functools.cache
def _on_the_cpu(operation: OpOverload) -> Kernel:
    return taking_numbers(operation, operation)


def _forget_results(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    result = native(*args, **kwargs)
    for tensor in tensors_in(result):
        contents.forget(tensor)
    return result


def _compute(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Run an operation on the device, and then either compute its values on the CPU or forget them."""
    inputs = tensors_in(args[1:] if policy.overwrites(operation) else args)
    states = [state_of(tensor) for tensor in inputs]
    result = native(*args, **kwargs)
    outputs = [tensor for tensor in tensors_in(result) if tensor.is_cuda]
    if outputs and policy.is_worth_computing(operation, inputs, states, outputs, lambda tensor: tensor.is_cuda):
        exact = all(state not in (None, Values.GUESSED) for state in states)
        try:
            _fill_in(operation, args, kwargs, outputs, exact)
            return result
        except CANNOT_COMPUTE:
            pass
    for tensor in outputs:
        contents.forget(tensor)
    return result


def _fill_in(operation: OpOverload, args: Any, kwargs: Any, outputs: list[torch.Tensor], exact: bool) -> None:
    """Compute the outputs' values on the CPU. Raises one of `CANNOT_COMPUTE` if it cannot."""
    mutates = schema_of(operation).is_mutable
    written = {id(tensor) for tensor in outputs} if policy.overwrites(operation) or not args else set()
    written.update(id(tensor) for tensor in tensors_in(list(kwargs.values())) if mutates)
    written.difference_update(id(tensor) for tensor in tensors_in(args[1:] if policy.overwrites(operation) else args))
    for tensor in outputs:
        if mutates and not contents.fills_its_storage(tensor):  # the rest of the storage keeps what it held
            state = state_of(tensor)
            if state is None and not is_integral(tensor):
                raise TypeError("too little of the storage would be known")
            if state in (None, Values.GUESSED):
                exact = False
            written.discard(id(tensor))

    STORE.keep(operation, outputs, STORE.run_on_host(_on_the_cpu(operation), args, kwargs, written), exact)


def _fill(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Remember a fill of a whole storage as a constant, without writing it."""
    tensor = args[0]
    value = args[1] if len(args) > 1 else 0
    if isinstance(value, torch.Tensor) or in_plain_backward() or not contents.fills_its_storage(tensor):
        return _compute(operation, native, args, kwargs)
    contents.remember(tensor, Constant(value, tensor.dtype))
    return tensor


def _copy(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Carry values through a copy: to the host, from the host, or within the device."""
    target, source = args[:2]
    if not isinstance(source, torch.Tensor) or not target.numel():
        return _compute(operation, native, args, kwargs)
    if not target.is_cuda:
        with shapes.expecting_read_back():
            native(*args, **kwargs)
        state = state_of(source)
        if not STORE.is_certain(source):
            checks.note_read()
        if isinstance(state, Values):
            target.copy_(contents.alias(source))
        elif state and target.numel() <= MAX_INTEGERS:
            target.copy_(readable(source))
        elif target.numel() <= MAX_INTEGERS and not policy.is_packed(target):  # larger ones are fresh, and all zeros
            if storage_elements(source) <= MAX_FRESH_FLOATS:
                target.copy_(readable(source))
            else:
                make_up(target)
        return target
    if not source.is_cuda and not any(args[2:]) and source.shape == target.shape and target.is_contiguous():
        # Such an upload allocates nothing on the device, but may convert gigabytes on the host.
        return _compute(operation, _returning(target), args, kwargs)
    state = state_of(source)
    if state is None and target.is_floating_point():  # as in nearly every cast
        native(*args, **kwargs)
        contents.forget(target)
        return target
    if isinstance(state, Constant) and state.dtype == source.dtype and not in_plain_backward():
        native(*args, **kwargs)
        value = torch.full((), state.value, dtype=source.dtype, device="cpu").to(target.dtype).item()
        return _fill(aten("fill_.Scalar"), _returning(target), (target, value), {})
    return _compute(operation, native, args, kwargs)


def _item(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    value = STORE.item(args[0])
    return value if STORE.is_certain(args[0]) else checks.answer(value)


def _equal(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    is_equal = STORE.run_on_host(operation, args, kwargs) if STORE.can_compare(args) else native(*args, **kwargs)
    is_certain = args[0].shape != args[1].shape or all(map(STORE.is_certain, args))
    return is_equal if is_certain else checks.answer(is_equal)


def _all_or_any(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    mask = args[0]
    mask_state = state_of(mask)
    name = operation.overloadpacket.__name__
    result = _compute(operation, native, args, kwargs)
    if state_of(result) is None:
        STORE.guess_all_or_any(name, mask_state, result)
        is_attention_mask = mask.dim() == 4 and mask.shape[1] == 1
        if is_attention_mask and state_of(result) is Values.GUESSED:  # the model may now drop it
            STORE.note_guess(name)
    return result


def _rank(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Run `topk`, `sort` or the like, with even picks if the scores are unknown."""
    scores = args[0]
    if state_of(scores) is not None or not scores.dim():
        return _compute(operation, native, args, kwargs)
    result = _forget_results(operation, native, args, kwargs)
    indices = tensors_in(result)[-1]
    if indices.dtype == torch.int64 and indices.numel() <= MAX_INTEGERS and contents.fills_its_storage(indices):
        STORE.guess_ranking(operation, args, kwargs, indices)
    return result


def _shape_through_item(operation: OpOverload, native: Kernel, args: Any, kwargs: Any) -> Any:
    """Run an operation that reads its result's size from a tensor, and note a guess if that tensor is not exact."""
    if not STORE.is_certain(args[0]) and kwargs.get("output_size") is None:
        STORE.note_guess(operation.overloadpacket.__name__)
    return _compute(operation, native, args, kwargs)


_HANDLERS = {
    "fill_": _fill,
    "zero_": _fill,
    "copy_": _copy,
    "_local_scalar_dense": _item,
    "equal": _equal,
    "all": _all_or_any,
    "any": _all_or_any,
    "repeat_interleave": _shape_through_item,
}

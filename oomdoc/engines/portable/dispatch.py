"""Below autograd: turn each operation on the card into shapes, allocations and, where they matter, values."""

import functools
from typing import Any

import torch

from oomdoc.compat.autograd import current_node, in_plain_backward
from oomdoc.compat.dispatch import (
    UNSAFE_VIEW,
    Key,
    OpOverload,
    UncompiledMode,
    has_kernel,
    without_overrides,
)
from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.tensors import base_of
from oomdoc.engines.operations import MAX_INPUT_SHAPES, OperationCall, dtype_name
from oomdoc.engines.portable import composites, kernels, memory, shapes, values
from oomdoc.engines.portable.contents import STORE
from oomdoc.engines.portable.outputs import MAKERS
from oomdoc.engines.value_store import CPU
from oomdoc.system.errors import models_fault

_COMPOSITE = Key.CompositeImplicitAutograd
# On a card, autograd runs these in place if nothing else holds the first argument. On meta tensors it never does.
_IN_PLACE_IN_BACKWARD = ("add", "scatter_add", "scatter", "index_put", "index_add")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_NEEDS_ONE_DEVICE = ("convolution", "mm", "addmm", "bmm", "embedding")
_MAKERS = MAKERS | values.READERS


class Unsupported(NotImplementedError):
    """The model needs something that this engine cannot do. It is reported as the model's error, not as a crash."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the portable engine does not model {what}")
        models_fault(self)


class Dispatcher(UncompiledMode):
    """Runs each operation on the modelled card: infers its outputs, allocates for them, and follows their values.

    `runtime.prepare` makes one and enters it for the life of the process. torch then passes it every operation, below
    autograd. Views, and operations that do not involve the card, run untouched.
    """

    wants_meta = False  # while the user's code asks for the meta device itself

    def __torch_dispatch__(self, operation: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_overrides():
            kind = _kind(operation)
            if kind == "view":
                return operation(*args, **kwargs)
            card = memory.current()
            inputs = tensors_in(args)
            device = kwargs.get("device")
            from_card = any(card.resident(tensor) is not None for tensor in inputs)
            if device is not None and device.type == "cuda":
                kwargs["device"] = shapes.META
            elif not from_card and (device != shapes.META or self.wants_meta or _extends_meta(operation, inputs)):
                return operation(*args, **kwargs)
            if types and any(tensor_type is not torch.Tensor for tensor_type in types):
                return NotImplemented  # a subclass unwraps itself first
            if kind == "composite":  # only inference mode lets one get this far
                with self:
                    return composites.decompose(operation, args, kwargs)
            card.settle()
            first_clock = card.allocator.allocations
            outputs = None
            try:
                result = self._run(card, operation, args, kwargs)
                outputs = tensors_in(result)
                return result
            finally:
                if card.calls is not None and (outputs is None or card.allocator.allocations > first_clock):
                    card.calls.append(_described(card, operation, first_clock, inputs, outputs))

    def _run(self, card: memory.Memory, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        if name == "copy_" and not args[0].is_meta:
            return args[0].copy_(STORE.readable(args[1]))
        if kwargs.get("device") == CPU:
            return operation(STORE.readable(args[0]) if name == "_to_copy" else args[0], *args[1:], **kwargs)
        if name in _NEEDS_ONE_DEVICE and not all(tensor.is_meta for tensor in tensors_in(args)):
            raise models_fault(RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu"))
        if name in _INDEXING:
            args = (args[0], self._without_masks(card, name, args), *args[2:])
        values.check_indices(name, args)
        result = _result(name, operation, args, kwargs)
        outputs = [tensor for tensor in tensors_in(result) if tensor.is_meta]
        if any(tensor.layout != torch.strided for tensor in outputs):
            raise Unsupported("sparse tensors")
        if name in _IN_PLACE_IN_BACKWARD and _may_be_overwritten(args[0]):
            card.admit(result, reusing=card.resident(args[0]))
        elif rule := kernels.RULES.get(name):
            call = kernels.Call(card, outputs)
            try:
                rule(call, *args)
                call.make()
            finally:
                call.release()
        else:
            for tensor in outputs:
                card.admit(tensor)
        if name not in values.READERS or name == "topk":
            values.follow(operation, args, kwargs, outputs)
        return result

    def _without_masks(self, card: memory.Memory, name: str, args: Any) -> list[torch.Tensor | None]:
        """The indices with each mask turned into positions, as on a card, unless one value is written under it."""
        if name != "index" and args[2].numel() == 1:
            return args[1]
        indices: list[torch.Tensor | None] = []
        for index in args[1]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                indices += self._run(card, torch.ops.aten.nonzero.default, (index,), {}).unbind(1)
            else:
                indices.append(index)
        return indices


@functools.cache
def _kind(operation: OpOverload) -> str:
    """How to run an operation: a "view" allocates nothing, a "composite" calls others, and the rest are "kernel"."""
    if operation.namespace in ("prim", "profiler"):
        return "view"
    has = functools.partial(has_kernel, operation)
    if has(_COMPOSITE) and not has("CPU") and not has("CompositeExplicitAutograd"):
        return "composite"
    return "view" if operation.is_view or operation is UNSAFE_VIEW else "kernel"


def _extends_meta(operation: OpOverload, inputs: list[torch.Tensor]) -> bool:
    """Whether the device only comes from a tensor that is really on meta. `to_empty` names its own."""
    return any(tensor.is_meta for tensor in inputs) and operation is not torch.ops.aten.empty_like.default


def _result(name: str, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return _MAKERS.get(name, shapes.infer)(operation, args, kwargs)
    except NotImplementedError as error:
        if name.endswith("_") or name == "record_stream":
            return args[0]
        raise Unsupported(operation.name()) from error


def _may_be_overwritten(tensor: Any) -> bool:
    return in_plain_backward() and isinstance(tensor, torch.Tensor) and base_of(tensor) is None


def _described(
    card: memory.Memory,
    operation: OpOverload,
    first_clock: int,
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor] | None,
) -> OperationCall:
    """The entry for the log of operations. `outputs` is None if the call failed."""
    made = []
    for tensor in outputs or ():
        if address := card.address_of(tensor):
            made.append((address, tuple(tensor.shape), dtype_name(tensor.dtype)))
    # A lazy parameter refuses `shape`.
    input_shapes = tuple(tuple(tensor.size()) for tensor in inputs[:MAX_INPUT_SHAPES])
    name = operation.overloadpacket.__name__
    last_clock = card.allocator.allocations
    failed = outputs is None
    return OperationCall(name, first_clock, last_clock, input_shapes, tuple(made), current_node(), failed)

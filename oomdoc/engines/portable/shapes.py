"""Run an operation on meta tensors. Their kernels are slow Python, so each answer is remembered."""

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from oomdoc.compat.dispatch import OpOverload, schema_of
from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.tensors import id_of_storage

META = torch.device("meta")
_MAX_ANSWERS = 200_000  # after which all are dropped. A judgement, which bounds host memory where shapes keep changing
_FOREACH_WITH_NEW_RESULTS = ("sqrt", "neg", "abs", "add", "sub", "mul", "div", "maximum")
_PLAIN = frozenset({int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format})


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_answers: dict[Hashable, Any] = {}
_FIRST_ARGUMENT = object()  # the answer of an operation that works in place


def infer(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The operation's result, with new storages that are on no card yet."""
    kind = _kind(operation)
    if kind == "silent":
        return None
    if kind == "foreach":
        return [infer(torch.ops.aten.empty_like.default, (tensor,), {}) for tensor in args[0]]
    if kind == "uncached":
        return operation(*args, **kwargs)
    try:
        key = (operation, _signature(args), _signature(list(kwargs.items())) if kwargs else None)
    except TypeError:  # an argument that cannot be compared, such as a generator
        return operation(*args, **kwargs)
    answer = _answers.get(key)
    if answer is not None:
        return args[0] if answer is _FIRST_ARGUMENT else _rebuilt(answer)
    result = operation(*args, **kwargs)
    if len(_answers) >= _MAX_ANSWERS:
        _answers.clear()
    if kind == "in place":
        _answers[key] = _FIRST_ARGUMENT
    elif _is_all_new(tensors_in(result), tensors_in(args)):
        _answers[key] = _described(result)
    return result


@functools.cache
def _kind(operation: OpOverload) -> str:
    """How `infer` finds an operation's result, and whether it can remember it."""
    name = operation.overloadpacket.__name__
    schema = schema_of(operation)
    if schema.is_mutable and not schema.returns and operation.namespace == "aten":
        return "silent"  # optimizers' kernels, which change values only
    if name.startswith("_foreach_") and name.removeprefix("_foreach_") in _FOREACH_WITH_NEW_RESULTS:
        return "foreach"
    if name.startswith(("empty", "resize", "set_")) or torch.Tag.inplace_view in operation.tags:
        return "uncached"
    if schema.is_mutable:
        return "in place" if name.endswith("_") and len(schema.returns) == 1 else "uncached"
    return "functional"


def _signature(values: Any) -> tuple[Any, ...]:
    """All that a result's shape can depend on in these arguments, as a key. Raises TypeError if there is none."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts.append(value)
        elif isinstance(value, torch.Tensor):
            parts.append((value.size(), value.stride(), value.dtype, value.is_meta))
        elif kind is list or kind is tuple:
            parts.append(_signature(value))
        elif kind is float or kind is bool:
            parts.append((kind, value))  # 1.0 and True equal 1, and promote differently
        else:
            raise TypeError(kind)
    return tuple(parts)


def _is_all_new(outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    """Whether each output is the only tensor on a storage that it fills."""
    if not all(tensor.layout == torch.strided and tensor.is_meta and not tensor.is_conj() for tensor in outputs):
        return False
    output_storages = {id_of_storage(tensor.untyped_storage()) for tensor in outputs}
    input_storages = {id_of_storage(tensor.untyped_storage()) for tensor in inputs}
    if len(output_storages - input_storages) != len(outputs):
        return False
    return all(tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size() for tensor in outputs)


def _described(result: Any) -> Any:
    """A result with a `_Layout` in place of each tensor, from which `_rebuilt` makes new tensors."""
    if isinstance(result, torch.Tensor):
        return _Layout(result.size(), result.stride(), result.dtype)
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_described, result))
    return result


def _rebuilt(answer: Any) -> Any:
    if type(answer) is _Layout:
        return torch.empty_strided(answer.shape, answer.strides, dtype=answer.dtype, device=META)
    return type(answer)(map(_rebuilt, answer)) if isinstance(answer, list | tuple) else answer

"""CUDA's autocast for meta tensors, which torch's own kernels pass over.

torch says which operations it casts, and `torch.autocast("cuda")` switches them on and off as usual.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.compat.dispatch import (
    Key,
    KeySet,
    OpOverload,
    excluding_keys,
    include_key,
    operations_with_kernel,
    set_kernel,
    without_overrides,
)
from oomdoc.compat.intercept import Kernel, aten, tensors_in
from oomdoc.compat.tensors import base_of

_KEY = Key.AutocastCUDA
_TO_LOW_PRECISION = re.compile(r"conv|mm$|mv$|matmul|linear$|_cell$|attention|^(prelu|addr|einsum)$|vecdot|multi_dot")
_WITH_FLOAT32_RESULT = re.compile(r"(cum)?(prod|sum)|(log_)?softmax|linalg_(vector|matrix)_norm")
_TO_WIDEST = re.compile(r"addc(div|mul)|atan2|bilinear|cross|v?dot|grid_sampler|index_put|tensordot|scatter_add")
_LEFT_TO_TORCH = ("binary_cross_entropy", "_cudnn_rnn")  # it refuses the first, and we never call the second

_cast_weights: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id: a weight and its cast
_libraries: list[torch.library.Library] = []

Policy = Callable[[OpOverload, Any, dict[str, Any]], Any]


def install() -> None:
    library = torch.library.Library("aten", "FRAGMENT")
    for name in operations_with_kernel(_KEY.name):
        if name not in _LEFT_TO_TORCH:
            set_kernel(library, aten(name), _KEY.name, _kernel(aten(name)), takes_keys=False)
    _libraries.append(library)
    # Meta tensors lack the key. Outside autocast it is also excluded, and that wins.
    include_key(_KEY)
    patches.CLEAR_AUTOCAST_CACHE.wrap(_clear_both_caches)


def _clear_both_caches(clear_own_cache: Callable[[], None]) -> None:
    clear_own_cache()
    _cast_weights.clear()


def _kernel(operation: OpOverload) -> Kernel:
    name = operation.overloadpacket.__name__
    keys = KeySet(_KEY)
    policy: Policy = _in_float32
    if _WITH_FLOAT32_RESULT.fullmatch(name):
        policy = _with_float32_result
    elif _TO_WIDEST.fullmatch(name):
        policy = _in_widest
    elif _TO_LOW_PRECISION.search(name) and not name.startswith(("upsample", "_upsample")):
        policy = _in_low_precision

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with without_overrides(), excluding_keys(keys):
            return policy(operation, args, kwargs)

    return kernel


def _is_eligible(value: Any) -> bool:
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and value.is_meta and value.dtype != torch.float64


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast an argument, or each in a list. A weight's cast is cached, as torch's own autocast does."""
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and base_of(value) is None
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if id(value) not in _cast_weights:
        _cast_weights[id(value)] = value, value.to(dtype)
    return _cast_weights[id(value)][1]


def _call_in(dtype: torch.dtype, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    cast = [_cast(argument, dtype) for argument in reversed(args)]  # the order in which torch's C++ does it
    return operation(*reversed(cast), **kwargs)


def _in_low_precision(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.get_autocast_dtype("cuda"), operation, args, kwargs)


def _in_float32(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    return _call_in(torch.float32, operation, args, kwargs)


def _in_widest(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    is_wide = any(_is_eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))
    policy = _in_float32 if is_wide else _in_low_precision
    return policy(operation, args, kwargs)


def _with_float32_result(operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    states_dtype = kwargs.get("dtype") or any(isinstance(argument, torch.dtype) for argument in args)
    if _is_eligible(args[0]) and not states_dtype:
        kwargs["dtype"] = torch.float32
    return operation(*args, **kwargs)

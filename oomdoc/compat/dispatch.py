"""torch's dispatcher: operations, their keys and their kernels."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["OpOverload", "TorchDispatchMode"]

Key = torch._C.DispatchKey
KeySet = torch._C.DispatchKeySet
without_overrides = torch._C.DisableTorchFunction  # no mode or subclass sees what runs under it

HAS_FUSED_RMS_NORM = hasattr(torch.ops.aten, "_fused_rms_norm_backward")
UNSAFE_VIEW = torch.ops.aten._unsafe_view.default
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
flash_attention_forward = torch.ops.aten._flash_attention_forward  # in flash-attn's own layout
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
math_attention = torch.ops.aten._scaled_dot_product_attention_math.default
softmax_kernel = torch._softmax
log_softmax_kernel = torch._log_softmax


class UncompiledMode(TorchDispatchMode):
    """A dispatch mode without torch's guard against being compiled."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and the guard against that doubles an operation's cost


def schema_of(operation: OpOverload) -> Any:
    return operation._schema


def operations_with_kernel(key_name: str) -> list[str]:
    """The names, such as `add.Tensor`, of the aten operations that have a kernel for this dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key_name)
    return sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::"))


def has_kernel(operation: OpOverload, key: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)


def set_kernel(
    library: torch.library.Library, operation: OpOverload, key_name: str, kernel: Callable[..., Any], takes_keys: bool
) -> None:
    """Register a kernel. Unlike `Library.impl`, this may replace one that Python has registered."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "overriding a previously registered kernel"
        library.m.impl(operation.name(), key_name, kernel, takes_keys)  # type: ignore[union-attr]


def run_composite(operation: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return operation._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)


def keys_below_backend_select(keys: Any) -> Any:
    return keys & torch._C._dispatch_keyset_full_after(Key.BackendSelect)


def include_key(key: Any) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(key, True)  # type: ignore[attr-defined]


def excluding_keys(keys: Any) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(keys)


def remove_kernels(library: torch.library.Library) -> None:
    library.m.reset()  # type: ignore[union-attr]

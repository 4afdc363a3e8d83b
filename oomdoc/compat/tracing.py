"""TorchScript's tracer, which `torch.jit.trace` and the older ONNX exporter turn on.

While it is on, `size()` and `numel()` return tensors and add nodes to the job's graph, so oomdoc's code must keep out.
"""

from collections.abc import Callable
from typing import Any

import torch

is_tracing = torch._C._is_tracing
_TRACER = torch._C._dispatch_key_parse("Tracer")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that the tracer is paused while it runs."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return function(*args, **kwargs)
        state = torch._C._get_tracing_state()
        _set_state(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_state(state)

    return call


def _set_state(state: Any) -> None:
    # Inside `copy_`, torch has excluded the tracer's dispatch key, and would refuse a change of state.
    with torch._C._SetExcludeDispatchKeyGuard(_TRACER, False):  # type: ignore[attr-defined]
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

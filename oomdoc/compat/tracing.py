"""Keep oomdoc's code from being traced as if it were the job's.

`torch.jit.trace` and the older ONNX exporter make `size()` and `numel()` return tensors, and add nodes to the job's
graph. `torch.compile` compiles every function that runs at a graph break, even one that a kernel calls.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

is_tracing = torch._C._is_tracing
_TRACER = torch._C._dispatch_key_parse("Tracer")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function so that neither it nor what it calls is traced or compiled."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_tracing():
            return function(*args, **kwargs)
        state = torch._C._get_tracing_state()
        _set_state(None)
        try:
            return function(*args, **kwargs)
        finally:
            _set_state(state)

    _never_compile(call.__code__)
    return call


@functools.cache
def _never_compile(code: CodeType) -> None:
    """Make `torch.compile` skip this code and all that it calls, where torch has a way to."""
    evaluation: Any = torch._C._dynamo.eval_frame
    if hasattr(evaluation, "set_code_exec_strategy"):
        skip = evaluation._FrameAction.SKIP
        evaluation.set_code_exec_strategy(code, evaluation._FrameExecStrategy(skip, skip))


def _set_state(state: Any) -> None:
    # Inside `copy_`, torch has excluded the tracer's dispatch key, and would refuse a change of state.
    with torch._C._SetExcludeDispatchKeyGuard(_TRACER, False):  # type: ignore[attr-defined]
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]

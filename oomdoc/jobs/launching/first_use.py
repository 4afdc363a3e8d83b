"""Tell whether a process is a command's job, or only a step before it, such as a check that CUDA works."""

import atexit
import time
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.compat.intercept import tensors_in

# A process that runs a model for this long without training is the job, and not a step before it. A judgement: each
# trial that starts the command anew has to sit through the steps before the job.
_LONGEST_STEP_SECONDS = 5


class FirstUse:
    """Watches how a process uses the GPU. `JobSearch` makes one as torch is imported, which patches it for good.

    It calls `on_job` at the first backward pass on the card, once a model has run there for a while, or after running
    out of memory. A process that ends sooner calls `on_lesser_use` with "model" or "tensor", in case the command has
    no other.
    """

    def __init__(self, on_lesser_use: Callable[[str], None], on_job: Callable[[], None]) -> None:
        self._on_lesser_use = on_lesser_use
        self._on_job = on_job
        self._first_call_seconds: float | None = None
        torch.nn.modules.module.register_module_forward_pre_hook(self._on_call)
        patches.BACKWARD.wrap(self._on_backward)
        atexit.register(self._on_exit)

    def _on_call(self, module: torch.nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or not any(tensor.is_cuda for tensor in tensors_in(args)):
            return
        if self._first_call_seconds is None:
            self._first_call_seconds = time.monotonic()
            self._on_lesser_use("model")
        elif time.monotonic() - self._first_call_seconds > _LONGEST_STEP_SECONDS:
            self._on_job()

    def _on_backward(self, backward: Callable[..., None], losses: Any, *args: Any, **kwargs: Any) -> None:
        if any(loss.is_cuda for loss in tensors_in(losses)):
            self._on_job()
        backward(losses, *args, **kwargs)

    def _on_exit(self) -> None:
        if not torch.cuda.is_initialized():
            return
        if torch.cuda.memory_stats().get("num_ooms"):
            self._on_job()
        elif torch.cuda.max_memory_allocated():
            self._on_lesser_use("tensor")

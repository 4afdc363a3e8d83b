"""A job that uses the GPU in a child that `multiprocessing` has started."""

import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches


def fork_until_cuda_starts() -> None:
    """Make children by forking while that is possible, so that one can carry on the trial that it inherits."""
    import torch

    def start(spawn: Callable[[Any], Any], process: Any) -> Any:
        return spawn(process) if torch.cuda.is_initialized() else patches.FORK_PROCESS.get()(process)

    for point in patches.SPAWN_PROCESS if hasattr(os, "fork") else ():
        point.wrap_on_import(start)


def is_loaders_worker() -> bool:
    import torch

    return torch.utils.data.get_worker_info() is not None


def at_end_of_child(action: Callable[[BaseException | None], object]) -> None:
    """In such a child, call `action` with its error or None as it ends. Its code never returns to ours."""
    if multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, lambda: action(sys.exc_info()[1]), exitpriority=sys.maxsize)

"""A job that uses the GPU in a child that `multiprocessing` has started."""

import os
import sys
from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches

Ending = Callable[[BaseException | None], object]  # takes the error that ended the child, if one did

_endings: list[Ending] = []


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


def follow_children() -> None:
    """Make `at_end_of_child` work in each child from now on, and in this process if it is about to become one."""
    patches.RUN_CHILD.wrap(_run_child)


def at_end_of_child(ending: Ending) -> None:
    """In such a child, call `ending` as it ends. Its code never returns to ours."""
    _endings.append(ending)


def _run_child(bootstrap: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
    """Tell the endings before multiprocessing swallows the error. In Python 3.13 its own exit hooks come too late."""
    _endings.clear()  # they are the parent's
    own_run = process.run

    def run() -> None:
        try:
            own_run()
        finally:
            for ending in _endings:
                ending(sys.exc_info()[1])

    process.run = run
    return bootstrap(process, *args, **kwargs)

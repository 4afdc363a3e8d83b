"""`%load_ext oomdoc`: diagnose a cell that runs out of GPU memory, and release what its traceback pins."""

import gc
import sys
import traceback
from typing import TYPE_CHECKING, Any

from oomdoc.reports.terminal import display
from oomdoc.system.units import MIB, format_bytes

if TYPE_CHECKING:
    from oomdoc.trials.run.session import WatchedBlock


_NOTABLE_RELEASE_BYTES = MIB  # a judgement: less is not worth a line of output


class _Extension:
    """Watches each cell, and reports on one that runs out of memory.

    `load` makes one, and IPython calls `before_cell` and `after_cell` round each cell. The cell's `WatchedBlock` starts
    as soon as CUDA has, which may be in the middle of the cell or never.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._block: WatchedBlock | None = None
        self._in_cell = False
        self._is_waiting = False  # for CUDA to start

    def before_cell(self, *_: Any) -> None:
        from oomdoc.compat import cuda

        self._in_cell = True
        if not self._is_waiting:  # CUDA starts when the user's code wants it, after its CUDA_VISIBLE_DEVICES
            self._is_waiting = True
            cuda.when_started(self._start)

    def _start(self) -> None:
        self._is_waiting = False
        if self._in_cell and not self._block:
            from oomdoc.trials.run.session import WatchedBlock

            self._block = WatchedBlock()

    def after_cell(self, result: Any = None) -> None:
        from oomdoc.watcher.failures import out_of_memory_in

        block = self._block
        self._block = None
        self._in_cell = False
        error = getattr(result, "error_in_exec", None)
        if block and out_of_memory_in(error):
            assert error
            display(block.finish(error))
            self._release(error)
        elif block:
            block.stop()

    def _release(self, error: BaseException | None) -> None:
        """Free the last traceback, which IPython keeps for %debug, with every variable of every call in it."""
        import torch

        from oomdoc.watcher.failures import chain_of

        before_bytes = torch.cuda.memory_allocated()
        for cause in chain_of(error):
            traceback.clear_frames(cause.__traceback__)
            for frame, _ in traceback.walk_tb(cause.__traceback__):
                frame.f_locals  # noqa: B018  # reading it drops the copy that printing the traceback made
            cause.__traceback__ = None
        for name in ("last_traceback", "last_value", "last_type", "last_exc"):
            vars(sys).pop(name, None)
        self._shell.InteractiveTB.tb = None
        gc.collect()
        torch.cuda.empty_cache()
        freed_bytes = before_bytes - torch.cuda.memory_allocated()
        if freed_bytes >= _NOTABLE_RELEASE_BYTES:
            print(f"oomdoc released the {format_bytes(freed_bytes)} that this error's traceback was holding.")


def load(shell: Any) -> None:
    extension = shell._oomdoc = _Extension(shell)
    shell.events.register("pre_run_cell", extension.before_cell)
    shell.events.register("post_run_cell", extension.after_cell)


def unload(shell: Any) -> None:
    extension = vars(shell).pop("_oomdoc")
    extension.after_cell()
    shell.events.unregister("pre_run_cell", extension.before_cell)
    shell.events.unregister("post_run_cell", extension.after_cell)

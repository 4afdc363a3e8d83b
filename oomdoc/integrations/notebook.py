"""`%load_ext oomdoc`: diagnose a cell that runs out of GPU memory, and release what its traceback pins."""

import gc
import sys
import traceback
from typing import TYPE_CHECKING, Any

from oomdoc.reports.terminal import display
from oomdoc.system.units import MIB, format_bytes

if TYPE_CHECKING:
    from oomdoc.trials.run.session import Block


class _Extension:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._session: Block | None = None
        self._in_cell = self._is_waiting = False

    def before_cell(self, *_: Any) -> None:
        from oomdoc.compat import cuda

        self._in_cell = True
        if not self._is_waiting:  # CUDA starts when the user's code wants it, after its CUDA_VISIBLE_DEVICES
            self._is_waiting = True
            cuda.when_started(self._start)

    def _start(self) -> None:
        self._is_waiting = False
        if self._in_cell and not self._session:
            from oomdoc.trials.run.session import Block

            self._session = Block()

    def after_cell(self, result: Any = None) -> None:
        from oomdoc.watcher.failures import out_of_memory_in

        session, self._session, self._in_cell = self._session, None, False
        error = getattr(result, "error_in_exec", None)
        if session and out_of_memory_in(error):
            assert error
            display(session.finish(error))
            self._release(error)
        elif session:
            session.stop()

    def _release(self, error: BaseException | None) -> None:
        """IPython keeps the last traceback for %debug, and with it every variable of every call in it."""
        import torch

        from oomdoc.watcher.failures import chain_of

        before_bytes = torch.cuda.memory_allocated()
        for each in chain_of(error):
            traceback.clear_frames(each.__traceback__)
            for frame, _ in traceback.walk_tb(each.__traceback__):
                frame.f_locals  # noqa: B018  # reading it drops the copy that printing the traceback made
            each.__traceback__ = None
        for name in ("last_traceback", "last_value", "last_type", "last_exc"):
            vars(sys).pop(name, None)
        self._shell.InteractiveTB.tb = None
        gc.collect()
        torch.cuda.empty_cache()
        if (freed_bytes := before_bytes - torch.cuda.memory_allocated()) >= MIB:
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

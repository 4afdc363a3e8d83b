"""Running out that does not end a job: the script catches it, or it ends only one of its threads."""

import threading
from collections.abc import Callable

import torch

from oomdoc.watcher.failures import out_of_memory_in
from oomdoc.watcher.steps.events import ModelCall, StepListener


class CaughtErrors(StepListener):
    """Ends a trial whose job goes on after running out, since a script that skips such a batch does not fit."""

    def __init__(self, end: Callable[[Exception], None]) -> None:
        self.error: Exception | None = None
        self._end = end

    def on_error(self, error: Exception) -> None:
        if out_of_memory_in(error):
            self.error = error

    def on_call(self, call: ModelCall) -> None:
        self._end_if_caught()

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self._end_if_caught()

    def _end_if_caught(self) -> None:
        if self.error:
            self._end(self.error)


def when_thread_runs_out(action: Callable[[BaseException], None]) -> None:
    """Call `action`, in that thread, when one dies of running out. Python's own message is printed first."""
    print_error = threading.excepthook

    def hook(arguments: threading.ExceptHookArgs) -> None:
        print_error(arguments)
        if arguments.exc_value and out_of_memory_in(arguments.exc_value):
            action(arguments.exc_value)

    threading.excepthook = hook

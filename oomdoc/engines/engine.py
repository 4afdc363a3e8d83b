"""All that differs between engines, apart from the `Meter` that each opens. Imports torch only in a child process."""

import abc
import contextlib
import os
import sys
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from oomdoc.record.cards import Card

if TYPE_CHECKING:
    from oomdoc.engines.meter import Meter


class Engine(abc.ABC):
    name: str
    is_real = False
    runs_cuda = True  # PyTorch's own CUDA code, and so any script and any technique

    # In oomdoc's own process

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why it cannot run on this machine."""

    def environment(self) -> dict[str, str]:
        """The variables that put a new process on it."""
        return {}

    def can_fork_trials(self) -> bool:
        return sys.platform == "linux" and not os.environ.get("OOMDOC_NO_FORK")

    def prepare_machine(self) -> None:
        """Do what the device needs at its first use, and a guarded process may not do."""
        return None

    # In a worker, or in a script's process

    def prepare(self) -> None:
        """Before any of the user's code is imported. The process can still fork afterwards."""
        return None

    def insert(self, card: Card | None) -> None:
        """For a script, which may ask about the card before it uses it."""
        return None

    def building(self) -> AbstractContextManager[Any]:
        """Around the building of a model."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def open(self, card: Card | None, index: int = 0, cap_bytes: int | None = None, is_ours: bool = True) -> "Meter":
        """A simulated engine takes a card, and a real one a cap. A script's process is not ours to steer."""

    def has_touched_device(self) -> bool:
        """Whether a trial that is forked from here could no longer choose its card."""
        from oomdoc.compat import cuda

        pid = os.fork()
        if not pid:
            os._exit(int(cuda.is_in_bad_fork()))
        return bool(os.waitpid(pid, 0)[1])

    def is_device_as_new(self) -> bool:
        """After a trial. CUDA never is: it keeps plans, workspaces and its card."""
        return False

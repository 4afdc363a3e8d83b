"""Undo what a trial did to its process, so that the next can run there where there is no fork."""

import os
import sys

import torch

from oomdoc.compat import patches
from oomdoc.compat.modules import global_hook_tables
from oomdoc.compat.tensors import default_device
from oomdoc.system import frames


class Baseline:
    """A process's state before any of the user's code.

    A worker that cannot fork makes one before its first trial, and calls `restore` after each. Libraries stay
    imported: that is the time saved.
    """

    def __init__(self) -> None:
        self._packages = {name.partition(".")[0] for name in sys.modules}
        self._path = list(sys.path)
        self._folder = os.getcwd()
        self._environment = dict(os.environ)
        self._patch_count = patches.count()
        self._hooks = [(hooks, dict(hooks)) for hooks in global_hook_tables()]

    def restore(self) -> None:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] not in self._packages and _is_users(module):
                del sys.modules[name]
        sys.path[:] = self._path
        os.chdir(self._folder)
        for name in os.environ.keys() - self._environment.keys():
            del os.environ[name]
        os.environ.update(self._environment)
        patches.undo_since(self._patch_count)
        for hooks, original in self._hooks:
            hooks.clear()
            hooks.update(original)
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)
        if default_device():
            torch.set_default_device(None)


def _is_users(module: object) -> bool:
    filename = getattr(module, "__dict__", {}).get("__file__")
    return isinstance(filename, str) and filename.endswith(".py") and frames.origin_of(filename) == frames.USER

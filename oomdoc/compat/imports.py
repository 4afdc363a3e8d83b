"""Step into other packages' imports: act once one has finished, or hide a package from one."""

import contextlib
import importlib.abc
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

Action = Callable[[], None]


def after_import(name: str, action: Action, before: Action = lambda: None) -> None:
    """Run `action` once a module has been imported, which may be now.

    `before` runs just before the module's code does, and so only if the import is yet to start.
    """
    if name not in sys.modules:
        sys.meta_path.insert(0, _AfterImport(name, action, before))
        return
    spec = sys.modules[name].__spec__
    if getattr(spec, "_initializing", False):
        _when_initialised(spec, action)
    else:
        action()


def _when_initialised(spec: Any, action: Action) -> None:
    """Run `action` at the end of an import that is under way, such as that of the module that just imported torch."""

    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value and self.name in sys.modules:
                action()

    spec.__class__ = Watched


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that waits for one module.

    `after_import` puts it first in `sys.meta_path`. Python then calls `find_spec`, which lets the other finders find
    the module and wraps its loader. Once the module has run, the hook removes itself and calls the action.
    """

    def __init__(self, name: str, action: Action, before: Action) -> None:
        self._name = name
        self._action = action
        self._before = before
        self._is_searching = False  # its own search calls it again

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec:
            execute = spec.loader.exec_module

            def execute_then_act(module: types.ModuleType) -> None:
                self._before()
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = execute_then_act
        return spec


def is_importing(caller: types.FrameType) -> bool:
    """Whether the caller of a finder's `find_spec` is importing the module, and not just asking if there is one."""
    return caller.f_back is not None and caller.f_back.f_code.co_name == "_find_and_load_unlocked"


@contextlib.contextmanager
def hidden(package: str) -> Iterator[None]:
    """Make a package look uninstalled, so that a library imported meanwhile does without it.

    A package that is already imported stays visible.
    """
    if package in sys.modules:
        yield
        return
    sys.modules[package] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[package]

"""Put the running module into the Python stack, where the allocator's history records it at no further cost."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from oomdoc.compat.modules import call_directly
from oomdoc.system.frames import Frame

MARKER_FILE = "<oomdoc module>"


class ModuleMarkers:
    """Gives each module a copy of `call_directly` that is named by the module's number.

    The `Recorder` makes one, the step tracker asks `marker_for` at every call, and a `History` reads the stacks.
    """

    def __init__(self) -> None:
        self._markers: dict[int, Callable[..., Any]] = {}  # by id(module)
        self._modules: dict[str, tuple[int, str, weakref.ref[nn.Module]]] = {}  # by marker name: id, type
        self._spare: list[Callable[..., Any]] = []

    def marker_for(self, module: nn.Module) -> Callable[..., Any]:
        """The function through which to call a module."""
        return self._markers.get(id(module)) or self._add(module)

    def module_ids_in(self, frames: Sequence[Frame]) -> list[int]:
        """The ids of the modules that were running in a recorded stack, innermost first."""
        return [self._modules[name][0] for name in self._names_in(frames)]

    def module_types_in(self, frames: Sequence[Frame]) -> list[str]:
        return [self._modules[name][1] for name in self._names_in(frames)]

    def _names_in(self, frames: Sequence[Frame]) -> list[str]:
        return [
            frame["name"] for frame in frames if frame["filename"] == MARKER_FILE and frame["name"] in self._modules
        ]

    def _add(self, module: nn.Module) -> Callable[..., Any]:
        if self._spare:  # some scripts make a module at every step
            marker = self._spare.pop()
        else:
            code = call_directly.__code__.replace(co_filename=MARKER_FILE, co_name=str(len(self._modules)))
            marker = types.FunctionType(code, globals())
        key = id(module)
        reference = weakref.ref(module, lambda _: self._spare.append(self._markers.pop(key)))
        self._modules[marker.__code__.co_name] = (key, type(module).__name__, reference)
        self._markers[key] = marker
        return marker

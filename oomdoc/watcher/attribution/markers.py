"""Put the running module into the Python stack, where the allocator's history records it at no further cost."""

import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from oomdoc.compat import patches
from oomdoc.compat.modules import call_directly
from oomdoc.system.frames import Frame

MARKER_FILE = "<oomdoc module>"

CallRoot = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class ModuleMarkers:
    """Calls each module through a copy of `call_directly` whose name is that module's number."""

    def __init__(self) -> None:
        self.call_root: CallRoot | None = None  # wraps each outermost call
        self._markers: dict[int, Callable[..., Any]] = {}  # by id(module)
        self._modules: dict[str, tuple[int, str, weakref.ref[nn.Module]]] = {}  # by marker name: id, type
        self._spare: list[Callable[..., Any]] = []
        original = patches.MODULE_CALL.get()
        markers, add, inside = self._markers, self._add, False

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            marker = markers.get(id(module)) or add(module)
            if inside or not self.call_root:
                return marker(module, args, kwargs)
            inside = True
            try:
                return self.call_root(module, marker, args, kwargs)
            finally:
                inside = False

        self._patch = patches.MODULE_CALL.set(call)

    def remove(self) -> None:
        self._patch.close()

    def module_ids_in(self, frames: Sequence[Frame]) -> list[int]:
        """The ids of the modules that were running in a recorded stack, innermost first."""
        return [self._modules[name][0] for name in self._names_in(frames)]

    def module_types_in(self, frames: Sequence[Frame]) -> list[str]:
        return [self._modules[name][1] for name in self._names_in(frames)]

    def _names_in(self, frames: Sequence[Frame]) -> list[str]:
        return [each["name"] for each in frames if each["filename"] == MARKER_FILE and each["name"] in self._modules]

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

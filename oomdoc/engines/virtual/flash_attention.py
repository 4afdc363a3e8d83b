"""Put flash_functions.py in the place of the flash-attn package, where that is installed or the job must have it.

A job that only tries for the package must not get it: its fallback, which it would really run, may need more memory.
"""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches
from oomdoc.compat.fallbacks import survives_import_error
from oomdoc.compat.imports import after_import, is_importing
from oomdoc.engines.virtual import flash_functions
from oomdoc.system.errors import models_fault

_PACKAGE = "flash_attn"
_INTERFACE = "flash_attn.flash_attn_interface"
_KERNELS = "flash_attn_2_cuda"
_VERSION = "2.8.3"  # whose functions are stood in for
_ATTENTION = {name: function for name, function in vars(flash_functions).items() if name.startswith("flash_attn_")}
_PADDING = ("index_first_axis", "index_put_first_axis", "pad_input", "unpad_input")
_MODULES: dict[str, dict[str, Any]] = {
    _PACKAGE: {**_ATTENTION, "__version__": _VERSION},
    _INTERFACE: _ATTENTION,
    "flash_attn.bert_padding": {name: getattr(flash_functions, name) for name in _PADDING},
}
_IN_TRANSFORMERS = "flash_attention_2"
_ON_THE_HUB = ("kernels-community/flash-attn", "kernels-community/flash-attn2")  # the same kernels, as a download

_transformers_needs_it = False


def install() -> None:
    sys.meta_path.append(_MissingPackage())
    if _INTERFACE in sys.modules:  # it is what has just imported torch, and its kernels come next
        _replace_kernels()
    after_import(_INTERFACE, _replace_functions, before=_replace_kernels)
    patches.TRANSFORMERS_CHOOSE_ATTENTION.wrap_on_import(_choose_attention)
    patches.TRANSFORMERS_IMPORT_FLASH.wrap_on_import(_import_for_transformers)


def notes() -> list[str]:
    if not flash_functions.was_called:
        return []
    is_installed = _PACKAGE in sys.modules and not is_standing_in()
    advice = "" if is_installed else " A real run needs flash-attn installed."
    return [f"torch's own flash attention stood in for flash-attn, whose kernels cannot run here.{advice}"]


# Where it is not installed


class _MissingPackage(importlib.abc.MetaPathFinder):
    """Supplies the package to an import that would otherwise end the job.

    `install` puts it last in `sys.meta_path`, so Python asks it only for modules that are not installed.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _MODULES:
            return None
        if name == _PACKAGE:
            caller = sys._getframe(1)
            is_wanted = is_importing(caller) and not survives_import_error(caller)
        else:
            is_wanted = is_standing_in()
        return importlib.machinery.ModuleSpec(name, _StandIn(), is_package=name == _PACKAGE) if is_wanted else None


class _StandIn(importlib.abc.Loader):
    """Fills one module of the package with our functions."""

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])
        if module.__name__ == _PACKAGE:
            importlib.import_module(_INTERFACE)  # as the real one does


def is_standing_in() -> bool:
    """Whether the imported package is ours, and so lacks the rest of the real one."""
    return isinstance(getattr(sys.modules.get(_PACKAGE), "__loader__", None), _StandIn)


def explain(error: BaseException) -> str | None:
    """What to say of a failure to import a part of the package that has no stand-in."""
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] == _PACKAGE and is_standing_in():
        return "The virtual GPU stands in only for flash-attn's attention and padding. Install it to get the rest."
    return None


# Where it is installed: its Python code stays, without the compiled extension


def _replace_kernels() -> None:
    if not is_standing_in() and _KERNELS not in sys.modules:
        kernels = sys.modules[_KERNELS] = types.ModuleType(_KERNELS)
        vars(kernels).update(dict.fromkeys(("fwd", "bwd", "varlen_fwd", "varlen_bwd", "fwd_kvcache"), _refuse))


def _refuse(*_: Any) -> None:
    message = "The virtual GPU does not support direct calls of flash-attn's kernels. Measure this on a real GPU."
    raise models_fault(NotImplementedError(message))


def _replace_functions() -> None:
    vars(sys.modules[_INTERFACE]).update(_ATTENTION)


# In transformers, which looks for the package's metadata and otherwise downloads the kernels


def _choose_attention(choose: Callable[..., str], model: Any, *args: Any, **kwargs: Any) -> str:
    """Let a model have the flash attention that was asked for. transformers still checks that it suits the model."""
    global _transformers_needs_it
    wanted = args[0] if args else kwargs.get("attn_implementation")
    if wanted != _IN_TRANSFORMERS and wanted not in _ON_THE_HUB:
        return choose(model, *args, **kwargs)
    if not _transformers_needs_it and survives_import_error(sys._getframe()):
        return choose(model, *args, **kwargs)
    _transformers_needs_it = True
    kwargs.pop("attn_implementation", None)
    with patches.Undo() as undo:
        undo.enter_context(patches.TRANSFORMERS_HAS_HUB_KERNELS.set(lambda *_, **__: False))
        undo.enter_context(patches.TRANSFORMERS_REQUIRE_FLASH.set(lambda *_, **__: None))
        return choose(model, _IN_TRANSFORMERS, *args[1:], **kwargs)


def _import_for_transformers(load: Callable[..., Any], implementation: str | None, *args: Any, **kwargs: Any) -> Any:
    if implementation != _IN_TRANSFORMERS or not _transformers_needs_it:
        return load(implementation, *args, **kwargs)
    return (
        flash_functions.flash_attn_func,
        flash_functions.flash_attn_varlen_func,
        flash_functions.flash_attn_with_kvcache,
        flash_functions.pad_input,
        flash_functions.unpad_input,
    )

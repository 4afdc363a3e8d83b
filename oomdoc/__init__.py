"""A doctor for CUDA out-of-memory errors in PyTorch. Importing it does not import torch.

PYTEST_DONT_REWRITE: the guard imports it before pytest starts, which would otherwise warn of that.
"""

import importlib

from oomdoc.system.version import __version__

TYPE_CHECKING = False  # even `typing` takes a while to import
if TYPE_CHECKING:
    from oomdoc.api import probe, watch
    from oomdoc.record.schema import Record
    from oomdoc.system.errors import MeasureError, OomdocError, UsageError

__all__ = ["MeasureError", "OomdocError", "Record", "UsageError", "__version__", "probe", "watch"]
_HOMES = {"probe": "api", "watch": "api", "Record": "record.schema"}


def __getattr__(name: str) -> object:
    """Imported on use: this file runs before the command line can catch Ctrl-C, and in every guarded Python."""
    if name not in __all__:
        raise AttributeError(f"module 'oomdoc' has no attribute {name!r}")
    return getattr(importlib.import_module(f"oomdoc.{_HOMES.get(name, 'system.errors')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load_ipython_extension(shell: object) -> None:
    from oomdoc.integrations import notebook

    notebook.load(shell)


def unload_ipython_extension(shell: object) -> None:
    from oomdoc.integrations import notebook

    notebook.unload(shell)

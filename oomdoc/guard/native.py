"""The native guard (csrc/guard.h): a library of its own, which needs neither CUDA nor torch."""

import functools
from pathlib import Path

from oomdoc.system import compiling, debug

_SOURCES = Path(__file__).with_name("csrc")
_LIBRARY = "liboomdoc_guard.so"


@functools.cache
def libraries() -> tuple[Path, ...]:
    """The libraries to preload, built on first use. Empty if that fails, and the Python guard then takes over."""
    if not compiling.can_preload():
        return ()

    def fill(folder: Path) -> None:
        compiling.compile_library(folder / _LIBRARY, sorted(_SOURCES.glob("*.c")))

    try:
        return (compiling.cached_folder("guard", sorted(_SOURCES.glob("*.[ch]")), "", fill) / _LIBRARY,)
    except compiling.CannotBuild as reason:
        debug.log.debug("no native guard: %s", reason)
        return ()

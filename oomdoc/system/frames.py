"""Telling the user's code from libraries in a call stack."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from oomdoc.system.files import relative_path

Frame = Mapping[str, Any]  # filename, line, name; innermost first

_OWN_FOLDER = str(Path(os.path.abspath(__file__)).parents[1]).replace("\\", "/") + "/"
_STANDARD_FOLDER = sysconfig.get_path("stdlib").replace("\\", "/") + "/"
_SCRIPTS_FOLDER = sysconfig.get_path("scripts").replace("\\", "/")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)")
_PLUMBING = re.compile(r"/lib/python\d[\d.]*/|/Python\d+/Lib/|/torchinductor_|^<(?!ipython|stdin|python-input)")
_GENERATED = re.compile(r"/(\w+)(?:\.\w+){2,}\.py$")  # named after its package, as torch_geometric's are
_NATIVE = re.compile(r"^(\?*|.*\.(c|cc|cpp|cu|cuh|h|hpp|pyx|pxi|so[\d.]*|o|S))$")

USER, LIBRARY, TORCH, PLUMBING = range(4)  # from the most telling to the least

_MAX_SOURCE_CHARACTERS = 200  # of a line that a report quotes. A judgement: generated code may have huge lines

_start_folder = Path()


class Place(NamedTuple):
    """A line of code. `Place()` is one that is not known."""

    file: str | None = None
    line: int | None = None


@functools.lru_cache(maxsize=65536)
def origin_of(filename: str) -> int:
    """Whose code a file is: USER, LIBRARY, TORCH, or PLUMBING for oomdoc, Python itself and native code."""
    path = filename.replace("\\", "/")
    if path.startswith(_OWN_FOLDER) or _NATIVE.match(path) or is_console_script(path):
        return PLUMBING
    if installed := _INSTALLED.match(path):
        package = installed[1].split("/")[0]
        if package == "torch":
            return TORCH
        return PLUMBING if package in ("typer", "click") else LIBRARY
    generated = _GENERATED.search(path)
    if generated and generated[1] in sys.modules:
        return LIBRARY
    return PLUMBING if path.startswith(_STANDARD_FOLDER) or _PLUMBING.search(path) else USER


def is_console_script(filename: str) -> bool:
    """Whether it is one of the few lines that pip writes to start a package's command."""
    return os.path.dirname(filename).replace("\\", "/") == _SCRIPTS_FOLDER and not filename.endswith(".py")


def is_ours(filename: str) -> bool:
    return filename.replace("\\", "/").startswith((_OWN_FOLDER, "<oomdoc"))


def telling_frame(frames: Iterable[Frame], at_worst: int = LIBRARY) -> Frame | None:
    """The innermost frame in the user's code or, failing that, in a library. Frames run innermost first."""
    best = None
    best_origin = at_worst + 1
    for frame in frames:
        origin = origin_of(frame["filename"])
        if origin == USER:
            return frame
        if origin < best_origin:
            best = frame
            best_origin = origin
    return best


def short_path(filename: str) -> str:
    """A library's file from its package down; any other file as it is."""
    installed = _INSTALLED.match(filename.replace("\\", "/"))
    return installed[1] if installed else filename


def show_paths_from(folder: Path) -> None:
    """Make shown paths relative to the folder in which the user typed the command, wherever the job then goes."""
    global _start_folder
    _start_folder = folder
    shown_path.cache_clear()


@functools.cache
def shown_path(filename: str) -> str:
    """The user's files relative to the working folder, and a library's from its package down."""
    if origin_of(filename) != USER:
        return short_path(filename)
    return relative_path(filename, _start_folder) if os.path.isabs(filename) else filename


def location(frame: Frame | None) -> Place:
    return Place(shown_path(frame["filename"]), frame["line"]) if frame else Place()


def live_stack(frame: FrameType | None) -> Iterator[Frame]:
    while frame:
        yield {"filename": frame.f_code.co_filename, "line": frame.f_lineno, "name": frame.f_code.co_name}
        frame = frame.f_back


def nearest_caller(is_wanted: Callable[[Frame], bool]) -> Frame | None:
    """Use this in place of a `live_stack` that is kept in a variable and left unfinished.

    That is in a cycle with the frame that holds it, which keeps the tensors of every caller until a collection.
    """
    return next(filter(is_wanted, live_stack(sys._getframe(1))), None)


def users_place() -> Place | None:
    """The user's line that is running or, failing that, a library's."""
    frame = telling_frame(live_stack(sys._getframe()))
    return location(frame) if frame else None


def stack_of(error: BaseException) -> list[Frame]:
    return [
        {"filename": frame.f_code.co_filename, "line": line, "name": frame.f_code.co_name}
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__)))
    ]


def source_line(filename: str, line: int) -> str | None:
    return linecache.getline(filename, line).strip()[:_MAX_SOURCE_CHARACTERS] or None

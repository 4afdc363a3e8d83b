"""Where in the user's code something happened, exactly enough to rewrite it."""

import functools
import itertools
import os
import sys
from types import CodeType
from typing import Any, NamedTuple

from oomdoc.system import frames

_MAX_FRAMES = 16  # of the user's own. A judgement: only recursion goes deeper
_real_path = functools.cache(os.path.realpath)


class Site(NamedTuple):
    """A call that was running."""

    file: str  # a path with no links in it, or a notebook's cell
    line: int
    end: tuple[int, int] | None = None  # the call's last line, and its column in bytes. Python records them from 3.11


Stack = tuple[Site, ...]  # the user's own frames, innermost first


def users_stack() -> Stack:
    sites: list[Site] = []
    frame: Any = sys._getframe(1)
    while frame and len(sites) < _MAX_FRAMES:
        if frames.origin_of(frame.f_code.co_filename) == frames.USER:
            sites.append(
                Site(_real_path(frame.f_code.co_filename), frame.f_lineno, _end_of(frame.f_code, frame.f_lasti))
            )
        frame = frame.f_back
    return tuple(sites)


@functools.lru_cache(maxsize=4096)
def _end_of(code: CodeType, instruction: int) -> tuple[int, int] | None:
    if not hasattr(code, "co_positions"):
        return None
    positions = itertools.islice(code.co_positions(), instruction // 2, None)  # an instruction is two bytes
    _, line, _, column = next(positions, (None, None, None, None))
    return (line, column) if line and column else None

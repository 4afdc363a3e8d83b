"""Follows `enumerate(loader)` in a library's own loop, as rewriting.py does in the user's.

Otherwise its index would stay behind in a jump, while the counters that were copied from it moved on.
"""

import functools
import sys
import traceback
from collections.abc import Iterable
from typing import Any

from torch.utils.data import DataLoader

from oomdoc.jobs.tracing import hooks
from oomdoc.system import frames


def follow_callers_loops() -> None:
    """Give `enumerate` a new meaning in each library file that is running. Call it as a loader is made or opened."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frames.origin_of(frame.f_code.co_filename) == frames.LIBRARY:
            frame.f_globals.setdefault("enumerate", _enumerate)


def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterable[Any]:
    numbered = enumerate(iterable, start)
    if hooks.loops is None or hooks.is_compiling():
        return numbered
    behind_bar = getattr(iterable, "__dict__", {}).get("iterable")  # as tqdm and its like name it
    if not (isinstance(iterable, DataLoader) or isinstance(behind_bar, DataLoader)):
        return numbered
    caller = sys._getframe(1)
    return hooks.loops.follow(_site_at(caller.f_code.co_filename, caller.f_lineno), numbered)


@functools.cache
def _site_at(file: str, line: int) -> hooks.LoopSite:
    return hooks.LoopSite(file, line, is_generator=True)  # which it may be, so it is never cut

"""Python runs this at the start of every guarded process, since the guard puts this folder on PYTHONPATH.

A script may start any Python, so this file keeps to old syntax.
"""

import os
import sys


def _start_guard(here):  # type: (str) -> None
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(here)))
    sys.path.append(package_parent)
    try:
        from oomdoc.guard import inside

        inside.start()
    finally:
        sys.path.pop()


def _main():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        _start_guard(here)
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides
    except ImportError:
        sys.modules[__name__] = ours


_main()

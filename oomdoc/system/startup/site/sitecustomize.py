"""Python runs this at the start of every process that oomdoc guards or follows, since this folder is on PYTHONPATH.

A command may start any Python, so this file keeps to old syntax.
"""

import importlib
import os
import sys


def _from_oomdoc(module, here):  # type: (str, str) -> object
    package_parent = os.path.normpath(os.path.join(here, *[os.pardir] * 4))
    sys.path.append(package_parent)
    try:
        return importlib.import_module(module)
    finally:
        sys.path.pop()


def _main():  # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        if os.environ.get("OOMDOC_FOLLOWER"):
            _from_oomdoc("oomdoc.jobs.launching.following", here).restart()  # type: ignore[attr-defined]
        if os.environ.get("OOMDOC_SHADOW"):
            _from_oomdoc("oomdoc.guard.inside", here).start()  # type: ignore[attr-defined]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides
    except ImportError:
        sys.modules[__name__] = ours


_main()

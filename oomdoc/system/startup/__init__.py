"""How oomdoc's code gets into a new Python process: one that oomdoc starts, or one that the user's command does."""

import os
import sys

# This file is imported by every Python that a command starts, so it keeps to modules that Python has loaded anyway.
_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
_OWN_COMMAND = "import sys; sys.path[:] = [*filter(None, sys.path), *"


def python_command(module: str) -> list[str]:
    """The command that runs `main()` of one of oomdoc's modules.

    Unlike `-m`, this keeps the working folder off the path, where a user's `random.py` would shadow Python's.
    """
    return [sys.executable, "-c", f"{_OWN_COMMAND}{_own_folders()!r}]; import {module}; {module}.main()"]


def is_own_command(code: str) -> bool:
    """Whether this code, given to `python -c`, comes from `python_command`."""
    return code.startswith(_OWN_COMMAND)


def become(words: list[str]) -> None:
    """Replace this process with another program. It never returns."""
    import signal

    if os.name == "nt":  # where exec would leave our parent thinking that we had ended
        import subprocess

        os._exit(subprocess.call(words))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores, and a new program must not
        signal.signal(number, signal.SIG_DFL)
    os.execvp(words[0], words)


def variables() -> dict[str, str]:
    """The variables that make a new Python run site/sitecustomize.py before anything else.

    A shell script may set PYTHONPATH anew. Where the native guard is preloaded, it puts OOMDOC_STARTUP back in front.
    """
    folder = os.path.join(_HERE, "site")
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != folder]
    return {
        "PYTHONPATH": os.pathsep.join([folder, *others]),
        "OOMDOC_STARTUP": folder,
        "OOMDOC_FOLDERS": os.pathsep.join(_own_folders()),
    }


def _own_folders() -> list[str]:
    """Where oomdoc and the libraries that it needs are, for a Python of another environment."""
    if inherited := os.environ.get("OOMDOC_FOLDERS"):
        return inherited.split(os.pathsep)
    import psutil

    return list(dict.fromkeys([_PACKAGE_PARENT, os.path.dirname(os.path.dirname(psutil.__file__))]))

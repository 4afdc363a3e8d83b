"""Follow a command into every Python that it starts, through any shell, launcher or front end.

Whoever starts the command saves a `Follower` with `variables_for`, and adds those variables to its environment. Each
Python below it then runs system/startup/sitecustomize.py, which calls `restart`. That process starts again in `main`,
where the follower runs its program.
"""

import importlib.util
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from oomdoc.jobs.launching.program import SCRIPT, Program, split_python_line
from oomdoc.system import startup

if TYPE_CHECKING:
    import psutil

_FOLLOWER = "OOMDOC_FOLLOWER"  # the path of the pickled follower, which also marks the command's processes


class Follower(Protocol):
    def run(self, program: Program) -> None:
        """Run this process's program, or whatever is to happen in its place."""


def variables_for(follower: Follower, path: Path) -> dict[str, str]:
    path.write_bytes(pickle.dumps(follower))
    return {**startup.variables(), _FOLLOWER: str(path)}


def is_followed(environment: Mapping[str, str]) -> bool:
    """Whether a process that started with this environment has the same follower as this one."""
    return environment.get(_FOLLOWER) == os.environ[_FOLLOWER]


def processes_under(path: Path) -> "list[psutil.Process]":
    """The living processes that were given this follower, wherever their parents have gone."""
    import psutil

    found = []
    for process in psutil.process_iter(["environ"]):
        if (process.info["environ"] or {}).get(_FOLLOWER) == str(path):
            found.append(process)
    return found


def restart() -> None:
    """Replace this process with one that runs its program under the follower. Returns if there is nothing to follow."""
    flags, program = split_python_line(sys.orig_argv[1:])
    if not program or startup.is_own_command(program.target) or not os.path.isfile(os.environ[_FOLLOWER]):
        return
    if program.kind == SCRIPT and not _is_source_file(program.target):  # Python knows best what to do or say
        return
    if not importlib.util.find_spec("torch"):
        return
    driver, preloaded = os.environ.get("OOMDOC_DRIVER", ""), os.environ.get("LD_PRELOAD", "")
    if driver not in preloaded:
        os.environ["LD_PRELOAD"] = f"{driver}:{preloaded}"
    python, *start = startup.python_command(__name__)
    startup.become([python, *flags, *start, *sys.orig_argv])  # whole, so that `pkill -f` still finds it


def _is_source_file(path: str) -> bool:
    import zipfile

    return os.path.isfile(path) and not path.endswith(".pyc") and not zipfile.is_zipfile(path)


def main() -> None:
    from oomdoc.engines.virtual import ranks

    if ranks.is_left_out():
        return
    sys.orig_argv = sys.argv[1:]
    _, program = split_python_line(sys.orig_argv[1:])
    assert program
    follower: Follower = pickle.loads(Path(os.environ[_FOLLOWER]).read_bytes())
    follower.run(program)

"""Temporary folders that name their owner, so that a later run can sweep those of one that was killed."""

import contextlib
import os
import platform
import shutil
import stat
import tempfile
from pathlib import Path

import psutil

from oomdoc.system.errors import MeasureError

_OWNER = ".oomdoc-owner"


def make_folder(prefix: str, parent: Path | None = None) -> Path:
    folder = None
    try:
        parent = parent or Path(tempfile.gettempdir())
        _sweep(parent)
        folder = Path(tempfile.mkdtemp(prefix=f"oomdoc-{prefix}", dir=parent))
        mark_owner(folder, os.getpid())
    except OSError as error:
        if folder:
            remove(folder)
        raise MeasureError(f"Cannot make a temporary folder: {error}. Set TMPDIR to one with free space.") from None
    return folder


def mark_owner(folder: Path, pid: int) -> None:
    (folder / _OWNER).write_text(f"{pid} {_process_table()}", "utf-8")


def keep(folder: Path) -> None:
    """Leave a folder to the user: without an owner, no later run sweeps it."""
    (folder / _OWNER).unlink(missing_ok=True)


def remove(tree: Path) -> None:
    """Remove a tree in which a script may have made folders read-only."""
    for folder, subfolders, _ in os.walk(tree):
        for path in (Path(folder, name) for name in subfolders):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(tree, ignore_errors=True)


def _sweep(parent: Path) -> None:
    for folder in parent.glob("oomdoc-*"):
        with contextlib.suppress(OSError, ValueError):
            if folder.is_symlink() or (os.name == "posix" and folder.stat().st_uid != os.getuid()):
                continue
            pid, _, table = (folder / _OWNER).read_text("utf-8").partition(" ")
            if table == _process_table() and not psutil.pid_exists(int(pid)):
                remove(folder)


def _process_table() -> str:
    """Name the host and namespace in which our process ids are valid. Others may share the folder."""
    namespace = "/proc/self/ns/pid"
    return f"{platform.node()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"

"""Compile a library for LD_PRELOAD into the user's cache, once."""

import contextlib
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

_SHOWN_ERROR_CHARACTERS = 400  # the end of what the compiler said. A judgement: a few lines


class CannotBuild(Exception):
    """A library could not be compiled. The message finishes the sentence "It cannot start: ..."."""


def can_preload() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def prepended(variable: str, *paths: Path) -> str:
    """The variable's list of paths, with these in front."""
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def cached_folder(name: str, sources: Iterable[Path], settings: str, fill: Callable[[Path], None]) -> Path:
    """The folder that `fill` has filled for these sources and settings, now or on an earlier run."""
    digest = hashlib.sha256(f"{settings} {platform.machine()} {os.confstr('CS_GNU_LIBC_VERSION')}".encode())
    for path in sources:
        digest.update(path.read_bytes())
    problems = []
    for cache in _cache_folders():
        folder = cache / f"{name}-{digest.hexdigest()[:16]}"
        try:
            if not any(folder.glob("*.so")):
                _fill_apart(folder, fill)
            return folder
        except OSError as error:
            problems.append(f"{cache} ({error.strerror})")
    raise CannotBuild(f"it cannot write to {' or '.join(problems)}. Set XDG_CACHE_HOME to a folder with free space.")


def compile_library(library: Path, c_files: Iterable[Path], flags: Sequence[str] = ()) -> None:
    choices = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["cc"], ["gcc"], ["clang"]]
    compiler = next((choice for choice in choices if shutil.which(choice[0])), None)
    if not compiler:
        raise CannotBuild(f"there is no C compiler ({choices[0][0]}). Install one, such as with: apt install gcc.")
    flags = ["-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", *flags]
    command = [*compiler, *flags, "-o", str(library), *map(str, c_files), "-ldl", "-lpthread"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        last_output = done.stderr.strip()[-_SHOWN_ERROR_CHARACTERS:]
        raise CannotBuild(
            f"{compiler[0]} could not compile it. Check that the C library's headers are installed "
            f"(apt install libc6-dev) and that the disk has room. It said: {last_output}"
        )


def _cache_folders() -> list[Path]:
    folders = [Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute() / "oomdoc"]
    with contextlib.suppress(OSError):
        shared = Path(tempfile.gettempdir(), f"oomdoc-cache-{os.getuid()}")
        shared.mkdir(mode=0o700, exist_ok=True)
        if shared.lstat().st_uid == os.getuid():  # never preload what someone else put there
            folders.append(shared)
    return [folder for folder in folders if not re.search(r"[\s:]", str(folder))]  # LD_PRELOAD splits at these


def _fill_apart(folder: Path, fill: Callable[[Path], None]) -> None:
    """Fill a draft and rename it into place, so that two first runs at once are safe."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix="building-") as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        fill(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not any(folder.glob("*.so")):
                raise

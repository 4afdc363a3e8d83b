"""The shadow laid over the real files, in Python: what csrc/ does, for where that cannot load."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Sequence
from pathlib import Path, PurePath

from oomdoc.guard.caches import is_download
from oomdoc.guard.shadow import DELETED, ORIGIN_MARK, Shadow, read_origin, real_path
from oomdoc.system.errors import models_fault

_MAX_SYMLINKS = 40  # in one lookup: Linux's own limit
_PROCESS_FOLDER = re.compile(r"/proc/(\d+)")
# Devices other than disks and serial ports, and a process's own settings.
_CHANNELS = re.compile(
    r"/dev/(?!shm|tty[A-Z]|tty\.|cu\.|r?disk|sd|nvme)|/proc/(\d|self|thread-self)|\\\\\.\\|.*\\(nul|con)$",
    re.IGNORECASE,
)


def failure(number: int, path: str) -> OSError:
    return models_fault(OSError(number, os.strerror(number), path))


class ResolvedPath:
    """What a path meant to the script when it was looked up."""

    def __init__(
        self, path: str, source: str | None, stand_in: str, origins: str, folder: "ResolvedPath | None"
    ) -> None:
        """`folder` is the parent. With None, writes to this path pass: they are not diverted."""
        self.path = path  # absolute and free of symlinks
        self.stand_in, self.origins = stand_in, origins  # its spots under files/ and origins/
        self.passes = not folder
        self.has_origins: bool = bool(folder and folder.has_origins and _mode(origins))
        source = (self.has_origins and read_origin(origins)) or source
        real_mode = _mode(source) if source and source != DELETED else 0
        shadow_mode = _mode(stand_in) if folder and folder.in_shadow else 0
        self.source = source if real_mode else None  # the real file that shows through here
        self.in_shadow: bool = bool(shadow_mode)
        # A folder on both sides keeps its real identity.
        is_twin = source == path and stat.S_ISDIR(real_mode) and stat.S_ISDIR(shadow_mode)
        self.actual = self.source if self.source and (is_twin or not shadow_mode) else stand_in  # for the system
        mode = shadow_mode or real_mode
        self.exists, self.is_folder, self.is_link = bool(mode), stat.S_ISDIR(mode), stat.S_ISLNK(mode)


class Overlay:
    """Resolves and changes paths as the script sees them: the real files, with the shadow's changes on top.

    `PythonGuard` makes one. `Diversion` calls `find` for each path, and hands the result to the other methods. Those
    that touch the disk need the real functions of `os`, so they must run inside `real_files()`.
    """

    def __init__(self, shadow: Shadow, writable: Sequence[str]) -> None:
        self.shadow = shadow
        patterns = (re.escape(path[:-1]) if path.endswith("*") else rf"{re.escape(path)}([\\/]|$)" for path in writable)
        self._writable = re.compile("|".join(patterns) or "$^")

    def passes(self, path: str) -> bool:
        """Whether writes to this path are let through, and not diverted."""
        is_own = (path + os.sep).startswith(f"{self.shadow.folder}{os.sep}")
        process = _PROCESS_FOLDER.match(path)
        if process and int(process[1]) != os.getpid():
            return False
        return is_own or bool(self._writable.match(path) or _CHANNELS.match(path))

    def as_seen(self, actual: str) -> str:
        """The script's name for a path in the shadow."""
        is_inside = actual.startswith(f"{self.shadow.files}{os.sep}")
        return real_path(Path(actual).relative_to(self.shadow.files)) if is_inside else actual

    def find(self, path: str, follow: bool = True) -> ResolvedPath:
        """Resolve a path name by name, as the kernel would if the shadow's changes were real."""
        pending = list(PurePath(self.as_seen(os.getcwd()), path).parts)
        trail: list[ResolvedPath] = []
        for _ in range(_MAX_SYMLINKS):
            while pending:
                name = pending.pop(0)
                if name.endswith(os.sep):
                    trail = [self._root(name)]
                    continue
                if not (trail[-1].passes or trail[-1].is_folder):
                    raise failure(errno.ENOTDIR if trail[-1].exists else errno.ENOENT, path)
                trail = (trail[:-1] or trail) if name == ".." else [*trail, self.descend(trail[-1], name)]
                if trail[-1].is_link and (pending or follow) and not _CHANNELS.match(trail[-1].path):
                    pending[:0] = PurePath(os.readlink(trail.pop().actual)).parts
                    break
            else:
                return _as_download(trail) or trail[-1]
        raise failure(errno.ELOOP, path)

    def descend(self, folder: ResolvedPath, name: str) -> ResolvedPath:
        path, origins = os.path.join(folder.path, name), os.path.join(folder.origins, name)
        if self.passes(path):
            return ResolvedPath(path, path, path, origins, folder=None)
        source = folder.source and os.path.join(folder.source, name)
        return ResolvedPath(path, source, os.path.join(folder.stand_in, name), origins, folder)

    def names_in(self, folder: ResolvedPath) -> list[str]:
        if not folder.is_folder:
            raise failure(errno.ENOTDIR if folder.exists else errno.ENOENT, folder.path)
        real, *touched = (_listing(path) for path in (folder.source, folder.stand_in, folder.origins))
        changed = {name for names in touched for name in names} - {ORIGIN_MARK}
        present = (name for name in sorted(changed) if self.descend(folder, name).exists)
        return [*(name for name in real if name not in changed), *present]

    def room_for(self, place: ResolvedPath) -> str:
        """Return the path at which to create it, after making that path's folders in the shadow."""
        if not place.passes:
            os.makedirs(os.path.dirname(place.stand_in), exist_ok=True)
        return place.stand_in

    def writable_copy(self, place: ResolvedPath, with_content: bool = True) -> str:
        """Return the path to write to, after copying the real file into the shadow if it is not there yet."""
        if place.passes or (place.exists and not place.is_link and not os.path.isfile(place.actual)):
            return place.actual
        self.room_for(place)
        if place.source and not place.in_shadow and place.is_link:
            os.symlink(os.readlink(place.source), place.stand_in)
        elif place.source and not place.in_shadow:
            with open(place.source, "rb") as original, open(place.stand_in, "wb") as copy:
                if with_content:
                    shutil.copyfileobj(original, copy)
            shutil.copystat(place.source, place.stand_in)
        return place.stand_in

    def erase(self, place: ResolvedPath) -> None:
        """Take it out of the script's view, with all that it holds."""
        if place.source or place.has_origins:
            shutil.rmtree(place.origins, ignore_errors=True)
            self._set_origin(place, DELETED)
        if place.in_shadow:
            (shutil.rmtree if place.is_folder else os.unlink)(place.stand_in)

    def rename(self, old: ResolvedPath, new: ResolvedPath) -> None:
        """Rename in the script's view. Real files are not copied: the new name gets a mark of where they are."""
        self._check_rename(old, new)
        if old.path == new.path:
            return
        if old.passes or new.passes:
            if old.is_folder:
                raise failure(errno.EXDEV, old.path)  # on which shutil.move copies the folder
            shutil.move(self.writable_copy(old), self.room_for(new))
        else:
            shows_source = old.source and (old.is_folder or not old.in_shadow)
            self.erase(new)
            shutil.rmtree(new.origins, ignore_errors=True)
            for start, end in ((old.stand_in, new.stand_in), (old.origins, new.origins)):
                if os.path.lexists(start):
                    os.makedirs(os.path.dirname(end), exist_ok=True)
                    os.rename(start, end)
            self._set_origin(new, old.source if shows_source and old.source else DELETED)
        if not old.passes:
            self._set_origin(old, DELETED)

    def _check_rename(self, old: ResolvedPath, new: ResolvedPath) -> None:
        if not old.exists:
            raise failure(errno.ENOENT, old.path)
        if new.path.startswith(old.path + os.sep):
            raise failure(errno.EINVAL, new.path)
        if old.path.startswith(new.path + os.sep):
            raise failure(errno.ENOTEMPTY, new.path)
        if new.exists and old.is_folder != new.is_folder:
            raise failure(errno.ENOTDIR if old.is_folder else errno.EISDIR, new.path)
        if new.is_folder and old.path != new.path and self.names_in(new):
            raise failure(errno.ENOTEMPTY, new.path)

    def _root(self, anchor: str) -> ResolvedPath:
        drive = re.sub(r"\W", "", anchor)
        files, origins = (os.path.join(area, drive) for area in (self.shadow.files, self.shadow.origins))
        root = ResolvedPath(anchor, anchor, files, origins, folder=None)
        root.passes, root.in_shadow, root.has_origins = False, True, True
        return root

    @staticmethod
    def _set_origin(place: ResolvedPath, origin: str) -> None:
        mark = Path(place.origins, ORIGIN_MARK)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.unlink(missing_ok=True)  # an inherited one is a symlink
        mark.write_bytes(os.fsencode(origin))


def _as_download(trail: list[ResolvedPath]) -> ResolvedPath | None:
    """The last place as one that is really written, if a download may do so and the script has not changed it."""
    place = trail[-1]
    if not is_download(place.path):
        return None
    is_real = place.actual == place.path
    is_new = not place.exists and not place.has_origins and trail[-2].actual == trail[-2].path
    return ResolvedPath(place.path, place.path, place.path, place.origins, folder=None) if is_real or is_new else None


def _mode(path: str) -> int:
    try:
        return os.lstat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _listing(folder: str | None) -> list[str]:
    return os.listdir(folder) if folder and stat.S_ISDIR(_mode(folder)) else []

"""Python's file functions, and the best-known native ones, made to go through an `Overlay`."""

import contextlib
import errno
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from oomdoc.compat import guarding
from oomdoc.compat.patches import Point
from oomdoc.guard.overlay import Overlay, ResolvedPath, failure

Function = Callable[..., Any]
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_MACOS_PATH_BYTES = 1024

_thread = threading.local()


@contextlib.contextmanager
def real_files() -> Iterator[None]:
    """Switch the diversion off in this thread, for the length of the block."""
    previous, _thread.is_real = sees_real_files(), True
    try:
        yield
    finally:
        _thread.is_real = previous


def sees_real_files() -> bool:
    return getattr(_thread, "is_real", False)


def path_of_reader(descriptor: int) -> str | None:
    """The file or folder behind a descriptor that is open for reading only. Windows changes nothing through one."""
    if sys.platform == "win32":
        return None
    import fcntl

    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
        return None
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_MACOS_PATH_BYTES)).rstrip(b"\0"))
    with real_files():
        path = os.readlink(f"/proc/self/fd/{descriptor}")
    return path if os.path.isabs(path) else None  # as a pipe's is not


class Diversion:
    """Wraps the file functions of this process, so that they act on the overlay's view of the files.

    `PythonGuard` makes one, and the wrappers stay for good. Most functions are redirected: a `_to_*` method gives the
    path on which the real function then runs. Those that remove, rename or list are replaced.
    """

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        on_first_path: dict[str, Callable[..., str]] = {
            "stat access": self._to_read,
            "lstat readlink": self._to_read_link,
            "chdir": self._to_enter,
            "mkdir": self._to_create,
            "chmod utime chown truncate": self._to_change,
        }
        for names, locate in on_first_path.items():
            for name in names.split():
                self._redirect(Point("os", name), 0, "path", locate)
        for name in ("chmod", "utime", "chown"):
            for point in (Point("os", name), Point("os", f"f{name}")):
                point.wrap_on_import(functools.partial(self._change_by_path, name))
        if os.name == "nt":  # where these do not call os.stat
            for name in ("exists", "lexists", "isdir", "isfile"):
                Point("os.path", name).wrap_on_import(self._ask)
            self._redirect(Point("shutil", "copy2"), 1, "dst", self._to_copy_to)
        for point in guarding.OPENS:
            self._redirect(point, 0, "file", self._to_open)
        self._redirect(Point("os", "open"), 0, "path", self._to_open_descriptor)
        for name in ("symlink", "link"):
            self._redirect(Point("os", name), 1, "dst", self._to_create)
        self._redirect(Point("os", "link"), 0, "src", self._to_change)
        for names, act in {"remove unlink": self._remove, "rmdir": self._remove_folder, "listdir": self._list}.items():
            for name in names.split():
                self._replace(Point("os", name), act)
        self._replace(Point("os", "scandir"), self._scan)
        self._replace(Point("shutil", "rmtree"), self._remove_tree)
        for name in ("rename", "replace"):
            Point("os", name).wrap_on_import(self._rename)
        Point("os", "getcwd").wrap_on_import(lambda get: get() if sees_real_files() else overlay.as_seen(get()))
        self._redirect_libraries()

    def _redirect_libraries(self) -> None:
        for point, position, keyword in guarding.NATIVE_READERS:
            self._redirect(point, position, keyword, self._to_read)
        for point, position, keyword in guarding.NATIVE_WRITERS:
            self._redirect(point, position, keyword, self._to_overwrite)
        for point in guarding.SQLITE_CONNECTS:
            self._redirect(point, 0, "database", self._to_connect)
        self._redirect(guarding.HDF5_OPEN, 1, "name", self._to_open_hdf5)
        if sys.version_info < (3, 11):
            names = "stat listdir scandir chmod mkdir unlink link rmdir rename replace symlink readlink getcwd"
            for name, function in {"open": open, **{name: getattr(os, name) for name in names.split()}}.items():
                Point(guarding.OLD_PATHLIB, name).set(staticmethod(function)).pop_all()

    def _redirect(self, point: Point, position: int, keyword: str, locate: Callable[..., str]) -> None:
        """Wrap a function so that it runs on the path that `locate` gives for one argument and the ones after it."""

        def redirected(function: Function, *args: Any, **kwargs: Any) -> Any:
            path: Any = args[position] if position < len(args) else kwargs.get(keyword)
            if not _is_ours_to_find(path, kwargs):
                return function(*args, **kwargs)
            with real_files():
                options = {name: value for name, value in kwargs.items() if name != keyword}
                actual = locate(os.fsdecode(path), *args[position + 1 :], **options)
                is_unchanged = actual in (os.fsdecode(path), os.path.abspath(path)) and ".." not in os.fsdecode(path)
            located = path if is_unchanged else actual
            if position < len(args):
                args = (*args[:position], located, *args[position + 1 :])
            else:
                kwargs[keyword] = located
            try:
                return function(*args, **kwargs)
            except OSError as error:
                if error.filename == located:
                    error.filename = os.fspath(path)
                raise

        point.wrap_on_import(redirected)

    def _replace(self, point: Point, act: Callable[[str, Function], Any]) -> None:
        """Wrap a function so that `act` runs instead, with the path and a way to call the function on another."""

        def replaced(function: Function, *args: Any, **kwargs: Any) -> Any:
            path = args[0] if args else kwargs.get("path", ".")
            if not _is_ours_to_find(path, kwargs):
                return function(*args, **kwargs)
            with real_files():
                return act(os.fsdecode(path), lambda actual: function(actual, *args[1:], **_without_path(kwargs)))

        point.wrap_on_import(replaced)

    def _change_by_path(self, name: str, change: Function, *args: Any, **kwargs: Any) -> Any:
        """Make a change by path if it came by a reading descriptor, since that one refers to the real file."""
        is_descriptor = args and isinstance(args[0], int) and not sees_real_files()
        path = path_of_reader(args[0]) if is_descriptor else None
        return getattr(os, name)(self._overlay.as_seen(path), *args[1:], **kwargs) if path else change(*args, **kwargs)

    def _to_read(self, path: str, *_: Any, follow_symlinks: bool = True, **__: Any) -> str:
        try:
            return self._overlay.find(path, follow_symlinks).actual
        except OSError:  # the function has its own way to say so
            return str(self._overlay.shadow.folder / "missing")

    def _to_read_link(self, path: str, **_: Any) -> str:
        return self._to_read(path, follow_symlinks=False)

    def _to_enter(self, path: str) -> str:
        place = self._overlay.find(path)
        if place.is_folder and place.actual != place.path:  # renamed, so the working folder must tell its new name
            os.makedirs(place.stand_in, exist_ok=True)
        return place.actual

    def _to_create(self, path: str, *_: Any, **__: Any) -> str:
        place = self._overlay.find(path, follow=False)
        if place.exists:
            raise failure(errno.EEXIST, path)
        return self._overlay.room_for(place)

    def _to_change(self, path: str, *_: Any, follow_symlinks: bool = True, **__: Any) -> str:
        place = self._overlay.find(path, follow_symlinks)
        if place.is_folder and not place.passes:
            os.makedirs(place.stand_in, exist_ok=True)
            return place.stand_in
        return self._overlay.writable_copy(place)

    def _to_overwrite(self, path: str, *_: Any, **__: Any) -> str:
        return self._overlay.writable_copy(self._overlay.find(path), with_content=False)

    def _to_copy_to(self, path: str, **_: Any) -> str:
        return path if self._overlay.find(path).is_folder else self._to_overwrite(path)

    def _to_open(self, path: str, mode: str = "r", *_: Any, **__: Any) -> str:
        letters = {"w": os.O_TRUNC, "x": os.O_CREAT | os.O_EXCL, "a": os.O_CREAT, "+": os.O_RDWR}
        return self._to_open_descriptor(path, sum(flag for letter, flag in letters.items() if letter in mode))

    def _to_open_descriptor(self, path: str, flags: int, *_: Any, **__: Any) -> str:
        if not flags & WRITING_FLAGS:
            return self._to_read(path)
        if flags & os.O_EXCL and not self._overlay.find(path, follow=False).is_folder:  # which tempfile asks for
            return self._to_create(path)
        place = self._overlay.find(path)
        if place.is_folder and not place.passes:
            return self._to_change(path)
        return self._overlay.writable_copy(place, with_content=not flags & os.O_TRUNC)

    def _to_connect(self, database: str, *_: Any, **__: Any) -> str:
        return database if database.startswith((":memory:", "file:")) else self._to_change(database)

    def _to_open_hdf5(self, path: str, mode: str = "r", *_: Any, **__: Any) -> str:
        return self._to_open(path, mode)

    def _ask(self, ask: Function, path: Any) -> Any:
        if _is_ours_to_find(path, {}):
            with real_files():
                return ask(self._to_read(os.fsdecode(path)))
        return ask(path)

    def _remove(self, path: str, call: Function) -> None:
        place = self._overlay.find(path, follow=False)
        if place.passes:
            call(place.path)
        elif not place.exists or place.is_folder:
            raise failure(errno.EISDIR if place.exists else errno.ENOENT, path)
        else:
            self._overlay.erase(place)

    def _remove_folder(self, path: str, call: Function) -> None:
        place = self._overlay.find(path, follow=False)
        if place.passes:
            call(place.path)
        elif self._overlay.names_in(place):
            raise failure(errno.ENOTEMPTY, path)
        else:
            self._overlay.erase(place)

    def _remove_tree(self, path: str, call: Function) -> None:
        with contextlib.suppress(OSError):
            place = self._overlay.find(path, follow=False)
            if place.is_folder and not place.passes:
                self._overlay.erase(place)
                return
        call(self._to_read_link(path))  # which is ours to remove, or no folder: its handlers get that error

    def _rename(self, rename: Function, src: Any, dst: Any, **kwargs: Any) -> None:
        if not (_is_ours_to_find(src, kwargs) and _is_ours_to_find(dst, kwargs)):
            return rename(src, dst, **kwargs)
        with real_files():
            old, new = (self._overlay.find(os.fsdecode(path), follow=False) for path in (src, dst))
            if old.passes and new.passes:
                return rename(old.path, new.path)
            self._overlay.rename(old, new)

    def _list(self, path: str, call: Function) -> list[str]:
        place = self._overlay.find(path)
        return call(path) if _is_untouched(place, path) else self._overlay.names_in(place)

    def _scan(self, path: str, call: Function) -> Any:
        place = self._overlay.find(path)
        return call(path) if _is_untouched(place, path) else _Scan(path, self._overlay.names_in(place))


class _Entry:
    """As `os.DirEntry`, through the diverted functions."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)
        self.stat = functools.partial(os.stat, self.path)
        self.is_symlink = functools.partial(os.path.islink, self.path)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return os.lstat(self.path).st_ino


class _Scan(contextlib.ExitStack):
    """As what `os.scandir` returns."""

    def __init__(self, folder: str, names: list[str]) -> None:
        super().__init__()
        self._entries = (_Entry(folder, name) for name in names)

    def __iter__(self) -> "_Scan":
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)


def _is_ours_to_find(path: Any, kwargs: dict[str, Any]) -> bool:
    """Whether to divert this argument. A descriptor, or a path that starts from one, is left to the audit hook."""
    from_descriptor = any(name.endswith("dir_fd") and value is not None for name, value in kwargs.items())
    return isinstance(path, str | bytes | os.PathLike) and bool(path) and not from_descriptor and not sees_real_files()


def _is_untouched(place: ResolvedPath, spelling: str) -> bool:
    return not (place.in_shadow or place.has_origins) and place.source == os.path.realpath(spelling)


def _without_path(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "path"}

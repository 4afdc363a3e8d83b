"""One shadow folder on disk, as csrc/guard.h lays it out, and what it tells of the process that wrote to it."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

ORIGIN_MARK = ".oomdoc-origin"
DELETED = "-"


def read_origin(folder: str | Path) -> str | None:
    """Read a folder's origin mark: the real path that shows there, or DELETED. None if it has no mark.

    A mark is a symlink, or a plain file if the Python guard made it: Windows keeps symlinks for administrators.
    """
    mark = os.path.join(folder, ORIGIN_MARK)
    if os.path.islink(mark):
        return os.readlink(mark)
    return os.fsdecode(Path(mark).read_bytes()) if os.path.exists(mark) else None


class Shadow:
    """The folder that takes a guarded process's changes. All its state is on disk, so any process can make this object.

    `files` holds what was written, `origins` marks what was renamed or deleted, and `stopped` lists what the Python
    side of the guard stopped. `Guard` makes the run's shadow, and for each trial one that inherits from it. It reads
    `changes` and `stopped` before it removes one.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.files, self.origins = folder, folder / "files", folder / "origins"
        self._stopped = folder / "stopped"

    def of_trial(self, number: int) -> "Shadow":
        return Shadow(self.folder / f"trial-{number}")

    def note_stopped(self, kind: str, what: str) -> None:
        with contextlib.suppress(OSError), self._stopped.open("a") as file:
            file.write(json.dumps([kind, what]) + "\n")

    def stopped(self) -> Iterator[tuple[str, str]]:
        with contextlib.suppress(OSError, ValueError):
            for line in self._stopped.read_text().splitlines():
                kind, what = json.loads(line)
                yield kind, what

    def changes(self) -> dict[str, int]:
        """The paths that a real run would have left written, renamed or deleted, with the bytes that each takes."""
        changes = dict.fromkeys(self._renamed_or_deleted(), 0) | dict(self._written())
        return {path: size for path, size in changes.items() if "__pycache__" not in Path(path).parts}

    def clear(self) -> None:
        """Forget all changes. They are renamed aside: under the guard, a walk of `files` would see the real tree."""
        aside = Path(tempfile.mkdtemp(dir=self.folder))
        for area in filter(Path.exists, (self.files, self.origins)):
            area.rename(aside / area.name)
        self.files.mkdir()

    def inherit(self, base: "Shadow") -> None:
        """Show what `base` shows. Its files are not copied: they count as real ones that were renamed."""
        if base.origins.exists():
            shutil.copytree(base.origins, self.origins, symlinks=True)
        self._inherit_folder(base, Path(), Path(os.sep))
        if self.origins.exists():
            (self.folder / "changed").write_bytes(b"\1")

    def lay_over(self, path: str, content: bytes) -> str:
        """Make a real file show this content, and return its path without symlinks. Only for an unguarded process."""
        real = Path(path).resolve()
        copy = self.files.joinpath(real.drive.rstrip(":"), *real.parts[1:])
        copy.parent.mkdir(parents=True, exist_ok=True)
        with copy.open("xb") as file:  # never through a link that may be here already
            file.write(content)
        shutil.copymode(real, copy)
        # Python would take the real file's cached bytecode, if the two had the same size and second.
        modified_at = real.stat().st_mtime - 2
        os.utime(copy, (modified_at, modified_at))
        (self.folder / "changed").write_bytes(b"\1")
        return str(real)

    def _inherit_folder(self, base: "Shadow", folder: Path, source: Path | None) -> None:
        for entry in (base.files / folder).iterdir():
            path = folder / entry.name
            origin = read_origin(base.origins / path) or (str(source / entry.name) if source else DELETED)
            if entry.is_dir() and not entry.is_symlink():
                (self.files / path).mkdir()
                has_source = origin != DELETED and os.path.isdir(origin) and not os.path.islink(origin)
                if has_source or any(child.name != ORIGIN_MARK for child in (base.origins / path).glob("*")):
                    self._inherit_folder(base, path, Path(origin) if has_source else None)
                    continue
            mark = self.origins / path / ORIGIN_MARK
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.unlink(missing_ok=True)
            mark.symlink_to(entry)

    def _written(self) -> Iterator[tuple[str, int]]:
        for folder, subfolders, files in os.walk(self.files):
            relative = Path(folder).relative_to(self.files)
            for name in files + [name for name in subfolders if os.path.islink(os.path.join(folder, name))]:
                with contextlib.suppress(OSError):
                    yield real_path(relative / name), os.lstat(os.path.join(folder, name)).st_size
            is_new_and_empty = relative.parts and not (files or subfolders or os.path.isdir(real_path(relative)))
            if is_new_and_empty and not self._is_inherited(read_origin(self.origins / relative)):
                yield real_path(relative), 0

    def _renamed_or_deleted(self) -> Iterator[str]:
        for folder, _, _ in os.walk(self.origins):
            if (origin := read_origin(folder)) and not self._is_inherited(origin):
                path = real_path(Path(folder).relative_to(self.origins))
                if os.path.lexists(path) if origin == DELETED else origin != path:
                    yield path

    def _is_inherited(self, origin: str | None) -> bool:
        is_trials = self.folder.name.startswith("trial-")
        return bool(is_trials and origin and Path(origin).is_relative_to(self.folder.parent))


def real_path(relative: Path) -> str:
    """The real path that a path below `files` or `origins` mirrors. On Windows its first folder is the drive."""
    first, *rest = relative.parts
    return os.path.join(f"{first}:\\" if os.name == "nt" else f"/{first}", *rest)

"""Reading files as people save them, and writing them so that a failure loses nothing."""

import codecs
import contextlib
import os
import shutil
import uuid
from pathlib import Path

from oomdoc.system.errors import UsageError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(start: bytes) -> str:
    """The encoding that a text's byte order mark declares, or else UTF-8."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    return "utf-8"


def decode(content: bytes) -> str:
    return content.decode(encoding_of(content), errors="replace")


def check_writable(path: Path) -> None:
    """Refuse an output path now, not after minutes of measuring."""
    if path.is_dir():
        raise UsageError(f"Cannot write {path}: it is a folder. Name a file in it.")
    if is_stream(path):
        return
    folder = path.resolve().parent
    if not folder.is_dir():
        raise UsageError(f"Cannot write {path}: there is no folder {path.parent}. Create it, or choose another path.")
    if not os.access(folder, os.W_OK):
        raise UsageError(f"Cannot write {path}: its folder is read-only. Choose another path.")


def write_atomically(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    target = path.resolve()
    draft = target.with_name(f".oomdoc-{uuid.uuid4().hex[:12]}.tmp")
    try:
        if is_stream(path):
            path.write_bytes(data)
            return
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Nothing was changed. Free some space or choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def relative_path(path: str | Path, folder: str | Path) -> str:
    """`path` as seen from `folder`, with forward slashes."""
    try:
        return Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # another drive on Windows
        return Path(path).as_posix()


def is_stream(path: Path) -> bool:
    """Whether the path is a pipe or a device, which is written to and never replaced."""
    return path.exists() and not path.is_file() and not path.is_dir()

"""Read a user's Python file, however it was saved."""

import contextlib
import importlib.util
import linecache
from pathlib import Path

from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode, encoding_of
from oomdoc.system.units import MIB

MAX_SOURCE_BYTES = 16 * MIB  # a judgement: a larger file is taken for a wrong path, such as one to weights


def read_source(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_SOURCE_BYTES:
            raise UsageError(f"{path} is too large to be Python source. Check the path.")
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if encoding_of(content) == "utf-8":
        with contextlib.suppress(SyntaxError, UnicodeError):
            return importlib.util.decode_source(content)  # it may declare an encoding
    text = decode(content).replace("\r\n", "\n")
    linecache.cache[str(path)] = (len(text), None, text.splitlines(keepends=True), str(path))
    return text

"""Opening what `explain` is given, and telling by its content what it is."""

import base64
import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from oomdoc.explain.logs import Log, notebook_text, read_log
from oomdoc.explain.snapshots import DeviceHistory, device_histories, unpickle
from oomdoc.record import record_json
from oomdoc.record.schema import Record
from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode, encoding_of
from oomdoc.system.units import GIB, MIB, format_bytes

# Judgements, which bound the time and memory that a wrong or damaged file can take. Sizes are once unpacked.
MAX_LOG_BYTES = 16 * GIB
MAX_SNAPSHOT_BYTES = 2 * GIB
MAX_NOTEBOOK_BYTES = GIB
_MAX_WRAPPINGS = 4  # archives or compressed files, one inside another

_HEAD_BYTES = MIB  # the start of an input, from which its kind is told
_FIRST_ZIP_ENTRY_BYTES = 512  # enough to hold the name of an archive's first file
# An input is binary if its start has more control characters than this share, plus a few strays. Judgements too.
_SAMPLE_CHARACTERS = 8192
_CONTROL_SHARE = 0.02
_STRAY_CONTROL_CHARACTERS = 2

_EXPECTED = "Give oomdoc an error message, a log, a PyTorch memory snapshot or an oomdoc record."
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_PICTURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"%PDF")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_PLOTTED_SNAPSHOT = r'local_files\s*=\s*\[.{0,200}?"base64":\s*"'
_CONTROL_CHARACTERS = re.compile(r"[\x01-\x06\x0e-\x1a]")

Content = Log | list[DeviceHistory] | Record


def name_of(path: Path) -> str:
    return "The input" if str(path) == "-" else str(path)


def read_source(path: Path) -> Content:
    """Read the messages of a text, the devices of a snapshot, or a saved record. `-` is standard input."""
    name = name_of(path)
    try:
        if str(path) == "-":
            if sys.stdin is None:
                raise UsageError(f"Standard input is closed. {_EXPECTED}")
            return _recognised(_Source(sys.stdin.buffer, name))
        with path.open("rb") as file:
            return _recognised(_Source(file, name, path.stat().st_size))
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, gzip.BadGzipFile):
        raise UsageError(f"{name} is a compressed file that is cut short or damaged. Copy it again.") from None
    except MemoryError:
        raise UsageError(f"{name} is too large for this computer's memory. Use a smaller part of it.") from None
    except OSError as error:
        reads_like_message = " " in name and re.search(r"(?i)memory|error", name)
        if reads_like_message and not path.suffix.strip(".").isalnum():
            raise UsageError("That is not a file. To explain a message, run `oomdoc explain -` and paste it.") from None
        raise UsageError(f"Cannot read {name}: {error.strerror or error}. {_EXPECTED}") from None


class _Source(io.RawIOBase):
    """A stream, perhaps a pipe, whose start can be looked at before it is read, and which ends at a limit.

    `read_source` makes one for the input, and `_recognised` another for each layer that it unpacks. The caller looks
    at `head` to tell the kind, and then calls `as_log`, `as_snapshot` or `limited` once, for a stream of the whole.
    """

    def __init__(self, stream: IO[bytes], name: str, size_bytes: int = 0) -> None:
        self.stream = stream
        self.name = name
        self.size_bytes = size_bytes  # 0 for a pipe or an unpacked stream
        self.head = stream.read(_HEAD_BYTES)
        self._ended = len(self.head) < _HEAD_BYTES  # a terminal would wait for a second Ctrl-D
        self._unread = io.BytesIO(self.head)
        self._read_bytes = 0
        self._limit_bytes = 0
        self._refusal = ""

    def limited(self, limit_bytes: int, what: str, advice: str) -> IO[bytes]:
        """Give the whole input as a stream that raises `UsageError` past the limit."""
        self._limit_bytes = limit_bytes
        self._refusal = f"{self.name} is over the limit of {format_bytes(limit_bytes)} for {what}. {advice}"
        if self.size_bytes > limit_bytes:
            raise UsageError(self._refusal)
        return io.BufferedReader(self, MIB)

    def as_snapshot(self) -> IO[bytes]:
        return self.limited(MAX_SNAPSHOT_BYTES, "a snapshot", "Record it with a lower max_entries.")

    def as_log(self) -> IO[bytes]:
        return self.limited(MAX_LOG_BYTES, "a log", "Pipe in its end: tail -n 10000 FILE | oomdoc explain -")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        wanted_bytes = min(len(buffer), MIB)
        data = self._unread.read(wanted_bytes)
        if not data and not self._ended:
            data = self.stream.read(wanted_bytes)
        self._read_bytes += len(data)
        if self._read_bytes > self._limit_bytes:
            raise UsageError(self._refusal)
        buffer[: len(data)] = data
        return len(data)


def _recognised(source: _Source, wrappings: int = 0) -> Content:
    """Unpack an input, tell its kind from its start, and read it as that."""
    name = source.name
    if inner := _unwrapped(source):
        if wrappings >= _MAX_WRAPPINGS:
            raise UsageError(f"{name} is compressed many times over. Unpack it first.")
        return _recognised(_Source(inner, name), wrappings + 1)
    if _PICKLE.match(source.head):
        return device_histories(unpickle(source.as_snapshot(), name), name)
    head = decode(source.head)
    if source.head.startswith(_PICTURES):
        raise UsageError(f"{name} is a picture or a PDF. Copy the error as text and give oomdoc that.")
    if not head.strip():
        raise UsageError(f"{name} is empty. {_EXPECTED}")
    if _looks_binary(head):
        raise UsageError(f"{name} is a binary file of a kind that oomdoc does not read. {_EXPECTED}")
    if re.search(_PLOTTED_SNAPSHOT, head):
        return device_histories(unpickle(_plotted_pickle(source), name), name)
    content = _from_json(source, head) if _JSON.match(head) else None
    return content or read_log(source.as_log(), encoding_of(source.head))


def _looks_binary(head: str) -> bool:
    sample = head[:_SAMPLE_CHARACTERS]
    return len(_CONTROL_CHARACTERS.findall(sample)) > _CONTROL_SHARE * len(sample) + _STRAY_CONTROL_CHARACTERS


def _unwrapped(source: _Source) -> IO[bytes] | None:
    """Open what is inside a compressed file, or a zip of one file. None for any other input."""
    for magic, decompressed in _DECOMPRESSORS.items():
        if source.head.startswith(magic):
            return decompressed(source.as_log())
    if not source.head.startswith(b"PK\x03\x04"):
        return None
    if b"/data.pkl" in source.head[:_FIRST_ZIP_ENTRY_BYTES] and source.size_bytes > MAX_SNAPSHOT_BYTES:
        raise UsageError(f"{source.name} is a checkpoint, not a snapshot. Use `oomdoc probe` on the model's source.")
    try:
        archive = zipfile.ZipFile(source.stream if source.size_bytes else io.BytesIO(source.as_snapshot().read()))
        files = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        files = [name for name in files if name.endswith("/data.pkl")] or files  # from torch.save
        if len(files) != 1:
            raise UsageError(f"{source.name} is an archive of {len(files)} files. Unpack it and give oomdoc one.")
        return archive.open(files[0])
    except (RuntimeError, ValueError):
        raise UsageError(f"{source.name} is an archive that oomdoc cannot open. Unpack it first.") from None


def _plotted_pickle(source: _Source) -> IO[bytes]:
    """Extract the snapshot from a page made by torch.cuda._memory_viz."""
    if match := re.search(_PLOTTED_SNAPSHOT + r'([^"]*)"', decode(source.as_snapshot().read())):
        with contextlib.suppress(ValueError):
            return io.BytesIO(base64.b64decode(match[1]))
    raise UsageError(f"{source.name} is a memory plot whose snapshot is cut short or damaged. Copy it again.")


def _from_json(source: _Source, head: str) -> Content | None:
    """Read a notebook, a record or a snapshot. None for JSON of any other kind, which may be a log."""
    name = source.name
    if re.search(r'"cells"\s*:\s*\[', head):
        notebook = _parsed(source.limited(MAX_NOTEBOOK_BYTES, "a notebook", "Paste the error instead."), name)
        text = notebook_text(notebook) if isinstance(notebook, dict) else ""
        return read_log(io.BytesIO(text.encode(errors="replace")))
    if re.search(r'"format"\s*:', head) and re.search(r'"findings"\s*:\s*\[', head):
        stream = source.limited(record_json.MAX_RECORD_BYTES, "a record", "Check the path.")
        return record_json.loads(decode(stream.read()), name)
    if re.search(r'"device_traces"\s*:\s*\[|"total_size"\s*:', head) and re.search(r'"(?:blocks|action)"\s*:', head):
        return device_histories(_parsed(source.as_snapshot(), name), name)
    return None


def _parsed(stream: IO[bytes], name: str) -> Any:
    try:
        return json.loads(decode(stream.read()))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is JSON that is cut short or damaged ({error}). Copy it again.") from None

"""Tell from a Linux program's file whether it makes its system calls itself, past libc and so past the overlay."""

import contextlib
import struct

_ELF_64_BIT = b"\x7fELF\x02"
_HEADER = struct.Struct("<32xQ14xHH")  # where the segments are listed, the size of an entry, and their count
_SEGMENT = struct.Struct("<I4xQ16xQ")  # its type, and its place and size in the file
_INTERPRETER, _NOTES = 3, 4
_GO_NOTE = b"\4\0\0\0Go\0\0"  # the type and owner of Go's build id
_MAX_NOTE_BYTES = 4096


def bypasses_libc(path: str) -> bool:
    """True of a static program, one that is linked to another libc, and one in Go. False of a script."""
    with contextlib.suppress(OSError, struct.error, ValueError, OverflowError), open(path, "rb") as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(min(size, _MAX_NOTE_BYTES))

        header = read(0, _HEADER.size)
        if not header.startswith(_ELF_64_BIT):
            return False
        table_offset, entry_size, count = _HEADER.unpack(header)
        segments = [_SEGMENT.unpack(read(table_offset + index * entry_size, _SEGMENT.size)) for index in range(count)]
        uses_glibc = any(kind == _INTERPRETER and b"ld-linux" in read(*place) for kind, *place in segments)
        is_go = any(kind == _NOTES and _GO_NOTE in read(*place) for kind, *place in segments)
        return is_go or not uses_glibc
    return False

"""What a guarded process asks the gate, and the answers. csrc/guard_gate.c has the same numbers."""

import socket
import struct
from dataclasses import dataclass

# A question's kind, the process and thread that ask, two numbers, and the size of the bytes that follow.
# After those bytes comes a text.
HEAD = struct.Struct("6i")
JOIN, CONNECT, SEND, SIGNAL, OPEN_CHANNEL, START_PROGRAM, NAME_ADDRESS = range(7)

# Any other answer is a negative errno.
GO_AHEAD = 0
DONE = 1  # the call succeeds without being made

READING_THREAD = "oomdoc-reading"  # a thread takes this name while it looks up a host, or connects for an HTTP read


@dataclass(frozen=True)
class Caller:
    pid: int
    is_reading: bool = False


@dataclass(frozen=True)
class Address:
    family: int
    host: str = ""  # an IP address, or a local socket's path; one with no file starts with @
    port: int = 0

    @staticmethod
    def parse(raw: bytes) -> "Address":
        """From Linux's `struct sockaddr`."""
        raw = raw.ljust(struct.calcsize("HH4x16s"), b"\0")
        family, port = struct.unpack_from("H", raw)[0], int.from_bytes(raw[2:4], "big")
        if family == socket.AF_INET:
            return Address(family, socket.inet_ntop(family, raw[4:8]), port)
        if family == socket.AF_INET6:
            return Address(family, socket.inet_ntop(family, raw[8:24]).removeprefix("::ffff:"), port)
        if family == socket.AF_UNIX:
            path = raw[2:].partition(b"\0")[0] or b"@" + raw[3:].rstrip(b"\0")
            return Address(family, path.decode(errors="surrogateescape"))
        return Address(family)

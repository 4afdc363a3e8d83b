"""What a run's first process asks of Linux. Every process that it starts inherits all of it, whatever the program."""

import ctypes
import os
import queue
import socket
import struct
import threading
from collections.abc import Iterable

from oomdoc.guard import landlock, seccomp
from oomdoc.guard.questions import HEAD, JOIN

_SET_NO_NEW_PRIVILEGES = 38
_CAPABILITIES_VERSION = 0x20080522
# What root keeps, by their bits in <linux/capability.h>: access to files (0-4), changing user (6, 7), low ports (10),
# pinned memory (14), priorities (23) and limits (24). It loses such powers as rebooting, mounting and resetting a GPU.
_KEPT_CAPABILITIES = sum(1 << bit for bit in (0, 1, 2, 3, 4, 6, 7, 10, 14, 23, 24))


def confine(gate_path: str, writable_folders: Iterable[str], has_native_guard: bool) -> None:
    """Give up privileges, confine writes, and join the gate. Call it while the process has one thread."""
    _give_up_privileges()
    has_landlock = landlock.confine_writes(writable_folders)
    greeting = HEAD.pack(JOIN, os.getpid(), os.getpid(), has_landlock, 0, 0)
    listeners: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as gate:
        gate.connect(gate_path)
        # From a thread that is older than the filter, which would hold back the very call that hands it over.
        sender = threading.Thread(target=lambda: socket.send_fds(gate, [greeting], listeners.get()))
        sender.start()
        listener = seccomp.hold_calls()
        listeners.put([] if listener is None else [listener])
        sender.join()
        gate.recv(HEAD.size)
    if listener is not None:
        os.close(listener)
    elif has_native_guard:
        seccomp.refuse_calls()


def _give_up_privileges() -> None:
    """Drop most capabilities, and forbid gaining any, so that `sudo` stops working too."""
    libc = ctypes.CDLL(None)
    libc.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITIES_VERSION, 0))
    sets = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable; then the same for bits 32 and up
    if libc.capget(header, sets) == 0:
        libc.capset(header, (ctypes.c_uint32 * 6)(*(bits & _KEPT_CAPABILITIES for bits in sets[:3])))

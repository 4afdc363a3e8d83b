"""Have Linux itself refuse every write outside some folders. It needs no compiler and no privileges."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, with one number on every architecture
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0b111111111 << 4, 1 << 13, 1 << 14
# Devices, the names of threads (which NVIDIA's driver sets), and the files behind /dev/stdout and /dev/stderr.
_OPEN_TO_WRITES = ("/dev", "/proc", "/proc/self/fd/1", "/proc/self/fd/2")


def confine_writes(folders: Iterable[str]) -> bool:
    """Confine the writes of this thread, and of all that it starts, to `folders`.

    Returns False where there is no Landlock: it is off, or Linux is below 5.19.
    """
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 2:  # the first one forbids every rename between folders
        return False
    writing = _WRITE_FILE | (_TRUNCATE if version > 2 else 0)
    everything = writing | _REMOVE_AND_MAKE | _REFER
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", everything), ctypes.c_size_t(8), 0)
    rights_by_path = dict.fromkeys(_OPEN_TO_WRITES, writing) | dict.fromkeys(folders, everything)
    for path in filter(os.path.exists, rights_by_path):
        rights = rights_by_path[path] if os.path.isdir(path) else writing  # the others apply only to folders
        descriptor = os.open(path, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
    is_confined = libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_confined

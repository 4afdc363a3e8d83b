"""Start a program as if on a Linux that lacks a feature: `python other_linux.py FEATURE,... PROGRAM [ARG]...`.

listener: another process holds the one seccomp listener that there can be, as under WSL2's mirrored networking.
landlock: its system calls are missing, as before Linux 5.13.
"""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys

LANDLOCK_CREATE_RULESET, SECCOMP = 444, {"x86_64": 317, "aarch64": 277}


def without(features):
    """The words to put in front of a command."""
    return [sys.executable, "-I", "-S", __file__, features] if features else []


def has_listener():
    """Whether this machine's own kernel lets a process have one."""
    asking = "import ctypes; from oomdoc.guard import seccomp; ctypes.CDLL(None).prctl(38, 1, 0, 0, 0)"
    return subprocess.run([sys.executable, "-c", f"{asking}; assert seccomp.hold_calls()"]).returncode == 0


def main(features, *command):
    libc = ctypes.CDLL(None)
    missing_call = LANDLOCK_CREATE_RULESET if "landlock" in features else 2**31
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, missing_call), (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in rules))
    libc.prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # no new privileges
    flags = 8 if "listener" in features else 0
    listener = libc.syscall(SECCOMP[platform.machine()], 1, flags, struct.pack("HP", 4, ctypes.addressof(code)))
    if listener > 0:
        os.set_inheritable(listener, True)
    os.execv(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])

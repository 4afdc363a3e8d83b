"""Have Linux itself hold back the system calls that could reach outside the run, whichever program makes them.

It needs no compiler and no privileges, and a process and its children keep the filter for good.
"""

import ctypes
import errno
import os
import platform
import re
import socket
import struct
import sys

# In the upper half of a call's first argument, which the kernel ignores: "the guard has checked this one".
APPROVED = 0x00D0C0DE

_NAMES = "socket connect sendto sendmsg sendmmsg kill rt_sigqueueinfo reboot seccomp"
_MACHINES = {  # the architecture's code in <linux/audit.h>, and the numbers of those calls
    "x86_64": (0xC000003E, (41, 42, 44, 46, 307, 62, 129, 169, 317)),
    "aarch64": (0xC00000B7, (198, 203, 206, 211, 269, 129, 138, 142, 277)),
}
IS_KNOWN = sys.platform == "linux" and platform.machine() in _MACHINES
_ARCHITECTURE, _NUMBERS = _MACHINES[platform.machine() if IS_KNOWN else "x86_64"]
CALLS = dict(zip(_NAMES.split(), _NUMBERS, strict=True)) | {"pidfd_send_signal": 424, "io_uring_setup": 425}

_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 4, 8
_FIRST_LINUX_THAT_RESUMES_CALLS = (5, 5)

# A filter is a list of BPF instructions over `struct seccomp_data`.
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALLOW, _ASK_LISTENER, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
_SOCKET_TYPE_BITS = 0xF
_NETLINK_ADDRESS_BYTES = 12  # libc asks the kernel for the interfaces that way. An IP address takes more

Instruction = tuple[int, int, int, int]  # the operation, the jumps if true and if false, and a value


def hold_calls() -> int | None:
    """Make each such call wait for an answer through the returned descriptor. None if this kernel cannot."""
    version = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if not IS_KNOWN or version < _FIRST_LINUX_THAT_RESUMES_CALLS:
        return None
    rules = _for_call("sendto", _for_addresses(_ASK_LISTENER))
    for name in CALLS.keys() - {"sendto", "socket", "seccomp", "io_uring_setup"}:
        rules += _for_call(name, [_answer(_ASK_LISTENER)])
    # It fails if a parent has a listener already, as every process has under WSL2's mirrored networking.
    listener = _install(rules, _NEW_LISTENER | _KEEP_SPECULATION)
    return listener if listener >= 0 else None


def refuse_calls() -> None:
    """Make such calls fail unless they come through the native guard, which has asked the gate."""
    refusal = _FAIL_WITH | errno.EACCES
    # libc looks up names and interfaces over sockets that it makes itself, past the native guard.
    for_lookups = [
        _load_argument(0),
        *_if_equal(socket.AF_NETLINK, [_answer(_ALLOW)]),
        *_if_equal(socket.AF_UNIX, [_answer(refusal)]),
        _load_argument(1),
        (_AND, 0, 0, _SOCKET_TYPE_BITS),
        *_if_equal(socket.SOCK_DGRAM, [_answer(_ALLOW)]),
        _answer(refusal),
    ]
    rules = _for_call("socket", for_lookups) + _for_call("sendto", _for_addresses(refusal))
    rules += _for_call("pidfd_send_signal", [_answer(_FAIL_WITH | errno.ENOSYS)])  # callers fall back on kill
    for name in ("kill", "rt_sigqueueinfo", "reboot"):
        rules += _for_call(name, [_answer(_FAIL_WITH | errno.EPERM)])
    if IS_KNOWN:
        _install(rules, 0)


def kill_unasked(pid: int, number: int) -> None:
    """As `os.kill`, past the guard: for oomdoc's own clean-up, which must work when the gate has gone."""
    if not IS_KNOWN:
        _plain_kill(pid, number)
        return
    approved_pid = APPROVED << 32 | pid & 0xFFFFFFFF
    if ctypes.CDLL(None, use_errno=True).syscall(CALLS["kill"], ctypes.c_uint64(approved_pid), number):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


_plain_kill = os.kill  # before the Python guard wraps it


def _install(rules: list[Instruction], flags: int) -> int:
    """Install a filter for this thread and all that it starts. Returns what the kernel does: negative if it failed."""
    unavailable = _answer(_FAIL_WITH | errno.ENOSYS)
    instructions = [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURE),
        unavailable,  # to 32-bit programs, whose calls have other numbers
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        *_if_equal(CALLS["io_uring_setup"], [unavailable]),  # its operations would pass no filter
        *rules,
        _answer(_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    return ctypes.CDLL(None).syscall(CALLS["seccomp"], _SET_FILTER, flags, program)


def _for_call(name: str, body: list[Instruction]) -> list[Instruction]:
    """The instructions for one system call. Unless the call is approved, `body` decides, and must end in an answer."""
    if_approved = [_load_argument(0, upper_half=True), *_if_equal(APPROVED, [_answer(_ALLOW)])]
    return _if_equal(CALLS[name], if_approved + body)


def _for_addresses(answer: int) -> list[Instruction]:
    """The instructions that give `answer` to a `sendto` with an address other than netlink's.

    With no address it is a plain `send`, on a socket whose `connect` was checked.
    """
    return [
        _load_argument(5),  # the address's size
        *_if_equal(0, [_answer(_ALLOW)]),
        *_if_equal(_NETLINK_ADDRESS_BYTES, [_answer(_ALLOW)]),
        _answer(answer),
    ]


def _if_equal(value: int, body: list[Instruction]) -> list[Instruction]:
    return [(_JUMP_IF_EQUAL, 0, len(body), value), *body]


def _load_argument(index: int, upper_half: bool = False) -> Instruction:
    return (_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * index + (4 if upper_half else 0))


def _answer(action: int) -> Instruction:
    return (_RETURN, 0, 0, action)

"""Answer a system call that the seccomp filter has held back: one that did not come through the native guard."""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from oomdoc.guard.questions import DONE, GO_AHEAD, READING_THREAD, Address, Caller
from oomdoc.guard.rules import REFUSED, Rules
from oomdoc.guard.seccomp import CALLS

# From <linux/seccomp.h>
_RECEIVE, _RESPOND, _RESUME = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QI4xi12x6Q")  # its id, the thread, the call's number and its arguments
_RESPONSE = struct.Struct("QqiI")  # the id, the call's result, its error, and flags

_ADDRESS_OF_MESSAGE = struct.Struct("PI")  # the start of `struct msghdr`
_MESSAGE_BYTES = 64  # `struct mmsghdr`
_MAX_ADDRESS_BYTES, _MAX_MESSAGES = 128, 1024  # the kernel's own limits
_NAMES = {number: name for name, number in CALLS.items()}


def answer_next(listener: int, rules: Rules) -> None:
    notification = bytearray(_NOTIFICATION.size)
    with contextlib.suppress(FileNotFoundError):  # the thread was killed or interrupted meanwhile
        fcntl.ioctl(listener, _RECEIVE, notification)
        call_id, thread, number, *arguments = _NOTIFICATION.unpack(notification)
        answer = REFUSED
        try:
            answer = _decide(rules, thread, _NAMES[number], arguments)
        finally:
            error, flags = min(answer, 0), _RESUME if answer == GO_AHEAD else 0
            fcntl.ioctl(listener, _RESPOND, _RESPONSE.pack(call_id, 0, error, flags))


def caller_of(pid: int, thread: int) -> Caller:
    with contextlib.suppress(OSError):
        return Caller(pid, Path(f"/proc/{pid}/task/{thread}/comm").read_bytes().strip() == READING_THREAD.encode())
    return Caller(pid)


def _decide(rules: Rules, thread: int, name: str, arguments: list[int]) -> int:
    caller = caller_of(_number_in(f"/proc/{thread}/status", "Tgid"), thread)
    first, second = (ctypes.c_int(argument).value for argument in arguments[:2])
    if name in ("kill", "rt_sigqueueinfo"):
        return rules.signal(caller, first, second)
    if name == "pidfd_send_signal":
        target = _number_in(f"/proc/{thread}/fdinfo/{first}", "Pid")
        return rules.signal(caller, target, second) if target > 0 else -errno.ESRCH
    if name == "reboot":
        rules.control(caller, "the machine's power")
        return DONE
    if caller.is_reading:
        return GO_AHEAD
    ask = rules.connect if name == "connect" else rules.send
    answers = (ask(caller, address, _is_datagram(thread, first)) for address in _addresses(thread, name, arguments))
    return min(answers, default=GO_AHEAD)


def _addresses(thread: int, name: str, arguments: list[int]) -> Iterator[Address]:
    """Where the call would connect or send to, read from the caller's memory."""
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        if name == "connect":
            places = [(arguments[1], arguments[2])]
        elif name == "sendto":
            places = [(arguments[4], arguments[5])]
        else:
            count = min(arguments[2], _MAX_MESSAGES) if name == "sendmmsg" else 1
            starts = (arguments[1] + index * _MESSAGE_BYTES for index in range(count))
            heads = (os.pread(memory.fileno(), _ADDRESS_OF_MESSAGE.size, start) for start in starts)
            places = list(map(_ADDRESS_OF_MESSAGE.unpack, heads))
        for start, size in places:
            if start and size:
                yield Address.parse(os.pread(memory.fileno(), min(size, _MAX_ADDRESS_BYTES), start))


def _is_datagram(thread: int, descriptor: int) -> bool:
    return os.getxattr(f"/proc/{thread}/fd/{descriptor}", "system.sockprotoname").startswith(b"UDP")


def _number_in(path: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(-?\d+)", Path(path).read_text(errors="replace"), re.MULTILINE)
    return int(found[1]) if found else 0

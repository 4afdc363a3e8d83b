"""Hold Python's own sockets and signals to the rules, for where there is no native guard and perhaps no gate."""

import errno
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from oomdoc.compat import guarding
from oomdoc.guard import reads, stopped
from oomdoc.guard.questions import GO_AHEAD, Address, Caller
from oomdoc.guard.rules import Rules
from oomdoc.system.errors import models_fault


class PythonGate:
    """Asks `Rules` about each connection and signal that this Python makes.

    inside.py makes one as a guarded Python starts without the native guard, and it is in force from then on.
    """

    def __init__(self, rules: Rules, allows_network: bool, note: Callable[[str, str], None]) -> None:
        self._rules, self._note = rules, note
        sys.addaudithook(self._audit)
        guarding.LOOK_UP_HOST.wrap_on_import(reads.as_a_read)
        guarding.CONNECT_OR_ERRNO.wrap_on_import(_errno_of)
        guarding.KILL.wrap_on_import(self._kill)
        guarding.KILL_GROUP.wrap_on_import(self._kill_group)
        for point in () if allows_network else guarding.NATIVE_CLIENTS:
            point.wrap_on_import(self._refuser(point.owner.partition(":")[0]))

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("socket.connect", "socket.sendto", "socket.sendmsg") or args[1] is None:
            return
        channel, target = args
        if reads.is_in_http_client():
            return
        ask = self._rules.connect if event == "socket.connect" else self._rules.send
        answer = ask(Caller(os.getpid()), self._address(channel, target), channel.type == socket.SOCK_DGRAM)
        if answer != GO_AHEAD:
            raise models_fault(OSError(-answer, os.strerror(-answer)))

    def _address(self, channel: socket.socket, target: Any) -> Address:
        if channel.family in (socket.AF_INET, socket.AF_INET6):
            host, port = target[:2]
            found = socket.getaddrinfo(host or None, port, channel.family)[0][4]
            number = str(found[0]).partition("%")[0].removeprefix("::ffff:")
            self._rules.host_names[number] = host or number
            return Address(channel.family, number, port)
        path = "" if isinstance(target, tuple) else os.fsdecode(target)
        return Address(channel.family, path.rstrip("\0").replace("\0", "@", 1))

    def _kill(self, kill: Callable[[int, int], None], pid: int, number: int) -> None:
        if self._rules.signal(Caller(os.getpid()), pid, number) == GO_AHEAD:
            kill(pid, number)

    def _kill_group(self, _: object, group: int, number: int) -> None:
        os.kill(-group, number)

    def _refuser(self, library: str) -> Callable[..., None]:
        """A wrapper that refuses a library's connections. They are made in native code, so they cannot be checked."""

        def refuse(*_: Any, **__: Any) -> None:
            self._note(stopped.CONNECTION, f"through {library}")
            raise models_fault(PermissionError(errno.EACCES, f"oomdoc stopped a connection through {library}"))

        return refuse


def _errno_of(connect_ex: Callable[..., int], *args: Any) -> int:
    """Turn the audit hook's refusal into a return value: `connect_ex` returns its error, and a hook can only raise."""
    try:
        return connect_ex(*args)
    except (ConnectionRefusedError, PermissionError) as error:
        return error.errno or errno.EACCES

"""What a guarded process may reach. Everything outside its run is closed, unless it is known here to be harmless."""

import contextlib
import errno
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from oomdoc.guard import stopped
from oomdoc.guard.family import NO_TRIAL, Family
from oomdoc.guard.programs import bypasses_libc
from oomdoc.guard.questions import DONE, GO_AHEAD, Address, Caller
from oomdoc.guard.seccomp import kill_unasked
from oomdoc.system.signals import signal_name

REFUSED = -errno.EACCES
_NO_SERVER = -errno.ECONNREFUSED  # clients give up on this at once, where wget would retry EACCES for minutes

_LOCAL, _INTERNET = getattr(socket, "AF_UNIX", None), (socket.AF_INET, socket.AF_INET6)
_KERNELS_OWN = (socket.AF_UNSPEC, getattr(socket, "AF_NETLINK", None))  # to disconnect, and to list interfaces
_DNS_PORT = 53
# Programs learn their own address by connecting a UDP socket to one of these, where nothing takes datagrams.
_ROUTE_PROBE_PORTS = (0, 1, 80)
_HARMLESS_DAEMONS = re.compile(
    r"(/var)?/run/nvidia[^/]*(/.*)?|@(cuda|nvidia).*"  # the GPU's driver
    r"|(/var)?/run/(nscd|nslcd|systemd/userdb|systemd/resolve)/.*|/var/lib/sss/pipes/nss|.*/winbindd/pipe"  # names
)
_LIBRARY_FINDERS = ("ldconfig", "ld-linux")  # glibc's own static programs, which ctypes, Triton and ldd run
_INIT_DAEMONS = re.compile(r"(/var)?/run/(systemd/private|dbus/system_bus_socket)")  # which `shutdown` asks


class Rules:
    """Answers a guarded process's questions with GO_AHEAD, DONE or a negative errno, and notes what it stops.

    The gate has one for each run. Where there is no native guard, each guarded Python has its own too.
    Local sockets at or below `open_paths` are the run's own, or the driver's.
    """

    def __init__(
        self, family: Family, open_paths: Sequence[str], allows_network: bool, note: Callable[[str, str], None]
    ) -> None:
        self.family = family
        self.has_landlock = False  # which the run's first process tells
        self.host_names: dict[str, str] = {}  # by IP address, for the report
        self._open_paths, self._allows_network, self._note = open_paths, allows_network, note
        self._ranks_port = os.environ.get("MASTER_PORT") if "RANK" in os.environ else None

    def connect(self, caller: Caller, address: Address, is_datagram: bool) -> int:
        if is_datagram and address.family in _INTERNET and address.port in _ROUTE_PROBE_PORTS:
            return GO_AHEAD
        return self.send(caller, address, is_datagram)

    def send(self, caller: Caller, address: Address, is_datagram: bool) -> int:
        if caller.is_reading or address.family in _KERNELS_OWN:
            return GO_AHEAD
        if address.family == _LOCAL:
            return self._reach_local_socket(caller, address.host)
        if self._allows_network or address.port == _DNS_PORT or str(address.port) == self._ranks_port:
            return GO_AHEAD
        host = self.host_names.get(address.host, address.host)
        name = f"[{host}]:{address.port}" if ":" in host else f"{host}:{address.port}"
        if address.family not in _INTERNET or not _is_this_machine(address.host):
            return self._refuse(stopped.CONNECTION, name, caller)
        listeners = _listeners_at(address, is_datagram)
        if is_datagram and not listeners:  # a metric for a collector that is not running, which is no error
            return GO_AHEAD
        return self._reach_listeners(caller, name, listeners)

    def signal(self, caller: Caller, target: int, number: int) -> int:
        """Let a signal reach only the processes that the caller may signal. `target` is as for kill(2).

        A signal that is stopped seems to have been sent, so that the job goes on.
        """
        pids = _targets_of(caller.pid, target) if number else []  # signal 0 only asks whether a process exists
        if not pids:
            return GO_AHEAD
        callers_trial = self.family.trial_of(caller.pid)
        allowed = []
        for pid in pids:
            trial = self.family.trial_of(pid)
            if pid == caller.pid or (trial is not None and callers_trial in (NO_TRIAL, trial)):
                allowed.append(pid)
            elif trial is None and target > 0:
                self._note(stopped.CONTROL, f"{signal_name(number)} to {_program_of(pid)} (process {pid})")
            elif trial is None:
                self._note(stopped.CONTROL, f"{signal_name(number)} to a group of other processes")
        if allowed == pids:
            return GO_AHEAD
        for pid in sorted(allowed, key=lambda pid: pid == caller.pid):
            with contextlib.suppress(OSError):
                kill_unasked(pid, number)
        return DONE

    def control(self, caller: Caller, what: str) -> int:
        """Refuse what no option lets through: a FIFO, a disk, a serial port, the machine's power."""
        return self._refuse(stopped.CONTROL, what, caller)

    def start_program(self, path: str) -> int:
        """Let a program start. One that bypasses libc needs Landlock, since the overlay cannot divert its writes."""
        name = os.path.basename(path)
        if name.startswith(_LIBRARY_FINDERS) or not bypasses_libc(path):
            return GO_AHEAD
        self._note(stopped.READ_ONLY_PROGRAM if self.has_landlock else stopped.UNSAFE_PROGRAM, name)
        return GO_AHEAD if self.has_landlock else REFUSED

    def _reach_local_socket(self, caller: Caller, name: str) -> int:
        has_file = not name.startswith("@")
        if has_file:
            name = os.path.realpath(name if os.path.isabs(name) else Path(psutil.Process(caller.pid).cwd(), name))
            if not os.path.exists(name) or any(map(Path(name).is_relative_to, self._open_paths)):
                return GO_AHEAD
        if _INIT_DAEMONS.fullmatch(name):
            return self.control(caller, name)
        if self._allows_network or _HARMLESS_DAEMONS.fullmatch(name):
            return GO_AHEAD
        if has_file:  # the run's own are all in its own folders
            return self._refuse(stopped.CONNECTION, name, caller)
        # Linux lists the zeros that pad such a name as @.
        owners = _owners("unix", lambda connection: str(connection.laddr).rstrip("@") == name)
        return self._reach_listeners(caller, name, owners)

    def _reach_listeners(self, caller: Caller, name: str, pids: Sequence[int | None]) -> int:
        if not pids:  # a rank often calls before its peer listens. The call is not made, as the port may be forwarded
            return _NO_SERVER
        if all(pid and (self.family.trial_of(pid) is not None or self._is_fellow_rank(pid)) for pid in pids):
            return GO_AHEAD
        return self._refuse(stopped.CONNECTION, name, caller)

    def _is_fellow_rank(self, pid: int) -> bool:
        """Whether a process is another rank of this job. Each has its own oomdoc, and so is outside this family."""
        with contextlib.suppress(psutil.Error):
            variables = psutil.Process(pid).environ() if self._ranks_port else {}
            return "RANK" in variables and variables.get("MASTER_PORT") == self._ranks_port
        return False

    def _refuse(self, kind: str, what: str, caller: Caller) -> int:
        program = _program_of(caller.pid)
        self._note(kind, what if program.lower().startswith(("python", "pt_")) else f"{program} to {what}")
        return _NO_SERVER if kind == stopped.CONNECTION else REFUSED


def _is_this_machine(host: str) -> bool:
    address = ipaddress.ip_address(host)
    if address.is_loopback or address.is_unspecified:
        return True
    return any(own.address.partition("%")[0] == host for link in psutil.net_if_addrs().values() for own in link)


def _listeners_at(address: Address, is_datagram: bool) -> list[int | None]:
    """The processes that may get what is sent to this port of this machine."""
    waiting = (psutil.CONN_LISTEN, psutil.CONN_NONE)  # UDP has no states
    kind = "udp" if is_datagram else "tcp"
    return _owners(
        kind, lambda connection: connection.status in waiting and getattr(connection.laddr, "port", 0) == address.port
    )


def _owners(kind: str, is_wanted: Callable[[Any], bool]) -> list[int | None]:
    """The processes that hold the wanted sockets of one of psutil's kinds. None stands for one that is not known."""

    def look() -> list[int | None]:
        return [connection.pid for connection in psutil.net_connections(kind) if is_wanted(connection)]  # type: ignore[arg-type]

    try:
        pids = look()
        # psutil lists the processes before the sockets, so one that was made in between has no owner yet.
        return look() if None in pids else pids
    except psutil.AccessDenied:  # macOS lists them only for root
        return [None]


def _targets_of(caller_pid: int, target: int) -> list[int]:
    if target > 0:
        return [target] if psutil.pid_exists(target) else []
    if target == -1:
        return [pid for pid in psutil.pids() if pid != caller_pid]
    group, members = -target or os.getpgid(caller_pid), []
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            members += [pid] if os.getpgid(pid) == group else []
    return members


def _program_of(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "a program"

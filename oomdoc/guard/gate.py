"""The gate: the thread in oomdoc's own process that guarded processes ask before they reach out. Linux only."""

import contextlib
import os
import select
import shutil
import socket
import struct
import threading
from pathlib import Path

from oomdoc.guard import held_calls, questions
from oomdoc.guard.questions import GO_AHEAD, HEAD, Address
from oomdoc.guard.rules import REFUSED, Rules
from oomdoc.system import debug

_MAX_QUESTION_BYTES = 1 << 15  # a judgement: room for the longest kind, a program's name with its search path


class Gate:
    """A thread that answers the questions of one run's processes.

    `Guard` opens one before its run starts, and closes it when the run's processes have ended.

    Questions come by two ways, and `Rules` answers both alike. The native guard connects to the socket at `path` for
    each. And the run's first process joins through that socket, handing over the descriptor on which the kernel
    reports the calls of programs that go past the native guard.
    """

    def __init__(self, path: Path, rules: Rules) -> None:
        self._rules = rules
        self._door = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._door.bind(str(path))
        self._door.listen(socket.SOMAXCONN)
        self._closing, self._close_signal = socket.socketpair()
        self._askers: dict[int, socket.socket] = {}
        self._listeners: set[int] = set()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread and close the sockets. From now on, whatever asks is refused."""
        with contextlib.suppress(OSError):  # it is closed already
            self._close_signal.send(b"close")
        self._thread.join()
        for channel in (self._door, self._closing, self._close_signal, *self._askers.values()):
            channel.close()
        while self._listeners:
            os.close(self._listeners.pop())

    def _serve(self) -> None:
        while True:
            waiting = select.poll()
            for descriptor in (self._door.fileno(), self._closing.fileno(), *self._askers, *self._listeners):
                waiting.register(descriptor, select.POLLIN)
            for descriptor, events in waiting.poll():
                if descriptor == self._closing.fileno():
                    return
                try:
                    self._attend_to(descriptor, events)
                except Exception as error:  # mostly the asker has just died. It is refused, and the others go on
                    debug.log.debug("the gate could not answer: %r", error)

    def _attend_to(self, descriptor: int, events: int) -> None:
        if descriptor == self._door.fileno():
            asker = self._door.accept()[0]
            self._askers[asker.fileno()] = asker
        elif descriptor in self._askers:
            with self._askers.pop(descriptor) as asker:
                question, listeners, *_ = socket.recv_fds(asker, _MAX_QUESTION_BYTES, 1)
                self._listeners.update(listeners)
                asker.send(struct.pack("i", self._answer(question)), socket.MSG_NOSIGNAL)
        elif events & select.POLLIN:
            held_calls.answer_next(descriptor, self._rules)
        else:  # all of its processes have ended
            self._listeners.remove(descriptor)
            os.close(descriptor)

    def _answer(self, question: bytes) -> int:
        kind, pid, thread, first, second, size = HEAD.unpack_from(question)
        content, text = question[HEAD.size : HEAD.size + size], os.fsdecode(question[HEAD.size + size :])
        rules, caller = self._rules, held_calls.caller_of(pid, thread)
        match kind:
            case questions.JOIN:
                rules.family.add_first_process(pid)
                rules.has_landlock = bool(first)
                return GO_AHEAD
            case questions.CONNECT:
                return rules.connect(caller, Address.parse(content), is_datagram=bool(first))
            case questions.SEND:
                return rules.send(caller, Address.parse(content), is_datagram=bool(first))
            case questions.SIGNAL:
                return rules.signal(caller, first, second)
            case questions.OPEN_CHANNEL:
                return rules.control(caller, text)
            case questions.START_PROGRAM:
                return rules.start_program(_program_path(pid, os.fsdecode(content), text))
            case questions.NAME_ADDRESS:
                rules.host_names[Address.parse(content).host] = text
                return GO_AHEAD
        return REFUSED


def _program_path(pid: int, name: str, search_path: str) -> str:
    found = shutil.which(name, path=search_path) if search_path else None
    return os.path.join(f"/proc/{pid}/cwd", found or name)

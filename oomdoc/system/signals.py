"""The signals that ask a program to stop, and the others that a script may handle."""

import contextlib
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_NOT_PASSED_ON = (
    "SIGKILL SIGSTOP"  # nobody can handle them
    " SIGBUS SIGFPE SIGILL SIGSEGV SIGSYS SIGTRAP SIGCHLD SIGPIPE SIGXFSZ SIGTTIN SIGTTOU"  # about oomdoc's own doing
)


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def stop_signals() -> list[signal.Signals]:
    """The signals that ask a program to stop, apart from Ctrl-C. Under nohup a hang-up is not one of them."""
    heeds_hang_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGHUP] if heeds_hang_up else [signal.SIGTERM]


def scripts_signals() -> list[int]:
    """The signals that oomdoc passes on to a script, such as the SIGUSR1 that SLURM sends before a requeue."""
    kept = {getattr(signal, name, None) for name in _NOT_PASSED_ON.split()}
    others = signal.valid_signals() - kept if hasattr(signal, "pthread_sigmask") else set()
    heeded = (number for number in others if signal.getsignal(number) is not signal.SIG_IGN)
    return sorted({signal.SIGINT, *stop_signals(), *heeded})


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier or signal.SIG_DFL)  # None stands for native code's, which is lost


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Block the script's signals meanwhile. A process started in the block inherits that, until `let_through`."""
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_BLOCK, scripts_signals())
    try:
        yield
    finally:
        let_through()


def let_through() -> None:
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, scripts_signals())

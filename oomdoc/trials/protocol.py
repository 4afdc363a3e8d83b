"""What passes between oomdoc and its workers. Needs no torch."""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any, NoReturn

from oomdoc.engines.engine import Engine
from oomdoc.jobs.job import FixEffect, Job
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import Outcome

LOADING = 0  # the id under which a worker reports that it has started
NEEDS_FRESH_PROCESS = 78  # the exit status of a used worker that cannot load the target again
_LENGTH = struct.Struct("<Q")  # of a message, sent before it
_UNCHANGING = ("target", "script_arguments", "gpu", "memory_bytes", "search", "fixes", "timeout_seconds")

Leave = Callable[[Outcome], NoReturn]  # ends a trial from wherever it is


@dataclass(frozen=True)
class WorkerSetup:
    """The first message to a worker: the engine and the job that all its trials share."""

    engine: Engine
    job: Job
    options: Options
    scratch: str  # a folder for results
    forks: bool = True
    fixes: tuple[FixEffect, ...] = ()  # all that there are


@dataclass(frozen=True)
class TrialRequest:
    """Asks a worker for one trial.

    Without a plan, a trial works one out. A survey only describes the real card.
    """

    options: Options
    card: Card | None = None  # a simulated one
    cap_bytes: int | None = None  # on a real one
    plan: Plan | None = None
    watched: bool = False
    quiet: bool = False  # hide what the model prints
    snapshot: bool = False
    survey: bool = False
    loads: bool = False  # only load the job, for `card`; or, with a plan, run what its trials share
    route: Route = Route.FIRST_STEPS  # through a script
    device_index: int = 0  # of a real card
    follows_script: bool = False  # a survey runs the script until it picks a card, and describes that one
    traced: bool = False  # a watched trial also gives the trace on which suspects are tested

    def __str__(self) -> str:
        """What sets it apart from the job's other trials, for the log."""
        options = vars(self.options).items()
        defaults = vars(type(self.options)())
        given = [_brief(name, value) for name, value in options if value != defaults[name] and name not in _UNCHANGING]
        room = f"on {format_bytes(self.card.usable_bytes)}" if self.card else "on the real card"
        kind = "watched" if self.watched else "plain" if self.plan else "planning"
        return ", ".join([kind, self.route.value, room, *given])


def _brief(name: str, value: Any) -> str:
    if name == "overridden":
        return " ".join(f"{switch.spelling}={setting}" for switch, setting in value)
    if name == "rewrites":
        return " ".join(type(rewrite).__name__ for rewrite in value)
    return f"{name}={value}"


def send(stream: IO[bytes], message: Any) -> None:
    content = pickle.dumps(message)
    view = memoryview(_LENGTH.pack(len(content)) + content)
    while view:
        view = view[stream.write(view) :]
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The next message, or EOFError if the other side has gone."""

    def exactly(count: int) -> bytes:
        content = b""
        while len(content) < count:
            part = stream.read(count - len(content))
            if not part:
                raise EOFError
            content += part
        return content

    (length_bytes,) = _LENGTH.unpack(exactly(_LENGTH.size))
    return pickle.loads(exactly(length_bytes))

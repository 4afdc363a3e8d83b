"""The folder through which the watched processes of one `run` and oomdoc's own process talk."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Progress:
    name: str  # of the process's program
    steps: int
    peak_bytes: int


@dataclass(frozen=True)
class Mailbox:
    """A process makes `PID.torch` as it imports torch, `PID.progress` as it starts CUDA, and `PID.record` at its end.

    It may also leave `PID.snapshot`, `PID.case` or `PID.crash`. Three files are signals: `stop`, `paused` and
    `last-call`.
    """

    folder: Path

    @property
    def stop(self) -> Path:
        """Made by a process that has reached the step limit: the whole command is to end."""
        return self.folder / "stop"

    @property
    def paused(self) -> Path:
        """oomdoc's answer: the command cannot go on now, so that process may exit."""
        return self.folder / "paused"

    @property
    def last_call(self) -> Path:
        """Made by oomdoc when it is about to kill the command."""
        return self.folder / "last-call"

    @property
    def follower(self) -> Path:
        return self.folder / "follower"

    def path(self, pid: int, kind: str) -> Path:
        return self.folder / f"{pid}.{kind}"

    def watched_pids(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("*.progress"))

    def note_progress(self, pid: int, name: str, steps: int, peak_bytes: int) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            self.path(pid, "progress").write_text(json.dumps([name, steps, peak_bytes]))

    def progress_of(self, pid: int) -> Progress | None:
        with contextlib.suppress(OSError, ValueError):
            return Progress(*json.loads(self.path(pid, "progress").read_text()))
        return None

"""Under torchrun, the ranks on a machine pool their records, and one of them prints the report."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from oomdoc.record import record_json
from oomdoc.record.schema import Record
from oomdoc.system import scratch
from oomdoc.system.files import write_atomically
from oomdoc.trials.run.records import urgency

# How long to wait for a rank that may never answer. A judgement: a fuller report against a later exit.
_PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.1


class Ranks:
    """One rank's part in pooling the records, through files in a folder that the launcher's ranks share.

    The `run` command makes one before the script starts, if `are_present`. The supervisor polls `has_one_failed` while
    the script runs, and the command calls `report_once` at the end.

    Each rank writes `RANK.present` and later `RANK.json`, and `failed` if its script did. The first to make `claimed`
    delivers the report, and then makes `reported`.
    """

    def __init__(self) -> None:
        self.rank = int(os.environ["RANK"])
        self.is_first = os.environ["LOCAL_RANK"] == "0"
        self._count = int(os.environ["LOCAL_WORLD_SIZE"])
        launcher = _launcher()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._folder = Path(
            tempfile.gettempdir(), f"oomdoc-ranks-{launcher.pid}-{launcher.create_time():.0f}-{attempt}"
        )
        self._folder.mkdir(mode=0o700, exist_ok=True)
        scratch.mark_owner(self._folder, launcher.pid)
        self._presence = self._folder / f"{self.rank}.present"
        self._presence.touch()

    @staticmethod
    def are_present() -> bool:
        values = [os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        return all(map(str.isdigit, values)) and int(values[-1]) > 1

    def has_one_failed(self) -> bool:
        """Whether a rank has failed, so that the others should stop.

        torchrun would stop them, but the one that failed has not exited: it is waiting for their records.
        """
        return (self._folder / "failed").exists()

    def report_once(self, record: Record, deliver: Callable[[Record], None]) -> None:
        """Add this rank's record to the pool, and deliver them all if this rank is the first to claim the report.

        No rank returns before the report is out, since torchrun kills the rest when one exits with an error.
        """
        assert record.run
        try:
            write_atomically(self._folder / f"{self.rank}.json", record_json.dumps(record))
            if record.run.exit_code:
                (self._folder / "failed").touch()
            self._wait(lambda: self._has_all("*.json") or (self._folder / "claimed").exists(), self._are_all_well)
            if self._claim_report():
                self._report(deliver)
            else:
                self._wait((self._folder / "reported").exists)
        finally:
            self._leave()

    def _has_all(self, pattern: str) -> bool:
        return len(list(self._folder.glob(pattern))) >= self._count

    def _are_all_well(self) -> bool:
        """Whether all ranks are here and none has failed. One without a record may then be saving, for any time."""
        return self._has_all("*.present") and not self.has_one_failed()

    def _claim_report(self) -> bool:
        try:
            (self._folder / "claimed").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _report(self, deliver: Callable[[Record], None]) -> None:
        try:
            records = sorted(map(record_json.load, self._folder.glob("*.json")), key=urgency)
            others = sorted(records[1:], key=lambda record: record.rank or 0)
            deliver(dataclasses.replace(records[0], others=tuple(others)))
        finally:
            (self._folder / "reported").touch()

    def _leave(self) -> None:
        """Sign off. Only the last rank removes the folder: one that met it half removed would report again."""
        self._presence.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):  # two may leave at once
            if not any(self._folder.glob("*.present")):
                shutil.rmtree(self._folder, ignore_errors=True)

    @staticmethod
    def _wait(is_done: Callable[[], bool], stays_patient: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not is_done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if stays_patient():
                deadline = time.monotonic() + _PATIENCE_SECONDS


def _launcher() -> psutil.Process:
    """The nearest ancestor that is no part of this rank, as a shell script or a Windows venv's python.exe is."""
    process = psutil.Process(os.getppid())
    with contextlib.suppress(psutil.Error):
        while process.environ().get("LOCAL_RANK") == os.environ["LOCAL_RANK"]:
            parent = process.parent()
            if not parent:
                break
            process = parent
    return process

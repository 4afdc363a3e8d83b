"""Choose rows of a table of published runs, and repeat one through `oomdoc run`."""

import csv
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.real_gpus.libraries import environment_with
from oomdoc.system.units import MIB

HERE = Path(__file__).resolve().parent
CARD_IF_UNNAMED = "A100 80GB"

Row = dict[str, str]


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    error_tail: str
    record: dict[str, Any]  # empty if none was written


@dataclass(frozen=True)
class Target:
    """A published peak, and how far from it the simulated one may be."""

    figure: str  # allocated, reserved or device
    real_mib: int
    max_error: float


@dataclass(frozen=True)
class Table:
    file: str
    script: str

    def rows_matching(self, pattern: str) -> list[Row]:
        rows = csv.DictReader((HERE / self.file).read_text().splitlines())
        return [row for row in rows if re.search(pattern, row["id"])]

    def repeat(self, row: Row, libraries: str, scratch: Path) -> Outcome:
        output = scratch / f"{row['id']}.json"
        flags = ["--json", str(output), "--gpu", row["gpu"] or CARD_IF_UNNAMED]
        if row.get("ranks"):
            flags += ["--ranks", row["ranks"]]
        script = [str(HERE / self.script), str(HERE / self.file), row["id"]]
        command = [sys.executable, "-m", "oomdoc", "run", *flags, *script]
        environment = environment_with(libraries, scratch)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        record = json.loads(output.read_text()) if output.exists() else {}
        return Outcome(exit_code=done.returncode, error_tail=done.stderr.strip()[-200:], record=record)


def check_targets(table: Table, libraries_column: str, target_of: Callable[[Row], Target]) -> int:
    """Repeat the rows that match the command line's pattern, and return the exit status."""
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    with tempfile.TemporaryDirectory() as scratch:
        results = [
            _meets_target(row["id"], table.repeat(row, row[libraries_column], Path(scratch)), target_of(row))
            for row in table.rows_matching(pattern)
        ]
    print(f"\n{sum(results)} of {len(results)} meet their target")
    return 0 if results and all(results) else 1


def _meets_target(name: str, outcome: Outcome, target: Target) -> bool:
    if outcome.record.get("failure"):
        certainty = "a close call" if outcome.record["close_call"] else "no close call"
        print(f"{name:36} RAN OUT ({certainty}), where the real run fitted", flush=True)
        return False
    if outcome.exit_code:
        print(f"{name:36} FAILED: {outcome.error_tail}", flush=True)
        return False
    error: float = outcome.record["peak"][f"{target.figure}_bytes"] / (target.real_mib * MIB) - 1
    print(f"{name:36} {target.figure} {error:+.1%} (target {target.max_error:.0%})", flush=True)
    return abs(error) <= target.max_error

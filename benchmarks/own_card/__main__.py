"""The virtual GPU against jobs that were measured on a real H100: python -m benchmarks.own_card [REGEX]"""

import csv
import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

from oomdoc.engines.virtual import build

FOLDER = Path(__file__).resolve().parent
ON_VIRTUAL_H100 = """
import sys
from benchmarks.own_card import jobs
from oomdoc.engines.virtual import runtime
from oomdoc.record.cards import find_card
runtime.prepare()
runtime.insert(find_card("H100"))
print(*jobs.peaks(sys.argv[1]))
"""


def simulated_peaks(name: str) -> tuple[int, int]:
    command, environment = [sys.executable, "-c", ON_VIRTUAL_H100, name], os.environ | build.environment()
    done = subprocess.run(command, cwd=FOLDER.parents[1], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed: {done.stderr}")
    allocated_bytes, reserved_bytes = map(int, done.stdout.split()[-2:])
    return allocated_bytes, reserved_bytes


def main() -> None:
    pattern = sys.argv[1] if len(sys.argv) > 1 else ""
    with (FOLDER / "h100.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if re.search(pattern, row["id"])]
    if not rows:
        sys.exit(f"No id in h100.csv matches {pattern!r}.")
    print(f"{'':30}{'allocated':>10}{'reserved':>10}")
    errors = []
    for row in rows:
        allocated_bytes, reserved_bytes = simulated_peaks(row["id"])
        allocated_error = allocated_bytes / int(row["allocated_bytes"]) - 1
        reserved_error = reserved_bytes / int(row["reserved_bytes"]) - 1
        errors.append((abs(allocated_error), abs(reserved_error)))
        print(f"{row['id']:30}{allocated_error:+10.1%}{reserved_error:+10.1%}", flush=True)
    for title, summarise in (("mean", statistics.mean), ("median", statistics.median), ("worst", max)):
        print(f"{title:30}" + "".join(f"{summarise(column):10.2%}" for column in zip(*errors, strict=True)))


if __name__ == "__main__":
    main()

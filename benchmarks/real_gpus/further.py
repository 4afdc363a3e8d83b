"""Repeat published runs of further kinds of job: `python -m benchmarks.real_gpus.further [REGEX]`.

Each row gets the libraries that it names from PyPI, in a temporary folder. Exits with 1 if a target is missed.
"""

import sys

from benchmarks.real_gpus.rows import Row, Table, Target, check_targets

TABLE = Table(file="further.csv", script="replay_further.py")
ERROR_TARGETS = {"allocated": 0.03, "reserved": 0.1, "device": 0.1}


def target_of(row: Row) -> Target:
    real_mib = int(row["real_mib"]) - int(row["driver_mib"] or 0)
    return Target(row["figure"], real_mib, ERROR_TARGETS[row["figure"]])


if __name__ == "__main__":
    sys.exit(check_targets(TABLE, "libraries", target_of))

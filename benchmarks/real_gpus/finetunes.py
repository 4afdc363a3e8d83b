"""Repeat published runs of fine-tuning and generation: `python -m benchmarks.real_gpus.finetunes [REGEX]`.

Rows that name a library's version get it from PyPI, in a temporary folder. Exits with 1 if a target is missed.
"""

import sys

from benchmarks.real_gpus.rows import Row, Table, Target, check_targets

TABLE = Table(file="finetunes.csv", script="replay_finetune.py")
FIRM_ERROR_TARGET = 0.03
LOOSE_ERROR_TARGET = 0.16  # for a reserved peak over unknown batches


def target_of(row: Row) -> Target:
    if row["real_allocated_mib"]:
        return Target("allocated", int(row["real_allocated_mib"]), FIRM_ERROR_TARGET)
    return Target("reserved", int(row["real_reserved_mib"]), LOOSE_ERROR_TARGET)


if __name__ == "__main__":
    sys.exit(check_targets(TABLE, "library", target_of))

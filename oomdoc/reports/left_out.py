"""What a report says when `probe` ran less than the real job does."""

import shlex

from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.record.schema import LeftOut, Record

TITLE = "Left out, so the figures are a lower bound"


def items(record: Record) -> tuple[LeftOut, ...]:
    return record.workload.left_out if record.workload else ()


def fit_mark(record: Record) -> str:
    """For a trial that fitted, which the real job may not."""
    return "?" if items(record) else "✓"


def fit_command(record: Record) -> str:
    """The command that runs the file's own loop. Empty if it is not the loop that is missing."""
    if not record.workload or all(each.kind in ("chance", "part") for each in items(record)):
        return ""
    where = split_target((record.options or record.workload).target)[0]  # which is not shortened
    return shlex.join(["oomdoc", "fit", *([where] if where.endswith(".py") else ["-m", where])])

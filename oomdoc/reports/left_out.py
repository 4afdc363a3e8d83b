"""What a report says when less was run than the real job does."""

import shlex

from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.record.schema import LeftOut, Record, Unseen

TITLE = "Left out, so the figures are a lower bound"


def items(record: Record) -> tuple[LeftOut, ...]:
    return record.workload.left_out if record.workload else ()


def unseen(record: Record) -> tuple[Unseen, ...]:
    return record.coverage.unseen if record.coverage else ()


def fit_mark(record: Record) -> str:
    """Choose the mark for a trial that fitted: a question mark if the real job does more, and so may not fit."""
    return "?" if items(record) or unseen(record) else "✓"


def fit_command(record: Record) -> str:
    """The command that runs the file's own loop. Empty if it is not the loop that is missing."""
    if not record.workload or all(omission.kind in ("chance", "part") for omission in items(record)):
        return ""
    where = split_target((record.options or record.workload).target)[0]  # which is not shortened
    return shlex.join(["oomdoc", "fit", *([where] if where.endswith(".py") else ["-m", where])])

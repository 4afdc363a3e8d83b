"""Check or update one baseline file."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from oomdoc.check.baseline import load_baseline
from oomdoc.check.compare import Comparison, compare
from oomdoc.check.edits import disagreement
from oomdoc.check.limits import Limits
from oomdoc.check.remeasure import measure_again, repeat_command
from oomdoc.record import record_json
from oomdoc.system.errors import OomdocError, UsageError
from oomdoc.system.files import check_writable, write_atomically
from oomdoc.trials.runner import Listener


@dataclass(frozen=True)
class Checked:
    """A baseline that was measured again and compared. The comparison's paths are relative to the working folder."""

    path: Path
    comparison: Comparison
    is_accepted: bool = False  # --update made this the baseline
    is_rewritten: bool = False
    notes: tuple[str, ...] = ()

    @property
    def exit_code(self) -> int:
        return 0 if self.is_accepted or self.comparison.passes else 1


@dataclass(frozen=True)
class Unchecked:
    """A baseline that could not be checked, and the error that prevented it."""

    path: Path
    message: str
    exit_code: int


Result = Checked | Unchecked


def check_baseline(path: Path, limits: Limits, update: bool = False, listener: Listener | None = None) -> Result:
    """Measure a baseline again, and with `update` rewrite it. An error is returned, so that other files go on."""
    try:
        return _check(path, limits, update, listener or Listener())
    except OomdocError as error:
        return Unchecked(path, str(error), error.exit_code)


def _check(path: Path, limits: Limits, update: bool, listener: Listener) -> Checked:
    baseline = load_baseline(path)
    if update:
        check_writable(path)
    elif edited := disagreement(baseline.record):
        raise UsageError(
            f"{edited} Undo the edit, or measure with them: oomdoc check --update {shlex.quote(str(path))}"
        )
    record = repeat_command(baseline, listener) if update else measure_again(baseline, listener)
    comparison = compare(record_json.rebased(baseline.record, baseline.root, Path.cwd()), record, limits)
    notes = (*baseline.notes, *(note for note in record.notes if note not in baseline.record.notes))
    if not update:
        return Checked(path, comparison, notes=notes)
    if comparison.is_over_budget:
        return Checked(path, comparison, notes=(*notes, "The baseline was left alone."))
    portable = record_json.rebased(record, Path.cwd(), baseline.folder)
    has_changed = portable != baseline.record
    if has_changed:
        write_atomically(path, record_json.dumps(portable))
    return Checked(path, comparison, is_accepted=True, is_rewritten=has_changed, notes=notes)

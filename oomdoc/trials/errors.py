"""An exception in a trial, as that trial's outcome."""

from oomdoc.engines.meter import Meter
from oomdoc.record.outcome_kinds import MODEL, OUR_FAULT, USAGE
from oomdoc.system import debug
from oomdoc.system.errors import MeasureError, UsageError
from oomdoc.trials.outcome import Outcome
from oomdoc.watcher.failures import describe, failure_of, kind_of


def outcome_of_error(error: BaseException, meter: Meter | None = None) -> Outcome:
    if isinstance(error, UsageError):
        return Outcome(USAGE, str(error))
    if type(error) is MeasureError:
        return Outcome(MODEL, str(error))
    kind = kind_of(error)
    if kind == OUR_FAULT:
        return Outcome(kind, debug.fault_summary(error))
    hint = getattr(error, "oomdoc_hint", None)
    if kind == MODEL and meter:
        hint = meter.explain(error) or hint
    message = "\n".join(filter(None, [describe(error), hint]))
    return Outcome(kind, message, failure=failure_of(error) if kind != MODEL else None)

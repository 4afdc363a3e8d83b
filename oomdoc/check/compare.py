"""Compare a baseline with a new record. Nothing here measures or prints."""

from collections.abc import Iterator
from dataclasses import dataclass

from oomdoc.check.blame import Blame, Growth, blame, largest
from oomdoc.check.leaks import new_leaks
from oomdoc.check.limits import Limits
from oomdoc.record.schema import Record
from oomdoc.system.errors import MeasureError
from oomdoc.system.units import format_bytes, format_shape


@dataclass(frozen=True)
class Comparison:
    """How a job's peak of tensors changed from the baseline (`before`) to today (`after`), and what is to blame."""

    before: Record
    after: Record
    limits: Limits
    before_bytes: int
    after_bytes: int
    has_grown: bool  # by more than the tolerance
    has_improved: bool
    stopped_fitting: bool
    is_over_budget: bool
    blame: Blame
    warnings: tuple[str, ...]
    differences: tuple[str, ...]  # besides memory; each may be the cause
    new_leaks: tuple[Growth, ...]  # in bytes a step

    @property
    def passes(self) -> bool:
        return not (self.has_grown or self.stopped_fitting or self.is_over_budget or self.new_leaks)


def compare(before: Record, after: Record, limits: Limits) -> Comparison:
    assert before.peak and after.peak
    before_bytes = before.peak.tensor_bytes or 0
    after_bytes = after.peak.tensor_bytes or 0
    growth_bytes = after_bytes - before_bytes
    allowed_bytes = limits.allowed_growth_bytes(before_bytes)
    # A run that was cut short shows only part of what it needs, so a whole run that takes more proves nothing.
    is_baseline_partial = before.peak.at_failure and not after.peak.at_failure
    has_grown = growth_bytes > allowed_bytes and not is_baseline_partial
    has_shrunk = -growth_bytes > allowed_bytes and not after.peak.at_failure
    stopped_fitting = bool(before.fits and not after.fits)
    is_over_budget = limits.budget_bytes is not None and after_bytes > limits.budget_bytes
    if limits.budget_bytes and after.peak.at_failure and not (is_over_budget or has_grown or stopped_fitting):
        raise MeasureError(
            "The job failed before its peak, so --max-memory cannot be checked. Lower its batch, or name a larger card."
        )
    blamed = Blame()
    if has_grown or (stopped_fitting and growth_bytes > 0):
        blamed = blame(before, after, growth_bytes)
    elif is_over_budget:
        blamed = largest(after)
    return Comparison(
        before=before,
        after=after,
        limits=limits,
        before_bytes=before_bytes,
        after_bytes=after_bytes,
        has_grown=has_grown,
        has_improved=has_shrunk or bool(after.fits and not before.fits),
        stopped_fitting=stopped_fitting,
        is_over_budget=is_over_budget,
        blame=blamed,
        warnings=tuple(_warnings(before, after)),
        differences=tuple(_differences(before, after)),
        new_leaks=new_leaks(before, after, growth_bytes),
    )


def _warnings(before: Record, after: Record) -> Iterator[str]:
    assert before.peak and after.peak and after.device
    if not before.fits and not after.fits:
        yield f"It does not fit the {after.device.name}, and did not in the baseline."
    if not after.fits and (before.peak.at_failure or after.peak.at_failure):
        which = "This run" if after.peak.at_failure else "The baseline's run"
        yield f"{which} failed before its peak, so growth past that point cannot be seen."


def _differences(before: Record, after: Record) -> Iterator[str]:
    for name in ("torch", "oomdoc"):
        then = before.versions.get(name, "unknown")
        now = after.versions.get(name, "unknown")
        if then != now:
            yield f"The baseline was recorded with {name} {then}, and this is {now}: a possible cause of any change."
    earlier, later = _facts(before), _facts(after)
    for name, then in earlier.items():
        if then != later.get(name, then):
            yield f"{name} changed from {then} to {later[name]}."


def _facts(record: Record) -> dict[str, str]:
    """Describe what, besides the code, could change a job's memory. Each key starts a sentence of the report."""
    assert record.workload and record.device and record.peak
    workload, device = record.workload, record.device
    facts = {
        "The card": str(device.name),
        "The memory left for PyTorch": format_bytes(device.usable_bytes or 0),
        "The engine behind the figures": str(record.peak.engine or record.engine),
        "The model's class": str(workload.model),
        "The parameter count": f"{workload.parameters or 0:,}",
        "The batch": str(workload.batch),
        "One batch of input": format_bytes(workload.input_bytes or 0),
        "The precision": str(workload.precision),
        "The optimizer": workload.optimizer or "none",
    }
    if workload.size:  # without its search, `fit` does not look for one
        facts["The size"] = format_shape(workload.size)
    if record.command == "fit":
        facts["The count of other models' parameters"] = f"{sum(model.parameters for model in workload.models):,}"
    if record.coverage and record.coverage.reached_end:
        facts["The count of training steps"] = f"{record.coverage.total_steps:,}"
    if record.coverage:
        facts["Validation"] = "seen" if record.coverage.saw_validation else "not seen"
    return facts

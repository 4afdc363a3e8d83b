"""Whether a baseline's options are still those that its figures were measured with."""

from collections.abc import Iterator

from oomdoc.record.options import Options, measuring_flags
from oomdoc.record.schema import Record
from oomdoc.system.units import format_shape


def disagreement(record: Record) -> str | None:
    """Describe the first option that differs from what the figures were measured with. None if all agree."""
    assert record.options
    for asked, measured in _differences(record, record.options):
        return f"Its options were edited: they say {asked}, and its figures were measured with {measured}."
    return None


def _differences(record: Record, options: Options) -> Iterator[tuple[str, str]]:
    """Yield each difference as two flags: what the options say, and what was measured."""
    assert record.workload
    job = record.workload
    if options.engine and options.engine != record.engine:
        yield f"--engine {options.engine}", f"--engine {record.engine}"
    if options.batch and options.batch != job.batch:
        yield f"--batch {options.batch}", f"--batch {job.batch}"
    if options.size and job.size and set(options.size) != set(job.size):  # one number stands for every side
        yield f"--size {format_shape(options.size)}", f"--size {format_shape(job.size)}"
    if record.measured_with is None:
        return
    flags = measuring_flags(options)
    added = " ".join(flag for flag in flags if flag not in record.measured_with)
    dropped = " ".join(flag for flag in record.measured_with if flag not in flags)
    if added or dropped:
        yield added or "the default", dropped or "the default"

"""Whether a baseline's options are still those that its figures were measured with."""

import contextlib
from collections.abc import Iterator

from oomdoc.record.cards import find_card
from oomdoc.record.options import Options, measuring_flags
from oomdoc.record.schema import Record
from oomdoc.system.errors import UsageError
from oomdoc.system.units import format_bytes, format_shape


def disagreement(record: Record) -> str | None:
    """The first one, as a sentence."""
    assert record.options
    for asked, measured in _differences(record, record.options):
        return f"Its options were edited: they say {asked}, and its figures were measured with {measured}."
    return None


def _differences(record: Record, options: Options) -> Iterator[tuple[str, str]]:
    assert record.workload
    job = record.workload
    if options.engine and options.engine != record.engine:
        yield f"--engine {options.engine}", f"--engine {record.engine}"
    if options.batch and options.batch != job.batch:
        yield f"--batch {options.batch}", f"--batch {job.batch}"
    if options.size and job.size and set(options.size) != set(job.size):  # one number stands for every side
        yield f"--size {format_shape(options.size)}", f"--size {format_shape(job.size)}"
    if record.measured_with is None:
        yield from _differences_from_results(record, options)
        return
    flags = measuring_flags(options)
    added = " ".join(each for each in flags if each not in record.measured_with)
    dropped = " ".join(each for each in record.measured_with if each not in flags)
    if added or dropped:
        yield added or "the default", dropped or "the default"


def _differences_from_results(record: Record, options: Options) -> Iterator[tuple[str, str]]:
    """For a record that does not list its flags: the options that left a trace in it."""
    assert record.workload and record.device
    job, device = record.workload, record.device
    if options.precision and job.precision and options.precision != job.precision:
        yield f"--precision {options.precision}", job.precision
    if job.optimizer and options.inference:
        yield "--inference", f"training by {job.optimizer}"
    if options.optimizer and job.optimizer:
        asked, measured = options.optimizer.lower().split("-")[0], job.optimizer.lower().replace(",", " ").split()[0]
        if asked != measured:
            yield f"--optimizer {options.optimizer}", job.optimizer
    if record.is_on_real_card:
        return
    if options.memory_bytes and options.memory_bytes != device.total_bytes:
        yield f"--memory {format_bytes(options.memory_bytes)}", f"a card of {format_bytes(device.total_bytes or 0)}"
    with contextlib.suppress(UsageError):  # a name that the catalogue lacks is reported when it is measured
        if options.gpu and find_card(options.gpu) != find_card(device.name or ""):
            yield f"--gpu {options.gpu}", f"the {device.name}"

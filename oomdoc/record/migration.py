"""Bring a record that an earlier oomdoc wrote up to date, as it is loaded. No other file knows of earlier records.

Each step fills in what such a record lacks, from what it has. tests/released holds one of each kind.
"""

import contextlib
import dataclasses
from typing import Any

from oomdoc.record.cards import find_card
from oomdoc.record.options import UNQUANTIZED, Options, measuring_flags
from oomdoc.record.schema import LineUse, Record
from oomdoc.system.errors import UsageError


def migrated(record: Record, written: dict[str, Any]) -> Record:
    """Fill in what an earlier oomdoc did not write. `written` is the record's JSON, which shows what it lacks."""
    if record.workload and "follows_config" not in written["workload"]:
        record = _with_stated_precision(record)
    if "measured_with" not in written:
        record = _with_measuring_flags(record)
    if record.coverage and "reached_end" not in written["coverage"]:
        record = _with_leaking_lines(_with_coverage_facts(record))
    if record.coverage and "route" not in written["coverage"]:
        record = _with_route(record)
    return record


def _with_route(record: Record) -> Record:
    """Name the route of trials that stopped in the second epoch, unless the script ended before."""
    assert record.coverage
    route = "whole" if record.coverage.reached_end else "into the second epoch"
    coverage = dataclasses.replace(record.coverage, route=route, total_steps=record.coverage.steps)
    return dataclasses.replace(record, coverage=coverage)


def _with_stated_precision(record: Record) -> Record:
    """Add the two flags that measure an `hf:` model as before: fp32 and unquantised, whatever its config says."""
    assert record.workload
    if not record.options or not record.options.target.startswith("hf:"):
        return record
    options = dataclasses.replace(record.options, precision=record.options.precision or "fp32", quantize=UNQUANTIZED)
    return dataclasses.replace(
        record,
        options=options,
        workload=dataclasses.replace(record.workload, follows_config=True),
        measured_with=None if record.measured_with is None else measuring_flags(options),
    )


def _with_measuring_flags(record: Record) -> Record:
    """Fill in `measured_with` from the record's options, except where its own results contradict them."""
    if not record.options or not record.workload or not record.device:
        return record
    options = dataclasses.replace(record.options, **_corrections(record, record.options))
    return dataclasses.replace(record, measured_with=measuring_flags(options))


def _corrections(record: Record, options: Options) -> dict[str, Any]:
    """The options that the record's workload and device show to have been in force."""
    assert record.workload and record.device
    job = record.workload
    device = record.device
    found: dict[str, Any] = {}
    if options.precision and job.precision:
        found["precision"] = job.precision
    if job.optimizer:
        found["inference"] = False
        family = job.optimizer.lower().replace(",", " ").split()[0]
        if options.optimizer and options.optimizer.lower().split("-")[0] != family:
            found["optimizer"] = family
    if record.is_on_real_card:
        return found
    if options.memory_bytes:
        found["memory_bytes"] = device.total_bytes
    with contextlib.suppress(UsageError):  # a name that the catalogue lacks is reported when it is measured
        if options.gpu and find_card(options.gpu) != find_card(device.name or ""):
            found["gpu"] = device.name
    return found


def _with_coverage_facts(record: Record) -> Record:
    """Fill in `saw_validation` and `reached_end`, which an earlier record only said in words."""
    assert record.coverage
    tried = record.coverage.tried
    coverage = dataclasses.replace(
        record.coverage, saw_validation="validation" in tried, reached_end="to the script's end" in tried
    )
    return dataclasses.replace(record, coverage=coverage)


def _with_leaking_lines(record: Record) -> Record:
    """Fill in `growing_lines` from the findings, which alone held a leak in validation or in only some steps."""
    leaks = [finding for finding in record.findings if finding.kind == "leak"]
    if record.growing_lines or not leaks:
        return record
    lines = tuple(LineUse(leak.file or "", leak.line or 0, leak.bytes or 0) for leak in leaks)
    return dataclasses.replace(record, growing_lines=lines)

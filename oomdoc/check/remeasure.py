"""Run a baseline's probe or fit again. The records that come back have paths relative to the working folder."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from oomdoc.check.baseline import Baseline
from oomdoc.engines.choose import BY_NAME, choose
from oomdoc.record.options import MAX_SECONDS, Options
from oomdoc.record.record_json import rebased
from oomdoc.record.schema import Coverage, Record
from oomdoc.search.cards import split_cards
from oomdoc.search.commands import fit, probe
from oomdoc.system.errors import MeasureError, OomdocError
from oomdoc.trials.runner import Listener

_MISSING_FILE = re.compile(r"FileNotFoundError|No such file|No module named")
_SIMULATE = "record it with `--gpu NAME`, which can be checked without a GPU"


def measure_again(baseline: Baseline, listener: Listener) -> Record:
    """Measure the job once, keeping the choices that the baseline's run made for itself."""
    options = pinned_options(baseline.record)
    _require_engine(baseline.record)
    record = _measure(baseline, options, listener, baseline.record.coverage)
    require_same_card(baseline.record, record)
    _require_training(baseline.record, record)
    _require_same_end(baseline.record, record)
    return record


def repeat_command(baseline: Baseline, listener: Listener) -> Record:
    """Run the whole original command again, on the baseline's engine, for `--update`."""
    asked = baseline.record.options
    assert asked
    engine = asked.engine or baseline.record.engine
    if engine == baseline.record.engine:
        _require_engine(baseline.record)
    # Naming the engine needlessly would drop the note on why it was chosen.
    is_default = choose(split_cards(asked)[0]).engine.name == engine
    # It takes the whole route, but within the same limits, so that a job that has not changed gives the same file.
    earlier = Coverage(limits=baseline.record.coverage.limits) if baseline.record.coverage else None
    record = _measure(baseline, asked if is_default else dataclasses.replace(asked, engine=engine), listener, earlier)
    _require_training(baseline.record, record)
    assert record.options
    options = dataclasses.replace(record.options, engine=asked.engine, budget_seconds=asked.budget_seconds)
    return dataclasses.replace(record, options=options)


def pinned_options(record: Record) -> Options:
    """Give the options that repeat a record's measurement: the same engine, card and input, and no search or fixes."""
    assert record.options and record.workload and record.device
    asked, workload = record.options, record.workload
    is_from_catalogue = not record.is_on_real_card and (asked.gpu or not asked.memory_bytes)
    pinned = dataclasses.replace(
        asked,
        engine=record.engine,
        gpu=record.device.name if is_from_catalogue else asked.gpu,
        search=False,
        frontier=False,
        fixes=False,
    )
    if record.command == "fit":  # a script's own batch and size are part of the code that is checked
        return pinned
    return dataclasses.replace(pinned, batch=workload.batch, size=asked.size or workload.size)


def require_same_card(before: Record, after: Record) -> None:
    """Refuse to check a real card's baseline on another card: kernels, and so their tensors, differ between cards."""
    assert before.device and after.device
    then = (before.device.name or "").removeprefix("capped ")
    now = (after.device.name or "").removeprefix("capped ")
    if before.is_on_real_card and then != now:
        raise MeasureError(
            f"It was measured on a real {then}, and the GPU here is a {now}. "
            f"Check it on that card, move it to this one with --update, or {_SIMULATE}."
        )


def _require_training(before: Record, after: Record) -> None:
    """Refuse a script that no longer trains, since its peak would only seem to have fallen."""
    if before.coverage and before.coverage.steps and after.coverage and after.fits and not after.coverage.steps:
        raise MeasureError(
            "The job trained when the baseline was recorded, and now it takes no training step. Check that its data "
            "is there. If it is meant not to train, record a new baseline."
        )


def _require_same_end(before: Record, after: Record) -> None:
    then, now = before.coverage, after.coverage
    if then and now and after.fits and then.reached_end and not now.reached_end:
        raise MeasureError(
            f"The baseline saw the job to its end, and this run did not see {now.unseen[0]}. "
            "Mend that, or accept it with --update."
        )


def _require_engine(record: Record) -> None:
    assert record.device and record.engine
    obstacle = BY_NAME[record.engine].obstacle()
    if obstacle and record.is_on_real_card:
        raise MeasureError(
            f"It was measured on a real {record.device.name}, and {obstacle} Check it on that card, or {_SIMULATE}."
        )
    if obstacle:
        raise MeasureError(f"It was recorded on the virtual GPU, and only that can check it. {obstacle}")


def _measure(baseline: Baseline, options: Options, listener: Listener, earlier: Coverage | None) -> Record:
    """Run the command in each of the baseline's working folders in turn, until no file is missing.

    A probe's baseline does not say where it ran, which matters to a model that opens files by relative paths.
    """
    here = Path.cwd()
    errors = []
    for folder in baseline.working_folders:
        moved = rebased(Record(options=options), baseline.root, folder).options
        assert moved
        moved = dataclasses.replace(moved, budget_seconds=MAX_SECONDS)  # a slow machine must give the same record
        try:
            with _working_in(folder):
                if baseline.record.command == "fit":
                    record = fit(moved, listener, earlier=earlier)
                else:
                    record = probe(moved, listener)
            return rebased(record, folder, here)
        except OomdocError as error:
            errors.append(error)
            if not _MISSING_FILE.search(str(error)):
                raise
    raise errors[0]


@contextlib.contextmanager
def _working_in(folder: Path) -> Iterator[None]:
    previous = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(previous)

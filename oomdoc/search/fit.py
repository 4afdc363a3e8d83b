"""`fit`: from a script and its arguments to a record."""

import dataclasses
import os
import re
from collections import deque
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from oomdoc.engines.choose import choose
from oomdoc.findings.machine import spill
from oomdoc.jobs.command.plan import Scan, ScriptOptions
from oomdoc.jobs.command.program import check_script
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.validation import check_options
from oomdoc.record.options import Options, measuring_flags
from oomdoc.record.schema import Coverage, Finding, Record, Workload, ranked
from oomdoc.search.choosing_fixes import find_fixes
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.knobs import check_placeholders, knob_of, with_knobs
from oomdoc.search.probe import THREADS, peak_of
from oomdoc.search.script_ceilings import find_script_ceilings
from oomdoc.search.verdict import is_close_call
from oomdoc.system import debug
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import write_atomically
from oomdoc.system.units import format_shape
from oomdoc.trials.outcome import MEMORY
from oomdoc.trials.runner import Listener
from oomdoc.trials.subjects import Script

_LAST_LINES = 12  # of the script's output, which is shown only if it fails
# A trial says these better: it has tried the cures, and it chose the large samples itself.
_SUPERSEDED = ("card_full", "input_spike")


def fit(
    asked: Options, listener: Listener | None = None, snapshot_path: Path | None = None, earlier: Coverage | None = None
) -> Record:
    """With what an `earlier` fit covered, the trials go as far as it did, however fast this machine is."""
    listener, options = listener or Listener(), ScriptOptions(**vars(asked))
    check_options(asked)
    check_placeholders(options)
    if not asked.module:
        check_script("fit", (asked.target, *asked.script_arguments))
    if not (choice := choose(asked)).engine.runs_cuda:
        raise MeasureError(
            " ".join(["`fit` needs a real GPU or the virtual one; `probe` can do without.", *choice.notes])
        )
    printed: deque[str] = deque(maxlen=_LAST_LINES)
    quiet = Listener(listener.on_progress, listener.on_output if debug.is_on() else printed.append)
    pool = ThreadPoolExecutor(THREADS)
    try:
        with Devices(options, quiet, Script(choice.variables)) as devices:
            record = _examine(devices, options, pool, snapshot_path, earlier)
            return dataclasses.replace(record, options=asked, measured_with=measuring_flags(asked))
    except MeasureError:
        for line in printed:
            listener.on_output(line)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _examine(
    devices: Devices, asked: ScriptOptions, pool: Executor, snapshot_path: Path | None, earlier: Coverage | None
) -> Record:
    plan = _as_far_as(earlier, devices.start()) if earlier else devices.start()
    plan, knob_notes = with_knobs(devices.search_runner, asked, plan, pool)
    devices.use_plan(plan)
    assert plan.script
    # No search for each fix: a script's trials cost too much.
    options = dataclasses.replace(
        asked,
        batch=plan.batch if plan.script.batch_knob else None,
        size=plan.size,
        search=False,
        has_adapters=plan.script.has_adapters,
    )
    measurement = devices.measure(options, snapshot=bool(snapshot_path))
    on_card, need = measurement.on_card, measurement.need
    if not (need.breakdown and need.visit and need.visit.record):
        raise MeasureError(f"The script ran out of memory before it could be measured: {need.message}")
    if snapshot_path and need.snapshot:
        write_atomically(snapshot_path, need.snapshot)
    fixing = pool.submit(find_fixes, devices, options, plan, need.breakdown.peak, pool) if asked.fixes else None
    ceilings, search_notes = (
        find_script_ceilings(devices, options, plan, measurement, pool) if asked.search else (None, [])
    )
    fixes, smallest_card = fixing.result() if fixing else ((), None)
    watched, in_validation = need.visit.record, bool(on_card.visit and on_card.visit.coverage.in_validation)
    notes = [*devices.notes, *knob_notes, *search_notes, *need.notes, *watched.notes, *devices.verdict_runner.notes()]
    return dataclasses.replace(
        watched,
        command="fit",
        engine=devices.verdict_runner.engine.name,
        device=devices.device,
        workload=_workload(watched, options, plan, need.optimizer),
        fits=on_card.fits,
        close_call=is_close_call(devices, options, measurement),
        peak=dataclasses.replace(peak_of(devices, options, measurement), bytes_per_sample=None, fixed_bytes=None),
        categories=need.breakdown.categories,
        ceilings=ceilings and dataclasses.replace(ceilings, trials=devices.verdict_runner.trials),
        findings=_findings(plan, measurement),
        fixes=tuple(dataclasses.replace(each, flags=()) for each in fixes),
        smallest_card=smallest_card,
        failure=on_card.failure,
        run=None,
        coverage=dataclasses.replace(need.visit.coverage, in_validation=in_validation and not on_card.fits),
        notes=tuple(dict.fromkeys(notes)),
    )


def _as_far_as(earlier: Coverage, plan: Plan) -> Plan:
    assert plan.script
    waits = plan.script.stop_point.reaches_validation and "validation" in earlier.tried
    stop_point = dataclasses.replace(plan.script.stop_point, least_steps=earlier.steps, reaches_validation=waits)
    return dataclasses.replace(plan, script=dataclasses.replace(plan.script, stop_point=stop_point))


def _workload(watched: Record, options: ScriptOptions, plan: Plan, optimizer: str | None) -> Workload:
    assert watched.workload and plan.script
    batch_knob, size_knob = plan.script.batch_knob, plan.script.size_knob
    return dataclasses.replace(
        watched.workload,
        batch=plan.batch or None,
        size=plan.size,
        model=plan.model or None,
        precision="mixed precision" if plan.uses_autocast else plan.precision,
        optimizer=optimizer,
        input_bytes=plan.script.input_bytes,
        folder=os.curdir,
        batch_knob=knob_of(batch_knob, options) if batch_knob else None,
        size_knob=knob_of(size_knob, options) if size_knob else None,
    )


def _findings(plan: Plan, measurement: Measurement) -> tuple[Finding, ...]:
    """Those of the run on the card, and then what the whole run adds."""
    assert plan.script
    on_card, by_kind = measurement.on_card, dict[str, Finding]()
    for outcome in (on_card, measurement.need):
        record = outcome.visit and outcome.visit.record
        for finding in record.findings if record else ():
            is_of_this_card = outcome is on_card or finding.kind not in ("large_allocation", "fragmentation")
            if finding.kind not in _SUPERSEDED and is_of_this_card:
                by_kind.setdefault(finding.kind, _without_referral(finding))
    if spilled := spill(on_card.real_card):
        by_kind[spilled.kind] = spilled
    scans = [each for each in plan.script.scans.values() if each.outlier]
    worst = max(scans, key=lambda each: each.outlier.ratio if each.outlier else 0, default=None)
    return ranked([*by_kind.values(), *([_largest_sample(worst, on_card.kind == MEMORY)] if worst else [])])


def _without_referral(finding: Finding) -> Finding:
    """A cure may send the reader on to a command that tries it, which this one has done."""
    sentences = re.split(r"(?<=\.) (?=[A-Z`])", finding.cure or "")
    return dataclasses.replace(finding, cure=" ".join(each for each in sentences if "`oomdoc " not in each) or None)


def _largest_sample(scan: Scan, ran_out: bool) -> Finding:
    assert scan.outlier
    sample, (file, line) = scan.outlier, scan.place or (None, None)
    noun = "length" if len(sample.shape) == 1 else "shape"
    return Finding(
        "input_spike",
        f"Sample {sample.index} of {scan.total:,} has the {noun} {format_shape(sample.shape)}, "
        f"{sample.ratio:.0f} times the usual {format_shape(sample.usual_shape)}. "
        "The figures are for a batch that holds it.",
        file,
        line,
        cure="Resize, crop or truncate samples to a limit, or leave that one out.",
        caution=not ran_out,
    )

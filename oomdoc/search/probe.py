"""`probe`: from options to a record."""

import dataclasses
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

from oomdoc.findings.uncertainty import with_bounds
from oomdoc.fixes.registry import check_conflicts
from oomdoc.jobs.model.loading.targets import check_target
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.validation import check_options
from oomdoc.record.options import Options, measuring_flags
from oomdoc.record.schema import Peak, Record, Workload, ranked
from oomdoc.search.cards import split_cards, with_cards
from oomdoc.search.causes import find_causes
from oomdoc.search.choosing_fixes import find_fixes, untried_notes
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.frontier import with_frontier
from oomdoc.search.survey import find_ceilings
from oomdoc.search.verdict import is_close_call
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import write_atomically
from oomdoc.system.version import __version__
from oomdoc.trials.nccl import nccl_notes
from oomdoc.trials.runner import Listener
from oomdoc.trials.subjects import Model

THREADS = 32  # they only wait; each Runner limits the trials that run at once


def probe(
    options: Options, listener: Listener | None = None, model: Model | None = None, snapshot_path: Path | None = None
) -> Record:
    """`model` stands in for the options' target."""
    check_options(options)
    check_conflicts(options)
    if not model:
        check_target(options.target)
    pool = ThreadPoolExecutor(THREADS)
    try:
        with Devices(split_cards(options)[0], listener or Listener(), model or Model()) as devices:
            return _examine(devices, options, devices.start(), pool, snapshot_path)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _examine(devices: Devices, asked: Options, plan: Plan, pool: Executor, snapshot_path: Path | None) -> Record:
    options = dataclasses.replace(asked, batch=plan.batch, size=plan.size)
    check_options(options)
    measurement = devices.measure(options, snapshot=bool(snapshot_path))
    on_card, need = measurement.on_card, measurement.need
    if not (parts := need.breakdown):
        raise MeasureError(f"Memory ran out while the model was being built: {need.message}")
    if snapshot_path and need.snapshot:
        write_atomically(snapshot_path, need.snapshot)
    fixing = pool.submit(find_fixes, devices, options, plan, parts.peak, pool) if options.fixes else None
    ceilings = find_ceilings(devices, options, measurement, pool) if options.search else None
    if ceilings and options.frontier:
        ceilings = with_frontier(ceilings, devices, options, pool)
    fixes, smallest_card = fixing.result() if fixing else ((), None)
    if (further_cards := split_cards(asked)[1]) and devices.simulator:
        ceilings = with_cards(ceilings, devices.simulator, options, plan, further_cards, pool)
    findings, causes = find_causes(devices, options, measurement, ceilings)
    notes = [*devices.notes, *(devices.search_notes() if options.search else ()), *plan.notes, *need.notes]
    notes += [*nccl_notes(options), *causes, *untried_notes(devices, options, plan), *devices.verdict_runner.notes()]
    return Record(
        command="probe",
        engine=devices.verdict_runner.engine.name,
        versions={"oomdoc": __version__, "torch": need.torch_version},
        options=asked,
        device=devices.device,
        workload=_workload(options, plan, measurement),
        fits=on_card.fits,
        close_call=is_close_call(devices, options, measurement),
        peak=peak_of(devices, options, measurement),
        categories=parts.categories,
        modules=parts.modules,
        lines=parts.lines,
        tensors=parts.tensors,
        ceilings=ceilings and dataclasses.replace(ceilings, trials=devices.verdict_runner.trials),
        findings=ranked(findings),
        fixes=fixes,
        smallest_card=smallest_card,
        failure=on_card.failure,
        notes=tuple(dict.fromkeys(notes)),
        timeline=parts.timeline,
        growing_lines=need.growing_lines,
        measured_with=measuring_flags(asked),
    )


def _workload(options: Options, plan: Plan, measurement: Measurement) -> Workload:
    return Workload(
        target=options.target,
        batch=plan.batch,
        size=plan.size,
        parameters=plan.parameters,
        model=plan.model,
        precision=options.precision or plan.precision,
        optimizer=measurement.need.optimizer,
        sample=plan.sample,
        input_bytes=measurement.need.input_bytes,
        guesses=plan.guesses,
        left_out=plan.left_out,
        quantization=plan.quantization,
        follows_config=bool(plan.pretrained),
    )


def peak_of(devices: Devices, options: Options, measurement: Measurement) -> Peak:
    need, engine = measurement.need, measurement.engine
    assert need.breakdown
    available_bytes = devices.card.total_bytes - devices.card.other_processes_bytes
    peak = with_bounds(need.breakdown.peak, engine.name, available_bytes if measurement.on_card.fits else None)
    micro_batch = -(-(options.batch or 1) // options.accumulate)
    return dataclasses.replace(
        peak,
        engine=engine.name if engine is not devices.verdict_runner.engine else None,
        bytes_per_sample=None if peak.at_failure else need.growing_bytes // micro_batch,
        fixed_bytes=None if peak.at_failure else need.lasting_bytes + need.context_bytes,
    )

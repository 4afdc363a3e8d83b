"""The further trials that tell why a job does not fit. Their results go into its `Case`, for the findings."""

import contextlib
import dataclasses

from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import MEMORY
from oomdoc.record.schema import Ceilings
from oomdoc.search.devices import Devices, Measurement
from oomdoc.trials.budget import OutOfTime
from oomdoc.watcher.case import Case, CureTrial, LargeSample, TrialEvidence


def case_with_evidence(
    devices: Devices,
    options: Options,
    plan: Plan,
    measurement: Measurement,
    ceilings: Ceilings | None,
    cures: tuple[CureTrial, ...],
) -> Case:
    """The job on its card, with the run that shows what it needs if that is another."""
    on_card, need = measurement.on_card, measurement.need
    assert need.case
    scans = list(plan.script.scans.values()) if plan.script else []
    large_samples: list[LargeSample] = [scan.outlier for scan in scans if scan.outlier]
    evidence = TrialEvidence(
        is_model=not plan.script,
        takes_chunked_loss=not (plan.script or options.inference) and plan.predicts_next_token,
        chose_samples=any(scan.rankings for scan in scans),
        large_sample=max(large_samples, key=lambda sample: sample.ratio, default=None),
        cures=cures,
        largest_batch=ceilings.batch if ceilings and ceilings.batch_limit != "search" else None,
    )
    has_run_on = need is not on_card and on_card.kind == MEMORY and on_card.case
    case = on_card.case if on_card.case and has_run_on else need.case
    case = dataclasses.replace(case, device=devices.device, real_card=on_card.real_card, trials=evidence)
    return case.with_whole(need.case) if has_run_on else case


def cures_of_card(devices: Devices, options: Options, measurement: Measurement) -> tuple[CureTrial, ...]:
    """The trials of two causes that lie outside the job. Without them, a replay tests those."""
    tried = {}
    if measurement.on_card.kind == MEMORY:
        with contextlib.suppress(OutOfTime):
            tried["fragmentation"] = _fits_when_expandable(devices, options, measurement)
            tried["other_process"] = _fits_alone(devices, options)
    return tuple(CureTrial((kind,), fits) for kind, fits in tried.items() if fits is not None)


def _fits_when_expandable(devices: Devices, options: Options, measurement: Measurement) -> bool | None:
    if not devices.simulator or options.expandable_segments:
        return None
    tensor_bytes = max(measurement.need.allocated_bytes, measurement.later_tensor_bytes)
    if tensor_bytes > devices.card.usable_bytes:  # no layout makes room for more than there is
        return False
    return devices.simulator.run(dataclasses.replace(options, expandable_segments=True)).fits


def _fits_alone(devices: Devices, options: Options) -> bool | None:
    """Whether the job fits once other processes leave the card. None if there are none, or no simulator."""
    if not devices.simulator or not devices.card.other_processes_bytes:
        return None
    return devices.simulator.run(options, dataclasses.replace(devices.card, other_processes_bytes=0)).fits

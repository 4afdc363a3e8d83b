"""The further trials that tell why a job does not fit. Their results go into its `Case`, for the findings."""

import dataclasses

from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import MEMORY
from oomdoc.record.schema import Finding
from oomdoc.search.devices import Devices, Measurement
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import Outcome
from oomdoc.watcher.case import Case, LargeSample, TrialEvidence
from oomdoc.watcher.evidence import Breakdown

_FIXED_CATEGORIES = ("parameters", "buffers", "gradients", "optimizer")


def cases_with_evidence(
    devices: Devices, options: Options, plan: Plan, measurement: Measurement, nothing_fits: bool
) -> tuple[Case, Case | None]:
    """The job on its card and, if that is another run, the run that shows what it needs."""
    on_card, need = measurement.on_card, measurement.need
    assert need.case
    scans = list(plan.script.scans.values()) if plan.script else []
    large_samples: list[LargeSample] = [scan.outlier for scan in scans if scan.outlier]
    evidence = TrialEvidence(
        is_model=not plan.script,
        is_inference=options.inference,
        chose_samples=any(scan.rankings for scan in scans),
        large_sample=max(large_samples, key=lambda sample: sample.ratio, default=None),
    )
    if on_card.kind == MEMORY:
        smallest_parts = _at_smallest_batch(devices, options, need.case.parts) if nothing_fits else None
        evidence = dataclasses.replace(
            evidence,
            fits_when_expandable=_fits_when_expandable(devices, options, need),
            fits_alone=_fits_alone(devices, options),
            smallest_batch=options.accumulate if smallest_parts else None,
            smallest_parts=smallest_parts,
        )

    def with_evidence(case: Case, ran_out_earlier: bool) -> Case:
        trials = dataclasses.replace(evidence, ran_out_earlier=ran_out_earlier)
        return dataclasses.replace(case, device=devices.device, real_card=on_card.real_card, trials=trials)

    whole = with_evidence(need.case, ran_out_earlier=need is not on_card and on_card.kind == MEMORY)
    if need is on_card or not on_card.case:
        return whole, None
    return with_evidence(on_card.case, ran_out_earlier=False), whole


def why_nothing_fits(case: Case, findings: tuple[Finding, ...]) -> list[str]:
    """A note on why no batch fits, unless a finding says so already."""
    parts = case.trials.smallest_parts if case.trials else None
    if not case.trials or not parts or any(not finding.caution for finding in findings):
        return []
    fixed_bytes = parts.bytes_in(*_FIXED_CATEGORIES)
    if fixed_bytes > parts.peak.allocated_bytes / 2:
        return [f"No batch fits: weights, gradients and optimizer state alone take {format_bytes(fixed_bytes)}."]
    spent = format_bytes(parts.peak.allocated_bytes - fixed_bytes)
    batch = case.trials.smallest_batch
    return [f"No batch fits: at this size, batch {batch} alone takes {spent}, spread over many layers."]


def _fits_when_expandable(devices: Devices, options: Options, need: Outcome) -> bool | None:
    if not devices.simulator or options.expandable_segments:
        return None
    if need.allocated_bytes > devices.card.usable_bytes:  # no layout makes room for more than there is
        return False
    return devices.simulator.run(dataclasses.replace(options, expandable_segments=True)).fits


def _fits_alone(devices: Devices, options: Options) -> bool | None:
    """Whether the job fits once other processes leave the card. None if there are none, or no simulator."""
    if not devices.simulator or not devices.card.other_processes_bytes:
        return None
    return devices.simulator.run(options, dataclasses.replace(devices.card, other_processes_bytes=0)).fits


def _at_smallest_batch(devices: Devices, options: Options, own_parts: Breakdown) -> Breakdown | None:
    """The job's breakdown with one sample in each micro-batch, if that can be had."""
    if options.batch == options.accumulate:
        return own_parts
    if not devices.simulator:
        return None
    smallest = dataclasses.replace(options, batch=options.accumulate)
    return devices.simulator.run(smallest, unlimited(devices.card), watched=True).breakdown

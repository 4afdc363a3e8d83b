"""Why a probed job does not fit. Some answers take a further trial."""

import dataclasses

from oomdoc.findings import model as diagnose
from oomdoc.findings.breakdown import attention_fallback, checkpointing_off, large_loss
from oomdoc.findings.machine import spill
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.schema import Ceilings, Finding
from oomdoc.search.devices import Devices, Measurement
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import MEMORY
from oomdoc.watcher.evidence import Breakdown

_FIXED_CATEGORIES = ("parameters", "buffers", "gradients", "optimizer")


def find_causes(
    devices: Devices, options: Options, measurement: Measurement, ceilings: Ceilings | None
) -> tuple[list[Finding], list[str]]:
    """Findings, and notes."""
    on_card, need, simulator, notes = measurement.on_card, measurement.need, devices.simulator, []
    assert need.breakdown and options.batch
    parts, batch, fits_alone = need.breakdown, options.batch, False
    found = [diagnose.index_limit(parts, on_card if on_card.kind != MEMORY else need)]
    found.append(diagnose.leak(need.growing_lines or (), on_card.fits))
    found += [checkpointing_off(parts), attention_fallback(parts, is_short=on_card.kind == MEMORY)]
    if on_card.kind == MEMORY:
        found.append(large_loss(parts, _logits_cure(options)))
        if _fits_when_expandable(devices, options, parts):
            found.append(diagnose.fragmented(parts.peak))
        is_explained = any(each and not each.caution for each in found)
        nothing_fits = batch == 1 or bool(ceilings and ceilings.batch == 0)
        if nothing_fits and batch > 1 and simulator:
            single = dataclasses.replace(options, batch=options.accumulate)
            if smallest := simulator.run(single, unlimited(devices.card), detailed=True).breakdown:
                parts, batch = smallest, options.accumulate
        layer = diagnose.large_layer(parts, batch) if nothing_fits and not is_explained else None
        found.append(layer)
        if nothing_fits and not layer and not is_explained:
            notes.append(_why_nothing_fits(parts, batch))
        if devices.card.other_processes_bytes and simulator:
            fits_alone = simulator.run(options, dataclasses.replace(devices.card, other_processes_bytes=0)).fits
    found.append(diagnose.other_process(devices.device, fits_alone))
    found.append(spill(on_card.real_card))
    return [each for each in found if each], notes


def _fits_when_expandable(devices: Devices, options: Options, need: Breakdown) -> bool:
    if not devices.simulator or options.expandable_segments or need.peak.allocated_bytes > devices.card.usable_bytes:
        return False
    return devices.simulator.run(dataclasses.replace(options, expandable_segments=True)).fits


def _logits_cure(options: Options) -> str:
    if options.inference:
        return "Ask only for the logits that you need, as with logits_to_keep=1, or score a few positions at a time."
    return "Use --chunked-loss, which makes the logits of a few positions at a time."


def _why_nothing_fits(parts: Breakdown, batch: int) -> str:
    fixed_bytes = sum(each.bytes for each in parts.categories if each.name in _FIXED_CATEGORIES)
    if fixed_bytes > 0.5 * parts.peak.allocated_bytes:
        return f"No batch fits: weights, gradients and optimizer state alone take {format_bytes(fixed_bytes)}."
    spent = format_bytes(parts.peak.allocated_bytes - fixed_bytes)
    return f"No batch fits: at this size, batch {batch} alone takes {spent}, spread over many layers."

"""A script's trial in the terms of an outcome."""

import dataclasses
import pickle

from oomdoc.engines.choose import Choice
from oomdoc.engines.engine import Engine
from oomdoc.engines.meter import Meter
from oomdoc.jobs.command.stop_rule import StopRule
from oomdoc.record.cards import capped
from oomdoc.record.schema import Category, Failure
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import MEMORY, Outcome
from oomdoc.trials.protocol import Trial
from oomdoc.watcher.conclusion import conclude
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.watcher import Watcher

_USABLE_SHARE = 0.95  # tensors that arrive one by one leave holes between them


def measured(outcome: Outcome, trial: Trial, stop_rule: StopRule, meter: Meter) -> Outcome:
    gauge, optimizers = stop_rule.gauge, stop_rule.optimizers.values()
    assert gauge
    gauge.read()
    gradient_bytes = sum(each.gradient_bytes for each in optimizers)
    lasting_bytes = min(stop_rule.resting_bytes[:2], default=meter.allocated_bytes())
    leaked_bytes = gauge.projected_bytes - gauge.allocated_bytes
    outcome = dataclasses.replace(
        outcome,
        allocated_bytes=gauge.projected_bytes,
        reserved_bytes=gauge.reserved_bytes + leaked_bytes,
        context_bytes=meter.context_bytes(),
        input_bytes=stop_rule.input_bytes,
        resting_bytes=max(0, lasting_bytes - gradient_bytes),
        lasting_bytes=lasting_bytes,
        training_bytes=gauge.training_bytes,
        optimizer=" and ".join(dict.fromkeys(each.name for each in optimizers)) or None,
        optimizer_uses_foreach=any(each.uses_foreach for each in optimizers),
        notes=tuple(meter.notes()),
    )
    if not outcome.fits or not leaked_bytes:
        return outcome
    usable_bytes = _usable_bytes(trial, meter)
    if outcome.allocated_bytes <= max(_USABLE_SHARE * usable_bytes, 1.01 * gauge.allocated_bytes):
        return dataclasses.replace(outcome, reserved_bytes=min(outcome.reserved_bytes, usable_bytes))
    message = f"A leak would add {format_bytes(leaked_bytes)} by the end of the epoch."
    return dataclasses.replace(outcome, kind=MEMORY, message=message, failure=Failure(message=message))


def detailed(
    outcome: Outcome, trial: Trial, watcher: Watcher, engine: Engine, error: BaseException | None, has_finished: bool
) -> Outcome:
    meter, ended = watcher.meter, "error" if error else "finished" if has_finished else "step_limit"
    device = Choice(engine, trial.card, cap_bytes=trial.cap_bytes).device_as_found(meter.describe(), meter.index)
    record = conclude(watcher, engine.name, device, trial.options.target, ended, error)
    assert record.peak and record.timeline and outcome.visit
    parts = Breakdown(
        record.peak, record.categories, record.modules, record.lines, record.tensors, record.timeline, None
    )
    if not error:
        parts = _with_leak(parts, outcome.allocated_bytes).with_overheads(outcome.reserved_bytes, outcome.context_bytes)
    return dataclasses.replace(
        outcome,
        breakdown=parts,
        failure=record.failure or outcome.failure,
        visit=dataclasses.replace(outcome.visit, record=record),
        snapshot=pickle.dumps(meter.snapshot()) if trial.snapshot else None,
    )


def _usable_bytes(trial: Trial, meter: Meter) -> int:
    real = meter.describe()
    card = capped(real.card, trial.cap_bytes) if real else trial.card
    assert card
    return card.usable_bytes


def _with_leak(parts: Breakdown, allocated_bytes: int) -> Breakdown:
    leaked_bytes = max(0, allocated_bytes - parts.peak.allocated_bytes)
    categories = (
        Category(each.name, each.bytes + leaked_bytes) if each.name == "kept" else each for each in parts.categories
    )
    peak = dataclasses.replace(
        parts.peak,
        allocated_bytes=parts.peak.allocated_bytes + leaked_bytes,
        tensor_bytes=(parts.peak.tensor_bytes or 0) + leaked_bytes,
        needs_bytes=parts.peak.needs_bytes and parts.peak.needs_bytes + leaked_bytes,
    )
    return dataclasses.replace(parts, peak=peak, categories=tuple(categories))

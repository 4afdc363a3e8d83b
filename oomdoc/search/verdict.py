"""How far a trial's verdict can be trusted, and the batch whose verdict can be."""

import dataclasses
import math

from oomdoc.findings import diagnosis
from oomdoc.record.cards import Card
from oomdoc.record.nccl import with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import MEMORY
from oomdoc.record.schema import Finding
from oomdoc.search.bisection import Ceiling
from oomdoc.search.ceilings import rounding_step, safe_batch, taken_batch
from oomdoc.search.devices import Devices, Measurement
from oomdoc.trace.uncertainty import CROWDED_SHARE, is_narrow_fit
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

_CONTEXT_DOUBT = 0.01  # of the card: its total and its context vary by this much with the driver
_LOWER_SHARES = (0.8, 0.7, 0.6, 0.5)  # of the ceiling, tried in turn. See docs/reference/accuracy.md


def is_close_call(devices: Devices, options: Options, measurement: Measurement, findings: tuple[Finding, ...]) -> bool:
    """Whether a real card might give the other verdict than the simulated one did."""
    on_card, need = measurement.on_card, measurement.need
    if on_card.real_card or not need.breakdown:
        return False
    card = with_nccl(devices.card, options)
    peak = need.breakdown.peak
    was_close = bool(on_card.case and diagnosis.is_close_call(on_card.case, findings))
    if was_close and on_card.fits and devices.job.is_script:  # by a trial, as its safe batch is judged
        return is_narrow(devices.verdict_runner, options, on_card)
    if on_card.kind != MEMORY or peak.at_failure:
        return was_close
    # The trial on the card ended early. The whole one shows whether more was to come.
    reserved_bytes = need.breakdown.as_needed().peak.reserved_bytes
    return reserved_bytes <= _nearly_bytes(card) or (was_close and peak.allocated_bytes <= card.usable_bytes)


def is_beyond_doubt(devices: Devices, options: Options, tensor_bytes: int) -> bool:
    """Whether a job that ran out can be no close call, since its tensors were seen to reach this much."""
    return tensor_bytes > _nearly_bytes(with_nccl(devices.card, options))


def _nearly_bytes(card: Card) -> float:
    return card.usable_bytes + _CONTEXT_DOUBT * card.total_bytes


def clear_batch(runner: Runner, options: Options, found: Ceiling) -> int | None:
    """The largest of a few lower batches that is no close call. A ceiling with none below it stands for itself."""
    ceiling = found.value
    assert ceiling
    first = max(taken_batch(found, safe_batch(ceiling)), options.accumulate)
    # Tensors over the crowded share often make a close call, so rounding up from there would cost a whole step down.
    batches = [math.ceil(CROWDED_SHARE * ceiling), *(_rounded_up(share * ceiling) for share in _LOWER_SHARES)]
    lower = {max(taken_batch(found, batch), options.accumulate) for batch in batches}
    lower = {batch for batch in lower if batch < first}
    for batch in [first, *sorted(lower, reverse=True)]:
        trial = dataclasses.replace(options, batch=batch)
        outcome = runner.run(trial)
        if outcome.fits and (batch == ceiling or not is_narrow(runner, trial, outcome)):
            return batch
    return None


def _rounded_up(batch: float) -> int:
    step = rounding_step(int(batch))
    return int(-(-batch // step) * step)


def is_narrow(runner: Runner, options: Options, outcome: Outcome) -> bool:
    """Whether it fitted as a close call. A plain trial has no history to replay, so a smaller card is tried."""
    if runner.is_real or not outcome.fits:
        return False
    card = runner.card
    usable_bytes = with_nccl(card, options).usable_bytes

    def fits_within(less_bytes: int) -> bool:
        others_bytes = card.other_processes_bytes + usable_bytes - less_bytes
        return runner.run(options, dataclasses.replace(card, other_processes_bytes=others_bytes)).fits

    return is_narrow_fit(
        outcome.allocated_bytes,
        outcome.reserved_bytes,
        usable_bytes,
        outcome.was_full,
        fits_within,
        outcome.tunes_convolutions,
    )

"""One step whose input was far larger than the rest."""

import math

from oomdoc.findings.wording import joined, referral
from oomdoc.record.schema import Finding
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape, format_shape
from oomdoc.watcher.case import Case, LargeSample
from oomdoc.watcher.differences import stands_out
from oomdoc.watcher.observations import StepInput

_SAFE_SHARE = 0.7
_NEARLY_LINEAR = 1.2
_TELLING_SIDE = 64  # a smaller one divides a request by chance


def input_spike(case: Case) -> Finding | None:
    if case.trials and case.trials.large_sample:
        return _of_the_data(case.trials.large_sample, is_short=case.is_short or case.trials.is_overfull)
    if case.trials and case.trials.chose_samples:  # so any spike is the trial's own doing
        return None
    return _of_the_model(case) or _of_any_tensor(case)


def _of_the_data(sample: LargeSample, is_short: bool) -> Finding:
    noun = "length" if len(sample.shape) == 1 else "shape"
    return Finding(
        "input_spike",
        f"Sample {sample.index} of {sample.total:,} has the {noun} {format_shape(sample.shape)}, "
        f"{sample.ratio:.0f} times the usual {format_shape(sample.usual_shape)}. "
        "The figures are for a batch that holds it.",
        *(sample.place or Place()),
        cure="Resize, crop or truncate samples to a limit, or leave that one out.",
        caution=not is_short,
    )


def _of_the_model(case: Case) -> Finding | None:
    loops = list(case.seen.loops.values())
    if case.ran_out and case.seen.open_input:
        loop, spike = case.seen.open_input
        loop = loop or next((each for each in reversed(loops) if not each.is_training), None)
        candidates = [(loop, spike)] if loop else []
    else:
        candidates = [(each, each.record_inputs[-1][0]) for each in loops if each.record_inputs and not case.ran_out]
    for loop, spike in candidates:
        others = sorted(
            (each for each in loop.recent_inputs if each.place == spike.place), key=lambda each: each.elements
        )
        others = [each for each in others if each.step != spike.step or each.elements != spike.elements]
        if not stands_out(spike.elements, [each.elements for each in others], case.ran_out):
            continue
        usual = others[len(others) // 2]
        earlier = [each for each in loop.record_inputs if each[0].elements < spike.elements]
        sets_peak = spike.step == case.peak.step and all(case.peak.allocated_bytes > 1.5 * each[1] for each in earlier)
        if case.ran_out or sets_peak:
            # Validation has no step numbers of its own, nor has a sanity check before the first step.
            is_numbered = loop.is_training or (not case.seen.training_steps and spike.step > 1)
            subject = f"The input of step {spike.step:,}" if is_numbered else "One input in evaluation"
            is_longer = _has_more_items(spike.shape, usual.shape)
            cure = (
                "Cap or split such inputs along their first dimension."
                if is_longer
                else "Resize, crop or truncate inputs to a limit."
            )
            return Finding(
                "input_spike",
                f"{subject} was {format_shape(spike.shape)}, "
                f"{spike.elements / usual.elements:.0f} times the usual {format_shape(usual.shape)}.",
                *spike.place,
                evidence=_largest_image(case, spike, *earlier[-1]) if earlier else None,
                cure=joined(cure, referral(case, "{fit} finds what fits.")),
                step=spike.step,
            )
    return None


def _largest_image(case: Case, spike: StepInput, known: StepInput, peak_bytes: int, resting_bytes: int) -> str | None:
    """Scaled up from an earlier step with a margin for the cache, unless the spike itself belies that."""
    working_bytes = max(1, peak_bytes - resting_bytes)
    if len(known.shape) != 4 or known.shape[:2] != spike.shape[:2]:
        return None
    if case.needed_bytes - resting_bytes > _NEARLY_LINEAR * working_bytes * spike.elements / known.elements:
        return None
    room = _SAFE_SHARE * (case.usable_bytes - resting_bytes) / working_bytes
    if room <= 1 or (case.ran_out and room * known.elements >= spike.elements):
        return None
    side = math.isqrt(int(room * known.shape[2] * known.shape[3])) // 32 * 32
    return f"If memory grows in step with the pixels, images of up to roughly {side}×{side} fit."


def _has_more_items(shape: Shape, usual: Shape) -> bool:
    return shape[1:] == usual[1:]


def _of_any_tensor(case: Case) -> Finding | None:
    """Such as the boxes of a crowded image. It must show in the step's memory, or in the request that failed."""
    request, seen = case.parts.request, case.seen
    growing = {holding.holder for look in seen.holdings for holding in look if holding.stored_by}
    spike = next((each for each in seen.differences if each.stands_out and each.variable.name not in growing), None)
    if not request or not spike:
        return None
    sides = [side for side in spike.variable.shape if side not in spike.usual_shape and side >= _TELLING_SIDE]
    if case.needed_bytes < 1.3 * seen.earlier_peak_bytes and not any(request.bytes % side == 0 for side in sides):
        return None
    cure = "Cap, split or skip such samples, or work through them in chunks on this line."
    is_first_evaluation = seen.is_validating and all(loop.is_training for loop in seen.loops.values())
    if is_first_evaluation and _has_more_items(spike.variable.shape, spike.usual_shape):
        cure = "This is evaluation's first batch, and it is larger than training's. Evaluate in smaller batches."
    return Finding(
        "input_spike",
        f"In the step that ran out, {spike}.",
        *request.place,
        holder=spike.variable.name,
        cure=cure,
        bytes=request.bytes,
        step=case.peak.step,
    )

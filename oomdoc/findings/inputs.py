"""One step whose input was far larger than the rest."""

import math
from collections import defaultdict

from oomdoc.findings.requests import cure_for_function
from oomdoc.findings.shares import STATE_CATEGORIES
from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.findings.wording import joined, referral
from oomdoc.record.schema import Finding
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape, format_shape
from oomdoc.trace import what_if
from oomdoc.trace.lives import OPTIONAL_WORKSPACE, Life, Trace, peak_of
from oomdoc.watcher.case import Case, LargeSample
from oomdoc.watcher.differences import stands_out
from oomdoc.watcher.observations import Loop, StepInput
from oomdoc.watcher.steps.phases import FORWARD, INFERENCE, OPTIMIZER

# All of these are judgements.
_SAFE_SHARE = 0.7  # of the room beside the resting memory. The rest is a margin for the cache
# Times what the pixels predict. A spike that took more shows that memory grows faster than they do.
_NEARLY_LINEAR = 1.2
_SIDE_MULTIPLE = 32  # pixels: a suggested side is rounded down to what most image models take
_TELLING_SIDE = 64  # a smaller one divides a request by chance
_LASTING_STEPS = 3  # in a row at a larger size, for that to be no spike
# Times the earlier peak, for a spike to have mattered: in a job that fitted, and in a step that ran out.
_PEAK_RISE_FACTOR = 1.5
_FAILED_RISE_FACTOR = 1.3


def input_spike(case: Case) -> Suspect | None:
    if case.trials and case.trials.large_sample:
        finding: Finding | None = _of_the_data(case.trials.large_sample, is_short=case.is_short)
    elif case.trials and case.trials.chose_samples:  # so any spike is the trial's own doing
        return None
    else:
        finding = None if _is_first_training_call(case) else _of_the_model(case) or _of_any_tensor(case)
    if not finding or _stays_large(case):
        return None
    trace = case.fullest.trace
    # A few more labels are a large ratio, and no memory.
    if trace and trace.peak_bytes - _at_usual_size(trace).peak_bytes < NOTABLE_SHARE * trace.peak_bytes:
        return None
    return Suspect(finding, _at_usual_size)


def _is_first_training_call(case: Case) -> bool:
    """Whether it ran out with gradients, after calls without. Their inputs do not say what is usual in training."""
    if not case.ran_out or case.seen.training_steps or not case.trace or not case.trace.lives:
        return False
    *earlier, request = case.trace.lives
    return request.phase == FORWARD and any(life.phase == INFERENCE for life in earlier)


def _stays_large(case: Case) -> bool:
    """Whether the input that ran out is the new size of a schedule: the job's last inputs there are all as large."""
    if not case.whole or not case.seen.open_input:
        return False
    failed = case.seen.open_input[1]
    loops = [loop for loop in case.whole.seen.loops.values() if loop.is_training]
    sizes = [one.elements for loop in loops for one in loop.recent_inputs if one.place == failed.place]
    return len(sizes) > _LASTING_STEPS and min(sizes[-_LASTING_STEPS:]) >= failed.elements > min(sizes)


def _at_usual_size(trace: Trace) -> Trace:
    """Shrink each step that takes more than a usual one of the largest's kind, training or evaluation, to that."""
    steps: dict[int, list[Life]] = defaultdict(list)
    for life in trace.lives:
        if _is_of_input(life):
            steps[life.step].append(life)
    taken = {step: peak_of(lives) for step, lives in steps.items()}
    if len(taken) < 2:
        return trace
    largest = max(taken, key=taken.__getitem__)
    trains = {step: any(life.phase == FORWARD for life in lives) for step, lives in steps.items()}
    others = [step for step in taken if step != largest]
    alike = [step for step in others if trains[step] == trains[largest]]
    # The lower quartile, since a trial serves its worst batches first.
    usual_bytes = sorted(taken[step] for step in alike or others)[len(alike or others) // 4]
    is_shrunk = {step: trains[step] == trains[largest] and taken[step] > usual_bytes for step in taken}

    def share_left(life: Life) -> float:
        return usual_bytes / taken[life.step] if _is_of_input(life) and is_shrunk.get(life.step) else 1

    return what_if.scaled(trace, share_left)


def _is_of_input(life: Life) -> bool:
    return bool(life.step) and life.phase != OPTIMIZER and life.category not in (*STATE_CATEGORIES, OPTIONAL_WORKSPACE)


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
    """A spike in what a model was called with, if it ran out or set the peak."""
    for loop, spike in _candidates(case):
        alike = [recent for recent in loop.recent_inputs if recent.place == spike.place]
        others = [other for other in alike if other.step != spike.step or other.elements != spike.elements]
        others.sort(key=lambda other: other.elements)
        if not stands_out(spike.elements, [other.elements for other in others], case.ran_out):
            continue
        usual = others[len(others) // 2]
        earlier = [
            (known, peak_bytes, resting_bytes)
            for known, peak_bytes, resting_bytes in loop.record_inputs
            if known.elements < spike.elements
        ]
        sets_peak = spike.step == case.peak.step and all(
            case.peak.allocated_bytes > _PEAK_RISE_FACTOR * peak_bytes for _, peak_bytes, _ in earlier
        )
        if not case.ran_out and not sets_peak:
            continue
        # Validation has no step numbers of its own, nor has a sanity check before the first step.
        is_numbered = loop.is_training or (not case.seen.training_steps and spike.step > 1)
        subject = f"The input of step {spike.step:,}" if is_numbered else "One input in evaluation"
        if _has_more_items(spike.shape, usual.shape):
            cure = "Cap or split such inputs along their first dimension."
        else:
            cure = "Resize, crop or truncate inputs to a limit."
        return Finding(
            "input_spike",
            f"{subject} was {format_shape(spike.shape)}, "
            f"{spike.elements / max(1, usual.elements):.0f} times the usual {format_shape(usual.shape)}.",
            *spike.place,
            evidence=_largest_image(case, spike, *earlier[-1]) if earlier else None,
            cure=joined(cure, referral(case, "{fit} finds what fits.")),
            step=spike.step,
        )
    return None


def _candidates(case: Case) -> list[tuple[Loop, StepInput]]:
    """The input of the step that ran out or, if none did, each loop's last input that set a new peak."""
    loops = list(case.seen.loops.values())
    if not case.ran_out:
        return [(loop, loop.record_inputs[-1][0]) for loop in loops if loop.record_inputs]
    if not case.seen.open_input:
        return []
    open_loop, spike = case.seen.open_input
    open_loop = open_loop or next((loop for loop in reversed(loops) if not loop.is_training), None)
    return [(open_loop, spike)] if open_loop else []


def _largest_image(case: Case, spike: StepInput, known: StepInput, peak_bytes: int, resting_bytes: int) -> str | None:
    """Say how large an image would fit, by scaling up an earlier step. None if the spike belies that scaling."""
    working_bytes = max(1, peak_bytes - resting_bytes)
    if len(known.shape) != 4 or known.shape[:2] != spike.shape[:2]:
        return None
    if case.needed_bytes - resting_bytes > _NEARLY_LINEAR * working_bytes * spike.elements / known.elements:
        return None
    room = _SAFE_SHARE * (case.usable_bytes - resting_bytes) / working_bytes
    if room <= 1 or (case.ran_out and room * known.elements >= spike.elements):
        return None
    side = math.isqrt(int(room * known.shape[2] * known.shape[3])) // _SIDE_MULTIPLE * _SIDE_MULTIPLE
    return f"If memory grows in step with the pixels, images of up to roughly {side}×{side} fit."


def _has_more_items(shape: Shape, usual: Shape) -> bool:
    return shape[1:] == usual[1:]


def _of_any_tensor(case: Case) -> Finding | None:
    """A spike in any variable, such as the boxes of a crowded image.

    It must show in the step's memory, or in the request that failed.
    """
    request, seen = case.parts.request, case.seen
    growing = {holding.holder for look in seen.holdings for holding in look if holding.stored_by}
    spike = next(
        (
            difference
            for difference in seen.differences
            if difference.stands_out and difference.variable.name not in growing
        ),
        None,
    )
    if not request or not spike:
        return None
    sides = [side for side in spike.variable.shape if side not in spike.usual_shape and side >= _TELLING_SIDE]
    shows_in_memory = case.needed_bytes >= _FAILED_RISE_FACTOR * seen.earlier_peak_bytes
    if not shows_in_memory and not any(request.bytes % side == 0 for side in sides):
        return None
    own_cure = cure_for_function(request.function, request.expression)
    cure = own_cure or "Cap, split or skip such samples, or work through them in chunks on this line."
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

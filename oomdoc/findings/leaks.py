"""Memory that grows from step to step, or waits for the garbage collector."""

import math

from oomdoc.findings.requests import cure_for_function
from oomdoc.findings.wording import NOTABLE_SHARE
from oomdoc.record.schema import Finding, LineUse
from oomdoc.system.units import format_bytes
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import Cycle, Holding, Loop
from oomdoc.watcher.steps.growth import MIN_GROWTH_BYTES, Growth, growth_of
from oomdoc.watcher.steps.leaks import Leak, leak_in

_LEAST_STEPS = 3  # in which `has_risen` can see growth
# The rest are judgements.
_VIEW_SHARE = 0.5  # of the memory that it pins. A view that shows less would be worth cloning
_MANY_ITEMS = 8  # tensors in a holder, or calls of a model, that are taken for a loop where no step was found
# Garbage that was seen only once counts at a failure: if it is this much of the peak, or this much of the tensors and
# collecting it would have made room.
_GARBAGE_SHARE = 0.25
_DECISIVE_GARBAGE_SHARE = 0.1
_BACKWARD_IN_PARTS = "If they are summed for one backward, call backward() on each part instead: gradients add up."


def leak(case: Case) -> Finding | None:
    found = _reported_leak(case)
    return _leak_finding(case, found.growth, found.loop, found.holding) if found else _collected_without_steps(case)


def leaking_holdings(case: Case) -> list[Holding]:
    """The variables behind the leak, the one that the finding names first."""
    if found := _reported_leak(case):
        return list(dict.fromkeys([found.holding, *(holding for holding, _ in found.gains)]))
    return case.seen.holdings[-1][:1] if _collected_without_steps(case) else []


def growing_lines(case: Case) -> tuple[LineUse, ...] | None:
    """The lines behind the leak, each with its part of what a step adds. None if the job was too short to tell."""
    found = _reported_leak(case)
    if not found:
        return () if any(loop.steps >= _LEAST_STEPS for loop in case.seen.loops.values()) else None
    all_gained_bytes = sum(gained_bytes for _, gained_bytes in found.gains)
    lines = []
    for holding, gained_bytes in found.gains:
        step_bytes = round(found.growth.bytes_per_step * gained_bytes / all_gained_bytes)
        file, line = holding.place
        lines.append(LineUse(file or "", line or 0, step_bytes, holding.code))
    return tuple(lines)


def _reported_leak(case: Case) -> Leak | None:
    """The largest leak that is a fault, and not a collection that the job makes on purpose."""
    seen = case.seen
    growths = [(growth_of(loop.resting.points, case.ran_out), loop) for loop in seen.loops.values()]
    grown = [(growth, loop) for growth, loop in growths if growth]
    for growth, loop in sorted(grown, key=lambda pair: -pair[0].total_bytes):
        if not case.ran_out and _was_harmless(case, growth, loop):
            continue
        if seen.last_resting_bytes < growth.first.low_bytes + growth.total_bytes / 2:
            continue  # it was released after the loop
        found = leak_in(seen, loop, growth, case.ran_out, is_minor=case.ran_out and _is_aside(case, growth))
        if found and (case.ran_out or not _is_on_purpose(case, found.holding, loop)):
            return found
    return None


def _was_harmless(case: Case, growth: Growth, loop: Loop) -> bool:
    """Whether the job came to its end with little collected, such as an evaluation's predictions."""
    if not case.finished:
        return False
    least_bytes = MIN_GROWTH_BYTES if loop.is_training else NOTABLE_SHARE * case.peak.allocated_bytes
    return growth.total_bytes + loop.projected_steps * growth.bytes_per_step < least_bytes


def _collected_without_steps(case: Case) -> Finding | None:
    """Report a holder that filled the card, in a loop in which no step could be found."""
    seen = case.seen
    if not case.ran_out or not seen.holdings or not seen.holdings[-1] or seen.training_steps:
        return None
    holding = seen.holdings[-1][0]
    if not holding.holder or holding.blocks < _MANY_ITEMS or holding.bytes <= case.peak.allocated_bytes / 2:
        return None
    # Within one forward pass, or a chain of them as through a recurrent cell, a list holds mere activations.
    sites = seen.forward_sites.values()
    has_separate_passes = any(site.calls >= _MANY_ITEMS and not site.has_tracked_input for site in sites)
    if holding.has_graph and not has_separate_passes:
        return None
    message = f"`{holding.holder}` had collected {holding.blocks:,} tensors: {format_bytes(holding.bytes)}."
    evidence = _storing(holding).strip() or None
    cure = _leak_cure(case, holding)
    if holding.has_graph and not seen.never_trains:  # detaching what backward needs would end the training
        cure = f"{_BACKWARD_IN_PARTS} Otherwise: {cure}"
    return Finding("leak", message, *holding.place, holding.holder, evidence, cure, bytes=holding.bytes)


def _is_on_purpose(case: Case, holding: Holding, loop: Loop) -> bool:
    """Whether these are results that are collected for use.

    A library that evaluates or generates lets go of them when it returns.
    """
    is_lean = not (holding.through_graph or holding.through_exception or is_small_views(holding))
    is_collected = holding.in_library or (case.finished and holding.is_read and is_lean)
    return holding.is_bounded or (is_collected and not loop.is_training)


def _is_aside(case: Case, growth: Growth) -> bool:
    """Whether the growth is beside the point: memory ran out because one step took much more than those before."""
    if case.trials and case.trials.ran_out_earlier:
        return True
    jump_bytes = case.needed_bytes - case.seen.earlier_peak_bytes
    return case.ran_out and growth.total_bytes < min(jump_bytes, NOTABLE_SHARE * case.needed_bytes)


def _leak_finding(case: Case, growth: Growth, loop: Loop, holding: Holding) -> Finding:
    kind = "step" if loop.is_training else "evaluation step"
    if growth.is_at_every_step:
        rate = f"{format_bytes(growth.bytes_per_step)} {'a' if loop.is_training else 'an'} {kind}"
    else:
        rate = f"{format_bytes(growth.bytes_per_rise)} every {growth.steps_per_rise:.0f} {kind}s"
    room_bytes = case.usable_bytes - case.seen.earlier_peak_bytes
    full_step = loop.all_steps + (1 if case.ran_out else math.ceil(max(0, room_bytes) / growth.bytes_per_step))
    is_aside = _is_aside(case, growth)
    if is_aside:
        outlook = "So far that is too little to be why memory ran out."
    elif case.ran_out:
        outlook = f"The card was full at {kind} {full_step:,}."
    else:
        outlook = f"If that goes on, the card is full at about {kind} {full_step:,}."
    holder = f"`{holding.holder}`" if holding.holder else "Something outside your variables"
    kept = "the autograd graphs of earlier steps" if holding.through_graph else "tensors from earlier steps"
    place, name = holding.place, holding.holder
    if _is_tied_by_create_graph(case, holding):
        holder = "backward(create_graph=True)"
        kept = "the autograd graphs of earlier steps"
        place = case.seen.backward_options["create_graph"]
        name = None
    return Finding(
        "leak",
        f"{holder} keeps {kept}: {rate}. {outlook}",
        *place,
        holder=name,
        evidence=f"{_storing(holding)}Between steps, memory rose from {format_bytes(growth.first.low_bytes)} to "
        f"{format_bytes(growth.last.low_bytes + case.seen.stand_in_bytes)} and did not come back.",
        cure=_leak_cure(case, holding),
        bytes=round(growth.bytes_per_step),
        step=None if is_aside else full_step,
        caution=is_aside,
    )


def _leak_cure(case: Case, holding: Holding) -> str:
    if holding.through_exception:
        return "An exception keeps every variable of the calls that it passed through. Keep str(error) instead."
    if holding.holder == "itertools.cycle":
        return "It keeps every item, to repeat them. Repeat the loader instead: `while True: yield from loader`."
    if _is_tied_by_create_graph(case, holding):
        return (
            "backward(create_graph=True) ties each tensor and its .grad in a loop that is never freed. "
            "Use torch.autograd.grad(..., create_graph=True) instead, or set .grad to None after use."
        )
    if is_small_views(holding):
        return "Each is a small view that keeps the whole tensor it was cut from. Keep its .clone() instead."
    if holding.is_bounded:
        return "It is bounded, but the bound does not fit. Lower maxlen, or keep tensor.cpu()."
    if holding.through_graph and "retain_graph" in case.seen.backward_options:
        return "Detach what one step hands to the next, as in `state = state.detach()`, and drop retain_graph=True."
    if holding.through_graph:
        return "Keep loss.item() or tensor.detach(), which have no graph. Validate under torch.no_grad()."
    library_cure = cure_for_function(holding.function) if holding.in_library else None
    if library_cure:
        return library_cure
    return "Keep tensor.detach().cpu(), or only the metric that you need from it; or clear it as you go."


def is_small_views(holding: Holding) -> bool:
    return bool(holding.holder) and not holding.through_graph and holding.visible_bytes < _VIEW_SHARE * holding.bytes


def _is_tied_by_create_graph(case: Case, holding: Holding) -> bool:
    is_unclaimed = not holding.holder or (holding.through_graph and not holding.stored_by)
    return is_unclaimed and "create_graph" in case.seen.backward_options


def _storing(holding: Holding) -> str:
    line = holding.stored_by
    return f"Stored at {line.file}:{line.line}: `{line.code}`. " if line else ""


def cycle(case: Case) -> Finding | None:
    """Report tensors that wait in a reference cycle for the garbage collector."""
    seen, found = case.seen, case.seen.cycle
    most_bytes = max(found.bytes if found else 0, seen.most_collected_bytes)
    recurs = seen.collections > 1 or bool(found and found.blocks > 1 and len(seen.holdings) > 2)
    if seen.collectable_bytes is not None and not (found and found.is_through_ctx):  # measured, so it decides
        most_bytes = seen.collectable_bytes
        would_make_room = most_bytes >= case.needed_bytes - case.usable_bytes
        is_decisive = would_make_room and most_bytes >= _DECISIVE_GARBAGE_SHARE * case.needed_bytes
        recurs = recurs or is_decisive
        found = found or Cycle(None, most_bytes, 0, seen.garbage_place)
    least_bytes = (NOTABLE_SHARE if recurs else _GARBAGE_SHARE) * case.peak.allocated_bytes
    if not found or not most_bytes or most_bytes < least_bytes or not (recurs or case.ran_out):
        return None
    if found.is_through_ctx:
        message = f"{format_bytes(most_bytes)} of results are kept on the ctx of the function that made them."
        cure = "Use ctx.save_for_backward(result), and read it from ctx.saved_tensors."
    else:
        what = "an earlier model's weights and state" if found.holds_model else "tensors"
        message = (
            f"Up to {format_bytes(most_bytes)} of {what} waited in a reference cycle, which only Python's garbage "
            "collector frees. It does not watch GPU memory, so it may come too late."
        )
        cure = (
            "Call gc.collect() before you make the next model. torch.cuda.empty_cache() alone frees none of it."
            if found.holds_model
            else "Break the cycle (delete that reference, or make it a weakref), or call gc.collect() now and then."
        )
    evidence = found.description and f"The cycle: {found.description}."
    return Finding("cycle", message, *found.place, evidence=evidence, cure=cure, bytes=most_bytes)

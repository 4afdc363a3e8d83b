"""Memory that grows from step to step, or waits for the garbage collector."""

import dataclasses
import math
import re

from oomdoc.findings.gradients import unused_passes
from oomdoc.findings.kept_graphs import RETAINED_CURE
from oomdoc.findings.requests import cure_for_function
from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.findings.wording import joined, storing
from oomdoc.record.schema import Finding, LineUse
from oomdoc.system.units import first_few, format_bytes
from oomdoc.trace import what_if
from oomdoc.trace.lives import STAND_IN
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import MIN_COLLECTION_TENSORS, Cycle, Holding, Loop
from oomdoc.watcher.steps.growth import MIN_GROWTH_BYTES, Growth, growth_of
from oomdoc.watcher.steps.leaks import Leak, leak_in

_LEAST_STEPS = 3  # in which `has_risen` can see growth
# The rest are judgements.
_VIEW_SHARE = 0.5  # of the memory that it pins. A view that shows less would be worth cloning
_NAMED_CACHE = re.compile(r"cache|kv|past_key", re.IGNORECASE)
_PLATEAU_SHARE = 0.9  # of its highest level, at which memory that has stopped growing still stands


def leak(case: Case) -> Suspect | None:
    """Growth up to the failure or, if that came too soon to show any, in the whole job."""
    found = _reported_leak(case)
    if found and case.whole and _is_no_leak_after_all(found, case.whole):
        return None
    source = case if found else case.fullest
    found = found or _reported_leak(source)
    if not found:
        return None
    later = _reported_leak(case.whole) if case.whole else None
    holdings = _holdings_of(found, later)
    origins = {origin for holding in holdings for origin in holding.origins}
    # A holder of only a few tensors grows by replacing them with larger ones.
    replaced = {origin for one in holdings if one.blocks < MIN_COLLECTION_TENSORS for origin in one.origins}
    is_collected = case.whole and _is_on_purpose(case.whole, found.holding, found.loop)
    is_slight = not found.holding.holder and _is_aside(case, found.growth)
    return Suspect(
        _with_others(_leak_finding(source, found, is_aside=False), holdings, source),
        lambda trace: what_if.at_first_size(what_if.until_replaced(trace, origins), replaced),
        is_waste=not (is_collected or is_slight),
        as_caution=_leak_finding(source, found, is_aside=True),
    )


def _holdings_of(found: Leak, later: Leak | None) -> list[Holding]:
    """The holder that is named first, and every other that gained notably, before the failure or after it."""
    gains = [gain for leak in filter(None, (found, later)) for gain in leak.gains]
    most_bytes = max((gained_bytes for _, gained_bytes in gains), default=0)
    return [found.holding, *(holding for holding, gained_bytes in gains if gained_bytes >= NOTABLE_SHARE * most_bytes)]


def _with_others(finding: Finding, holdings: list[Holding], case: Case) -> Finding:
    """Name the other holders too, since the test takes away the memory of all."""
    first = holdings[0]
    stored = (one for one in holdings if one.stored_by and one.blocks >= MIN_COLLECTION_TENSORS)
    others = {one.holder: one for one in stored if one.holder != first.holder}
    if not others or not finding.holder:
        return finding
    names = first_few([f"`{name}` (line {one.stored_by.line})" for name, one in others.items() if one.stored_by], 3)
    cures = dict.fromkeys(_leak_cure(case, holding) for holding in (first, *others.values()))
    message = f"{finding.message} The growth also goes to {names}."
    return dataclasses.replace(finding, message=message, cure=joined(*cures))


def _is_no_leak_after_all(found: Leak, whole: Case) -> bool:
    """Whether the whole job shows that a backward uses what was kept, or that it stops at a bound."""
    lives = [life for life in whole.trace.lives if life.origin in found.holding.origins] if whole.trace else []
    if found.holding.through_graph and lives and all(life.category not in ("kept", STAND_IN) for life in lives):
        return True
    loops = [loop for loop in whole.seen.loops.values() if loop.is_training == found.loop.is_training]
    points = max(loops, key=lambda loop: loop.steps).resting.points if loops else []
    if len(points) < _LEAST_STEPS or growth_of(points) or _reported_leak(whole):
        return False
    highest_bytes = max(point.high_bytes for point in points)
    has_grown = highest_bytes >= found.growth.last.low_bytes
    first_high = next(index for index, point in enumerate(points) if point.high_bytes >= _PLATEAU_SHARE * highest_bytes)
    is_level = all(point.low_bytes >= _PLATEAU_SHARE * highest_bytes for point in points[first_high:])
    return has_grown and is_level and len(points) - first_high > _LEAST_STEPS


def leaking_holdings(case: Case) -> list[Holding]:
    """The variables behind the leak, the one that the finding names first."""
    found = _reported_leak(case)
    return list(dict.fromkeys([found.holding, *(holding for holding, _ in found.gains)])) if found else []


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
        found = leak_in(seen, loop, growth, case.ran_out, is_minor=_is_aside(case, growth))
        if found and (case.ran_out or not _is_on_purpose(case, found.holding, loop)):
            return found
    return None


def _was_harmless(case: Case, growth: Growth, loop: Loop) -> bool:
    """Whether the job came to its end with little collected, such as an evaluation's predictions."""
    if not case.finished:
        return False
    least_bytes = MIN_GROWTH_BYTES if loop.is_training else NOTABLE_SHARE * case.peak.allocated_bytes
    return growth.total_bytes + loop.projected_steps * growth.bytes_per_step < least_bytes


def _is_on_purpose(case: Case, holding: Holding, loop: Loop) -> bool:
    """Whether these are results that are collected for use.

    A library that evaluates or generates lets go of them when it returns.
    """
    is_lean = not (holding.through_graph or holding.through_exception or is_small_views(holding))
    is_collected = holding.in_library or (case.finished and holding.is_read and is_lean)
    return holding.is_bounded or (is_collected and not loop.is_training)


def _is_aside(case: Case, growth: Growth) -> bool:
    """Whether the growth is beside the point: memory ran out because one step took much more than those before."""
    jump_bytes = case.needed_bytes - case.seen.earlier_peak_bytes
    return case.ran_out and growth.total_bytes < min(jump_bytes, NOTABLE_SHARE * case.needed_bytes)


def _leak_finding(case: Case, found: Leak, is_aside: bool) -> Finding:
    growth, loop, holding = found.growth, found.loop, found.holding
    kind = "step" if loop.is_training else "evaluation step"
    if growth.is_at_every_step:
        rate = f"{format_bytes(growth.bytes_per_step)} {'a' if loop.is_training else 'an'} {kind}"
    else:
        rate = f"{format_bytes(growth.bytes_per_rise)} every {growth.steps_per_rise:.0f} {kind}s"
    room_bytes = case.usable_bytes - case.seen.earlier_peak_bytes
    full_step = loop.all_steps + (1 if case.ran_out else math.ceil(max(0, room_bytes) / growth.bytes_per_step))
    full_step = case.ran_out_in_step or full_step
    if is_aside:
        outlook = "So far that is too little to be why memory ran out."
    elif case.ran_out or case.ran_out_in_step:
        outlook = f"The card was full at {kind if case.ran_out else 'step'} {full_step:,}."
    else:
        outlook = f"If that goes on, the card is full at about {kind} {full_step:,}."
    holder = f"`{holding.holder}`" if holding.holder else "Something outside your variables"
    kept = "the autograd graphs of earlier steps" if holding.through_graph else "tensors from earlier steps"
    last_bytes = growth.last.low_bytes + case.seen.stand_in_bytes
    if holding.in_library and not _is_tied_by_create_graph(case, holding):
        holder = f"A library's {holder}"
    between_steps = "On a larger card, memory between steps" if case.ran_out_in_step else "Between steps, memory"
    rise = (
        f"{between_steps} rose from {format_bytes(growth.first.low_bytes)} to {format_bytes(last_bytes)} and did "
        "not come back."
    )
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
        evidence=joined(storing(holding.stored_by), rise),
        cure=_leak_cure(case, holding),
        bytes=round(growth.bytes_per_step),
        step=None if is_aside else full_step,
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
        return RETAINED_CURE
    if holding.through_graph:
        without_gradients = "Or make those calls under torch.no_grad()." if unused_passes(case) else ""
        return joined("Keep loss.item() or tensor.detach(), which have no graph.", without_gradients)
    if holding.is_weights or "state_dict(" in (holding.code or ""):
        return "Keep only the results or the best weights, or move each earlier model or copy to the CPU."
    if _NAMED_CACHE.search(holding.holder or "") and holding.is_read:
        return "If the job needs this cache, give it fewer or shorter samples at a time, or keep it on the CPU."
    library_cure = cure_for_function(holding.function) if holding.in_library else None
    if library_cure:
        return library_cure
    return "Keep tensor.detach().cpu(), or only the metric that you need from it; or clear it as you go."


def is_small_views(holding: Holding) -> bool:
    return bool(holding.holder) and not holding.through_graph and holding.visible_bytes < _VIEW_SHARE * holding.bytes


def _is_tied_by_create_graph(case: Case, holding: Holding) -> bool:
    is_unclaimed = not holding.holder or (holding.through_graph and not holding.stored_by)
    return is_unclaimed and "create_graph" in case.seen.backward_options


def cycle(case: Case) -> Suspect | None:
    """Tensors that wait in a reference cycle for the garbage collector."""
    seen, found = case.seen, case.seen.cycle
    most_bytes = max(found.bytes if found else 0, seen.most_collected_bytes)
    recurs = seen.collections > 1 or bool(found and found.blocks > 1 and len(seen.holdings) > 2)
    if seen.collectable_bytes is not None and not (found and found.is_through_ctx):  # measured, so it decides
        most_bytes = seen.collectable_bytes
        found = found or Cycle(None, most_bytes, 0, seen.garbage_place)
    is_notable = most_bytes and most_bytes >= NOTABLE_SHARE * case.peak.allocated_bytes
    if not found or not is_notable or not (recurs or case.ran_out):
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
    finding = Finding("cycle", message, *found.place, evidence=evidence, cure=cure, bytes=most_bytes)
    return Suspect(finding, lambda trace: what_if.without_earlier(trace, {**found.origins, **seen.garbage_origins}))

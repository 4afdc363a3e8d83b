"""Activations that are kept for no gradient that anyone uses, or that should not have been kept."""

from collections import Counter

from oomdoc.findings.shares import RESULT_CATEGORIES
from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.record.schema import Finding
from oomdoc.system.units import MIB, counted, first_few, format_bytes
from oomdoc.trace import what_if
from oomdoc.trace.lives import Life, Trace, peak_of
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import MIN_NEEDLESS_BYTES, ForwardSite, NeedlessGraph, Observations
from oomdoc.watcher.steps.phases import FORWARD


def unused_passes(case: Case) -> list[tuple[int, ForwardSite]]:
    """The forward passes that keep activations for no backward, each with those bytes, the largest first."""
    seen = case.seen
    unused = []
    for site in seen.forward_sites.values():
        expects_no_backward = _expects_no_backward(site, seen, case.finished) or _was_never_used(site, case)
        saved_bytes = site.saved_bytes
        if not site.has_returned and case.ran_out:
            saved_bytes = case.parts.bytes_in("activations")
        if (
            not site.used_by_backward
            and expects_no_backward
            and saved_bytes >= max(MIB, NOTABLE_SHARE * case.needed_bytes)
        ):
            unused.append((saved_bytes, site))
    return sorted(unused, key=lambda item: -item[0])


def _was_never_used(site: ForwardSite, case: Case) -> bool:
    """Whether a job that ran out was seen to come to its end with no backward for even one call from here."""
    return case.finished and case.ran_out_in_step is not None and not site.seeks_input_gradient


def grad_in_eval(case: Case) -> Suspect | None:
    """Report a forward pass that no backward uses. The whole job decides, since one may come after the failure."""
    later_sites = case.whole.seen.forward_sites.values() if case.whole else ()
    used = {site.lines for site in later_sites if site.used_by_backward}
    unused = unused_passes(case.fullest) or [pair for pair in unused_passes(case) if pair[1].lines not in used]
    if not unused:
        return None
    saved_bytes, site = unused[0]
    stacks = {one.lines for _, one in unused}

    def is_saved(life: Life) -> bool:
        return life.phase == FORWARD and life.category in RESULT_CATEGORIES and any(map(life.origin.is_under, stacks))

    finding = Finding(
        "grad_in_eval",
        f"This forward pass keeps {format_bytes(saved_bytes)} of activations for a backward that never comes.",
        *site.place,
        evidence=f"It ran {counted(site.calls, 'time')} with gradients on."
        + (" model.eval() does not turn them off." if site.in_eval_mode else ""),
        cure="Put it under `with torch.no_grad():` or `torch.inference_mode()`.",
        bytes=saved_bytes,
    )
    return Suspect(finding, lambda trace: what_if.not_saved(trace, is_saved))


def _expects_no_backward(site: ForwardSite, seen: Observations, has_finished: bool) -> bool:
    """Whether no backward was still to come for these calls. A run that was cut short gave its last no chance."""
    had_chance = has_finished or seen.training_steps > site.first_step or (site.calls > 1 and seen.steps > 0)
    is_evaluation = site.in_eval_mode and seen.training_steps > 0 and (had_chance or not site.has_tracked_input)
    is_repeated = site.calls > 1 and had_chance
    is_inference = seen.never_trains and not site.seeks_input_gradient
    return is_evaluation or is_repeated or is_inference


def needless_graph(case: Case) -> Suspect | None:
    """Report gradients that no optimizer uses.

    Weights may be stepped by hand, which shows only in a step that ends. So the whole job decides, if it has one.
    """
    source = case.fullest if case.fullest.seen.training_steps else case
    graph = source.seen.needless_graph
    if not graph or graph.bytes < max(MIN_NEEDLESS_BYTES, NOTABLE_SHARE * source.peak.allocated_bytes):
        return None
    names = first_few([f"`{name}`" for name in graph.holders], 3) or "some weights"
    doubt = "" if source.seen.training_steps else " No update was seen, so ignore this if you step them by hand."
    finding = Finding(
        "needless_graph",
        f"{format_bytes(graph.bytes)} goes on the gradients of {names}, which no optimizer uses.",
        *graph.place,
        holder=graph.holders[0] if graph.holders else None,
        evidence=f"This call keeps {format_bytes(graph.activation_bytes)} of activations for them. A layer keeps its "
        f"activations, even if it is frozen, when anything before it requires gradients.{doubt}",
        cure="Freeze those weights with requires_grad_(False), or run that part under torch.no_grad(). If they were "
        "meant to be trained, give them to the optimizer.",
        bytes=graph.bytes,
    )
    return Suspect(finding, lambda trace: _without_graph(trace, graph))


def _without_graph(trace: Trace, graph: NeedlessGraph) -> Trace:
    """Take away as many bytes as the graph has: the first activations of its call in each step, and gradients."""
    taken_bytes: Counter[int] = Counter()

    def is_saved(life: Life) -> bool:
        is_of_call = life.category == "activations" and graph.place in life.origin.lines
        if not is_of_call or taken_bytes[life.step] >= graph.activation_bytes:
            return False
        taken_bytes[life.step] += life.bytes
        return True

    gradients = (life for life in trace.lives if life.category == "gradients")
    share_left = max(0, 1 - graph.gradient_bytes / max(1, peak_of(gradients)))
    trace = what_if.scaled(trace, lambda life: share_left if life.category == "gradients" else 1)
    return what_if.not_saved(trace, is_saved)


def checkpointing_off(case: Case) -> Suspect | None:
    idle = case.fullest.parts.idle_checkpointing or case.parts.idle_checkpointing
    if not idle or idle.bytes < max(MIN_NEEDLESS_BYTES, NOTABLE_SHARE * case.peak.allocated_bytes):
        return None
    if idle.in_eval_mode:
        evidence = (
            "It ran in eval mode, where checkpointing is skipped. from_pretrained() returns a model in that mode."
        )
        cure = "Call train() on it, even if it is frozen. To keep dropout off, call eval() on those layers alone."
    else:
        evidence = "The switch is set, and no layer ran under a checkpoint."
        cure = "Use the model's own method, such as gradient_checkpointing_enable(), or torch.utils.checkpoint."
    finding = Finding(
        "checkpointing_off",
        f"Checkpointing is switched on in {idle.module}, but not in effect: it keeps {format_bytes(idle.bytes)} "
        "of activations.",
        *idle.place,
        evidence=evidence,
        cure=cure,
        bytes=idle.bytes,
    )
    origins = idle.origins

    def is_saved(life: Life) -> bool:
        return life.category == "activations" and life.origin in origins

    return Suspect(finding, lambda trace: what_if.not_saved(trace, is_saved))

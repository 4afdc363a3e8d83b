"""Activations that are kept for no gradient that anyone uses, or that should not have been kept."""

from oomdoc.findings.wording import NOTABLE_SHARE
from oomdoc.record.schema import Finding
from oomdoc.system.units import MIB, counted, first_few, format_bytes
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import MIN_NEEDLESS_BYTES, ForwardSite, Observations

# Judgements: a smaller fault is not worth a change to the training code. The shares are of the allocated peak.
_NEEDLESS_SHARE = 0.2
_CHECKPOINTING_SHARE = 0.25
_MIN_CHECKPOINTING_BYTES = 16 * MIB


def unused_passes(case: Case) -> list[tuple[int, ForwardSite]]:
    """The forward passes that keep activations for no backward, each with those bytes, the largest first."""
    seen = case.seen
    unused = []
    for site in seen.forward_sites.values():
        expects_no_backward = _expects_no_backward(site, seen, case.finished)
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


def grad_in_eval(case: Case) -> Finding | None:
    unused = unused_passes(case)
    if not unused:
        return None
    saved_bytes, site = unused[0]
    return Finding(
        "grad_in_eval",
        f"This forward pass keeps {format_bytes(saved_bytes)} of activations for a backward that never comes.",
        *site.place,
        evidence=f"It ran {counted(site.calls, 'time')} with gradients on."
        + (" model.eval() does not turn them off." if site.in_eval_mode else ""),
        cure="Put it under `with torch.no_grad():` or `torch.inference_mode()`.",
        bytes=saved_bytes,
    )


def _expects_no_backward(site: ForwardSite, seen: Observations, has_finished: bool) -> bool:
    """Whether no backward was still to come for these calls. A run that was cut short gave its last no chance."""
    had_chance = has_finished or seen.training_steps > site.first_step or (site.calls > 1 and seen.steps > 0)
    is_evaluation = site.in_eval_mode and seen.training_steps > 0 and (had_chance or not site.has_tracked_input)
    is_repeated = site.calls > 1 and had_chance
    is_inference = seen.never_trains and not site.seeks_input_gradient
    return is_evaluation or is_repeated or is_inference


def needless_graph(case: Case) -> Finding | None:
    graph = case.seen.needless_graph
    if not graph or graph.bytes < max(MIN_NEEDLESS_BYTES, _NEEDLESS_SHARE * case.peak.allocated_bytes):
        return None
    names = first_few([f"`{name}`" for name in graph.holders], 3) or "some weights"
    doubt = "" if case.seen.training_steps else " No update was seen, so ignore this if you step them by hand."
    return Finding(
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


def checkpointing_off(case: Case) -> Finding | None:
    idle = case.parts.idle_checkpointing
    if not idle or idle.bytes < max(_MIN_CHECKPOINTING_BYTES, _CHECKPOINTING_SHARE * case.peak.allocated_bytes):
        return None
    if idle.in_eval_mode:
        evidence = (
            "It ran in eval mode, where checkpointing is skipped. from_pretrained() returns a model in that mode."
        )
        cure = "Call train() on it, even if it is frozen. To keep dropout off, call eval() on those layers alone."
    else:
        evidence = "The switch is set, and no layer ran under a checkpoint."
        cure = "Use the model's own method, such as gradient_checkpointing_enable(), or torch.utils.checkpoint."
    return Finding(
        "checkpointing_off",
        f"Checkpointing is switched on in {idle.module}, but not in effect: it keeps {format_bytes(idle.bytes)} "
        "of activations.",
        *idle.place,
        evidence=evidence,
        cure=cure,
        bytes=idle.bytes,
    )

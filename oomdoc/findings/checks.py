"""Findings about a running script, a family to a file. To add one: a function of `Case`, listed in `_CHECKS`."""

from collections.abc import Callable

from oomdoc.findings import gradients, inputs, leaks, leftovers, requests
from oomdoc.findings.case import Case
from oomdoc.record.schema import Finding

__all__ = ["Case", "findings_about"]

_CHECKS: tuple[Callable[[Case], Finding | None], ...] = (
    leaks.leak, leaks.cycle,
    gradients.grad_in_eval, gradients.needless_graph, gradients.checkpointing_off,
    leftovers.model_copies, leftovers.stale_result, leftovers.idle_tensors,
    inputs.input_spike,
    requests.caught_oom, requests.attention_fallback, requests.large_loss, requests.large_allocation,
)  # fmt: skip

# The same bytes, seen in another light: a finding is dropped where one of these was made.
_EXPLAINED_BY = {
    "needless_graph": ("grad_in_eval",),
    "checkpointing_off": ("grad_in_eval",),
    "model_copies": ("leak",),
    "stale_result": ("leak", "grad_in_eval", "model_copies"),
    "idle_tensors": ("model_copies",),
    "large_loss": ("input_spike", "attention_fallback"),
    "large_allocation": ("input_spike", "attention_fallback", "large_loss", "stale_result", "model_copies"),
}


def findings_about(case: Case) -> list[Finding]:
    found = [finding for check in _CHECKS if (finding := check(case))]
    causes = {each.kind for each in found if not each.caution}
    return [each for each in found if causes.isdisjoint(_EXPLAINED_BY.get(each.kind, ()))]

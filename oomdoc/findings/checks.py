"""The one list of findings, for `probe`, `fit` and `run` alike.

To add a finding, write a function from a `Case` to a `Finding` or None, list it in `_CHECKS`, and put its kind in
`FINDING_KINDS` in record/schema.py. docs/code-map.md has the steps.
"""

from collections.abc import Callable

from oomdoc.findings import (
    attention,
    fragmentation,
    gradients,
    inputs,
    large_parts,
    leaks,
    leftovers,
    machine,
    requests,
)
from oomdoc.record.schema import Finding, ranked
from oomdoc.watcher.case import Case

_CHECKS: tuple[Callable[[Case], Finding | None], ...] = (
    leaks.leak,
    leaks.cycle,
    gradients.grad_in_eval,
    gradients.needless_graph,
    gradients.checkpointing_off,
    leftovers.model_copies,
    leftovers.stale_result,
    leftovers.idle_tensors,
    inputs.input_spike,
    attention.attention_fallback,
    requests.caught_oom,
    requests.large_allocation,
    large_parts.large_loss,
    large_parts.large_layer,
    large_parts.index_limit,
    fragmentation.fragmentation,
    machine.other_process,
    machine.spill,
)

# The same bytes, seen in another light: a finding is dropped where one of these is a fault.
_EXPLAINED_BY = {
    "needless_graph": ("grad_in_eval",),
    "checkpointing_off": ("grad_in_eval",),
    "model_copies": ("leak",),
    "stale_result": ("leak", "grad_in_eval", "model_copies"),
    "idle_tensors": ("model_copies",),
    "large_loss": ("input_spike", "attention_fallback"),
    "large_layer": ("leak", "checkpointing_off", "attention_fallback", "large_loss", "index_limit", "fragmentation"),
    "large_allocation": (
        "input_spike",
        "attention_fallback",
        "large_loss",
        "large_layer",
        "stale_result",
        "model_copies",
        "fragmentation",
    ),
}


def findings_about(case: Case, whole: Case | None = None) -> tuple[Finding, ...]:
    """Run every check, and list causes before symptoms.

    `whole` is the same job run on past its failure, which may show more.
    """
    results = [_better_of(check(case), check(whole) if whole else None) for check in _CHECKS]
    found = [finding for finding in results if finding]
    faults = {finding.kind for finding in found if not finding.caution}
    found = [finding for finding in found if faults.isdisjoint(_EXPLAINED_BY.get(finding.kind, ()))]
    if case.ran_out and not faults and not case.trials:  # `probe` and `fit` show what fits instead
        found.append(requests.card_full(case))
    return ranked(found)


def _better_of(at_failure: Finding | None, of_whole: Finding | None) -> Finding | None:
    """Prefer a fault of the whole run. It has the full figures, where the failure saw only how far it had got."""
    loses_place = at_failure and at_failure.file and of_whole and not of_whole.file
    if of_whole and not of_whole.caution and not loses_place:
        return of_whole
    return at_failure or of_whole

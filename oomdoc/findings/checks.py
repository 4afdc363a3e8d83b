"""The list of findings, for `probe`, `fit` and `run` alike.

To add a finding, write a function from a `Case` to a `Suspect` or None, and list it in `_DETECTORS`.
CONTRIBUTING.md has the steps.
"""

import itertools
from collections.abc import Callable

from oomdoc.findings import (
    attention,
    fragmentation,
    gradients,
    index_limit,
    inputs,
    leaks,
    leftovers,
    machine,
    optimizer_step,
    requests,
    wrong_device,
)
from oomdoc.findings.suspect import Suspect
from oomdoc.findings.weighing import weighed
from oomdoc.record.schema import Finding, faults_first
from oomdoc.watcher.case import Case

# From the most particular: where two suspects have the same memory, the first is reported.
_DETECTORS: tuple[Callable[[Case], Suspect | None], ...] = (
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
    requests.broadcast,
    optimizer_step.optimizer_step,
    fragmentation.fragmentation,
    machine.other_process,
)


def has_suspects(case: Case) -> bool:
    return case.ran_out or any(detector(case) for detector in _DETECTORS)


def findings_about(case: Case) -> tuple[Finding, ...]:
    """The causes, from the one whose cure saves most, and what was plainly seen and needs no test."""
    causes = weighed(list(filter(None, (detector(case) for detector in _DETECTORS))), case)
    # Memory that grows ends any job, and so comes even before the errors that the job caught.
    growing = list(itertools.takewhile(lambda finding: finding.kind in ("leak", "cycle"), causes))
    seen = [requests.caught_oom(case), index_limit.index_limit(case), machine.spill(case)]
    is_blamed = any(finding.kind == "other_process" for finding in causes)
    neighbours = None if is_blamed else machine.neighbours(case)
    aside = [*wrong_device.foreseen(case), neighbours]
    return faults_first(list(filter(None, [*growing, *seen, *causes[len(growing) :], *aside])))

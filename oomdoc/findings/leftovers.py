"""Memory that does not grow, and that the step does not need."""

from oomdoc.findings.requests import cure_for_function
from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.record.schema import Finding
from oomdoc.system.units import counted, first_few, format_bytes
from oomdoc.trace import what_if
from oomdoc.trace.lives import Trace
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import SpareModel


def model_copies(case: Case) -> Suspect | None:
    spares = [spare for spare in case.seen.spare_models if not _is_in_use(spare, case)]
    if case.fullest.seen.idle:  # `idle_tensors` describes a loaded checkpoint better
        spares = [spare for spare in spares if not (spare.is_loaded and spare.holder)]
    total_bytes = sum(spare.bytes for spare in spares)
    if not spares or total_bytes < NOTABLE_SHARE * case.needed_bytes:
        return None
    first = spares[0]
    is_earlier = first.holder and not first.original
    names = first_few([_described(spare) for spare in spares], 3)
    evidence = f"`{first.holder}` has not run since other weights began to come onto the card." if is_earlier else None
    finding = Finding(
        "model_copies",
        f"{format_bytes(total_bytes)} goes on weights beside those in use: {names}.",
        *first.place,
        holder=first.holder,
        evidence=evidence,
        cure=_cure_for(first),
        bytes=total_bytes,
    )
    return Suspect(finding, lambda trace: _without_spares(trace, spares))


def _is_in_use(spare: SpareModel, case: Case) -> bool:
    """Whether the job needs it there: as a reference that its steps call, or as a stage whose turn comes again."""
    trace = case.fullest.trace
    uses = [use for use in trace.uses if spare.origins.get(use.origin) == 1] if trace else []
    if spare.original or not spare.holder:
        return any(use.is_usual for use in uses)
    if not trace or not case.whole:
        return False
    overflow = trace.first_moment_over(case.usable_bytes)
    return overflow is not None and any(use.first_moment <= overflow < use.last_moment for use in uses)


def _without_spares(trace: Trace, spares: list[SpareModel]) -> Trace:
    for spare in spares:
        is_earlier = spare.holder and not spare.original
        trace = (what_if.without_earlier if is_earlier else what_if.without_shares)(trace, spare.origins)
    return trace


def _cure_for(spare: SpareModel) -> str:
    if spare.is_loaded:
        return 'Load it with map_location="cpu". load_state_dict() then copies it into the weights that are there.'
    if spare.holder and not spare.original:
        return (
            "Before making the next model, `del` the earlier one and its optimizer and call gc.collect(), or move it "
            "to the CPU."
        )
    return "Keep copies on the CPU, with weight.to('cpu', copy=True), or copy only the weights that are trained."


def _described(spare: SpareModel) -> str:
    if not spare.holder:
        return f"the copy that line {spare.place.line} was {'loading' if spare.is_loaded else 'making'}"
    if spare.original:
        return f"`{spare.holder}` (a copy of `{spare.original}`)"
    return f"`{spare.holder}` (an earlier model)"


def stale_result(case: Case) -> Suspect | None:
    """A variable that holds the last result while the next is made. Nearly every loop has one."""
    stale, request = case.seen.stale_result, case.parts.request
    if not stale or not request or stale.bytes < NOTABLE_SHARE * case.needed_bytes:
        return None
    names = ", ".join(stale.holders[:3])
    further = cure_for_function(request.function)
    finding = Finding(
        "stale_result",
        f"`{names}` still holds the last result, {format_bytes(stale.bytes)}, while the next is made.",
        *stale.place,
        holder=stale.holders[0],
        evidence="Python lets go of a variable's old value only once the new one is complete.",
        cure=f"Add `del {names}` after the last use." + (f" {further}" if further else ""),
        bytes=stale.bytes,
    )
    return Suspect(finding, lambda trace: what_if.until_replaced(trace, stale.origins), is_waste=False)


def idle_tensors(case: Case) -> Suspect | None:
    """Report tensors that no step uses. The whole job decides, since one's turn may come after the failure."""
    if not case.fullest.seen.idle:
        return None
    holding = max(case.fullest.seen.idle, key=lambda idle: idle.bytes)
    unused = "that nothing had used yet" if case.fullest.ran_out else "that no step used"
    finding = Finding(
        "idle_tensors",
        f"`{holding.holder}` holds {format_bytes(holding.bytes)} on the GPU {unused}.",
        *holding.place,
        holder=holding.holder,
        evidence=f"{counted(holding.blocks, 'tensor')}, made at the start. Reads by a custom kernel cannot be seen.",
        cure=f'Free it with `del {holding.holder}` once it has served, or load it with map_location="cpu".',
        bytes=holding.bytes,
    )
    return Suspect(finding, lambda trace: what_if.without_shares(trace, holding.origins))

"""Memory that does not grow, and that the step does not need."""

from oomdoc.findings.requests import cure_for_function
from oomdoc.record.schema import Finding
from oomdoc.system.units import counted, first_few, format_bytes
from oomdoc.watcher.case import Case
from oomdoc.watcher.observations import SpareModel

# Of the tensors. Judgements: many healthy jobs keep some of each, so a small one is not blamed.
_COPIES_SHARE = 0.25
_STALE_SHARE = 0.1
_STALE_SHARE_BESIDE_SPIKE = 0.25  # where an unusually large tensor is the likelier cause


def model_copies(case: Case) -> Finding | None:
    spares = [spare for spare in case.seen.spare_models if not (spare.is_loaded and spare.holder and case.seen.idle)]
    total_bytes = sum(spare.bytes for spare in spares)
    if not spares or total_bytes < _COPIES_SHARE * case.needed_bytes:
        return None
    first = spares[0]
    is_earlier = first.holder and not first.original
    names = first_few([_described(spare) for spare in spares], 3)
    evidence = f"`{first.holder}` has not run since other weights began to come onto the card." if is_earlier else None
    return Finding(
        "model_copies",
        f"{format_bytes(total_bytes)} goes on weights beside those in use: {names}.",
        *first.place,
        holder=first.holder,
        evidence=evidence,
        cure=_cure_for(first),
        bytes=total_bytes,
    )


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
        return f"the copy that line {spare.place[1]} was {'loading' if spare.is_loaded else 'making'}"
    if spare.original:
        return f"`{spare.holder}` (a copy of `{spare.original}`)"
    return f"`{spare.holder}` (an earlier model)"


def stale_result(case: Case) -> Finding | None:
    """Report a variable that holds the last result while the next is made.

    Nearly every loop does that, so it counts only where it made the difference.
    """
    stale, request = case.seen.stale_result, case.parts.request
    if not stale or not request:
        return None
    has_spike = any(difference.stands_out for difference in case.seen.differences)
    share = _STALE_SHARE_BESIDE_SPIKE if has_spike else _STALE_SHARE
    if stale.bytes < max(share * case.needed_bytes, case.needed_bytes - case.usable_bytes):
        return None
    names = ", ".join(stale.holders[:3])
    further = cure_for_function(request.function)
    return Finding(
        "stale_result",
        f"`{names}` still holds the last result, {format_bytes(stale.bytes)}, while the next is made.",
        *stale.place,
        holder=stale.holders[0],
        evidence="Python lets go of a variable's old value only once the new one is complete.",
        cure=f"Add `del {names}` after the last use." + (f" {further}" if further else ""),
        bytes=stale.bytes,
    )


def idle_tensors(case: Case) -> Finding | None:
    if not case.seen.idle:
        return None
    holding = max(case.seen.idle, key=lambda idle: idle.bytes)
    return Finding(
        "idle_tensors",
        f"`{holding.holder}` holds {format_bytes(holding.bytes)} on the GPU that no step used.",
        *holding.place,
        holder=holding.holder,
        evidence=f"{counted(holding.blocks, 'tensor')}, made at the start.",
        cure=f'Free it with `del {holding.holder}` once it has served, or load it with map_location="cpu".',
        bytes=holding.bytes,
    )

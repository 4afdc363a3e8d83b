"""What a real machine's own ways mean for a job: other processes, unified or withheld memory, spilling into RAM."""

from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Failure, Finding
from oomdoc.system.units import format_bytes
from oomdoc.watcher.case import Case

# Shares of the card. A desktop takes less than the first; below the second, others are seldom all that is wrong.
_NOTABLE_OTHERS_SHARE = 0.05
_CROWDING_SHARE = 0.1
_MAX_PROCESSES_NAMED = 4  # about one line of the report


def notes_on(real: RealCard) -> list[str]:
    if real.is_unified:
        return [
            "This GPU shares its memory with the system (unified memory), and filling that can freeze the machine. "
            f"Only {format_bytes(real.card.total_bytes)} counts as the card's, which leaves the system some room."
        ]
    if real.withheld_bytes:
        return [
            f"CUDA offers {format_bytes(real.withheld_bytes)} less than nvidia-smi shows free, as is usual on Windows "
            "and WSL2. No process holds that, and it is left out of the card's size."
        ]
    return []


def spill_failure(real: RealCard) -> Failure:
    return Failure(
        total_bytes=real.card.total_bytes,
        message=f"{format_bytes(real.spilled_bytes)} did not fit on the card, and the driver spilled it into RAM",
    )


def spill(case: Case) -> Finding | None:
    real = case.real_card
    if not real or not real.spilled_bytes:
        return None
    return Finding(
        "card_full",
        f"{spill_failure(real).message}.",
        evidence="Windows and WSL2 do that in place of an error, and the job then runs many times slower.",
        cure="Use less memory: a smaller batch is the quickest way. To get an error instead, set CUDA - Sysmem "
        "Fallback Policy to Prefer No Sysmem Fallback in the NVIDIA Control Panel.",
        bytes=real.spilled_bytes,
    )


def other_process(case: Case) -> Finding | None:
    """Other processes hold part of the card. That is a fault only if the job failed because of them."""
    device = case.device
    held_bytes = device.other_processes_bytes
    is_cause = _is_crowded_out(case)
    if not held_bytes or (not is_cause and held_bytes < _NOTABLE_OTHERS_SHARE * (device.total_bytes or 0)):
        return None
    if not is_cause and device.index is None:  # the user said so, with --free
        return None
    holders = []
    for process in device.other_processes[:_MAX_PROCESSES_NAMED]:
        size = f" ({format_bytes(process.bytes)})" if process.bytes else ""
        holders.append(f"{process.name or 'process'} {process.pid}{size}")
    return Finding(
        "other_process",
        f"Other processes hold {format_bytes(held_bytes)} of the card's {format_bytes(device.total_bytes or 0)}."
        + (" That is why it does not fit." if is_cause else ""),
        evidence=f"Held by: {', '.join(holders)}." if holders else None,
        cure="See nvidia-smi; stop them, or pick another card with CUDA_VISIBLE_DEVICES.",
        bytes=held_bytes,
        caution=not is_cause,
    )


def _is_crowded_out(case: Case) -> bool:
    if case.trials and case.trials.fits_alone is not None:
        return case.trials.fits_alone
    if not case.ran_out or not case.failure:
        return False
    shortfall_bytes = (case.failure.requested_bytes or 0) - (case.failure.free_bytes or 0)
    least_bytes = max(shortfall_bytes, _CROWDING_SHARE * (case.device.total_bytes or 0))
    return case.device.other_processes_bytes >= least_bytes

"""Findings and notes about a real machine: other processes, unified or withheld memory, and spilling into RAM."""

import dataclasses

from oomdoc.findings.suspect import NOTABLE_SHARE, Suspect
from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Device, Failure, Finding
from oomdoc.system.units import format_bytes
from oomdoc.watcher.case import Case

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


def other_process(case: Case) -> Suspect | None:
    """Other processes hold part of the card. That is a fault only if the job would fit without them."""
    held_bytes = case.device.other_processes_bytes
    if not held_bytes or not case.ran_out:
        return None
    return Suspect(_others(case.device), room_bytes=held_bytes, is_waste=False)


def neighbours(case: Case) -> Finding | None:
    """A caution about other processes on a real card, which are not why a job failed. A desktop takes too little."""
    device = case.device
    if device.index is None or device.other_processes_bytes <= NOTABLE_SHARE * (device.total_bytes or 0):
        return None
    return dataclasses.replace(_others(device), caution=True)


def _others(device: Device) -> Finding:
    held_bytes = device.other_processes_bytes
    holders = []
    for process in device.other_processes[:_MAX_PROCESSES_NAMED]:
        size = f" ({format_bytes(process.bytes)})" if process.bytes else ""
        holders.append(f"{process.name or 'process'} {process.pid}{size}")
    return Finding(
        "other_process",
        f"Other processes hold {format_bytes(held_bytes)} of the card's {format_bytes(device.total_bytes or 0)}.",
        evidence=f"Held by: {', '.join(holders)}." if holders else None,
        cure="See nvidia-smi; stop them, or pick another card with CUDA_VISIBLE_DEVICES.",
        bytes=held_bytes,
    )

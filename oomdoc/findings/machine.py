"""What a real machine's own ways mean for a job: unified or withheld memory, spilling into RAM, cuDNN's tuning."""

import dataclasses

from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Failure, Finding, Record, ranked
from oomdoc.system.units import format_bytes

TUNING = "cudnn.benchmark is on: cuDNN takes what is free to try its algorithms in the first step, and can do with less"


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


def spill(real: RealCard | None) -> Finding | None:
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


def on_machine(record: Record, real: RealCard | None) -> Record:
    """A watched job's record. One that ran only by spilling does not fit."""
    if not real:
        return record
    notes = [*record.notes, *notes_on(real)]
    if real.peak_has_tuning and record.fits and record.peak and record.peak.device_bytes_at_least:
        notes.append(
            f"{TUNING}. Without workspaces or cache, it needs {format_bytes(record.peak.device_bytes_at_least)}."
        )
    record = dataclasses.replace(record, notes=tuple(notes))
    if not (finding := spill(real)) or not record.fits:
        return record
    return dataclasses.replace(
        record, fits=False, failure=spill_failure(real), findings=ranked([*record.findings, finding])
    )

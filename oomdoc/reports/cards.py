"""The table of the cards that `--gpu` named, for every kind of report."""

from typing import NamedTuple

from oomdoc.record.schema import CardCeiling, Record
from oomdoc.system.units import format_bytes


class Row(NamedTuple):
    name: str
    memory: str
    fits: bool
    close_call: bool
    takes: str
    batch: str
    fix: str
    flags: tuple[str, ...]


def rows(record: Record) -> list[Row]:
    """The record's own card first. Empty where only one was named."""
    ceilings, device, peak = record.ceilings, record.device, record.peak
    others = [each for each in ceilings.other_cards if each.fits is not None] if ceilings else []
    if not (ceilings and others and device and peak):
        return []
    fix = next((each for each in record.fixes if each.recommended and each.fits), None)
    own = CardCeiling(
        name=device.name or "",
        total_bytes=device.total_bytes or 0,
        batch=ceilings.batch,
        fits=record.fits,
        device_bytes=peak.device_bytes,
        fix=fix,
        close_call=bool(record.fits and record.close_call),
    )
    no_fix = "none is enough" if record.options and record.options.fixes else ""
    return [
        Row(
            name=each.name,
            memory=format_bytes(each.total_bytes),
            fits=bool(each.fits),
            close_call=each.close_call,
            takes=format_bytes(each.device_bytes) if each.device_bytes else "",
            batch="–" if each.batch is None else str(each.batch or "none"),
            fix=_remark(each, no_fix),
            flags=each.fix.flags if each.fix else (),
        )
        for each in (own, *others)
    ]


def _remark(card: CardCeiling, no_fix: str) -> str:
    if card.fits:
        return "(a close call)" if card.close_call else ""
    if not card.fix:
        return no_fix
    return f"{card.fix.title} (a close call)" if card.fix.close_call else card.fix.title

"""Amounts drawn as bars against the card's limit: the categories and the fixes."""

from dataclasses import dataclass

from oomdoc.record.schema import Category, Record
from oomdoc.reports import wording
from oomdoc.system.units import format_bytes


@dataclass(frozen=True)
class Limit:
    bytes: int
    label: str


@dataclass(frozen=True)
class Scale:
    """A bar's full width, which holds both the largest amount and the limit."""

    full_bytes: int
    limit: Limit | None

    def share(self, size_bytes: int) -> float:
        return share(size_bytes, self.full_bytes)


@dataclass(frozen=True)
class StackedBar:
    title: str
    parts: list[Category]
    total_bytes: int
    scale: Scale


def share(part: float, whole: float) -> float:
    """Divide a part by its whole, keeping the result between 0 and 1."""
    return min(max(part / whole, 0.0), 1.0) if whole > 0 else 0.0


def rough_percent(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def limit_of(record: Record) -> Limit | None:
    """What the job's whole process may take of the card."""
    device = record.device
    if not device or not device.total_bytes:
        return None
    free_bytes = device.total_bytes - device.other_processes_bytes
    if free_bytes <= 0:
        return None
    name = "free on the card" if device.other_processes_bytes else "card's limit"
    return Limit(free_bytes, f"{name}: {format_bytes(free_bytes)}")


def breakdown(record: Record) -> StackedBar | None:
    parts = [part for part in record.categories if part.bytes > 0]
    if not parts:
        return None
    total_bytes = sum(part.bytes for part in parts)
    if record.peak:
        return StackedBar(wording.categories_title(record), parts, total_bytes, _scale(record, total_bytes))
    # A message's parts divide the card itself, other processes included.
    card_bytes = (record.device and record.device.total_bytes) or total_bytes
    title = f"Who held the card's {format_bytes(card_bytes)}"
    return StackedBar(title, parts, card_bytes, Scale(max(card_bytes, total_bytes), None))


def fixes_scale(record: Record) -> Scale:
    sizes = [fix.device_bytes for fix in record.fixes]
    return _scale(record, max(*sizes, record.peak.device_bytes if record.peak else 0))


def own_scale(record: Record) -> Scale:
    return _scale(record, record.peak.device_bytes if record.peak else 0)


def _scale(record: Record, largest_bytes: int) -> Scale:
    limit = limit_of(record)
    return Scale(max(largest_bytes, limit.bytes if limit else 0), limit)

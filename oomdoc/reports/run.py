"""The terminal report of `run` and `watch`."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from oomdoc.record.schema import CATEGORIES, Record
from oomdoc.reports import sections, wording
from oomdoc.reports.screen import first_that_fits
from oomdoc.reports.sections import Section, columns, heading, text
from oomdoc.system.units import format_bytes


class _Layout(NamedTuple):
    """How many rows each table gets."""

    categories: int
    holders: int
    lines: int
    has_sparkline: bool = True


_VERBOSE = _Layout(len(CATEGORIES), 12, 10)
_LAYOUTS = (
    _Layout(5, 3, 3),
    _Layout(4, 3, 2),
    _Layout(3, 2, 2),
    _Layout(3, 2, 0),
    _Layout(2, 2, 0, has_sparkline=False),
)


def report(record: Record, verbose: bool) -> Section:
    return first_that_fits(_laid_out(record, each, verbose) for each in ([_VERBOSE] if verbose else _LAYOUTS))


def _laid_out(record: Record, layout: _Layout, verbose: bool) -> Section:
    yield from sections.headline(record)
    yield Text()
    for index, finding in enumerate(record.findings):
        yield from sections.finding(finding, brief=bool(index) and not verbose)
    if record.findings:
        yield Text()
    yield from sections.failed_request(record)
    yield from _cards(record) if record.rank is None else _ranks(record)
    in_the_steps = wording.in_the_steps(record)
    yield from sections.categories(record, verbose, min(3, layout.categories) if in_the_steps else layout.categories)
    if in_the_steps:
        yield from sections.categories(in_the_steps, verbose, layout.categories)
    yield from sections.holders(record, layout.holders)
    if layout.has_sparkline and record.run:
        yield from sections.sparkline("Allocated over the steps, after forward", record.run.timeline)
    if verbose:
        yield from sections.lines(record, layout.lines)
        yield from sections.modules(record, 15)
        yield from sections.tensors(record, 10)
    elif all(finding.kind == "card_full" for finding in record.findings):  # any other finding has its own line
        is_one_call = len(record.lines) == 1 and record.modules  # such as trainer.train()
        yield from (sections.modules if is_one_call else sections.lines)(record, layout.lines)
    yield from sections.notes(record)
    if remarks := " ".join(wording.run_remarks(record)):
        yield text(remarks, "dim")


def _cards(record: Record) -> Section:
    if not record.others or not record.device:
        return
    yield heading(f"Cards; the rest of this report is about cuda:{record.device.index}")
    rows = []
    for card in (record, *record.others):
        if card.device and card.peak:
            parts = [each for each in card.categories if each.bytes and each.name not in ("cache", "context")]
            largest = ", ".join(f"{each.name} {format_bytes(each.bytes)}" for each in parts[:2])
            state = "ran out: " if card.fits is False else ""
            rows.append((card.device.index or 0, format_bytes(card.peak.device_bytes), state + largest))
    yield columns("lrw", [(f"cuda:{index}", *figures) for index, *figures in sorted(rows)])


def _ranks(record: Record) -> Section:
    if record.others:
        yield heading(f"Ranks; the rest of this report is about rank {record.rank}")
        yield columns(
            "lrw", [list(_rank_row(each)) for each in sorted([record, *record.others], key=lambda each: each.rank or 0)]
        )


def _rank_row(record: Record) -> Iterator[str]:
    yield f"rank {record.rank}"
    yield format_bytes(record.peak.device_bytes) if record.peak else "–"
    ended = record.run.ended.replace("_", " ") if record.run else ""
    yield ", ".join([ended, *(finding.kind.replace("_", " ") for finding in record.findings)])

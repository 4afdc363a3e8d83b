"""The terminal report of `run` and `watch`."""

from collections.abc import Iterator
from typing import NamedTuple

from rich.text import Text

from oomdoc.record.schema import CATEGORIES, Record
from oomdoc.reports import fit_wording, sections, wording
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
_VERBOSE_LAYER_ROWS = 15
_VERBOSE_TENSOR_ROWS = 10
_SETUP_CATEGORY_ROWS = 3  # for a peak before the first step, whose table is followed by that of the steps
# From the fullest to the barest. The first that fits on one screen is shown.
_LAYOUTS = (
    _Layout(5, 3, 3),
    _Layout(4, 3, 2),
    _Layout(3, 2, 2),
    _Layout(3, 2, 0),
    _Layout(2, 2, 0, has_sparkline=False),
)


def report(record: Record, verbose: bool) -> Section:
    layouts = [_VERBOSE] if verbose else _LAYOUTS
    return first_that_fits(_laid_out(record, layout, verbose) for layout in layouts)


def _laid_out(record: Record, layout: _Layout, verbose: bool) -> Section:
    yield from sections.headline(record)
    for sentence in fit_wording.not_seen(record, verbose):
        yield sections.indented(text(sentence, "yellow"))
    yield Text()
    for index, finding in enumerate(record.findings):
        yield from sections.finding(finding, brief=bool(index) and not verbose)
    if record.findings:
        yield Text()
    yield from sections.failed_request(record)
    yield from _cards(record) if record.rank is None else _ranks(record)
    in_the_steps = wording.in_the_steps(record)
    if in_the_steps:
        yield from sections.categories(record, verbose, min(_SETUP_CATEGORY_ROWS, layout.categories))
        yield from sections.categories(in_the_steps, verbose, layout.categories)
    else:
        yield from sections.categories(record, verbose, layout.categories)
    yield from sections.holders(record, layout.holders)
    if layout.has_sparkline and record.run:
        yield from sections.sparkline("Allocated over the steps, after forward", record.run.timeline)
    if verbose:
        yield from sections.lines(record, layout.lines)
        yield from sections.modules(record, _VERBOSE_LAYER_ROWS)
        yield from sections.tensors(record, _VERBOSE_TENSOR_ROWS)
    elif all(finding.kind == "card_full" for finding in record.findings):  # any other finding has its own line
        is_one_call = len(record.lines) == 1 and record.modules  # such as trainer.train()
        table = sections.modules if is_one_call else sections.lines
        yield from table(record, layout.lines)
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
            parts = [part for part in card.categories if part.bytes and part.name not in ("cache", "context")]
            largest = ", ".join(f"{part.name} {format_bytes(part.bytes)}" for part in parts[:2])
            state = "ran out: " if card.fits is False else ""
            rows.append((card.device.index or 0, format_bytes(card.peak.device_bytes), state + largest))
    yield columns("lrw", [(f"cuda:{index}", *figures) for index, *figures in sorted(rows)])


def _ranks(record: Record) -> Section:
    if record.others:
        yield heading(f"Ranks; the rest of this report is about rank {record.rank}")
        ranks = sorted([record, *record.others], key=lambda member: member.rank or 0)
        yield columns("lrw", [list(_rank_row(member)) for member in ranks])


def _rank_row(record: Record) -> Iterator[str]:
    yield f"rank {record.rank}"
    yield format_bytes(record.peak.device_bytes) if record.peak else "–"
    ended = record.run.ended.replace("_", " ") if record.run else ""
    yield ", ".join([ended, *(finding.kind.replace("_", " ") for finding in record.findings)])

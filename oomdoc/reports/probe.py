"""The terminal report of `probe`."""

import shlex
import textwrap
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from rich.text import Text

from oomdoc.record.schema import CATEGORIES, Record, TriedFix
from oomdoc.reports import breakdown, cards, close_call, left_out, sections, wording
from oomdoc.reports.paths import within
from oomdoc.reports.screen import first_that_fits, in_sequence
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes, format_range

_LEFT_OUT_ROWS = 3
_UNDER_THE_HEADLINE = ("model", "optimizer", "precision")  # so these guesses are not listed again


class _Layout(NamedTuple):
    """How many rows each table gets."""

    categories: int
    modules: int
    fixes: int
    is_spaced: bool = False
    rankings: int = 2


_VERBOSE = _Layout(len(CATEGORIES), 15, 99, is_spaced=True)
_LAYOUTS = (
    _Layout(5, 4, 6, is_spaced=True), _Layout(4, 3, 4, is_spaced=True), _Layout(3, 2, 3, is_spaced=True),
    _Layout(3, 2, 3), _Layout(3, 1, 3), _Layout(3, 1, 3, rankings=1), _Layout(2, 1, 2, rankings=1),
    _Layout(2, 0, 2, rankings=1), _Layout(2, 0, 1, rankings=1), _Layout(2, 0, 1, rankings=0),
)  # fmt: skip


def report(record: Record, verbose: bool) -> Section:
    return first_that_fits(_laid_out(record, each, verbose) for each in ([_VERBOSE] if verbose else _LAYOUTS))


def _laid_out(record: Record, layout: _Layout, verbose: bool) -> Section:
    paragraphs = [
        sections.headline(record),
        _left_out(record, verbose),
        _cards(record, verbose),
        chain(_ceilings(record, verbose), breakdown.frontier_table(record)),
        (part for finding in record.findings for part in sections.finding(finding, brief=not verbose)),
        chain(sections.categories(record, verbose, layout.categories), _costs(record, verbose)),
        chain(breakdown.by_stage(record, verbose, layout.rankings), sections.modules(record, layout.modules)),
        sections.lines(record, 10 * verbose),
        sections.tensors(record, 10 * verbose),
        _fixes(record, layout.fixes, verbose),
        chain(sections.notes(record), _guesses(record, verbose)),
    ]
    return in_sequence(paragraphs, layout.is_spaced)


def _left_out(record: Record, verbose: bool) -> Section:
    items = left_out.items(record)
    if not items:
        return
    shown = items if verbose or len(items) <= _LEFT_OUT_ROWS else items[: _LEFT_OUT_ROWS - 1]
    places = [within(wording.place(each.file, each.line), 26) for each in shown]
    rows = [(place, each.what) for place, each in zip(places, shown, strict=True)]
    rows += [("", f"and {len(items) - len(shown)} more: --verbose")] if shown != items else []
    yield text(left_out.TITLE, "bold yellow")
    yield columns("lw", rows)
    if command := left_out.fit_command(record):
        yield indented(text(f"To measure the script itself: {command}", "cyan"))


def _ceilings(record: Record, verbose: bool) -> Section:
    ceilings, workload = record.ceilings, record.workload
    if not ceilings or ceilings.batch is None or not workload:
        return
    rows = [(name, heading(value), text(remark, "dim")) for name, value, remark in wording.ceilings(record, verbose)]
    yield columns("llw", rows)
    if ceilings.other_cards and not cards.rows(record):
        batches = " · ".join(f"{each.name}: {each.batch or 'none'}" for each in ceilings.other_cards)
        yield indented(text(f"Largest batch on {batches}"))


def _cards(record: Record, verbose: bool) -> Section:
    if not (rows := cards.rows(record)):
        return
    fix_title = "mildest fix" if any(row.fix for row in rows) else ""
    table = [[Text(each, style="dim") for each in ("card", "has", "needs", "", "batch", fix_title)]]
    for row in rows:
        fix = shlex.join(row.flags) if verbose and row.flags else row.fix
        mark = mark_of(row.fits, row.close_call, left_out.fit_mark(record))
        table.append([heading(row.name), text(row.memory), text(row.takes), mark, text(row.batch), text(fix)])
    yield columns("lrrlrw", table)


def mark_of(fits: bool, is_close: bool, fit_mark: str = "✓") -> Text:
    if not fits:
        return Text("✗", style="red")
    return Text("!", style="yellow") if is_close else Text(fit_mark, style="green")


def _costs(record: Record, verbose: bool) -> Section:
    peak, cost = record.peak, wording.sample_cost(record)
    if not peak or not cost:
        return
    yield indented(text(cost))
    if verbose:
        least, most = peak.device_bytes_at_least or peak.device_bytes, peak.device_bytes_at_most or peak.device_bytes
        yield indented(
            text(
                f"Allocated {format_bytes(peak.allocated_bytes)}, reserved {format_bytes(peak.reserved_bytes)}; "
                f"expect {format_range(least, most)} in nvidia-smi."
            )
        )


def _fixes(record: Record, count: int, verbose: bool) -> Section:
    fixes = record.fixes
    if fixes:
        shown = fixes[:count]
        yield heading(wording.fixes_title(record))
        header = [Text(each, style="dim") for each in ("", "needs", "", "batch", "price")]
        yield columns("wrlrw", [header, *(_fix_row(fix, left_out.fit_mark(record)) for fix in shown)])
        if verbose:
            for fix in fixes:
                yield from recipe(fix)
        else:
            yield from _recommendation(fixes[0], more=len(fixes) - len(shown))
    if last_resort := wording.no_fix(record):
        yield text(last_resort, "bold")


def _fix_row(fix: TriedFix, fit_mark: str) -> list[Text]:
    ceiling = "–" if fix.batch_ceiling is None else str(fix.batch_ceiling)
    title = text(fix.title or fix.name, "bold" if fix.recommended else "")
    mark = mark_of(fix.fits, fix.close_call, fit_mark)
    return [title, text(format_bytes(fix.device_bytes)), mark, text(ceiling), text(close_call.price_of(fix), "dim")]


def _recommendation(fix: TriedFix, more: int) -> Section:
    others = f", and {more} more" if more else ""
    confirmation = wording.CONFIRMATIONS[fix.confirmed]
    yield indented(
        text(f"The first is {shlex.join(fix.flags)}.{confirmation} Code to paste{others}: --verbose", "cyan")
    )


def recipe(fix: TriedFix) -> Section:
    yield Text()
    yield Text.assemble(heading(fix.title or fix.name), "  ", text(shlex.join(fix.flags or fix.arguments), "cyan"))
    yield Text(textwrap.indent(wording.printable(fix.code), "    "), no_wrap=True, overflow="ignore")  # to be pasted


def _guesses(record: Record, verbose: bool) -> Section:
    guesses = record.workload.guesses if record.workload else ()
    if verbose and guesses:
        yield heading("Guessed")
        yield columns("lww", [(each.what, each.value, text(each.override, "dim")) for each in guesses])
    remarks = list(_remarks(record, list_guesses=not verbose))
    if remarks:
        yield text(" ".join(remarks), "dim")


def _remarks(record: Record, list_guesses: bool) -> Iterator[str]:
    guesses = [
        each for each in (record.workload.guesses if record.workload else ()) if each.what not in _UNDER_THE_HEADLINE
    ]
    if guesses and list_guesses:
        yield f"Guessed: {'; '.join(f'{each.what} {each.value}' for each in guesses)}."
    if assumption := wording.assumed_card(record):
        yield assumption

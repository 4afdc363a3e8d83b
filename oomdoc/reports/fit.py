"""The terminal report of `fit`."""

import shlex
from itertools import chain
from typing import NamedTuple

from rich.text import Text

from oomdoc.record.schema import CATEGORIES, Record, TriedFix
from oomdoc.reports import breakdown, close_call, fit_wording, sections, wording
from oomdoc.reports.probe import mark_of, recipe
from oomdoc.reports.screen import first_that_fits, in_sequence
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes


class _Layout(NamedTuple):
    """How many rows each table gets."""

    categories: int
    lines: int
    fixes: int
    is_spaced: bool = False


_VERBOSE = _Layout(len(CATEGORIES), 10, 99, is_spaced=True)
_LAYOUTS = (_Layout(5, 3, 6, True), _Layout(3, 2, 4, True), _Layout(3, 0, 4, True), _Layout(3, 0, 3), _Layout(1, 0, 2))


def report(record: Record, verbose: bool) -> Section:
    return first_that_fits(_laid_out(record, each, verbose) for each in ([_VERBOSE] if verbose else _LAYOUTS))


def _laid_out(record: Record, layout: _Layout, verbose: bool) -> Section:
    findings = record.findings if verbose else record.findings[:2]
    paragraphs = [
        chain(sections.headline(record), _ceilings(record, verbose), _coverage(record)),
        (part for finding in findings for part in sections.finding(finding, brief=not verbose)),
        _fixes(record, layout.fixes, verbose),
        sections.categories(record, verbose, layout.categories),
        sections.lines(record, layout.lines if len(record.lines) > 1 else 0),
        breakdown.by_stage(record, verbose, 2 if verbose else min(1, layout.lines)),
        sections.modules(record, 15 if verbose else 0),
        chain(sections.notes(record), (text(each, "dim") for each in [wording.assumed_card(record)] if each)),
    ]
    return in_sequence(paragraphs, layout.is_spaced)


def _ceilings(record: Record, verbose: bool) -> Section:
    if rows := wording.ceilings(record, verbose):
        yield columns("llw", [(name, heading(value), text(remark, "dim")) for name, value, remark in rows])


def _coverage(record: Record) -> Section:
    for sentence in fit_wording.coverage(record):
        yield indented(text(sentence, "dim" if sentence.startswith("Tried") else "yellow"))


def _fixes(record: Record, count: int, verbose: bool) -> Section:
    if fixes := record.fixes:
        yield heading(wording.fixes_title(record))
        yield columns("wrlw", [_fix_row(each) for each in fixes[:count]])
        if verbose:
            yield from (part for each in fixes for part in recipe(each))
        elif not record.fits:
            yield from _first_step(fixes[0], more=len(fixes) - count)
        else:
            yield indented(text("How to apply each: --verbose", "cyan"))
    if last_resort := wording.no_fix(record):
        yield text(last_resort, "bold")


def _fix_row(fix: TriedFix) -> list[Text]:
    title = text(fix.title or fix.name, "bold" if fix.recommended else "")
    mark = mark_of(fix.fits, fix.close_call)
    return [title, text(format_bytes(fix.device_bytes)), mark, text(close_call.price_of(fix), "dim")]


def _first_step(fix: TriedFix, more: int) -> Section:
    confirmation = wording.CONFIRMATIONS[fix.confirmed]
    others = f", and {more} more" if more > 0 else ""
    is_settings = all("  # " in line or line.startswith("# with ") for line in fix.code.splitlines())
    if fix.arguments or is_settings:
        yield indented(text(f"For the first, {'add to your command' if fix.arguments else 'set'}:", "cyan"))
        for line in [shlex.join(fix.arguments)] if fix.arguments else fix.code.splitlines():
            yield indented(text(line.removeprefix("# with "), "bold cyan"), 4)
        yield indented(text(f"{confirmation} The others{others}: --verbose".lstrip(), "dim"))
    else:
        yield indented(text(f"{confirmation} Code to paste, and where{others}: --verbose".lstrip(), "cyan"))

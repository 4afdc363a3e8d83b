"""The terminal report of `probe` and of `fit`."""

import shlex
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from rich.text import Text

from oomdoc.record.schema import CATEGORIES, TRIAL, Record
from oomdoc.reports import breakdown, cards, fit_wording, fixes, fixes_wording, left_out, sections, wording
from oomdoc.reports.paths import within
from oomdoc.reports.screen import first_that_fits, in_sequence
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes, format_range

_LEFT_OUT_ROWS = 3
_PLACE_CELLS = 26  # for a `file:line` in a table
_LONGEST_CEILING_NAME = 50  # characters
_UNDER_THE_HEADLINE = ("model", "optimizer", "precision")  # so these guesses are not listed again


class _Layout(NamedTuple):
    """How many rows each table gets."""

    categories: int
    places: int  # a model's largest layers, or a script's largest lines
    fixes: int
    is_spaced: bool = False
    rankings: int = 2  # of the model's stages, and of the layers in its largest
    findings: int = 99
    patch_lines: int = 20


_VERBOSE = _Layout(len(CATEGORIES), 15, 99, is_spaced=True, patch_lines=999)
_VERBOSE_ROWS = 10  # of the tables that only --verbose has
# From the fullest to the barest. The first that fits on one screen is shown.
_LAYOUTS = (
    _Layout(5, 4, 6, is_spaced=True),
    _Layout(4, 3, 4, is_spaced=True),
    _Layout(3, 2, 3, is_spaced=True),
    _Layout(3, 2, 3),
    _Layout(3, 1, 3),
    _Layout(3, 1, 3, rankings=1),
    _Layout(3, 0, 3, rankings=1, findings=2),
    _Layout(2, 0, 2, rankings=1, findings=2),
    _Layout(2, 0, 2, rankings=0, findings=2),
    _Layout(1, 0, 1, rankings=0, findings=2),
)
_ONLY_WHAT_TO_DO = _Layout(0, 0, 1, rankings=0, findings=1)  # where a script's patch takes the rest of the screen


def report(record: Record, verbose: bool) -> Section:
    return chain(*parts(record, verbose))


def opening(record: Record, verbose: bool) -> list[Section]:
    """The report's first parts, in the order in which they are settled. No later one changes how they look."""
    ceilings = chain(_cards(record, verbose), _ceilings(record, verbose), breakdown.frontier_table(record))
    return [
        sections.verdict(record),
        chain(sections.under_verdict(record), _left_out(record, verbose)),
        chain(ceilings, _coverage(record, verbose)),
    ]


def parts(record: Record, verbose: bool) -> list[Section]:
    """The opening, and then as much of the rest as the screen has room for."""
    layouts = [_VERBOSE] if verbose else list(_LAYOUTS)
    if fixes_wording.to_do(record) and not verbose:
        layouts.append(_ONLY_WHAT_TO_DO)
    rests = (_rest(record, layout, verbose) for layout in layouts)
    return [*opening(record, verbose), first_that_fits(rests, above=chain(*opening(record, verbose)))]


def _rest(record: Record, layout: _Layout, verbose: bool) -> Section:
    where = _where_it_goes(record, layout, verbose) if layout.categories else []
    what_helps = fixes.section(record, layout.fixes, verbose, layout.patch_lines)
    # Someone with a script wants it to run. Someone with a model first wants to see what in it is large.
    body = [what_helps, *where] if record.command == "fit" else [*where, what_helps]
    untried = [text(sentence, "yellow") for sentence in [wording.untried(record, verbose)] if sentence]
    remarks = chain(sections.notes(record), _guesses(record, verbose), untried)
    what_failed = sections.failed_request(record) if verbose else ()
    paragraphs = [_findings(record, layout.findings, verbose), what_failed, *body, remarks]
    return in_sequence(paragraphs, layout.is_spaced)


def _findings(record: Record, count: int, verbose: bool) -> Section:
    for finding in record.findings[:count]:
        # A smaller batch was seen to fit, so the ceiling and the fixes say the rest. A model's breakdown says it all.
        is_only_the_batch = finding.kind == "card_full" and finding.proof == TRIAL
        if verbose or not is_only_the_batch:
            yield from sections.finding(finding, brief=not verbose)
        elif record.command == "fit":
            yield indented(text(finding.message))


def _where_it_goes(record: Record, layout: _Layout, verbose: bool) -> list[Section]:
    goes_by_line = record.command == "fit" and not verbose
    module_rows = 0 if goes_by_line else layout.places
    line_rows = layout.places if goes_by_line and len(record.lines) > 1 else 0
    return [
        chain(sections.categories(record, verbose, layout.categories), _costs(record, verbose)),
        chain(breakdown.by_stage(record, verbose, layout.rankings), sections.modules(record, module_rows)),
        sections.lines(record, _VERBOSE_ROWS if verbose else line_rows),
        sections.tensors(record, _VERBOSE_ROWS if verbose else 0),
        sections.holders(record, _VERBOSE_ROWS if verbose else 0),
    ]


def _coverage(record: Record, verbose: bool) -> Section:
    if not record.peak:  # it was stopped at its failure
        return
    for index, sentence in enumerate(fit_wording.coverage(record, verbose)):
        yield indented(text(sentence, "yellow" if index else "dim"))  # the second says what was not seen


def _left_out(record: Record, verbose: bool) -> Section:
    items = left_out.items(record)
    if not items:
        return
    shown = items if verbose or len(items) <= _LEFT_OUT_ROWS else items[: _LEFT_OUT_ROWS - 1]
    rows = [(within(wording.place(omission.file, omission.line), _PLACE_CELLS), omission.what) for omission in shown]
    if shown != items:
        rows.append(("", f"and {len(items) - len(shown)} more: --verbose"))
    yield text(left_out.TITLE, "bold yellow")
    yield columns("lw", rows)
    if command := left_out.fit_command(record):
        yield indented(text(f"To measure the script itself: {command}", "cyan"))


def _ceilings(record: Record, verbose: bool) -> Section:
    ceilings = record.ceilings
    rows = [(name, heading(value), text(remark, "dim")) for name, value, remark in wording.ceilings(record, verbose)]
    if not ceilings or not rows:
        return
    if max(len(name) for name, _, _ in rows) <= _LONGEST_CEILING_NAME:
        yield columns("llw", rows)
    else:  # a table would leave the remarks no room
        yield from (indented(Text("  ").join([text(name), value, remark])) for name, value, remark in rows)
    if refusal := fit_wording.refusal(record):
        yield indented(text(refusal, "dim"))
    if ceilings.other_cards and not cards.rows(record):
        batches = " · ".join(f"{card.name}: {card.batch or 'none'}" for card in ceilings.other_cards)
        yield indented(text(f"Largest batch on {batches}"))


def _cards(record: Record, verbose: bool) -> Section:
    rows = cards.rows(record)
    if not rows:
        return
    fix_title = "mildest fix" if any(row.fix for row in rows) else ""
    table = [[Text(name, style="dim") for name in ("card", "has", "needs", "", "batch", fix_title)]]
    for row in rows:
        fix = shlex.join(row.flags) if verbose and row.flags else row.fix
        mark = fixes.mark_of(row.fits, row.close_call, left_out.fit_mark(record))
        table.append([heading(row.name), text(row.memory), text(row.takes), mark, text(row.batch), text(fix)])
    yield columns("lrrlrw", table)


def _costs(record: Record, verbose: bool) -> Section:
    peak = record.peak
    cost = wording.sample_cost(record)
    if not peak or not cost:
        return
    yield indented(text(cost))
    if verbose:
        least_bytes = peak.device_bytes_at_least or peak.device_bytes
        most_bytes = peak.device_bytes_at_most or peak.device_bytes
        sentence = (
            f"Allocated {format_bytes(peak.allocated_bytes)}, reserved {format_bytes(peak.reserved_bytes)}; "
            f"expect {format_range(least_bytes, most_bytes)} in nvidia-smi."
        )
        yield indented(text(sentence))


def _guesses(record: Record, verbose: bool) -> Section:
    guesses = record.workload.guesses if record.workload else ()
    if verbose and guesses:
        yield heading("Guessed")
        yield columns("lww", [(guess.what, guess.value, text(guess.override, "dim")) for guess in guesses])
    remarks = list(_remarks(record, list_guesses=not verbose))
    if remarks:
        yield text(" ".join(remarks), "dim")


def _remarks(record: Record, list_guesses: bool) -> Iterator[str]:
    guesses = record.workload.guesses if record.workload else ()
    listed = [f"{guess.what} {guess.value}" for guess in guesses if guess.what not in _UNDER_THE_HEADLINE]
    if listed and list_guesses:
        yield f"Guessed: {'; '.join(listed)}."
    if assumption := wording.assumed_card(record):
        yield assumption

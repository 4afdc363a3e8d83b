"""The fixes in a terminal report: their table, and how to apply them."""

import shlex

from rich.text import Text

from oomdoc.record.schema import Record, TriedFix
from oomdoc.reports import fixes_wording, left_out, wording
from oomdoc.reports.sections import Section, columns, heading, indented, text


def section(record: Record, count: int, verbose: bool, patch_lines: int) -> Section:
    """Show the first `count` fixes and how to apply them, and say so if none is enough.

    A script's first fix stands apart, with at most `patch_lines` of its patch.
    """
    first = fixes_wording.to_do(record)
    if first:
        yield from _to_do(first, patch_lines)
    if first and not verbose:
        if others := fixes_wording.others(record, count - 1):
            yield text(others, "dim")
    elif record.fixes:
        yield heading(fixes_wording.title(record))
        yield from _table(record, record.fixes[:count])
        yield from _how_to_apply(record, hidden_count=max(0, len(record.fixes) - count), verbose=verbose)
    last_resort = fixes_wording.no_fix(record)
    if last_resort:
        yield text(last_resort, "bold")
    if verbose or last_resort or (first and count > 1):
        yield from (text(sentence, "dim") for sentence in fixes_wording.skipped(record, verbose))


def _to_do(fix: TriedFix, patch_lines: int) -> Section:
    yield Text.assemble(text(f"Do this: {fix.title}. ", "bold"), text(fixes_wording.promise(fix)))
    lines = fix.code.split("\n") if fix.code else []
    if len(lines) > patch_lines:
        yield from map(_changed_line, lines[: patch_lines - 1])
        yield indented(text(f"… and {len(lines) - patch_lines + 1} more lines: --patch FILE writes them all", "dim"))
    else:
        yield from map(_changed_line, lines)
    yield _to_copy(shlex.join(fix.command), "bold cyan")


def _changed_line(line: str) -> Text:
    return _to_copy(line, {"+": "green", "-": "red", " ": ""}.get(line[:1], "dim"))


def _to_copy(line: str, style: str = "", spaces: int = 2) -> Text:
    """A line that only the terminal may wrap, so that it can be copied."""
    return Text(" " * spaces + wording.printable(line), style, no_wrap=True, overflow="ignore")


def mark_of(fits: bool, is_close: bool, fit_mark: str) -> Text:
    if not fits:
        return Text("✗", style="red")
    return Text("!", style="yellow") if is_close else Text(fit_mark, style="green")


def _table(record: Record, fixes: tuple[TriedFix, ...]) -> Section:
    """Lay out the fixes. A script's table has no largest batch, since its trials are too slow to search for each."""
    rows = [_row(fix, left_out.fit_mark(record)) for fix in fixes]
    if record.command == "fit":
        yield columns("wrlw", [[title, needs, mark, price] for title, needs, mark, _, price in rows])
    else:
        header = [Text(name, style="dim") for name in ("", "needs", "", "batch", "price")]
        yield columns("wrlrw", [header, *rows])


def _row(fix: TriedFix, fit_mark: str) -> list[Text]:
    title = text(fix.title or fix.name, "bold" if fix.recommended else "")
    mark = mark_of(fix.fits, fix.close_call, "?" if fixes_wording.is_unfollowed(fix) else fit_mark)
    ceiling = "–" if fix.batch_ceiling is None else str(fix.batch_ceiling)
    price = f"a close call; {fixes_wording.cost(fix)}" if fix.close_call else fixes_wording.cost(fix)
    return [title, text(fixes_wording.amount(fix)), mark, text(ceiling), text(price, "dim")]


def _how_to_apply(record: Record, hidden_count: int, verbose: bool) -> Section:
    first = record.fixes[0]
    confirmation = fixes_wording.CONFIRMATIONS[first.confirmed]
    others = f", and {hidden_count} more" if hidden_count else ""
    if verbose:
        for fix in record.fixes:
            yield from _recipe(fix)
    elif record.command != "fit":
        flags = shlex.join(first.flags)
        yield indented(text(f"The first is {flags}.{confirmation} Code to paste{others}: --verbose", "cyan"))
    else:
        yield indented(text(f"Each one's command and patch{others}: --verbose", "cyan"))


def _recipe(fix: TriedFix) -> Section:
    yield Text()
    yield Text.assemble(heading(fix.title or fix.name), "  ", text(shlex.join(fix.flags), "cyan"))
    for line in fix.code.split("\n") if fix.code else ():
        yield _changed_line(line) if fix.command else _to_copy(line, spaces=4)
    if fix.command:
        yield _to_copy(shlex.join(fix.command), "cyan")

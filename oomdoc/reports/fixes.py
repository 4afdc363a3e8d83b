"""The fixes in a terminal report: their table, and how to apply them."""

import shlex
import textwrap

from rich.text import Text

from oomdoc.record.schema import Record, TriedFix
from oomdoc.reports import close_call, left_out, wording
from oomdoc.reports.sections import Section, columns, heading, indented, text
from oomdoc.system.units import format_bytes


def section(record: Record, count: int, verbose: bool) -> Section:
    """Show the first `count` fixes and how to apply them, and say so if none is enough."""
    if record.fixes:
        yield heading(wording.fixes_title(record))
        yield from _table(record, record.fixes[:count])
        yield from _how_to_apply(record, hidden_count=max(0, len(record.fixes) - count), verbose=verbose)
    last_resort = wording.no_fix(record)
    if last_resort:
        yield text(last_resort, "bold")


def mark_of(fits: bool, is_close: bool, fit_mark: str = "✓") -> Text:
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
    mark = mark_of(fix.fits, fix.close_call, fit_mark)
    ceiling = "–" if fix.batch_ceiling is None else str(fix.batch_ceiling)
    return [title, text(format_bytes(fix.device_bytes)), mark, text(ceiling), text(close_call.price_of(fix), "dim")]


def _how_to_apply(record: Record, hidden_count: int, verbose: bool) -> Section:
    first = record.fixes[0]
    confirmation = wording.CONFIRMATIONS[first.confirmed]
    others = f", and {hidden_count} more" if hidden_count else ""
    if verbose:
        for fix in record.fixes:
            yield from _recipe(fix)
    elif record.command != "fit":
        flags = shlex.join(first.flags)
        yield indented(text(f"The first is {flags}.{confirmation} Code to paste{others}: --verbose", "cyan"))
    elif record.fits:
        yield indented(text("How to apply each: --verbose", "cyan"))
    elif first.arguments or first.own_settings:
        yield indented(text(f"For the first, {'add to your command' if first.arguments else 'set'}:", "cyan"))
        lines = [shlex.join(first.arguments)] if first.arguments else first.code.splitlines()
        for line in lines:
            yield indented(text(line.removeprefix("# with "), "bold cyan"), 4)
        yield indented(text(f"{confirmation} The others{others}: --verbose".lstrip(), "dim"))
    else:
        yield indented(text(f"{confirmation} Code to paste, and where{others}: --verbose".lstrip(), "cyan"))


def _recipe(fix: TriedFix) -> Section:
    yield Text()
    yield Text.assemble(heading(fix.title or fix.name), "  ", text(shlex.join(fix.flags or fix.arguments), "cyan"))
    yield Text(textwrap.indent(wording.printable(fix.code), "    "), no_wrap=True, overflow="ignore")  # to be pasted

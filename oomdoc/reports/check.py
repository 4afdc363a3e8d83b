"""The terminal report of `check`, and the sentences that its Markdown form shares."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from rich.text import Text

from oomdoc.check.blame import Growth
from oomdoc.check.check import Checked, Result, Unchecked
from oomdoc.check.compare import Comparison
from oomdoc.reports import close_call, fit_wording, left_out, wording
from oomdoc.reports.paths import short_names
from oomdoc.reports.sections import MARK_COLOURS, Section, columns, hanging, heading, indented, shortened, text
from oomdoc.system.units import MIB, counted, format_bytes, format_shape

_ROWS = 5  # of each table, without --verbose
# The room for a row's name. A layer's shares its row with the layer's type.
_PLACE_CELLS = 40
_LAYER_CELLS = 28
_PHASES = {"setup": "setup", "input": "building the batch", "optimizer": "the optimizer's step"}


def report(result: Checked, verbose: bool = False) -> Section:
    comparison = result.comparison
    yield hanging(_styled_mark(result), text(f"{result.path}: {verdict(result)}", "bold"))
    yield indented(text(workload(comparison), "dim"))
    for warning in comparison.warnings:
        yield indented(text(warning, "yellow"))
    for title, rows in tables(comparison):
        yield heading(title)
        yield from _table(rows if verbose else rows[:_ROWS])
        if len(rows) > _ROWS and not verbose:
            yield indented(text(f"and {len(rows) - _ROWS} more, which -v shows", "dim"))
    for remark in remarks(result):
        yield indented(text(remark))
    if step := next_step(result):
        yield indented(hanging(Text("→", style="green"), text(step)))


def error(result: Unchecked) -> str:
    return result.message if str(result.path) in result.message else f"{result.path}: {result.message}"


def tally(results: Sequence[Result]) -> str:
    """Count the baselines by their outcome, in one sentence."""
    checked = [result for result in results if isinstance(result, Checked)]
    counts = {
        "failed": len([result for result in results if result.exit_code == 1]),
        "could not be checked": len(results) - len(checked),
        "updated": len([result for result in checked if result.is_rewritten]),
        "passed": len([result for result in checked if not result.exit_code and not result.is_rewritten]),
    }
    outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    return f"{counted(len(results), 'baseline')}: {outcomes}."


def mark(result: Result) -> str:
    if isinstance(result, Unchecked) or result.exit_code:
        return "✗"
    after = result.comparison.after
    if not after.fits or after.close_call or left_out.items(after):
        return "!"
    return "?" if left_out.unseen(after) else "✓"


def verdict(result: Checked) -> str:
    comparison = result.comparison
    before, after = comparison.before, comparison.after
    assert after.device
    sentences = []
    if result.is_accepted:
        sentences.append("Updated." if result.is_rewritten else "Already up to date.")
    if comparison.stopped_fitting:
        sentences.append(f"It fitted the {after.device.name} before, and does not now.")
    elif after.fits and not before.fits:
        sentences.append(f"It now fits the {after.device.name}.")
    if leaks := comparison.new_leaks:
        sentences.append(f"A new leak keeps {format_bytes(sum(leak.bytes for leak in leaks))} more after every step.")
    if comparison.is_over_budget:
        taken, budget = _told_apart(comparison.after_bytes, comparison.limits.budget_bytes or 0)
        sentences.append(f"It takes {taken}, over the budget of {budget}.")
    return " ".join([*sentences, _change(comparison, is_gated=not result.is_accepted)])


def workload(comparison: Comparison) -> str:
    record = comparison.after
    assert record.workload and record.device
    job = record.workload
    size = f" at {format_shape(job.size)}" if job.size else ""
    name = PurePath(job.target).name if record.command == "fit" else job.model or job.target
    batch = f", batch {job.batch}" if job.batch else ""
    return " · ".join(filter(None, [f"{name}{batch}{size}", record.device.name, wording.engine_label(record)]))


def tables(comparison: Comparison) -> Iterator[tuple[str, tuple[Growth, ...]]]:
    blame = comparison.blame
    if comparison.new_leaks:
        yield "Lines that leak, in each step", comparison.new_leaks
    for noun, rows in (("Categories", blame.categories), ("Layers", blame.modules), ("Lines", blame.lines)):
        if rows:
            yield f"Largest {noun.lower()} now" if rows[0].before_bytes is None else f"{noun} that grew", rows


def label(row: Growth) -> str:
    """Name a row: a category or a layer by its name, and a line as `file:line`."""
    if row.name != row.file:
        return row.name
    return wording.place(short_names([row.name])[row.name], row.line)


def figures(row: Growth) -> tuple[str, str, str]:
    """Format a row's size before, its size after and its growth; only the second where the baseline cannot tell."""
    if row.before_bytes is None:
        return "", format_bytes(row.after_bytes), ""
    return *_told_apart(row.before_bytes, row.after_bytes), f"+{format_bytes(row.bytes)}"


def remarks(result: Checked) -> Iterator[str]:
    comparison = result.comparison
    before, after = comparison.before.peak, comparison.after.peak
    assert before and after
    if comparison.blame.has_peak_moved:
        then = _PHASES.get(before.phase or "", before.phase)
        now = _PHASES.get(after.phase or "", after.phase)
        yield f"The peak moved within {now}." if then == now else f"The peak moved from {then} to {now}."
        if any(rows[0].before_bytes is None for _, rows in tables(comparison)):
            yield "The baseline does not break that moment down, so what is listed as largest may not have grown."
    if comparison.has_grown and not any(tables(comparison)):
        command = f"oomdoc {comparison.after.command} --html"
        yield f"It grew away from the moment that the record breaks down. `{command}` draws the whole step."
    if comparison.stopped_fitting and not comparison.has_grown:
        reserved = " to ".join(_told_apart(before.reserved_bytes, after.reserved_bytes))
        yield f"With the cache and workspaces, it went from {reserved}."
    if comparison.new_leaks:
        for finding in comparison.after.findings:
            if finding.kind == "leak" and finding.holder:
                yield finding.message
    if comparison.after.fits and comparison.after.close_call:
        yield close_call.warning(comparison.after)
    if left_out.unseen(comparison.after):
        yield from fit_wording.not_seen(comparison.after, is_verbose=True)
    if missing := left_out.items(comparison.after):
        command = left_out.fit_command(comparison.after)
        advice = f" To gate the script itself, make the baseline with `{command}`." if command else ""
        yield f"Not measured, and so not gated: {'; '.join(omission.what for omission in missing)}.{advice}"
    yield from comparison.differences
    yield from result.notes


def next_step(result: Checked) -> str | None:
    comparison = result.comparison
    command = f"oomdoc check --update {shlex.quote(str(result.path))}"
    if result.is_accepted:
        return None
    if comparison.is_over_budget:
        return f"`oomdoc {comparison.after.command}` tries the fixes, and says what each saves."
    if not comparison.passes:
        return f"If this is intended: {command}"
    return f"To keep the gain: {command}" if comparison.has_improved else None


def _change(comparison: Comparison, is_gated: bool) -> str:
    """Say how the peak changed and, if `is_gated`, how that compares with the tolerance."""
    before_bytes, after_bytes = comparison.before_bytes, comparison.after_bytes
    if before_bytes == after_bytes:
        return f"Peak memory is unchanged at {format_bytes(after_bytes)}."
    before, after = _told_apart(before_bytes, after_bytes)
    assert comparison.before.peak and comparison.after.peak
    if comparison.before.peak.at_failure:
        before = f"at least {before}"
    if comparison.after.peak.at_failure:
        after = f"at least {after}"
    change_bytes = abs(after_bytes - before_bytes)
    share = change_bytes / before_bytes
    percent = "under 0.1%" if share < 0.001 else f"{share:.1%}"
    verb = "grew" if after_bytes > before_bytes else "fell"
    sentence = f"Peak memory {verb} by {format_bytes(change_bytes)} ({percent}), from {before} to {after}"
    if is_gated and comparison.has_grown:
        return f"{sentence}. The tolerance is {comparison.limits.tolerance_text}."
    if is_gated and not comparison.new_leaks and change_bytes <= comparison.limits.allowed_growth_bytes(before_bytes):
        return f"{sentence}: within the tolerance of {comparison.limits.tolerance_text}."
    return f"{sentence}."


def _told_apart(first_bytes: int, second_bytes: int) -> tuple[str, str]:
    """Format two amounts, with as many digits as it takes to see that they differ."""
    for form in (format_bytes, lambda size: f"{size / MIB:,.1f} MiB", lambda size: f"{size:,} B"):
        first, second = form(first_bytes), form(second_bytes)
        if first != second or first_bytes == second_bytes:
            break
    return first, second


def _styled_mark(result: Result) -> Text:
    return Text(mark(result), style=f"bold {MARK_COLOURS[mark(result)]}")


def _table(rows: Sequence[Growth]) -> Section:
    """Lay out rows, with a layer's type beside its figures, and a line's code, which needs the room, under them."""
    is_code = rows[0].name == rows[0].file
    cells: list[list[Text | str]] = []
    for row in rows:
        before, after, growth = figures(row)
        amounts = [before, "→", after, growth] if before else [after]
        detail = "" if is_code else _one_line(row.detail)
        name = shortened(_one_line(label(row)), _PLACE_CELLS if is_code else _LAYER_CELLS)
        cells.append([name, *amounts, text(detail, "dim")])
    alignments = "lrlrrw" if rows[0].before_bytes is not None else "lrw"
    if not is_code:
        yield columns(alignments, cells)
        return
    for row, row_cells in zip(rows, cells, strict=True):
        yield columns(alignments[:-1], [row_cells[:-1]])
        if row.detail:
            yield indented(text(_one_line(row.detail), "dim"), 4)


def _one_line(content: str | None) -> str:
    return " ".join((content or "").split())

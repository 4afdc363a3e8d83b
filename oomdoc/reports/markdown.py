"""What `check` tells GitHub Actions: a step summary in Markdown, and annotations."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from oomdoc.check.blame import Growth
from oomdoc.check.check import Checked, Result, Unchecked
from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.reports import check
from oomdoc.reports.wording import printable

_ROWS = 10
# All that starts markup, mathematics, an emoji, a mention or a link within a line.
_MARKUP = re.compile(r"[\\`*_\[\]<>|~&$@#!]|:(?=\S)|(?<=www)\.")


def escaped(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(printable(text).split()))


def step_summary(results: Sequence[Result]) -> str:
    blocks = ["## GPU memory", check.tally(results)]
    for result in sorted(results, key=lambda result: -result.exit_code):
        blocks.append(f"### {check.mark(result)} {escaped(str(result.path))}")
        if isinstance(result, Unchecked):
            blocks.append(f"**Could not be checked.** {escaped(result.message)}")
        else:
            blocks += _details(result)
    return "\n\n".join(blocks) + "\n\n"


def annotation(result: Result, workspace: Path) -> str | None:
    """Write the workflow command that annotates a result, or None if there is nothing to say.

    GitHub shows it at the line if the file is named from the workspace.
    """
    places: list[tuple[str | None, int | None]] = [(str(result.path), None)]
    if isinstance(result, Unchecked):
        return _command("error", "Could not check GPU memory", check.error(result), places, workspace)
    comparison = result.comparison
    sentences = [f"{result.path}: {check.verdict(result)}", *comparison.warnings]
    if result.exit_code:
        assert comparison.after.workload
        rows = (*comparison.new_leaks, *comparison.blame.lines, *comparison.blame.modules)
        grown = [row for row in rows if row.before_bytes is not None]
        model_file = split_target(comparison.after.workload.target)[0]
        places = [*((row.file, row.line) for row in grown), (model_file, None), *places]
        sentences += [f"{title}: {_row_text(rows[0])}" for title, rows in check.tables(comparison)]
        level, title = "error", "GPU memory check failed"
    elif comparison.warnings:
        level, title = "warning", "The job does not fit its GPU"
    elif comparison.has_improved and not result.is_accepted:
        level, title = "notice", "GPU memory improved"
    else:
        return None
    sentences += [*check.remarks(result), check.next_step(result) or ""]
    return _command(level, title, "\n".join(filter(None, sentences)), places, workspace)


def _details(result: Checked) -> Iterator[str]:
    yield f"**{escaped(check.verdict(result))}**"
    yield f"Workload: {escaped(check.workload(result.comparison))}"
    for title, rows in check.tables(result.comparison):
        lines = [f"| {title} | Before | After | Growth | |", "|---|--:|--:|--:|---|"]
        for row in rows[:_ROWS]:
            cells = (check.label(row), *check.figures(row), row.detail or "")
            lines.append(f"| {' | '.join(map(escaped, cells))} |")
        yield "\n".join(lines)
    sentences = [*result.comparison.warnings, *check.remarks(result), check.next_step(result)]
    if remarks := list(filter(None, sentences)):
        yield "\n".join(f"- {escaped(remark)}" for remark in remarks)


def _row_text(row: Growth) -> str:
    before, after, _ = check.figures(row)
    return f"{check.label(row)}, {before} → {after}" if before else f"{check.label(row)}, {after}"


def _command(level: str, title: str, message: str, places: list[tuple[str | None, int | None]], workspace: Path) -> str:
    """Format a workflow command, at the first of `places` that is a file in the workspace."""
    properties = {"title": title}
    for file, line in places:
        if file and os.path.isfile(file) and Path(file).resolve().is_relative_to(workspace.resolve()):
            properties["file"] = Path(file).resolve().relative_to(workspace.resolve()).as_posix()
            if line:
                properties["line"] = str(line)
            break
    listed = ",".join(f"{name}={_command_property(value)}" for name, value in properties.items())
    return f"::{level} {listed}::{_command_data(message)}"


def _command_property(text: str) -> str:
    return _command_data(text).replace(":", "%3A").replace(",", "%2C")


def _command_data(text: str) -> str:
    return printable(text).replace("%", "%25").replace("\n", "%0A")

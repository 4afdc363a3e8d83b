"""`oomdoc check`: measure each baseline's job again, and compare."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from oomdoc.cli.output import Verbose
from oomdoc.cli.progress import listening
from oomdoc.cli.wrong_file import redirection
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from oomdoc.check.check import Result


def check(
    baselines: Annotated[
        list[Path], typer.Argument(metavar="BASELINE.json...", help="Records made by fit or probe with --json.")
    ],
    tolerance: Annotated[str, typer.Option(metavar="2%|50MiB", help="How much the peak may grow.")] = "2%",
    max_memory: Annotated[
        str | None, typer.Option(metavar="6GiB", help="Also fail if the peak of tensors is above this.")
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Repeat the original command and save it.")] = False,
    verbose: Verbose = False,
) -> None:
    """Measure a recorded job again, and fail if it has grown."""
    from rich.console import Group

    from oomdoc.check.check import Unchecked, check_baseline
    from oomdoc.check.limits import parse_limits
    from oomdoc.reports import check as reports
    from oomdoc.reports.terminal import show
    from oomdoc.reports.wording import printable

    limits = parse_limits(tolerance, max_memory)
    results = []
    for path in dict.fromkeys(baselines):
        if message := redirection("check", str(path)):
            result: Result = Unchecked(path, message, UsageError.exit_code)
        else:
            with listening() as listener:
                result = check_baseline(path, limits, update, listener)
        results.append(result)
        if isinstance(result, Unchecked):
            print(f"oomdoc: {printable(reports.error(result))}", file=sys.stderr, flush=True)
        else:
            show(Group(*reports.report(result, verbose)))
    if len(results) > 1:
        print(reports.tally(results))
    _tell_github(results)
    raise typer.Exit(max(result.exit_code for result in results))


def _tell_github(results: "list[Result]") -> None:
    from oomdoc.reports import markdown

    if os.environ.get("GITHUB_ACTIONS") == "true":
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or Path.cwd())
        for annotation in filter(None, (markdown.annotation(result, workspace) for result in results)):
            print(annotation)
    if summary_path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(summary_path, "a", encoding="utf-8") as file:  # the step's other commands write here too
                file.write(markdown.step_summary(results))
        except OSError as error:
            print(f"oomdoc: Cannot write to GITHUB_STEP_SUMMARY: {error.strerror}. Check its path.", file=sys.stderr)

"""`oomdoc fit`: find a script's largest batch, and try fixes on it."""

import dataclasses
from typing import Annotated

import typer

from oomdoc.cli.examining import examine_and_report
from oomdoc.cli.flags import with_options
from oomdoc.cli.output import HtmlPath, JsonPath, Output, PatchPath, SnapshotPath, Verbose
from oomdoc.cli.wrong_file import hint_for_model, refuse_wrong_file
from oomdoc.record.options import Options
from oomdoc.system.errors import MeasureError, UsageError


@with_options
def fit(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND [ARG]...", help="As you type it, or only a script or a notebook."),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    *,
    options: Options,
    patch_path: PatchPath = None,
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
    snapshot: SnapshotPath = None,
    verbose: Verbose = False,
) -> None:
    """Make a job fit: find its largest batch, and try fixes on it.

    It runs your unmodified command in short trials, which change none of your files. oomdoc's flags go before the
    command: python, a launcher such as torchrun, a shell script or any other program. In the command, {batch} and
    {size} stand for --batch and --size.
    """
    from oomdoc.search.commands import fit as run_fit

    if not command[0]:
        raise UsageError("Name a command, such as: oomdoc fit python train.py")
    if not is_module:
        refuse_wrong_file("fit", command[0])
    if patch_path and not options.fixes:
        raise UsageError("--patch writes the first fix, and --no-fixes tries none. Drop one of them.")
    output = Output(json_path, html_path, verbose, snapshot, inputs=command, patch_path=patch_path)
    options = dataclasses.replace(options, target=command[0], script_arguments=tuple(command[1:]), module=is_module)
    try:
        record = examine_and_report(lambda listener: run_fit(options, listener, snapshot), output)
    except MeasureError as error:
        if hint := hint_for_model(command[0]):
            raise MeasureError(f"{error}\n{hint}") from None
        raise
    raise typer.Exit(0 if record.fits else 1)

"""`oomdoc probe`: measure a model that has no training script."""

import dataclasses
from typing import Annotated

import typer

from oomdoc.cli.examining import examine_and_report
from oomdoc.cli.flags import with_options
from oomdoc.cli.output import HtmlPath, JsonPath, Output, SnapshotPath, Verbose
from oomdoc.cli.wrong_file import refuse_wrong_file
from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.record.options import Options

_TARGET = "model.py, model.py:Name, package.module:name, torchvision:resnet50, timm:NAME, hf:NAME or diffusers:NAME."


@with_options
def probe(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)],
    options: Options,
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
    snapshot: SnapshotPath = None,
    verbose: Verbose = False,
) -> None:
    """Measure a model: what fits, and where the memory goes."""
    from oomdoc.search.commands import probe as run_probe

    refuse_wrong_file("probe", target)
    output = Output(
        json_path, html_path, verbose, snapshot, inputs=[target, split_target(target)[0], *options.arguments]
    )
    options = dataclasses.replace(options, target=target)
    record = examine_and_report(lambda listener: run_probe(options, listener, snapshot_path=snapshot), output)
    if record.is_on_real_card and json_path and not output.json_to_stdout:
        typer.echo(
            "Checking this record needs this GPU. One made with --gpu NAME can be checked without any.", err=True
        )
    raise typer.Exit(0 if record.fits else 1)

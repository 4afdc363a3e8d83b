"""`oomdoc explain`: read an error, a log, a snapshot or a saved record."""

import gc
import sys
from pathlib import Path
from typing import Annotated

import typer

from oomdoc.cli.output import HtmlPath, JsonPath, Output, Verbose
from oomdoc.cli.wrong_file import reading_for_explain
from oomdoc.record.schema import Record
from oomdoc.system.errors import UsageError


def explain(
    file: Annotated[Path, typer.Argument(metavar="FILE|-", readable=False, help="The file, or - for standard input.")],
    json_path: JsonPath = None,
    html_path: HtmlPath = None,
    verbose: Verbose = False,
) -> None:
    """Explain an error, a log, a memory snapshot or a record."""
    output = Output(json_path, html_path, verbose, inputs=[file])
    if str(file) == "-" and sys.stdin and sys.stdin.isatty():
        end_keys = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"
        print(f"Paste the error, then press Enter and {end_keys}.", file=sys.stderr)
    gc.disable()  # a snapshot is millions of objects and no cycles: collecting would double the time
    with reading_for_explain(str(file)):
        record = _explained(file)
    output.deliver(record)


def _explained(file: Path) -> Record:
    from oomdoc.explain.logs import Log
    from oomdoc.explain.message_findings import explain_log
    from oomdoc.explain.snapshot_findings import explain_snapshot
    from oomdoc.explain.source import name_of, read_source
    from oomdoc.record import record_json

    content = read_source(file)
    if isinstance(content, Record):
        return content if str(file) == "-" else record_json.rebased(content, file.resolve().parent, Path.cwd())
    if not isinstance(content, Log):
        return explain_snapshot(content)
    if not content.messages:
        raise UsageError(
            f"{name_of(file)} holds no error that oomdoc recognises. Errors go to stderr, so capture that too: "
            "python train.py 2>&1 | oomdoc explain -"
        )
    return explain_log(content)

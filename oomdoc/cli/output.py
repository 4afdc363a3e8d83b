"""Where a command's record goes: the terminal, `--json` and `--html`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from oomdoc.cli.overwriting import HTML, JSON, SNAPSHOT, Format, check_output
from oomdoc.record.schema import Record
from oomdoc.system.errors import UsageError
from oomdoc.system.files import is_stream, write_atomically

JsonPath = Annotated[Path | None, typer.Option("--json", metavar="FILE|-", help="Write the record as JSON.")]
HtmlPath = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Write the report as one web page.")]
SnapshotPath = Annotated[
    Path | None, typer.Option("--snapshot", metavar="FILE", help="Write PyTorch's own snapshot, for its viewer.")
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show everything, not just the first screen.")]


@dataclass(frozen=True)
class Output:
    """Checks a command's output paths, and later writes its record to them.

    A command makes one before it measures, so that a bad path is refused at once, and calls `deliver` at the end.
    `inputs` are the words of the command that may name a file it reads. Those are never replaced.
    """

    json_path: Path | None = None
    html_path: Path | None = None
    verbose: bool = False
    snapshot_path: Path | None = None  # only checked here: the command writes it
    inputs: Sequence[str | Path] = ()

    def __post_init__(self) -> None:
        flags_by_file: dict[Path, str] = {}
        for path, format in ((self._json_file, JSON), (self.html_path, HTML), (self.snapshot_path, SNAPSHOT)):
            if not path:
                continue
            if str(path) == "-":
                raise UsageError(f"{format.flag} needs a file name, such as {format.flag} report{format.suffixes[0]}.")
            self.check(path, format)
            first_flag = flags_by_file.setdefault(path.resolve(), format.flag)
            if first_flag != format.flag and not is_stream(path):
                raise UsageError(f"{first_flag} and {format.flag} both name {path}. Give each a file of its own.")

    @property
    def json_to_stdout(self) -> bool:
        return str(self.json_path) == "-"

    @property
    def _json_file(self) -> Path | None:
        return None if self.json_to_stdout else self.json_path

    def check(self, path: Path, format: Format) -> None:
        values = (str(word).partition("=")[2] for word in self.inputs)  # as in --config=job.json
        check_output(path, format, [*self.inputs, *values])

    def deliver(self, record: Record) -> None:
        """Write the files and print the report. The record's paths are relative to the working folder."""
        from oomdoc.record import record_json
        from oomdoc.reports import terminal

        try:
            if self._json_file:
                self.save_json(record, self._json_file)
            if self.html_path:
                from oomdoc.reports import html

                check_output(self.html_path, HTML)
                write_atomically(self.html_path, html.page(record))
        finally:
            terminal.show(terminal.render(record, self.verbose), to_stderr=self.json_to_stdout)
            if self.json_to_stdout:
                sys.stdout.write(record_json.dumps(record))

    @staticmethod
    def save_json(record: Record, path: Path) -> None:
        """Write the record with its paths relative to the file, so that a baseline travels with its code."""
        from oomdoc.record import record_json

        check_output(path, JSON)  # again, since a script on a real card may have written there meanwhile
        write_atomically(path, record_json.dumps(record_json.rebased(record, Path.cwd(), path.resolve().parent)))

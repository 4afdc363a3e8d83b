"""The report as a terminal shows it."""

import importlib
import io
import sys

from rich.console import Console, Group

from oomdoc.record.schema import Record
from oomdoc.reports.paths import with_short_paths
from oomdoc.system.errors import UsageError

_DEFAULT_CELLS = 80  # a standard terminal's width
_NARROWEST_CELLS = 20  # a console that claims less is not believed
_WIDEST_CELLS = 100  # a judgement: longer lines are hard to read
_MODULES = {"probe": "examination", "fit": "examination", "run": "run", "explain": "explain"}  # by command


def render(record: Record, verbose: bool = False) -> Group:
    if record.command not in _MODULES:
        raise UsageError(f"This oomdoc cannot show a record made by `{record.command}`. Upgrade oomdoc.")
    module = importlib.import_module(f"oomdoc.reports.{_MODULES[record.command]}")
    return Group(*module.report(with_short_paths(record), verbose))


def console_for(to_stderr: bool) -> Console:
    console = Console(stderr=to_stderr, highlight=False)
    if console.width < _NARROWEST_CELLS:  # as with COLUMNS=0, where there is no terminal to measure
        console.width = _DEFAULT_CELLS
    return console


def show(renderable: object, to_stderr: bool = False) -> None:
    console = console_for(to_stderr)
    console.width = min(console.width, _WIDEST_CELLS)
    with console.capture() as capture:
        console.print(renderable, crop=False)
    console.file.write("".join(line.rstrip() + "\n" for line in capture.get().splitlines()))
    console.file.flush()


def display(record: Record) -> None:
    """Show a report in the notebook if there is one, or else on standard error."""
    if "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
        sys.modules["IPython"].display.display(record)
    else:
        show(record, to_stderr=True)


def as_text(record: Record, verbose: bool = False) -> str:
    return plain(render(record, verbose))


def plain(parts: Group) -> str:
    return "\n".join(line.rstrip() for line in _recorded(parts).export_text().splitlines())


def as_html(record: Record) -> str:
    """Render the terminal's report as a fragment for a notebook."""
    frame = '<pre style="font-family:monospace;line-height:1.25">{code}</pre>'
    return _recorded(render(record)).export_html(inline_styles=True, code_format=frame)


def _recorded(parts: Group) -> Console:
    console = Console(file=io.StringIO(), width=_DEFAULT_CELLS, record=True, force_jupyter=False)
    console.print(parts, crop=False)
    return console

"""The table of commands, and how each ends."""

import signal
import sys

import typer

from oomdoc.cli import check, explain, fit, gpus, probe, run, streams
from oomdoc.cli.help import GroupedCommand
from oomdoc.cli.wrong_file import refuse_wrong_file
from oomdoc.system import debug
from oomdoc.system.errors import InternalError, OomdocError, UsageError
from oomdoc.system.signals import stop_signals
from oomdoc.system.version import __version__

_BROKEN_PIPE = 141  # the exit status that a shell gives for SIGPIPE

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_TAKES_A_COMMAND = {"allow_interspersed_args": False}  # the flags after the user's program are that program's
app.command(cls=GroupedCommand, context_settings=_TAKES_A_COMMAND)(fit.fit)
app.command(cls=GroupedCommand, context_settings=_TAKES_A_COMMAND)(run.run)
app.command(cls=GroupedCommand)(probe.probe)
app.command(cls=GroupedCommand)(explain.explain)
app.command(cls=GroupedCommand)(check.check)
app.command(cls=GroupedCommand)(gpus.gpus)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"oomdoc {__version__}")
        raise typer.Exit


@app.callback()
def _oomdoc(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Find out why PyTorch runs out of GPU memory, with or without a GPU.

    \b
    Your job runs out:          oomdoc fit python train.py
    It runs out after a while:  oomdoc run python train.py
    You have only a model:      oomdoc probe model.py --size 256
    You have only the error:    oomdoc explain job.log
    """


def main() -> None:
    stdout = streams.make_forgiving()
    for number in stop_signals():
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # so that workers are cleaned up
    debug.start_logging()
    try:
        _refuse_file_as_command(sys.argv[1:2])
        app(prog_name="oomdoc")
    except OomdocError as error:
        _fail(error)
    except Exception as error:
        _fail(InternalError(debug.fault_summary(error)))
    except SystemExit as ending:
        stdout.flush()
        is_signalled = isinstance(ending.code, int) and ending.code > 128
        if not stdout.error or is_signalled:
            raise
        if isinstance(stdout.error, BrokenPipeError):
            sys.exit(_BROKEN_PIPE)
        _fail(UsageError(f"Cannot write to standard output: {stdout.error.strerror}. Send it somewhere else."))


def _refuse_file_as_command(words: list[str]) -> None:
    """Name the right command when a file stands in its place, as in `oomdoc train.py`."""
    commands = [command.callback.__name__ for command in app.registered_commands if command.callback]
    for word in words:
        if word not in commands:
            refuse_wrong_file("", word)


def _fail(error: OomdocError) -> None:
    from oomdoc.reports.wording import printable

    print(f"oomdoc: {printable(str(error))}", file=sys.stderr)
    sys.exit(error.exit_code)

"""Run `probe` or `fit` for someone who waits: print each part of the answer as it comes, and lose none to Ctrl-C."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from oomdoc.cli.output import Output
from oomdoc.cli.progress import listening
from oomdoc.record.schema import Record
from oomdoc.system.signals import handled, stop_signals

if TYPE_CHECKING:
    from oomdoc.trials.runner import Listener, Settled

_SAME_SIGNAL_SECONDS = 1  # a judgement. `timeout` and schedulers signal a process, and at once its group


def examine_and_report(examine: Callable[["Listener"], Record], output: Output) -> Record:
    """Once there is a verdict, a first signal only ends the trials. The command exits by it after the report."""
    from oomdoc.reports.unfolding import UnfoldingReport

    report = UnfoldingReport(output.verbose, to_stderr=output.json_to_stdout)
    signals: list[tuple[int, float]] = []  # each with its time

    def on_signal(number: int, _: Any) -> None:
        signals.append((number, time.monotonic()))
        listener.interrupted.set()
        if time.monotonic() - signals[0][1] > _SAME_SIGNAL_SECONDS:
            raise SystemExit(128 + number)

    with contextlib.ExitStack() as until_delivered:

        @functools.cache  # so only the first answer does it
        def handle_signals() -> None:
            numbers = (signal.SIGINT, *stop_signals())
            heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
            until_delivered.enter_context(handled(heeded, on_signal))

        def on_answer(record: Record, settled: "Settled") -> None:
            handle_signals()
            report.show_opening(record, part_count=settled)

        with listening(on_answer) as listener:
            record = examine(listener)
        output.deliver(record, report)
    if signals:
        raise typer.Exit(128 + signals[0][0])
    return record

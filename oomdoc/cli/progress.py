"""Live progress on standard error, with whatever the model prints above it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from oomdoc.trials.runner import Listener


@contextlib.contextmanager
def listening() -> Iterator["Listener"]:
    from rich.text import Text

    from oomdoc.reports.terminal import console_for
    from oomdoc.reports.wording import printable
    from oomdoc.trials.runner import Listener

    if not sys.stderr.isatty():
        yield Listener(on_output=lambda line: print(printable(line), file=sys.stderr, flush=True))
        return
    console = console_for(to_stderr=True)
    with console.status("Starting") as status:
        yield Listener(
            on_progress=lambda message: status.update(Text(message)),
            on_output=lambda line: console.print(Text.from_ansi(line, style="dim")),
        )

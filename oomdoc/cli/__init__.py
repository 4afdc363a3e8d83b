"""The command line. One file a command: parse, call the library, print."""

import sys

_INTERRUPTED = 130  # the exit status that a shell gives for SIGINT


def main() -> None:
    try:
        from oomdoc.cli import commands  # here, so that Ctrl-C during the imports is caught too

        commands.main()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)

"""Standard output and error, which may be closed, full, or unable to show ✓."""

import codecs
import io
import os
import sys
from typing import Any, TextIO

# One character for one, so that columns stay aligned.
_PLAIN = dict(zip("✓✗×·–•…→❱│┃‘’“”▁▂▃▄▅▆▇█▏▎▍▌▋▊▉", "+Xx--*~>>||''\"\"_.:-=+*#...####", strict=True))


class Stream:
    """Wraps standard output or error, and drops a failed write so that the command still writes its files.

    `make_forgiving` installs both as oomdoc starts. `commands.main` reads standard output's `error` at the end.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115
        self.error: OSError | None = None
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="oomdoc-plain")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self.error = error
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self.error = error


def make_forgiving() -> Stream:
    """Replace both streams, and return standard output."""
    codecs.register_error("oomdoc-plain", _plainly)
    sys.stdout = stdout = Stream(sys.stdout)
    sys.stderr = Stream(sys.stderr)
    return stdout


def _plainly(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    unencodable = error.object[error.start : error.end]
    return "".join(_PLAIN.get(character, "?") for character in unencodable), error.end

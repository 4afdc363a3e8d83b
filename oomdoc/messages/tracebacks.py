"""The call stack printed above an error, in the styles of Python, IPython, Rich and pytest."""

import re
from collections.abc import Sequence

from oomdoc.system.frames import Frame

_FRAMES = tuple(
    map(
        re.compile,
        (
            r'File "(?P<file>[^"]+)", line (?P<line>\d{1,9})(?:, in (?P<name>\S+))?',
            r"File (?P<file>.+?):(?P<line>\d{1,9})(?:, in (?P<name>[^(]+).*)?$",
            r"(?:Cell|Input) (?P<file>In ?\[\d+\]), (?:line (?P<line>\d{1,9})|in )",
            r"(?P<file>\S.*?\.py):(?P<line>\d{1,9}):? in (?P<name>\S+)$",
            r"(?P<file>\S.*?\.py|<ipython-input-[^>]+>) in (?P<name>[^(]+)",
        ),
    )
)
_MARKED_LINE = re.compile(r"(?:-*>|❱) *(?P<line>\d{1,9}) (?P<code>.*)")
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception|Interrupt)(?::|$)")
# Both limits are judgements.
_MAX_LINE_CHARACTERS = 600  # bounds the time that the patterns take on a very long line
_MAX_LINES_PER_FRAME = 25  # further from the error or from the next frame, a frame belongs to something else


def stack_above(lines: Sequence[str]) -> list[Frame]:
    """The frames of the traceback that ends with these lines, innermost first, each with its `code` if shown."""
    frames: list[Frame] = []
    below: list[str] = []
    for distance, text in enumerate(reversed(lines)):
        text = text[:_MAX_LINE_CHARACTERS]
        # The line just above may be this error's own start, wrapped.
        ends_another = _EXCEPTION.match(text) and (distance > 0 or not text.endswith(":"))
        if "most recent call last" in text or ends_another or len(below) > _MAX_LINES_PER_FRAME:
            break
        if match := _match_frame(text):
            if frame := _frame(match, below[::-1]):
                frames.append(frame)
            below = []
        else:
            below.append(text)
    return frames


def _match_frame(text: str) -> re.Match[str] | None:
    for pattern in _FRAMES:
        if match := pattern.match(text):
            return match
    return None


def _frame(match: re.Match[str], following: list[str]) -> Frame | None:
    """Build a frame from its first line and the lines under it. None if it has no line number, or is Cython's."""
    parts = match.groupdict()
    marked = next(filter(None, map(_MARKED_LINE.match, following)), None)
    line = parts.get("line") or (marked and marked["line"])
    if not line or parts["file"].endswith((".pyx", ".pxd")):
        return None
    if marked:
        code = marked["code"]
    elif following and match[0].startswith('File "'):  # Python's own style, with the code on the next line
        code = following[0]
    else:
        code = ""
    name = (parts.get("name") or "").strip().rpartition(".")[2]
    return {"filename": parts["file"], "line": int(line), "name": name, "code": code.strip(" │")}

"""Finding error messages in text and reading their figures. `formats.py` holds the wordings."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from oomdoc.messages.formats import ANY_EXCEPTION, FORMATS, Format
from oomdoc.messages.log_lines import Line, clean_lines, squeezed
from oomdoc.messages.reasons import REASONS
from oomdoc.messages.tracebacks import stack_above
from oomdoc.record.schema import Failure, Process
from oomdoc.system.frames import Frame, telling_frame
from oomdoc.system.units import TIB

_NUMBER = r"\d{1,20}(?:,\d{3}){0,6}(?:\.\d{0,12}|,\d\d)?"
_AMOUNT = rf"({_NUMBER}(?:[kmgtpe]i?b|bytes?|b))"
_PROCESS = re.compile(rf"process(\d{{1,10}})has{_AMOUNT}")
_DEVICE = re.compile(r"(?:gpu:?|npu|ondevice(?:ordinal)?)(\d{1,3})(?=[;.:]|hasa|by|would|$)")
_TENSOR = re.compile(
    r"shape\[([\d,]{1,200})\]andtype(float|half|double|bool|(?:u?int|bfloat|complex)(?:8|16|32|64|128))"
)
_ELEMENT_BITS = {"float": 32, "half": 16, "double": 64, "bool": 8}
# These limits are judgements: large enough for a real message, and small enough to keep other text out of it.
_MAX_MESSAGE_CHARACTERS = 4000  # squeezed; a message that lists a hundred processes
_MAX_FIGURE_GAP_CHARACTERS = 200  # squeezed, between one figure of a message and the next
_MAX_TRACEBACK_LINES = 2000
_MAX_QUOTED_CHARACTERS = 1000
_MAX_REQUEST_BYTES = 2**70  # a wrong shape can really ask for more than `_BOGUS_BYTES`
# NVML's "not available", and an unset limit, print as 17179869184.00 GiB.
_BOGUS_BYTES = 1024 * TIB


@dataclass(frozen=True)
class Message:
    """One error message found in a text, with its figures and the traceback above it."""

    format: Format
    text: str
    figures: dict[str, int]  # by the names in the format: bytes, unless the name says what it counts
    processes: tuple[Process, ...]
    device_index: int | None
    rank: int | None
    line_number: int
    stack: Sequence[Frame]

    @property
    def kind(self) -> str | None:
        """The kind of finding that the wording alone shows; None where the figures decide."""
        return REASONS[self.format.reason].kind if self.format.reason else None

    @property
    def failure(self) -> Failure:
        figure = self.figures.get
        frame = telling_frame(self.stack)
        return Failure(
            requested_bytes=figure("requested"),
            total_bytes=figure("total"),
            free_bytes=figure("free"),
            allocated_bytes=figure("allocated"),
            reserved_bytes=figure("reserved"),
            message=self.text,
            file=frame["filename"] if frame else None,
            line=frame["line"] if frame else None,
        )


def read_failure(text: str) -> Failure | None:
    """Read the figures of a single message. None if it is no memory error, or only looks like one."""
    message = read_message(text)
    return message.failure if message and message.kind != "not_memory" else None


def read_message(text: str) -> Message | None:
    """Find the first of the most telling messages in a text."""
    messages = most_telling(find_messages(list(clean_lines(text))))
    return messages[0] if messages else None


def most_telling(messages: Sequence[Message]) -> list[Message]:
    """Keep the messages of the lowest weight, so that an error hides warnings and its own aftermath."""
    weight = min((message.format.weight for message in messages), default=0)
    kept = [message for message in messages if message.format.weight == weight]
    return kept[-1:] if weight == ANY_EXCEPTION else kept  # the last exception is the one that ended the job


def find_messages(lines: Sequence[Line], wanted: range | None = None) -> list[Message]:
    """Find the messages that start on the `wanted` lines, in order. The other lines are only their surroundings."""
    streams: dict[int | None, list[int]] = {}
    rank = None
    for index, line in enumerate(lines):
        rank = rank if line.rank is None else line.rank  # a line that the terminal wrapped has no prefix
        streams.setdefault(rank, []).append(index)
    found = []
    for indices in streams.values():
        stream = _Stream([lines[index] for index in indices])
        for start, message in stream.messages():
            if wanted is None or indices[start] in wanted:
                found.append((indices[start], message))
    return [message for _, message in sorted(found, key=lambda pair: pair[0])]


class _Stream:
    """One rank's lines, squeezed into one string so that it no longer matters where they were wrapped.

    `find_messages` makes one for each rank, and calls `messages` once.
    """

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self.texts = [line.text for line in lines]
        parts = list(map(squeezed, self.texts))
        self.text = "".join(parts)
        self.offsets = list(itertools.accumulate(map(len, parts), initial=0))  # where each line starts in `text`

    def messages(self) -> Iterator[tuple[int, Message]]:
        """Yield each message with the index of its first line. An earlier format keeps the lines that it matched."""
        taken: set[int] = set()
        for wording in FORMATS:
            spans = self._spans(wording)
            newly_taken: set[int] = set()
            # A message reaches at most to the start of the next in the same wording.
            for (start, end), (limit, _) in itertools.pairwise([*spans, (len(self.text), 0)]):
                first = self._line_at(start)
                if first in taken:
                    continue
                body = self.text[start : min(limit, start + _MAX_MESSAGE_CHARACTERS)]
                figures, length = _figures(wording, body)
                last = self._line_at(max(end, start + length) - 1)
                newly_taken.update(range(first, last + 1))
                yield first, self._message(wording, figures, body[: length + _MAX_FIGURE_GAP_CHARACTERS], first, last)
            taken |= newly_taken

    def _spans(self, wording: Format) -> list[tuple[int, int]]:
        pattern = _compiled(wording.pattern)
        if not wording.whole_line:
            return [match.span() for match in pattern.finditer(self.text)]
        matching = (index for index, text in enumerate(self.texts) if pattern.match(text[:_MAX_QUOTED_CHARACTERS]))
        return [(self.offsets[index], self.offsets[index + 1]) for index in matching]

    def _line_at(self, offset: int) -> int:
        return bisect.bisect_right(self.offsets, offset) - 1

    def _message(self, wording: Format, figures: dict[str, int], body: str, first: int, last: int) -> Message:
        processes = (Process(int(pid), _amount_bytes(amount)) for pid, amount in _PROCESS.findall(body))
        device = _DEVICE.search(body[:_MAX_FIGURE_GAP_CHARACTERS])
        text = " ".join(self.texts[first : last + 1])
        return Message(
            wording,
            text if len(text) <= _MAX_QUOTED_CHARACTERS else text[: _MAX_QUOTED_CHARACTERS - 1] + "…",
            figures,
            tuple(process for process in processes if 0 < (process.bytes or 0) < _BOGUS_BYTES),
            int(device[1]) if device else None,
            self.lines[first].rank,
            self.lines[first].number,
            stack_above(self.texts[max(0, first - _MAX_TRACEBACK_LINES) : first]),
        )


def _figures(wording: Format, body: str) -> tuple[dict[str, int], int]:
    """Read the believable figures of the message that starts `body`, and find where the last of them ends."""
    matches = {}
    for name, pattern in wording.figures.items():
        if match := _figure(pattern).search(body):
            matches[name] = match
    processes = [match.span() for match in _PROCESS.finditer(body)] if "process" in wording.figures else []
    length = 0
    for start, end in sorted([*processes, *(match.span() for match in matches.values())]):
        if start > length + _MAX_FIGURE_GAP_CHARACTERS:  # the message was cut short, and this is something else
            break
        length = max(length, end)
    figures = {name: _bytes_in(match) for name, match in matches.items() if match.end() <= length}
    tensor = _TENSOR.search(body[:_MAX_FIGURE_GAP_CHARACTERS]) if wording.program == "TensorFlow" else None
    if tensor:  # TensorFlow gives a shape and a type in place of a size
        shape, dtype = tensor.groups()
        bits = _ELEMENT_BITS.get(dtype) or int(re.sub(r"\D", "", dtype))
        elements = math.prod(map(int, re.findall(r"\d+", shape)))
        figures["requested"] = elements * bits // 8
    return _believable(figures), length


def _believable(figures: dict[str, int]) -> dict[str, int]:
    """Drop the figures that cannot be true, and turn `unallocated` into `reserved`."""
    kept = {}
    for name, size in figures.items():
        limit_bytes = _MAX_REQUEST_BYTES if name == "requested" else _BOGUS_BYTES
        may_be_zero = name not in ("requested", "total", "process", "allowed")
        if size < limit_bytes and (size or may_be_zero):
            kept[name] = size
    if kept.get("free", 0) > kept.get("total", _BOGUS_BYTES):
        del kept["free"]
    unallocated_bytes = kept.pop("unallocated", None)
    if unallocated_bytes is not None and "allocated" in kept:
        kept["reserved"] = kept["allocated"] + unallocated_bytes
    return kept


def _bytes_in(match: re.Match[str]) -> int:
    """Read the one amount that a match's groups hold. Its unit may stand apart from its number."""
    return _amount_bytes("".join(filter(None, match.groups())))


def _amount_bytes(amount: str) -> int:
    """Read an amount such as `1.5gib`. Every program here means powers of 1024, whether it writes GB or GiB."""
    number = amount.rstrip("kmgtpeibys")
    unit = amount[len(number) :][:1] or "b"
    number = re.sub(r",(?=\d\d$)", ".", number)  # a decimal comma; any other comma only groups digits
    whole, _, fraction = number.replace(",", "").partition(".")
    unit_bytes = 1024 ** "bkmgtpe".index(unit)
    return int(whole + fraction) * unit_bytes // 10 ** len(fraction)


_compiled = functools.cache(re.compile)


@functools.cache
def _figure(pattern: str) -> re.Pattern[str]:
    """Compile a figure's pattern, with its `@` and `#` expanded: see formats.py."""
    return re.compile(pattern.replace("@", _AMOUNT).replace("#", r"(\d{1,20})"))

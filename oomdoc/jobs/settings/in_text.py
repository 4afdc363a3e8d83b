"""The numbers and booleans in a config file or a shell script, each with its key and the place where it is written.

The parsers of these formats give values and no places. Reading loosely is enough here: a trial tests each find.
"""

import re
from collections.abc import Iterator

from oomdoc.jobs.settings.switches import WORDS, Span, number_in

_KEY = r"[A-Za-z_][\w.-]*"
_BEFORE_VALUE = r"""(?:&\w+\s+|!!\w+\s+|["']?\$\{[\w.:]+(?::?[-=]|,\s*))?["']?"""  # an anchor, a tag or a default
_VALUE = rf"""(?P<value>[0-9.]+|true|false|True|False|{"|".join(WORDS)})(?=["']?(?:$|[\s,;)}}\]]))"""
_SQUARE = r"[\[(]\s*(?P<sides>(?P<side>[0-9]+)(?:\s*,\s*(?P=side))*)\s*[\])]"  # such as [224, 224]
_PAIR = re.compile(rf"""(?<![\w${{.-])(?P<key>-{{0,2}}{_KEY})["']?\s*[:=]\s*(?:{_SQUARE}|{_BEFORE_VALUE}{_VALUE})""")
_SHELL_WORD = re.compile(rf"""(?:(?<!\S)(?P<key>--?{_KEY}))?\s+["']?{_VALUE}""")
_OPENS_BLOCK = re.compile(rf"""[\s-]*["']?({_KEY})["']?\s*:\s*(&\w+\s*)?\{{?\s*""")
_SECTION = re.compile(rf"\s*\[+({_KEY})\]+\s*")
_COMMENT = re.compile(r"(^|\s)#.*")
_LONGEST_LINE = 20_000  # characters. A longer line is data

Entry = tuple[str, int | float | bool | str, tuple[Span, ...]]  # a key, its value, and where that is written


def config_entries(text: str, file: str) -> Iterator[Entry]:
    """Read YAML, JSON, TOML or INI. A key has those of its sections before it, as in `data.train.batch`."""
    sections: list[tuple[int, str]] = []  # each with its indentation
    for number, line in _lines_of(text):
        indentation = len(line) - len(line.lstrip(" \t-"))
        if section := _SECTION.fullmatch(line):
            sections = [(-1, section[1])]
            continue
        sections = [(depth, name) for depth, name in sections if depth < indentation]
        if block := _OPENS_BLOCK.fullmatch(line):
            sections.append((indentation, block[1]))
        for key, value, spans in _entries(_PAIR, line, file, number):
            yield ".".join([*(name for _, name in sections), key]), value, spans


def shell_entries(text: str, file: str) -> Iterator[Entry]:
    """Read `NAME=64`, `--flag 64` and a bare `64`, whose key is empty."""
    for number, line in _lines_of(text):
        yield from _entries(_PAIR, line, file, number)
        yield from _entries(_SHELL_WORD, line, file, number)


def _lines_of(text: str) -> Iterator[tuple[int, str]]:
    """The lines that say something, with their numbers and without their comments."""
    for number, line in enumerate(text.split("\n"), 1):
        code = _COMMENT.sub("", line[:_LONGEST_LINE]).rstrip()
        if code:
            yield number, code


def _entries(pattern: re.Pattern[str], line: str, file: str, number: int) -> Iterator[Entry]:
    for match in pattern.finditer(line):
        if match["value"]:
            spans = [Span(file, number, match.start("value"), match["value"])]
        else:
            sides = re.finditer("[0-9]+", match["sides"])
            spans = [Span(file, number, match.start("sides") + side.start(), side[0]) for side in sides]
        text = spans[0].text
        value = text if text in WORDS else {"true": True, "false": False}.get(text.lower(), number_in(text))
        if value is not None:
            yield match["key"] or "", value, tuple(spans)

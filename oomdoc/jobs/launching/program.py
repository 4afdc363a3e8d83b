"""What one Python process runs, and how to read that from Python's own command line."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.system import frames

SCRIPT, MODULE, CODE = "script", "module", "code"

# Single-letter flags in one word. The last may take a value, which is the rest of the word or else the next word.
_FLAGS = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Program:
    kind: str  # SCRIPT, which may be a notebook; MODULE, as after -m; or CODE, as after -c
    target: str  # the path, the module's name or the code
    arguments: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """What a report calls it. A program that pip installed goes by its name alone."""
        if self.kind == CODE:
            return "python -c"
        if self.kind == SCRIPT and frames.is_console_script(self.target):
            return os.path.basename(self.target)
        return self.target

    @property
    def argv(self) -> list[str]:
        return ["-c" if self.kind == CODE else self.target, *self.arguments]


def split_python_line(words: Sequence[str]) -> tuple[list[str], Program | None]:
    """Split what follows `python` into the interpreter's flags and the program.

    There is no program in `python --version`, or where Python reads its code from standard input.
    """
    flags: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        parts = _FLAGS.fullmatch(word)
        if not parts or word == "-":
            return flags, None
        switches, letter, value = parts.groups()
        if switches:
            flags.append(f"-{switches}")
        if not letter:
            continue
        if not value and not rest:
            return flags, None
        value = value or rest.pop(0)
        if letter in "cm":
            return flags, Program(CODE if letter == "c" else MODULE, value, tuple(rest))
        flags += [f"-{letter}", value]
    return flags, Program(SCRIPT, rest[0], tuple(rest[1:])) if rest else None

"""Which files `--json` and the other outputs may replace: an earlier report, and never the user's own work."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from oomdoc.system.errors import UsageError
from oomdoc.system.files import check_writable, decode
from oomdoc.system.units import MIB

_SAMPLE_BYTES = MIB  # read to tell whether oomdoc wrote a file. A judgement: far more than its opening marks need
_NAMES_TO_TRY = 1000  # for a free name to suggest. It is only a bound
_KINDS = {
    "a source file": (".py", ".pyw", ".pyx", ".ipynb", ".sh", ".c", ".cpp", ".cu", ".h"),
    "a log": (".log", ".out", ".err"),
}


@dataclass(frozen=True)
class Format:
    flag: str
    noun: str
    suffixes: tuple[str, ...]
    ours: str  # a pattern for the start of a file that this flag wrote
    others: str  # and for a file in the same format that it did not


JSON = Format(
    flag="--json",
    noun="oomdoc record",
    suffixes=(".json",),
    ours=r'(?s)\A(?=\s*\{)(?=.*"format"\s*:)(?=.*"versions"\s*:\s*\{[^{}]*"oomdoc")',
    others=r"\A\s*(?!\{\}\s*\Z)[{\[/]",
)
HTML = Format(
    flag="--html",
    noun="oomdoc report",
    suffixes=(".html", ".htm"),
    ours=r"(?i)\A\s*<!doctype html>[\s\S]{0,2000}<title>[^<]* oomdoc</title>",
    others=r"<\w",
)
SNAPSHOT = Format(
    flag="--snapshot",
    noun="memory snapshot",
    suffixes=(".pickle", ".pkl"),
    ours=r"(?s)\A\ufffd.*(device_traces|total_size.*blocks)",
    others=r"[\x00-\x08\ufffd]",
)
PATCH_HEADING = "# Written by oomdoc fit:"  # `git apply` passes over what comes before the first file
PATCH = Format(
    flag="--patch",
    noun="patch of oomdoc's",
    suffixes=(".patch", ".diff"),
    ours=rf"\A{PATCH_HEADING}",
    others=r"\S",
)


def check_output(path: Path, format: Format, inputs: Iterable[str | Path] = ()) -> None:
    check_writable(path)
    if not path.is_file():
        return
    if any(_is_same_file(path, given) for given in inputs):
        kind = "an input of this command"
    elif _is_replaceable(path, format):
        return
    else:
        kinds = (kind for kind, suffixes in _KINDS.items() if path.suffix.lower() in suffixes)
        kind = next(kinds, f"no {format.noun}")
    raise UsageError(
        f"{path} is {kind}, and {format.flag} would overwrite it. "
        f"Name a new file for the output, as in: {format.flag} {_free_name(format)}"
    )


def _is_replaceable(path: Path, format: Format) -> bool:
    try:
        with path.open("rb") as file:
            start = decode(file.read(_SAMPLE_BYTES))
    except OSError:
        return False
    if path.suffix.lower() in _KINDS["a source file"]:
        return False
    is_placeholder = path.resolve().suffix.lower() in format.suffixes and not re.search(format.others, start)
    return not start or is_placeholder or bool(re.search(format.ours, start))


def _is_same_file(path: Path, other: str | Path) -> bool:
    try:
        return path.samefile(other)
    except (OSError, ValueError):
        return False


def _free_name(format: Format) -> str:
    names = (f"report{number or ''}{format.suffixes[0]}" for number in range(_NAMES_TO_TRY))
    return next((name for name in names if not os.path.lexists(name)), "FILE")

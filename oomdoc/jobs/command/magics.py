"""A notebook's magics and shell commands. IPython reads them, and `NotebookShell` stands in for it as they run."""

import ast
import importlib
import os
import re
import shlex
import sys
from pathlib import Path

from oomdoc.system.units import first_few

_WRAPS_PYTHON = ("time", "timeit", "capture", "prun")  # their code is run once, in their place
# These only change what the notebook shows, so leaving them out needs no word.
_FOR_DISPLAY = re.compile(r"matplotlib|config|(re|un)?load_ext|autoreload|pinfo2?|psearch|who\w*|markdown|html|latex")
_TIMED_LINE = re.compile(r"([ \t]*)(.*= *)?get_ipython\(\)\.run_line_magic\('time', (.*)\)\n")

_left_out: dict[str, None] = {}  # what this process's notebook asked for and did not get, in order


def as_python(cell: str) -> str:
    """The cell with each magic turned into a call of `get_ipython()`, line for line."""
    try:
        ast.parse(cell)
    except (SyntaxError, ValueError):
        return _transformed(cell)
    return cell


def _transformed(cell: str) -> str:
    from IPython.core import inputtransformer2 as ipython  # slow to import, and many notebooks have no magics

    code = cell.lstrip("\n")
    blank_lines = "\n" * (len(cell) - len(code))
    lines = ipython.leading_indent((code + "\n").splitlines(keepends=True))
    if lines[0].startswith("%%") and lines[0][2:].split()[:1] in ([name] for name in _WRAPS_PYTHON):
        return blank_lines + "\n" + as_python("".join(lines[1:]))
    lines = ipython.cell_magic(lines)
    manager = ipython.TransformerManager()
    has_changed = True
    while has_changed:
        has_changed, new_lines = manager.do_one_token_transform(lines)
        lines = _padded(new_lines, lines)
    return blank_lines + "".join(map(_without_timing, lines))


def _padded(new_lines: list[str], old_lines: list[str]) -> list[str]:
    """Add blank lines after a command of several lines that has become one, so later lines keep their numbers."""
    lost_count = len(old_lines) - len(new_lines)
    if lost_count <= 0:
        return new_lines
    changed = next(index for index, line in enumerate(new_lines) if line != old_lines[index])
    return [*new_lines[: changed + 1], *["\n"] * lost_count, *new_lines[changed + 1 :]]


def _without_timing(line: str) -> str:
    """`%time train(batch_size=8)` as the statement itself, so that its constants can be set."""
    timed = _TIMED_LINE.fullmatch(line)
    return f"{timed[1]}{timed[2] or ''}{ast.literal_eval(timed[3])}\n" if timed else line


class NotebookShell:
    """What `get_ipython()` returns in a notebook that oomdoc runs. It keeps no state of its own.

    It follows the magics that later cells depend on. The others, and all shell commands, are left out.
    """

    def run_line_magic(self, name: str, line: str) -> None:
        setting = re.fullmatch(r"(\w+)[= ](.*)", line.strip())
        if name == "cd":
            os.chdir(os.path.expanduser(line.strip(" '\"")))
        elif name in ("env", "set_env") and setting:
            os.environ[setting[1]] = setting[2].strip()
        elif not _FOR_DISPLAY.fullmatch(name):
            _left_out[f"%{name}"] = None

    def run_cell_magic(self, name: str, line: str, body: str) -> None:
        if name in ("writefile", "file"):
            _write_file(line, body)
        elif not _FOR_DISPLAY.fullmatch(name):
            _left_out[f"%%{name}"] = None

    def system(self, command: str) -> None:
        _left_out["!" + "".join(command.split()[:1])] = None

    def getoutput(self, command: str) -> list[str]:
        self.system(command)
        return []


def _write_file(line: str, body: str) -> None:
    words = shlex.split(line, posix=sys.platform != "win32")
    flags = [word for word in words if word in ("-a", "--append")]
    path = Path(" ".join(word for word in words if word not in flags)).expanduser()
    with path.open("a" if flags else "w", encoding="utf-8") as file:
        file.write(body.removesuffix("\n") if body.endswith("\n\n") else body)
    importlib.invalidate_caches()  # a later cell most often imports it


def left_out_notes() -> list[str]:
    """A note for the report that names the magics and shell commands that were not run."""
    if not _left_out:
        return []
    return [f"The notebook's shell commands and some magics were not run: {first_few(list(_left_out), 4)}."]

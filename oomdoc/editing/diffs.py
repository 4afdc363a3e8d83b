"""The difference between two versions of a file: for `git apply`, and in short for a reader."""

import difflib
import re
import textwrap
from collections.abc import Iterator

_NO_NEWLINE = "\n\\ No newline at end of file\n"


def unified(path: str, old: bytes, new: bytes) -> str:
    """A patch that keeps every byte. Those that are no UTF-8 come out as surrogates, as in file names.

    It has no `diff --git` line: with one, git reads the path from the repository's root, and skips it in a subfolder.
    """
    ending = "\t" if " " in path else ""  # which tells git where such a name ends
    lines = difflib.unified_diff(_lines_of(old), _lines_of(new), f"a/{path}{ending}", f"b/{path}{ending}")
    return "".join(line if line.endswith("\n") else line + _NO_NEWLINE for line in lines)


def in_short(name: str, old: str, new: str) -> Iterator[str]:
    """Only the lines that change, each run of them under its `file:line`, and as far left as they can go."""
    old_lines, new_lines = (re.split(r"\r?\n", text) for text in (old, new))
    matcher = difflib.SequenceMatcher(None, old_lines, new_lines, autojunk=False)
    for group in matcher.get_grouped_opcodes(1):
        rows = []
        changes = [opcode for opcode in group if opcode[0] != "equal"]
        for kind, old_start, old_end, new_start, new_end in group[
            group.index(changes[0]) : group.index(changes[-1]) + 1
        ]:
            rows += [(" " if kind == "equal" else "-", line) for line in old_lines[old_start:old_end]]
            rows += [("+", line) for line in new_lines[new_start:new_end] if kind != "equal"]
        yield f"{name}:{changes[0][1] + 1}"
        lines = textwrap.dedent("\n".join(line for _, line in rows)).split("\n")
        yield from (mark + line for (mark, _), line in zip(rows, lines, strict=True))


def _lines_of(content: bytes) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", content.decode(errors="surrogateescape"))

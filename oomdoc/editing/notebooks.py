"""Write a changed cell back into its notebook, and leave every other byte as it is."""

import difflib
import json
import re

from oomdoc.editing.rewrites import NoSafeRewrite

_SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')


def with_cell(notebook: str, number: int, old_python: str, new_python: str) -> str:
    """Change the cell with this number, counted from 1. `old_python` is that cell as Python, line for line."""
    sources = [cell.get("source") for cell in json.loads(notebook)["cells"]]
    start, end = _span_of_source(notebook, sources[:number])
    source = sources[number - 1]
    text = _with_magics("".join(source), old_python, new_python)
    is_ascii = notebook.isascii()
    if isinstance(source, str):
        return notebook[:start] + json.dumps(text, ensure_ascii=is_ascii) + notebook[end:]
    layout = re.fullmatch(r"(?s)\[(\s*).*?(\s*)\]", notebook[start:end])
    assert layout
    opening, closing = layout.groups()
    lines = (json.dumps(line, ensure_ascii=is_ascii) for line in re.findall(r"[^\n]*\n|[^\n]+", text))
    return f"{notebook[:start]}[{opening}{(',' + opening).join(lines)}{closing}]{notebook[end:]}"


def _span_of_source(notebook: str, sources: list[object]) -> tuple[int, int]:
    """Find the last of these cell sources in the text. Metadata may have a "source" too, so values are compared."""
    waiting = list(sources)
    for key in _SOURCE_KEY.finditer(notebook):
        value, end = json.JSONDecoder().raw_decode(notebook, key.end())
        if value == waiting[0]:
            del waiting[0]
        if not waiting:
            return key.end(), end
    raise NoSafeRewrite("the cell cannot be found in its notebook")


def _with_magics(cell: str, old_python: str, new_python: str) -> str:
    """Repeat the change from `old_python` to `new_python` in the cell as typed, which may have magics."""
    typed = cell.replace("\r\n", "\n").split("\n")
    old, new = old_python.split("\n"), new_python.split("\n")
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for kind, start, end, new_start, new_end in reversed(changes):
        if kind == "equal":
            continue
        lines = new[new_start:new_end]
        if typed[start:end] != old[start:end]:
            is_timed = end - start == len(lines) == 1 and typed[start].endswith(old[start].strip())  # %time x = 1
            if not is_timed:
                raise NoSafeRewrite("the line has a magic")
            lines = [typed[start].removesuffix(old[start].strip()) + lines[0].strip()]
        typed[start:end] = lines
    return "\n".join(typed)

"""One short way to show a file. A saved record keeps its own paths, which lead to the files."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from oomdoc.record.schema import Record
from oomdoc.system.files import relative_path

_PATH_KEYS = ("file", "target")
_SENTENCE_KEYS = ("message", "evidence", "cure", "title", "code", "notes", "tried", "missed", "what")
_FAR_PLACE = re.compile(r"""(?<![\w./:])(?:\.\.)?/[^\s:'"`]*\.(?:py|ipynb)(?=:(?:\d|cell ))""")


def with_short_paths(record: Record) -> Record:
    """Copy a record with every path shortened, except in its options, which give the command.

    What `explain` reads may be from another computer, so its paths stay as they are.
    """
    if record.command == "explain":
        return record
    paths: set[str] = set()

    def note(path: str) -> str:
        paths.add(path)
        return path

    _with_paths(record, note)
    short = short_names(paths)
    return _with_paths(record, lambda path: short.get(path, path))


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Map each path to a short name.

    A file under the working folder goes by its path from there; any other by as few last parts as tell it apart.
    """
    relative = {path: relative_path(path, os.curdir) if os.path.isabs(path) else path for path in paths}
    distinct = {tuple(path.split("/")) for path in relative.values()}

    def shortest(path: str) -> str:
        parts = tuple(path.split("/"))
        if parts[0] != os.pardir and not os.path.isabs(path):
            return path
        for count in range(1, len(parts)):
            ending = parts[-count:]
            alike = [other for other in distinct if other[-count:] == ending]
            if len(alike) == 1:
                return "/".join(ending)
        return path

    return {path: shortest(from_here) for path, from_here in relative.items()}


def within(place: str, width: int) -> str:
    """Fit a `file:line` into a table's column, by dropping the folders that there is no room for."""
    parts = place.split("/")
    shorter = ("/".join(["…", *parts[start:]]) for start in range(1, len(parts)))
    for form in (place, *shorter, parts[-1]):
        if len(form) <= width:
            return form
    return "…" + parts[-1][1 - width :]


def _with_paths(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """Copy a record, or its field called `key`, with `change` applied to each path, those in sentences too."""
    if key == "options":
        return value
    if dataclasses.is_dataclass(value):
        return type(value)(**{name: _with_paths(item, change, name) for name, item in vars(value).items()})  # type: ignore
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return tuple(_with_paths(item, change, key) for item in value)
    if isinstance(value, str) and key in _SENTENCE_KEYS:
        return _FAR_PLACE.sub(lambda match: change(match[0]), value)
    return change(value) if key in _PATH_KEYS and value else value

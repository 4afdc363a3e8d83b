"""A record's JSON form."""

import dataclasses
import functools
import json
import os
import re
import types
import typing
from pathlib import Path
from typing import Any

from oomdoc.record.migration import migrated
from oomdoc.record.schema import FORMAT, Record
from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode, relative_path
from oomdoc.system.units import MIB, format_bytes

# Bounds against a wrong or damaged file. Both are judgements, far above anything that oomdoc writes.
MAX_RECORD_BYTES = 64 * MIB
_MAX_NUMBER = 2**80

_NUMBER_LIST = re.compile(r"\[\n[\d\s,-]+\]")
_KIND_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a list"}


def dumps(record: Record) -> str:
    """The record as JSON with one value a line, so that records diff well. A list of numbers stays on one line."""
    text = json.dumps(dataclasses.asdict(record), indent=2)
    return _NUMBER_LIST.sub(lambda match: json.dumps(json.loads(match[0])), text) + "\n"


def loads(text: str, name: str = "The record") -> Record:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON ({error}). Restore it, or record it again with --json.") from None
    if not isinstance(content, dict) or not _is_record(content):
        raise UsageError(f"{name} is not an oomdoc record. Make one with `oomdoc probe MODEL --json FILE`.")
    if _is_whole(content["format"]) and content["format"] > FORMAT:
        raise UsageError(f"{name} has format {content['format']}, and this oomdoc reads {FORMAT}. Upgrade oomdoc.")
    try:
        return migrated(_convert(content, Record, "record"), content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is damaged: {error}. Restore it, or record it again with --json.") from None


def load(path: Path) -> Record:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECORD_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > MAX_RECORD_BYTES:
        raise UsageError(f"{path} is over {format_bytes(MAX_RECORD_BYTES)}, so it is no oomdoc record. Check the path.")
    return loads(decode(content), str(path))


def rebased(record: Record, old_folder: Path, new_folder: Path) -> Record:
    """The record with its paths, now relative to one folder, made relative to another."""

    @functools.cache
    def moved(path: str) -> str:
        for file, separator, name in ((path, "", ""), path.rpartition(":")):  # a target may be FILE:NAME
            try:
                if file and (old_folder / file).is_file():
                    whole = old_folder / file  # not followed if it is a link, as an environment's Python is
                    return relative_path(whole.parent.resolve() / whole.name, new_folder.resolve()) + separator + name
            except (OSError, ValueError):
                break
        return path

    def walk(value: Any, key: str = "") -> Any:
        if dataclasses.is_dataclass(value):
            return type(value)(**{name: walk(item, name) for name, item in vars(value).items()})  # type: ignore
        if isinstance(value, tuple) and value and dataclasses.is_dataclass(value[0]):
            return tuple(map(walk, value))
        if key == "folder" and value and os.path.isdir(old_folder / value):
            return relative_path((old_folder / value).resolve(), new_folder.resolve())
        return moved(value) if key in ("file", "target") and value else value

    return walk(record)


_hints = functools.cache(typing.get_type_hints)


def _convert(value: Any, kind: Any, where: str) -> Any:
    """Build the type `kind` from a JSON value, or raise a ValueError that names the key path `where`."""
    origin = typing.get_origin(kind)
    parts = typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _convert(value, parts[0], where)
    if origin is tuple and isinstance(value, list):
        return tuple(_convert(item, parts[0], f"{where}[{index}]") for index, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _convert(item, parts[1], f"{where}.{key}") for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        for field in dataclasses.fields(kind):
            is_required = field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING
            if is_required and field.name not in value:
                raise ValueError(f"{where}.{field.name} is missing")
        hints = _hints(kind)
        return kind(**{key: _convert(value[key], hints[key], f"{where}.{key}") for key in hints if key in value})
    if kind is int and _is_whole(value):
        value = int(value)
    if type(value) is kind or (kind is float and type(value) is int):
        if isinstance(value, int | float) and not abs(value) < _MAX_NUMBER:
            raise ValueError(f"{where} is out of range")
        return value
    expected = _KIND_NAMES.get(origin or kind, "an object")
    raise ValueError(f"{where} is {json.dumps(value):.40}, and should be {expected}")


def _is_record(content: dict[str, Any]) -> bool:
    return "format" in content and (_is_whole(content["format"]) or "versions" in content)


def _is_whole(value: object) -> bool:
    """Whether it is a whole number. JSON has one kind of number, so a tool may write 1 back as 1.0."""
    return type(value) is int or (type(value) is float and value.is_integer())

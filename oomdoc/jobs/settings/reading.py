"""Note what a job reads as it runs, since its settings can only come from there."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches
from oomdoc.jobs.settings.switches import FLAG, Switch
from oomdoc.system import frames

CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".jsonnet", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env")
_SUFFIXES = (*CONFIG_SUFFIXES, ".py", ".pyc")
_MAX_FILES = 3000  # a judgement: a large project's modules, but not a label file for each of its images


class FilesRead:
    """Lists the user's Python files and all config files that this process opens.

    `LoadedScript` makes one before anything of the job has run. It cannot be removed, but `stop` makes it idle. The
    first trial keeps `statement` up to date, and takes `first_statements` for its plan.
    """

    def __init__(self) -> None:
        self.statement = 0  # the index of the script's top-level statement that is running
        self.first_statements: dict[str, int] = {}  # by path, in the order read
        self._written: set[str] = set()
        self._event = "open"
        sys.addaudithook(self._on_event)

    def stop(self) -> None:
        self._event = ""

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != self._event or isinstance(arguments[0], int) or len(self.first_statements) >= _MAX_FILES:
            return
        with contextlib.suppress(ValueError, TypeError, OSError):  # an error here would fail the job's own call
            self._note(os.fsdecode(arguments[0]), is_writing=bool(arguments[2] & (os.O_WRONLY | os.O_RDWR)))

    def _note(self, path: str, is_writing: bool) -> None:
        if not path.endswith(_SUFFIXES):
            return
        path = os.path.abspath(importlib.util.source_from_cache(path) if path.endswith(".pyc") else path)
        if is_writing:
            self._written.add(path)
        elif path not in self._written and (not path.endswith(".py") or frames.origin_of(path) == frames.USER):
            self.first_statements.setdefault(path, self.statement)


def follow_parsers(found: list[Switch]) -> None:
    """Patch argparse to add each of the job's flags to `found`."""

    def parse_and_note(
        parse: Callable[..., Any], parser: argparse.ArgumentParser, args: Any = None, *more: Any, **kwargs: Any
    ) -> Any:
        values, rest = parse(parser, args, *more, **kwargs)
        if args != []:  # which would ignore the command line
            found.extend(_flags_of(parser, values))
        return values, rest

    patches.PARSE_ARGUMENTS.wrap(parse_and_note)


def keep_parsers_messages() -> None:
    """Make argparse exit with its message and not only with 2, so that a refused value can be explained."""

    def exit_with_message(end: Callable[..., None], parser: Any, status: int = 0, message: str | None = None) -> None:
        if status and message:
            sys.exit(message.strip().partition("error: ")[2] or message.strip())
        end(parser, status, message)

    patches.PARSER_EXIT.wrap(exit_with_message)


def _flags_of(parser: argparse.ArgumentParser, values: argparse.Namespace) -> list[Switch]:
    takes_the_rest = any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in parser._actions)
    flags = []
    for action in parser._actions:
        spellings = [option for option in action.option_strings if not option.startswith(("--no-", "--no_"))]
        value = getattr(values, action.dest, None)
        if value is None and action.const is True:
            value = False
        value = getattr(value, "value", value)  # of an enum
        if spellings and type(value) in (int, float, bool, str, type(None)) and action.const is not False:
            is_bare = action.nargs == 0 or action.const is True
            flags.append(
                Switch(
                    FLAG,
                    max(spellings, key=len),
                    value,
                    aliases=tuple(spellings),
                    choices=tuple(choice for choice in action.choices or () if type(choice) is str),
                    takes_value=not is_bare,
                    goes_first=takes_the_rest,
                )
            )
    return flags

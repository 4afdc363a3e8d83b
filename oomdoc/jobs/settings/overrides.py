"""Change a job for one trial: its command, its process's arguments, and copies of its files."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oomdoc.editing.rewrites import Extent, Rewrite, Surround
from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.launching.typed import Command, read_command, typed_words
from oomdoc.jobs.settings.switches import ARGUMENT, FLAG, PLACEHOLDER, VARIABLE, Span, Switch, with_flag
from oomdoc.record.options import Options
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import encoding_of

_WITHOUT_QUOTES = (".yaml", ".yml", ".sh", ".bash", ".ini", ".cfg", ".env")  # a word needs none in these

Overrides = Mapping[Switch, Any]


def overridden_in(options: Options, plan: ScriptPlan | None) -> dict[Switch, Any]:
    """The switches that a trial changes, with their values. Placeholders are always filled, even without a plan."""
    overridden = dict(options.overridden) if isinstance(options, ScriptOptions) else {}
    knobs = (
        ("batch", plan.batch_knob if plan else None, options.batch),
        ("size", plan.size_knob if plan else None, options.size[0] if options.size else None),
    )
    for name, knob, steps in knobs:
        placeholder = f"{{{name}}}"
        if steps and knob:
            overridden.setdefault(knob, knob.value_at(steps))
        elif steps and not any(switch.spelling == placeholder for switch in overridden):
            overridden[Switch(PLACEHOLDER, placeholder, steps)] = steps
    for switch, value in list(overridden.items()):
        for follower in switch.followers:
            overridden.setdefault(follower, follower.value // switch.value * value)
    return {
        switch: value for switch, value in overridden.items() if switch.kind == PLACEHOLDER or value != switch.value
    }


def command_with(options: Options, overridden: Overrides) -> Command:
    """The typed command, with its placeholders, its own numbers and its variables set."""
    command = read_command(words_with(options, overridden), options.module)
    return dataclasses.replace(command, variables=command.variables | variables_in(overridden))


def words_with(options: Options, overridden: Overrides) -> list[str]:
    words = list(typed_words(options))
    for switch, value in overridden.items():
        if switch.kind == PLACEHOLDER:
            words = [word.replace(switch.spelling, str(value)) for word in words]
        elif switch.kind == ARGUMENT:
            key, equals, _ = words[switch.word_index].rpartition("=")
            words[switch.word_index] = f"{key}{equals}{value}"
    return words


def variables_in(overridden: Overrides) -> dict[str, str]:
    return {switch.spelling: str(value) for switch, value in overridden.items() if switch.kind == VARIABLE}


def arguments_with(arguments: Sequence[str], overridden: Overrides) -> list[str]:
    """The arguments of the job's own process, with its flags set."""
    for switch, value in overridden.items():
        if switch.kind == FLAG:
            arguments = with_flag(arguments, switch, value)
    return list(arguments)


class FileChanges:
    """All that a trial changes in the user's files and cells: the values of switches, and rewritten code."""

    def __init__(self, overridden: Overrides, rewrites: Sequence[Rewrite] = ()) -> None:
        self._values = {span: value for switch, value in overridden.items() for span in switch.spans}
        self._rewrites = rewrites
        self.names = list(dict.fromkeys(os.path.realpath(change.file) for change in (*self._values, *rewrites)))

    def touches(self, name: str) -> bool:
        return os.path.realpath(name) in self.names

    def files(self) -> dict[str, bytes]:
        """The new content of each. A notebook's cell is no file, and is changed as it is run."""
        return {name: self.applied(name, Path(name).read_bytes()) for name in self.names if os.path.isfile(name)}

    def applied(self, name: str, content: bytes) -> bytes:
        """Change a file's or a cell's content. All else in it stays, to the byte."""
        name = os.path.realpath(name)
        values = {span: value for span, value in self._values.items() if os.path.realpath(span.file) == name}
        if values:
            encoding = encoding_of(content)
            content = edited(content.decode(encoding, "surrogateescape"), values).encode(encoding, "surrogateescape")
        rewrites = [_moved(rewrite, values) for rewrite in self._rewrites if rewrite.file == name]
        if not rewrites:
            return content
        from oomdoc.editing.applying import rewritten  # LibCST is slow to import, and most trials need none

        return rewritten(content, rewrites)


def changes_in(options: Options, plan: ScriptPlan | None) -> FileChanges:
    return FileChanges(overridden_in(options, plan), options.rewrites if isinstance(options, ScriptOptions) else ())


def _moved(rewrite: Rewrite, values: Mapping[Span, Any]) -> Rewrite:
    """A rewrite for the text in which these values have been set, and have moved what follows them on their lines."""

    def column(line: int, old: int) -> int:
        earlier = (span for span in values if span.line == line and span.start < old)
        return old + sum(len(as_written(values[span], span)) - len(span.text) for span in earlier)

    def extent(old: Extent) -> Extent:
        return old._replace(column=column(*old[:2]), end_column=column(*old[2:]))

    if isinstance(rewrite, Surround):
        return dataclasses.replace(rewrite, at=extent(rewrite.at), last=extent(rewrite.last))
    return dataclasses.replace(rewrite, at=extent(rewrite.at))


def edited(text: str, edits: Mapping[Span, Any]) -> str:
    lines = text.split("\n")
    for span in sorted(edits, reverse=True):  # from the right, so that the others stay where they are
        line = lines[span.line - 1] if span.line <= len(lines) else ""
        if not line.startswith(span.text, span.start):
            raise MeasureError(f"{span.file} has changed at line {span.line} meanwhile. Run oomdoc again.")
        lines[span.line - 1] = line[: span.start] + as_written(edits[span], span) + line[span.start + len(span.text) :]
    return "\n".join(lines)


def as_written(value: Any, span: Span) -> str:
    """A value in its file's own spelling, where Python's `True` may have to be `true`."""
    if isinstance(value, bool) and span.text.islower():
        return str(value).lower()
    if isinstance(value, str) and span.text.isdigit() and not span.file.endswith(_WITHOUT_QUOTES):
        return json.dumps(value)
    return str(value)

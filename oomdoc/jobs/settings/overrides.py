"""Set a job's switches for one trial: in its command, in its process's arguments, and in copies of its files."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.launching.typed import Command, read_command, typed_words
from oomdoc.jobs.settings.switches import ARGUMENT, FLAG, PLACEHOLDER, VARIABLE, Span, Switch, with_flag
from oomdoc.record.options import Options
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import encoding_of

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
    words = list(typed_words(options))
    variables = {}
    for switch, value in overridden.items():
        if switch.kind == PLACEHOLDER:
            words = [word.replace(switch.spelling, str(value)) for word in words]
        elif switch.kind == ARGUMENT:
            key, equals, _ = words[switch.word_index].rpartition("=")
            words[switch.word_index] = f"{key}{equals}{value}"
        elif switch.kind == VARIABLE:
            variables[switch.spelling] = str(value)
    command = read_command(words, options.module)
    return dataclasses.replace(command, variables=command.variables | variables)


def arguments_with(arguments: Sequence[str], overridden: Overrides) -> list[str]:
    """The arguments of the job's own process, with its flags set."""
    for switch, value in overridden.items():
        if switch.kind == FLAG:
            arguments = with_flag(arguments, switch, value)
    return list(arguments)


def edits_by_file(overridden: Overrides) -> dict[str, dict[Span, Any]]:
    edits: dict[str, dict[Span, Any]] = defaultdict(dict)
    for switch, value in overridden.items():
        for span in switch.spans:
            edits[span.file][span] = value
    return dict(edits)


def edited_files(overridden: Overrides) -> dict[str, bytes]:
    """The new content of each file that holds one of these switches. All but the values stays, to the byte."""
    files = {}
    for file, edits in edits_by_file(overridden).items():
        if os.path.isfile(file):  # a notebook's cell is none, and is edited as it is run
            content = Path(file).read_bytes()
            encoding = encoding_of(content)
            text = edited(content.decode(encoding, "surrogateescape"), edits)
            files[file] = text.encode(encoding, "surrogateescape")
    return files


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
    return str(value).lower() if span.text.islower() else str(value)

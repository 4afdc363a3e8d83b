"""The command and the patch that do what a trial's options do."""

import os
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from oomdoc.editing import diffs
from oomdoc.editing.notebooks import with_cell
from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.scripts.users_code import source_of
from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.command.statements import CELL_MARK
from oomdoc.jobs.launching.typed import split_variables, with_program
from oomdoc.jobs.settings.overrides import (
    Overrides,
    arguments_with,
    changes_in,
    overridden_in,
    variables_in,
    words_with,
)
from oomdoc.jobs.settings.switches import FLAG
from oomdoc.system.files import decode, encoding_of, relative_path


class Printed(NamedTuple):
    """The fields of a `TriedFix` that say how to apply it to a script."""

    command: tuple[str, ...]
    patch: str
    code: str  # the patch's changed lines alone
    arguments: tuple[str, ...]  # to add to the typed command, if that is all there is to do


def printed(options: ScriptOptions, script: ScriptPlan) -> Printed:
    """Raises `NoSafeRewrite` if the options' changes cannot be made together, or not be written down."""
    overridden = overridden_in(options, script)
    changes = changes_in(options, script)
    files = changes.files()
    short: list[str] = []
    cells: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    for name in changes.names:
        notebook, is_cell, number = name.partition(CELL_MARK)
        if is_cell:
            old = source_of(name)
            new = changes.applied(name, old.encode()).decode()
            cells[os.path.realpath(notebook)].append((int(number), old, new))
        elif name in files:
            old, new = decode(Path(name).read_bytes()), decode(files[name])
        else:
            raise NoSafeRewrite("the code is in no file")
        short += diffs.in_short(relative_path(name, Path.cwd()), old, new)
    files |= {notebook: _with_cells(notebook, changed) for notebook, changed in cells.items()}
    patches = [diffs.unified(relative_path(name, Path.cwd()), Path(name).read_bytes(), files[name]) for name in files]
    return Printed(
        _command(options, overridden, script),
        "".join(patches),
        "\n".join(short),
        () if patches else _arguments(overridden),
    )


def _with_cells(notebook: str, cells: list[tuple[int, str, str]]) -> bytes:
    content = Path(notebook).read_bytes()
    text = decode(content)
    for cell in cells:
        text = with_cell(text, *cell)
    return text.encode(encoding_of(content))


def _command(options: ScriptOptions, overridden: Overrides, script: ScriptPlan) -> tuple[str, ...]:
    variables, words = split_variables(words_with(options, overridden))
    own_names = (index for index, word in enumerate(words) if _is_program(word, script.program_name))
    start = next(own_names, None)
    if start is None and any(switch.goes_first for switch in overridden):
        raise NoSafeRewrite("its flag must come before the job's other arguments")
    # A launcher's flags stand before the job's name, and may be spelt like the job's own.
    start = (start or 0) + 1
    words = with_program([*words[:start], *arguments_with(words[start:], overridden)], options.module)
    assignments = [f"{name}={value}" for name, value in (variables | variables_in(overridden)).items()]
    return ("env", *assignments, *words) if assignments else tuple(words)


def _is_program(word: str, program_name: str) -> bool:
    return os.path.basename(word) == os.path.basename(program_name)


def _arguments(overridden: Overrides) -> tuple[str, ...]:
    settings = [(switch, value) for switch, value in overridden.items() if value != switch.value]
    if any(switch.kind != FLAG or switch.goes_first or value is None for switch, value in settings):
        return ()
    return tuple(word for switch, value in settings for word in switch.words(value))

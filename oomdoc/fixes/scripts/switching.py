"""A job's own switches for a fix, and how to set those that only a change to a file can."""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from oomdoc.editing.python_file import PythonFile, last_name
from oomdoc.editing.rewrites import NoSafeRewrite, Rewrite
from oomdoc.fixes.scripts.users_code import UsersCode
from oomdoc.jobs.command.plan import ScriptPlan
from oomdoc.jobs.settings.overrides import Overrides
from oomdoc.jobs.settings.switches import FLAG, SETTING, SHELL, Span, Switch, named
from oomdoc.system.files import decode
from oomdoc.system.frames import Place

# A shell's command as far as its arguments go: up to a redirection, a pipe, a comment or the end of the line.
_ARGUMENTS = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\$\([^)]*\)|\\\r?\n|\\.|(?!\s(?:\d>|#))[^"'<>|&;\n)])*""")
_PASS_KEYWORDS_ON = ("instantiate", "from_argparse_args")  # Hydra's and Lightning's, to the class that they make


class Swap(NamedTuple):
    """A value that would do only in place of this one, whose spelling it shares."""

    old: Any
    new: Any


SettingValues = Mapping[str, Sequence[Any]]  # by a pattern of names: the values that would do, the best first


def settings_for(switches: Sequence[Switch], setting_values: SettingValues) -> Iterator[tuple[Switch, Any]]:
    """Each switch that takes one of these values and has not got it yet, with that value."""
    for switch in switches:
        for pattern, values in setting_values.items():
            for value in values if named([switch], pattern) else ():
                if isinstance(value, Swap) and value.old == switch.value and not switch.choices:
                    yield switch, value.new
                elif switch.takes(value) and value != switch.value:
                    yield switch, value


def written_out(overridden: Overrides, code: UsersCode, script: ScriptPlan) -> tuple[dict[Switch, Any], list[Rewrite]]:
    """Restate those settings that a trial could make from outside, but the user could not.

    A framework's becomes a keyword of the user's call, or an override for Hydra. A flag that a shell script does not
    pass on joins its line.
    """
    settings = dict(overridden)
    rewrites = []
    words: dict[Place, list[str]] = defaultdict(list)
    for switch, value in overridden.items():
        if switch.kind == SETTING:
            file, call = code.call_of((switch.site,) if switch.site else (), switch.owner, *_PASS_KEYWORDS_ON)
            section = _hydra_section(file, call) if script.passes_arguments else None
            if section:
                settings[Switch(FLAG, f"++{section}.{switch.spelling}=", None)] = value
            else:
                rewrites.append(
                    file.set_keyword(call, switch.spelling, f'"{value}"' if type(value) is str else str(value))
                )
        elif switch.kind == FLAG and not switch.is_typed:
            if not switch.places or switch.goes_first:
                raise NoSafeRewrite(f"the command does not pass {switch.spelling} on")
            words[switch.places[0]] += switch.words(value)
        else:
            continue
        settings[switch] = switch.value
    for place, added in words.items():
        line = Switch(SHELL, "", "", (place,), (_end_of_arguments(place, script.program_name),), restarts_command=True)
        settings[line] = "".join(f" {word}" for word in added)
    return settings, rewrites


def _hydra_section(file: PythonFile, call: ast.Call) -> str | None:
    """`trainer` for `instantiate(cfg.trainer)`, in a program whose command line Hydra reads."""
    if last_name(call) != "instantiate" or not call.args or "hydra.main" not in ast.unparse(file.tree):
        return None
    section = re.fullmatch(r"(?:cfg|config)\.([\w.]+)", file.code_of(call.args[0]))
    return section[1] if section else None


def _end_of_arguments(place: Place, program_name: str) -> Span:
    """The empty span at the end of the shell's command that starts the job on this line. It may take several."""
    assert place.file and place.line
    rest = "\n".join(decode(Path(place.file).read_bytes()).split("\n")[place.line - 1 :])
    name = re.search(rf"""{re.escape(os.path.basename(program_name))}["']?""", rest)
    arguments = name and _ARGUMENTS.match(rest, name.end())
    if not arguments:
        raise NoSafeRewrite(f"{place.file} has changed meanwhile")
    lines = rest[: arguments.end()].rstrip(" \t\r\n\\").split("\n")
    return Span(os.path.abspath(place.file), place.line + len(lines) - 1, len(lines[-1]), "")

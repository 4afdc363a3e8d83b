"""Find the switches in a script's source and in its argparse parsers, and override them."""

import argparse
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from oomdoc.compat import patches
from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.command.program import Statement
from oomdoc.jobs.command.switches import (
    BATCH_NAMES,
    FLAG,
    LITERAL,
    PLACEHOLDER,
    SIZE_NAMES,
    Switch,
    literals_in,
    name_of,
    with_flag,
)
from oomdoc.record.options import Options
from oomdoc.system import frames


def overridden_in(options: Options, plan: ScriptPlan | None) -> dict[Switch, Any]:
    """The switches that a trial sets, with their values. Placeholders are filled even before there is a plan."""
    overridden = dict(options.overridden) if isinstance(options, ScriptOptions) else {}
    knobs = (
        ("batch", plan.batch_knob if plan else None, options.batch),
        ("size", plan.size_knob if plan else None, options.size[0] if options.size else None),
    )
    for name, knob, value in knobs:
        if value and knob:
            overridden.setdefault(knob, value)
        elif value:
            overridden.setdefault(Switch(PLACEHOLDER, f"{{{name}}}", value), value)
    return overridden


def arguments_with(arguments: Sequence[str], overridden: Mapping[Switch, Any]) -> list[str]:
    for switch, value in overridden.items():
        if switch.kind == PLACEHOLDER or (switch.kind == FLAG and value != switch.value):
            arguments = with_flag(arguments, switch, value)
    return list(arguments)


def wanted_names(options: Options, fix_patterns: Sequence[str]) -> re.Pattern[str]:
    """A pattern of the names that the batch, the size or a fix's switch could go by."""
    patterns = [BATCH_NAMES, SIZE_NAMES, re.escape(name_of(options.vary or ""))]
    return re.compile("|".join(filter(None, [*patterns, *fix_patterns])))


def literal_switches(statements: Sequence[Statement], names: re.Pattern[str]) -> list[Switch]:
    """Find the constants that go by these names.

    Those of the same name and value count as one, as in two loaders with `batch_size=64`.
    """
    places = defaultdict(list)
    for statement in statements:
        for name, constant in literals_in(statement.node):
            if names.fullmatch(name_of(name)):
                places[name, constant.value, type(constant.value)].append(
                    frames.Place(frames.shown_path(statement.filename), constant.lineno)
                )
    return [Switch(LITERAL, name, value, places=tuple(sorted(found))) for (name, value, _), found in places.items()]


def rewrite_literals(statements: Sequence[Statement], overridden: Mapping[Switch, Any]) -> None:
    """Give constants their new values, in the parsed program and not in its file."""
    values = {(switch.spelling, switch.value): value for switch, value in overridden.items() if switch.kind == LITERAL}
    if not values:
        return
    literals = [literal for statement in statements for literal in literals_in(statement.node)]
    for name, constant in literals:
        constant.value = values.get((name, constant.value), constant.value)


def follow_parsers(found: list[Switch], names: re.Pattern[str]) -> None:
    """Patch argparse to add to `found` each flag that goes by these names."""

    def parse_and_note(
        parse: Callable[..., Any], parser: argparse.ArgumentParser, args: Any = None, *more: Any, **kwargs: Any
    ) -> Any:
        values, rest = parse(parser, args, *more, **kwargs)
        if args != []:  # which would ignore the command line
            found.extend(flag for flag in _flags_of(parser, values) if names.fullmatch(flag.name))
        return values, rest

    patches.PARSE_ARGUMENTS.wrap(parse_and_note)


def _flags_of(parser: argparse.ArgumentParser, values: argparse.Namespace) -> list[Switch]:
    takes_the_rest = any(action.nargs in (argparse.PARSER, argparse.REMAINDER) for action in parser._actions)
    flags = []
    for action in parser._actions:
        spellings = [option for option in action.option_strings if not option.startswith(("--no-", "--no_"))]
        value = getattr(values, action.dest, None)
        if value is None and action.const is True:
            value = False
        value = getattr(value, "value", value)  # of an enum
        if spellings and isinstance(value, int | str | None) and action.const is not False:
            is_bare = action.nargs == 0 or action.const is True
            flags.append(
                Switch(
                    FLAG,
                    max(spellings, key=len),
                    value,
                    aliases=tuple(spellings),
                    choices=tuple(choice for choice in action.choices or () if isinstance(choice, str)),
                    takes_value=not is_bare,
                    goes_first=takes_the_rest,
                )
            )
    return flags

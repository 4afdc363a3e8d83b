"""Find the switches in a script's source and in its argparse parsers, and turn them."""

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


def turned_in(options: Options, plan: ScriptPlan | None) -> dict[Switch, Any]:
    """All that a trial sets. Placeholders have to be filled even before there is a plan."""
    turned = dict(options.turned) if isinstance(options, ScriptOptions) else {}
    knobs = (plan.batch_knob, plan.size_knob) if plan else (None, None)
    for name, knob, value in zip(
        ("batch", "size"), knobs, (options.batch, options.size and options.size[0]), strict=True
    ):
        if value and knob:
            turned.setdefault(knob, value)
        elif value:
            turned.setdefault(Switch(PLACEHOLDER, f"{{{name}}}", value), value)
    return turned


def arguments_with(arguments: Sequence[str], turned: Mapping[Switch, Any]) -> list[str]:
    for switch, value in turned.items():
        if switch.kind in (PLACEHOLDER, FLAG) and (switch.kind == PLACEHOLDER or value != switch.value):
            arguments = with_flag(arguments, switch, value)
    return list(arguments)


def wanted_names(options: Options, fix_patterns: Sequence[str]) -> re.Pattern[str]:
    """Those that a knob or a technique could go by."""
    patterns = [BATCH_NAMES, SIZE_NAMES, re.escape(name_of(options.vary or ""))]
    return re.compile("|".join(filter(None, [*patterns, *fix_patterns])))


def literal_switches(statements: Sequence[Statement], names: re.Pattern[str]) -> list[Switch]:
    """Constants of the same name and value count as one, as in two loaders with `batch_size=64`."""
    places = defaultdict(list)
    for statement in statements:
        for name, constant in literals_in(statement.node):
            if names.fullmatch(name_of(name)):
                places[name, constant.value, type(constant.value)].append(
                    frames.Place(frames.shown_path(statement.filename), constant.lineno)
                )
    return [Switch(LITERAL, name, value, places=tuple(sorted(found))) for (name, value, _), found in places.items()]


def rewrite_literals(statements: Sequence[Statement], turned: Mapping[Switch, Any]) -> None:
    """In the parsed program, not in its file."""
    values = {(each.spelling, each.value): value for each, value in turned.items() if each.kind == LITERAL}
    for name, constant in [literal for each in statements for literal in literals_in(each.node)] if values else ():
        constant.value = values.get((name, constant.value), constant.value)


def follow_parsers(found: list[Switch], names: re.Pattern[str]) -> None:
    def parse_and_note(
        parse: Callable[..., Any], parser: argparse.ArgumentParser, args: Any = None, *more: Any, **kwargs: Any
    ) -> Any:
        values, rest = parse(parser, args, *more, **kwargs)
        if args != []:  # which would ignore the command line
            found.extend(each for each in _flags_of(parser, values) if names.fullmatch(each.name))
        return values, rest

    patches.PARSE_ARGUMENTS.wrap(parse_and_note)


def _flags_of(parser: argparse.ArgumentParser, values: argparse.Namespace) -> list[Switch]:
    takes_the_rest = any(each.nargs in (argparse.PARSER, argparse.REMAINDER) for each in parser._actions)
    flags = []
    for action in parser._actions:
        spellings = [each for each in action.option_strings if not each.startswith(("--no-", "--no_"))]
        value = getattr(values, action.dest, None)
        value = False if value is None and action.const is True else getattr(value, "value", value)  # of an enum
        if spellings and isinstance(value, int | str | None) and action.const is not False:
            is_bare = action.nargs == 0 or action.const is True
            flags.append(
                Switch(
                    FLAG,
                    max(spellings, key=len),
                    value,
                    aliases=tuple(spellings),
                    choices=tuple(each for each in action.choices or () if isinstance(each, str)),
                    takes_value=not is_bare,
                    goes_first=takes_the_rest,
                )
            )
    return flags

"""A command's flags, made from the declarations in record/options.py."""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Annotated, Any

import typer

from oomdoc.record.options import Declaration, Options, options_of, parsed

Command = Callable[..., None]

_TYPES = typing.get_type_hints(Options)


def with_options(command: Command) -> Command:
    """The flags that are declared for this command take the place of its parameter `options`."""
    declared = options_of(command.__name__)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        fields = {name: _value(name, each, values.pop(name)) for name, each in declared.items()}
        command(options=Options(**fields), **values)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "options":
            parameters += [_parameter(name, each) for name, each in declared.items()]
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _parameter(name: str, declared: Declaration) -> inspect.Parameter:
    kind, default = _TYPES[name], getattr(Options, name)
    if kind is bool:
        default = False
    elif declared.parse:
        kind = str | None
    elif isinstance(default, tuple):
        kind, default = list[str] | None, None
    annotation = Annotated[kind, typer.Option(declared.flag, metavar=declared.metavar, help=declared.help)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value(name: str, declared: Declaration, given: Any) -> Any:
    if _TYPES[name] is bool:
        return given != getattr(Options, name)
    return parsed(name, given, declared.flag)

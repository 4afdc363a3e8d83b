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
    """Decorate a command so that the flags declared for it take the place of its parameter `options`."""
    declared = options_of(command.__name__)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        fields = {name: _value(name, declaration, values.pop(name)) for name, declaration in declared.items()}
        command(options=Options(**fields), **values)

    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "options":
            parameters += [_parameter(name, declaration) for name, declaration in declared.items()]
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, declared: Declaration) -> inspect.Parameter:
    kind = _TYPES[name]
    default = getattr(Options, name)
    if kind is bool:
        default = False
    elif declared.parse:
        kind = str | None
    elif isinstance(default, tuple):
        kind = list[str] | None
        default = None
    annotation = Annotated[kind, typer.Option(declared.flag, metavar=declared.metavar, help=declared.help)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _value(name: str, declared: Declaration, given: Any) -> Any:
    if _TYPES[name] is bool:
        return given != getattr(Options, name)  # a switch that is given flips its default
    return parsed(name, given, declared.flag)

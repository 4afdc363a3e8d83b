"""Call a class or a factory, with the arguments of --arg and any configuration object that it needs."""

import ast
import contextlib
import dataclasses
import inspect
import re
import textwrap
import types
from typing import Any

from torch import nn

from oomdoc.jobs.model.inputs.layouts import named_parameters
from oomdoc.record.schema import Guess
from oomdoc.system.errors import UsageError, models_fault

_CONFIG = re.compile(r"\w*(config|cfg|conf|args|opts?|options|params|settings)$", re.IGNORECASE)


def parse_argument(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, {"true": True, "false": False, "none": None}.get(value.lower(), value)


def missing_arguments(maker: Any, arguments: dict[str, Any]) -> list[str]:
    return [each.name for each in named_parameters(maker) if each.default is each.empty and each.name not in arguments]


def takes(maker: Any, name: str) -> bool:
    parameters = inspect.signature(maker).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def construct(value: Any, name: str, arguments: dict[str, Any], guesses: list[Guess]) -> nn.Module:
    if isinstance(value, nn.Module):
        if arguments:
            raise UsageError(f"{name} is already built, so --arg cannot apply. Name its class or factory instead.")
        return value
    if not callable(value):
        raise UsageError(f"{name} is a {type(value).__name__}. Name a torch.nn.Module, its class or a factory.")
    arguments = _with_config(value, name, arguments, guesses)
    if missing := missing_arguments(value, arguments):
        raise _needs(name, missing)
    if unknown := [key for key in arguments if not takes(value, key)]:
        known = ", ".join(each.name for each in named_parameters(value))
        raise UsageError(f"{name} takes no argument {unknown[0]}. For --arg it has: {known or 'none'}.")
    return as_model(value(**arguments), name)


def as_model(made: Any, name: str) -> nn.Module:
    """Factories often return the model with its optimizer or its input size."""
    parts = made if isinstance(made, tuple) else (made,)
    models = [each for each in parts if isinstance(each, nn.Module)]
    models = [each for each in models if next(each.parameters(), None) is not None] or models
    if len(models) != 1:
        raise UsageError(f"{name} returned a {type(made).__name__}. It has to return one torch.nn.Module.")
    return models[0]


def _needs(name: str, missing: list[str]) -> UsageError:
    flags = " ".join(f"--arg {key}=VALUE" for key in missing)
    return UsageError(f"{name} needs {', '.join(missing)}. Add {flags}, or define build_model() in the file.")


def _with_config(maker: Any, name: str, arguments: dict[str, Any], guesses: list[Guess]) -> dict[str, Any]:
    """Fill a parameter such as `config` or `args`. Any --arg that the maker itself does not take goes into it."""
    parameters = named_parameters(maker)
    own = {key: value for key, value in arguments.items() if key in {each.name for each in parameters}}
    fields = {key: value for key, value in arguments.items() if key not in own}
    namespace = vars(inspect.getmodule(maker) or types)
    for parameter in parameters:
        is_missing = parameter.default is parameter.empty
        if parameter.name in own or not (is_missing or (fields and not takes(maker, "*"))):
            continue
        if template := _config_for(parameter, namespace):
            label = template.__name__ + "()" if isinstance(template, type) else f"the file's {type(template).__name__}"
            guesses.append(Guess("arguments", f"{parameter.name}={label}", "--arg FIELD=VALUE or build_model()"))
            return {**own, parameter.name: _filled(template, fields)}
        if is_missing and _CONFIG.match(parameter.name) and (read := _fields_read(maker, parameter.name)):
            if missing := [each for each in read if each not in fields]:
                raise _needs(f"{name}'s {parameter.name}", missing)
            return {**own, parameter.name: _Settings(fields)}
    return arguments


def _config_for(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    """The file's own configuration for this parameter: an object, or a class."""
    kind = namespace.get(parameter.annotation) if isinstance(parameter.annotation, str) else parameter.annotation
    is_named_so = bool(_CONFIG.match(parameter.name))
    is_config_class = isinstance(kind, type) and (dataclasses.is_dataclass(kind) or _CONFIG.match(kind.__name__))
    if not (is_named_so or is_config_class):
        return None
    for ready in (parameter.default, namespace.get(parameter.name)):
        if (
            ready is not parameter.empty
            and ready
            and not isinstance(ready, types.ModuleType | types.FunctionType | str)
        ):
            return ready
    if is_config_class:
        return kind
    classes = [
        each
        for name, each in namespace.items()
        if isinstance(each, type) and each.__module__ == namespace["__name__"] and _CONFIG.match(name)
    ]
    return classes[0] if len(classes) == 1 else None


def _filled(template: Any, fields: dict[str, Any]) -> Any:
    if isinstance(template, dict):
        return type(template)({**template, **fields})
    if isinstance(template, type):
        given = {key: value for key, value in fields.items() if takes(template, key)}
        if missing := missing_arguments(template, given):
            raise _needs(template.__name__, missing)
        template, fields = template(**given), {key: value for key, value in fields.items() if key not in given}
    for key, value in fields.items():
        if not hasattr(template, key):
            known = ", ".join(each for each in dir(template) if not each.startswith("_"))
            raise UsageError(f"{type(template).__name__} has no field {key}. For --arg it has: {known:.300}.")
        object.__setattr__(template, key, value)  # it may be frozen
    return template


def _fields_read(maker: Any, name: str) -> list[str]:
    """`width` for each `args.width` or `args["width"]` in the constructor."""
    found = []
    with contextlib.suppress(OSError, TypeError, SyntaxError):
        code = inspect.getsource(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]
        for node in ast.walk(ast.parse(textwrap.dedent(code))):
            match node:
                case ast.Attribute(value=ast.Name(id=owner), attr=key) if owner == name and not hasattr(dict, key):
                    found.append((node.lineno, node.col_offset, key))
                case ast.Subscript(value=ast.Name(id=owner), slice=ast.Constant(value=str(key))) if owner == name:
                    found.append((node.lineno, node.col_offset, key))
    return list(dict.fromkeys(key for *_, key in sorted(found)))


class _Settings(dict[str, Any]):
    """Serves as a namespace and as a dictionary."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise models_fault(AttributeError(f"the model's configuration has no {name}. Add --arg {name}=VALUE"))
        return self[name]

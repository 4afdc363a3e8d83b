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
from oomdoc.jobs.model.moving import has_weights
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
    return [
        parameter.name
        for parameter in named_parameters(maker)
        if parameter.default is parameter.empty and parameter.name not in arguments
    ]


def takes(maker: Any, name: str) -> bool:
    parameters = inspect.signature(maker).parameters
    return name in parameters or any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def construct(value: Any, name: str, arguments: dict[str, Any], guesses: list[Guess]) -> nn.Module:
    """Get a model from an instance, a class or a factory. Any guess that this takes is added to `guesses`."""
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
        known = ", ".join(parameter.name for parameter in named_parameters(value))
        raise UsageError(f"{name} takes no argument {unknown[0]}. For --arg it has: {known or 'none'}.")
    return as_model(value(**arguments), name)


def as_model(made: Any, name: str) -> nn.Module:
    """Pick the model out of what a factory returned, which often holds its optimizer or its input size too."""
    parts = made if isinstance(made, tuple) else (made,)
    models = [part for part in parts if isinstance(part, nn.Module)]
    models = [model for model in models if has_weights(model)] or models
    if len(models) != 1:
        raise UsageError(f"{name} returned a {type(made).__name__}. It has to return one torch.nn.Module.")
    return models[0]


def _needs(name: str, missing: list[str]) -> UsageError:
    flags = " ".join(f"--arg {key}=VALUE" for key in missing)
    return UsageError(f"{name} needs {', '.join(missing)}. Add {flags}, or define build_model() in the file.")


def _with_config(maker: Any, name: str, arguments: dict[str, Any], guesses: list[Guess]) -> dict[str, Any]:
    """Fill a parameter such as `config` or `args`. Any --arg that the maker itself does not take goes into it."""
    parameters = named_parameters(maker)
    own = {key: value for key, value in arguments.items() if key in {parameter.name for parameter in parameters}}
    fields = {key: value for key, value in arguments.items() if key not in own}
    namespace = vars(inspect.getmodule(maker) or types)
    for parameter in parameters:
        is_missing = parameter.default is parameter.empty
        if parameter.name in own:
            continue
        if not is_missing and (not fields or takes(maker, "*")):  # no field needs it, as where **kwargs takes them
            continue
        if template := _config_for(parameter, namespace):
            label = template.__name__ + "()" if isinstance(template, type) else f"the file's {type(template).__name__}"
            guesses.append(Guess("arguments", f"{parameter.name}={label}", "--arg FIELD=VALUE or build_model()"))
            return {**own, parameter.name: _filled(template, fields)}
        if not is_missing or not _CONFIG.match(parameter.name):
            continue
        if read := _fields_read(maker, parameter.name):
            missing = [key for key in read if key not in fields]
            if missing:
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
        value
        for name, value in namespace.items()
        if isinstance(value, type) and value.__module__ == namespace["__name__"] and _CONFIG.match(name)
    ]
    return classes[0] if len(classes) == 1 else None


def _filled(template: Any, fields: dict[str, Any]) -> Any:
    """Set these fields in a configuration, which may be a dictionary, a class or an object."""
    if isinstance(template, dict):
        return type(template)({**template, **fields})
    if isinstance(template, type):
        given = {key: value for key, value in fields.items() if takes(template, key)}
        if missing := missing_arguments(template, given):
            raise _needs(template.__name__, missing)
        template = template(**given)
        fields = {key: value for key, value in fields.items() if key not in given}
    for key, value in fields.items():
        if not hasattr(template, key):
            known = ", ".join(name for name in dir(template) if not name.startswith("_"))
            raise UsageError(f"{type(template).__name__} has no field {key}. For --arg it has: {known:.300}.")
        object.__setattr__(template, key, value)  # it may be frozen
    return template


def _fields_read(maker: Any, name: str) -> list[str]:
    """List the fields that the constructor reads from a parameter: `width` for `args.width` or `args["width"]`."""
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
    """A configuration made of --arg values, which serves as a namespace and as a dictionary."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise models_fault(AttributeError(f"the model's configuration has no {name}. Add --arg {name}=VALUE"))
        return self[name]

"""Which inputs a batch holds and how it is packed, read from the function that takes it."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch import nn

from oomdoc.jobs.model.inputs.candidates import is_target
from oomdoc.jobs.plan import WHOLE, InputSpec, Plan

_MAX_CALL_DEPTH = 3  # through which a batch is followed. A judgement, which also ends any recursion
_OFTEN_OPTIONAL = ("input_ids", "pixel_values", "decoder_input_ids")  # Hugging Face models make every input optional


def named_layout(packing: str, names: Any, passed: int | None = None) -> Plan:
    """A plan whose inputs have only their names."""
    return Plan(tuple(InputSpec((), name=name or None) for name in names), packing, passed=passed)


def named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a scripted module's
        return []
    return [
        parameter for parameter in parameters if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def forward_layouts(model: nn.Module, training: bool) -> list[Plan]:
    """The sets of `forward`'s parameters to try filling."""
    parameters = named_parameters(model.forward)
    names = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    main = getattr(model, "main_input_name", None)
    if required:
        base = required
    elif main in names:
        base = [main]
    else:
        base = names[:1] or [""]
    targets = [name for name in names if is_target(name) and name not in base] if training else []
    seconds = [name for name in _OFTEN_OPTIONAL if name in names and name not in base]
    sets = [base + targets, base + targets[:1], base, *([*base, name] for name in seconds), base + seconds + targets]
    layouts = [named_layout("arguments", name_set) for name_set in dict.fromkeys(map(tuple, sets))]
    packed = _unpacking(model.forward, base[0], by_index=False) if len(base) == 1 else None
    return [named_layout(*packed, passed=WHOLE), *layouts] if packed else layouts


def batch_layouts(step: Callable[..., Any], position: int) -> list[Plan]:
    """The layouts to try for a function that takes a whole batch as its parameter at `position`."""
    name = "".join(parameter.name for parameter in named_parameters(step)[position : position + 1])
    if packed := _unpacking(step, name, by_index=True):
        return [named_layout(*packed)]
    return [
        named_layout("bare", [name]),
        named_layout("tuple", ["x", "y"]),
        named_layout("dict", ["input_ids", "attention_mask", "labels"]),
        named_layout("dict", ["pixel_values", "labels"]),
    ]


def _unpacking(function: Any, name: str, by_index: bool, depth: int = 0) -> tuple[str, list[str]] | None:
    """Read how a function, or one that it hands the value to, takes its parameter `name` apart.

    Returns the packing, "tuple" or "dict", and the names of the items. `by_index` lets `batch[0]` imply a tuple.
    """
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return None
    keys: list[Any] = []
    for node in sorted(nodes, key=lambda node: (getattr(node, "lineno", 0), getattr(node, "col_offset", 0))):
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=parts)], value=ast.Name(id=used)) if used == name and not keys:
                return "tuple", [ast.unparse(part).lstrip("*") for part in parts]
            case ast.Subscript(value=ast.Name(id=used), slice=ast.Constant(value=key), ctx=ast.Load()) if used == name:
                keys.append(key)
            case ast.Call(args=args) if depth < _MAX_CALL_DEPTH:
                given = list(map(ast.unparse, args))
                if name not in given:
                    continue
                callee = _callee(function, node.func)
                inner = named_parameters(callee)[given.index(name) :] if callee else []
                packed = _unpacking(callee, inner[0].name, by_index, depth + 1) if inner else None
                if packed and packed[0] == "tuple" and not keys:
                    return packed
                if packed and packed[0] == "dict":
                    keys += packed[1]
    if words := [key for key in keys if isinstance(key, str)]:
        return "dict", list(dict.fromkeys(words))
    indices = [key for key in keys if type(key) is int and by_index]
    return ("tuple", ["x", "y", "z", "w"][: max(indices) + 1]) if indices else None


def _callee(caller: Any, expression: ast.expr) -> Any:
    owner = getattr(caller, "__self__", None)
    found = None
    match expression:
        case ast.Name(id="self"):
            found = owner
        case ast.Name(id=name):
            found = getattr(caller, "__globals__", {}).get(name)
        case ast.Attribute(value=ast.Name(id="self"), attr=name):
            found = getattr(owner, name, None)
    found = found.forward if isinstance(found, nn.Module) else found
    return found if inspect.isfunction(found) or inspect.ismethod(found) else None

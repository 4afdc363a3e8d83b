"""What can be set in a script from outside, and which of those things are its batch and its size."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from oomdoc.system.frames import Place

# From the script's most public interface to its least.
PLACEHOLDER, FLAG, LITERAL, SETTING, LOADER = KINDS = ("placeholder", "flag", "literal", "setting", "loader")

_BATCH = r"(micro_?|mini_?|device_|local_)?(batch_?size|batch_sz|batch|bs|bsz|mbs)"
BATCH_NAMES = rf"(per_(device|gpu)_)?(train(ing)?_)?{_BATCH}(_train|_per_gpu|_per_device)?"
_VALIDATION = r"(val|valid|validation|eval|test)"
VALIDATION_BATCH_NAMES = rf"(per_(device|gpu)_)?{_VALIDATION}_?{_BATCH}|{_BATCH}_{_VALIDATION}"
IMAGE_SIDE_NAMES = r"(train_)?((im|img|image|crop|input|load)_?(size|sz|side|res)|resolution)"
LENGTH_NAMES = r"(max_)?(seq|sequence|context|ctx|source)_?len(gth)?|max_len(gth)?|block_size|bptt"
SIZE_NAMES = f"{IMAGE_SIDE_NAMES}|{LENGTH_NAMES}"


@dataclass(frozen=True)
class Switch:
    """One thing that can be set from outside a script, such as a flag, a constant or a framework's setting."""

    kind: str
    spelling: str  # `{batch}`; `--bs` or `data.batch=`; or the name of a variable or keyword
    value: Any  # as the script was given
    aliases: tuple[str, ...] = ()  # every spelling of a flag
    choices: tuple[Any, ...] = ()
    takes_value: bool = True
    goes_first: bool = False  # a flag that must come before a subcommand
    owner: str = ""  # the class whose setting it is
    places: tuple[Place, ...] = ()

    @property
    def name(self) -> str:
        return name_of(self.spelling)

    @property
    def is_count(self) -> bool:
        return type(self.value) is int and self.value > 0

    def words(self, value: Any) -> tuple[str, ...]:
        """The arguments that set a flag."""
        if self.spelling.endswith("="):
            return (f"{self.spelling}{value}",)
        return (self.spelling, str(value)) if self.takes_value else (self.spelling,)

    def takes(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        return type(value) is type(self.value) and not isinstance(value, str)


def name_of(spelling: str) -> str:
    """`batch_size` for `--data.batch-size`, `batchSize` or `BATCH_SIZE`."""
    last = spelling.strip("-+={}").rpartition(".")[2]
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", last).lower()


def named(switches: Iterable[Switch], pattern: str) -> list[Switch]:
    """The switches whose names match, the most public first."""
    matching = [switch for switch in switches if re.fullmatch(pattern, switch.name)]
    return sorted(matching, key=lambda switch: KINDS.index(switch.kind))


def switches_in(arguments: Sequence[str]) -> Iterator[Switch]:
    """The counts on a command line, whichever library parses it."""
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if joined := re.fullmatch(r"([-+\w.]+=)([0-9]{1,9})", word):
            yield Switch(FLAG, joined[1], int(joined[2]))
        elif re.fullmatch(r"-[-\w.]+", word) and re.fullmatch("[0-9]{1,9}", following):
            yield Switch(FLAG, word, int(following))


def with_flag(arguments: Sequence[str], switch: Switch, value: Any) -> list[str]:
    """Set a flag or fill a placeholder in these arguments. A flag is set where it was last given, if it was."""
    arguments = list(arguments)
    if switch.kind == PLACEHOLDER:
        return [argument.replace(switch.spelling, str(value)) for argument in arguments]
    spellings = {spelling.rstrip("=") for spelling in (switch.spelling, *switch.aliases)}
    for index in reversed(range(len(arguments))):
        spelling, is_joined, _ = arguments[index].partition("=")
        if spelling in spellings and switch.takes_value:
            if is_joined:
                arguments[index] = f"{spelling}={value}"
            else:
                arguments[index : index + 2] = [spelling, str(value)]
            return arguments
    words = list(switch.words(value))
    return words + arguments if switch.goes_first else arguments + words


def literals_in(statement: ast.AST) -> Iterator[tuple[str, ast.Constant]]:
    """Each constant that is given a name: by assignment, as a keyword or a default, or in a dictionary."""
    for node in ast.walk(statement):
        for name, value in _named_values(node):
            if isinstance(value, ast.Constant):
                yield name, value


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.expr | None]]:
    match node:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            yield from zip(map(_target_name, targets), values, strict=False)
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value):
            yield _target_name(target), value
        case ast.keyword(arg=str(name), value=value):
            yield name, value
        case ast.Dict(keys=keys, values=values):
            yield from zip(map(_target_name, keys), values, strict=True)
        case ast.arguments(args=parameters, defaults=defaults):
            yield from zip((parameter.arg for parameter in reversed(parameters)), reversed(defaults), strict=False)


def _target_name(target: ast.expr | None) -> str:
    match target:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript(slice=key):
            return _target_name(key) if isinstance(key, ast.Constant) else ""
    return ""

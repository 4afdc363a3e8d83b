"""One thing that can be set in a job from outside, and the names that its batch and its size go by."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from oomdoc.editing.sites import Site
from oomdoc.system.frames import Place

PLACEHOLDER = "placeholder"  # {batch} or {size} in the typed command
ARGUMENT = "argument"  # a number in the typed command, which reaches the job through a shell script or a front end
FLAG = "flag"  # of the job's own process, given or left at its default
VARIABLE = "variable"  # of the environment
CONFIG = "config"  # a key in a YAML, JSON, TOML or INI file
SHELL = "shell"  # a number in a shell script
LITERAL = "literal"  # a constant in Python
SETTING = "setting"  # a framework's, where it arrives

_BATCH = r"(micro_?|mini_?|device_|local_)?(batch_?size|batch_sz|batch|bs|bsz|mbs)"
BATCH_NAMES = rf"(per_(device|gpu)_)?(train(ing)?_)?{_BATCH}(_train|_per_gpu|_per_device)?"
_VALIDATION = r"(val|valid|validation|eval|test)"
VALIDATION_BATCH_NAMES = (
    rf"(per_(device|gpu)_)?{_VALIDATION}_?(total_|global_)?{_BATCH}(_per_gpu)?|{_BATCH}_{_VALIDATION}"
)
IMAGE_SIDE_NAMES = r"(train_)?((im|img|image|crop|input|load|gt)_?(size|sz|side|res)|resolution)"
LENGTH_NAMES = r"(max_)?(seq|sequence|context|ctx|source)_?len(gth)?|max_len(gth)?|block_size|bptt"
SIZE_NAMES = f"{IMAGE_SIDE_NAMES}|{LENGTH_NAMES}"

# The only words that are read as values in a file: those that a fix knows how to replace.
WORDS = ("no", "fp32", "float32", "32-true", "ddp", "NO_SHARD", "SHARD_GRAD_OP")

_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_LEAST_DECIMALS = 2  # to which a fraction is searched


class Span(NamedTuple):
    """Where a value is written. Lines count from 1, and characters from 0."""

    file: str  # absolute, or a notebook's cell
    line: int
    start: int
    text: str


@dataclass(frozen=True)
class Switch:
    """One thing that can be set from outside a job, such as a flag, a key in a file or a framework's setting."""

    kind: str
    spelling: str  # `{batch}`; `--bs` or `data.batch=`; or the name of a key, variable or keyword
    value: Any  # as the job was given
    places: tuple[Place, ...] = ()  # that the user would edit
    spans: tuple[Span, ...] = ()  # that a trial edits
    restarts_command: bool = False  # a process before the job's reads it, so a trial has to run the whole command
    first_statement: int | None = None  # of the script's that may depend on it. None: those that read its arguments
    is_bare: bool = False  # a constant with no name, which is called the batch only in case it proves to be
    followers: tuple["Switch", ...] = ()  # that have to stay in proportion to it, as a total does
    # Of a flag:
    aliases: tuple[str, ...] = ()  # every spelling
    choices: tuple[Any, ...] = ()
    takes_value: bool = True
    goes_first: bool = False  # it must come before a subcommand
    is_typed: bool = True  # it can be added to the end of the typed command
    word_index: int = 0  # of an argument, in the typed command
    # Of a framework's setting:
    owner: str = ""  # its class
    site: Site | None = None  # the user's call that led to making that

    @property
    def name(self) -> str:
        return "" if self.is_bare else name_of(self.spelling)

    @property
    def is_count(self) -> bool:
        return type(self.value) is int and self.value > 0

    @property
    def is_amount(self) -> bool:
        """Whether it is a count or a fraction, and so can be searched."""
        return type(self.value) in (int, float) and self.steps > 0

    @property
    def step(self) -> Decimal:
        """A search goes in whole steps: of 1 for a count, and of 0.01 or finer for a fraction."""
        if type(self.value) is not float:
            return Decimal(1)
        return Decimal(10) ** min(-_LEAST_DECIMALS, int(Decimal(repr(self.value)).as_tuple().exponent))

    @property
    def steps(self) -> int:
        return int(Decimal(repr(self.value)) / self.step)

    def value_at(self, steps: int) -> int | float:
        return float(steps * self.step) if type(self.value) is float else steps

    def words(self, value: Any) -> tuple[str, ...]:
        """The arguments that set a flag."""
        if self.spelling.endswith("="):
            return (f"{self.spelling}{value}",)
        return (self.spelling, str(value)) if self.takes_value else (self.spelling,)

    def takes(self, value: Any) -> bool:
        if self.choices:
            return value in self.choices
        if self.value is None:  # which leaves it open whether the switch takes a number
            return self.takes_value and type(value) is int
        return type(value) is type(self.value) and not isinstance(value, str)


def name_of(spelling: str) -> str:
    """`batch_size` for `--data.batch-size`, `batchSize` or `BATCH_SIZE`, but `val_batch_size` for `val.batch_size`."""
    *sections, last = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", spelling.strip("-+={}")).lower().split(".")
    is_validations = any(re.fullmatch(rf"{_VALIDATION}(_\w+)?", section) for section in sections)
    return f"val_{last}" if is_validations else last


def named(switches: Iterable[Switch], pattern: str) -> list[Switch]:
    return [switch for switch in switches if re.fullmatch(pattern, switch.name)]


def number_in(text: str) -> int | float | None:
    if not re.fullmatch(_NUMBER, text):
        return None
    return float(text) if "." in text else int(text)


def numbers_in(words: Sequence[str]) -> Iterator[tuple[int, str, int | float]]:
    """Each number on a command line: its word's index, the `--flag` or `key=` that it belongs to or "", and itself."""
    for index, word in enumerate(words):
        key, equals, text = word.rpartition("=")
        number = number_in(text)
        if number is None or (equals and not re.fullmatch(r"[-+\w.]+", key)):
            continue
        before = words[index - 1] if index else ""
        yield index, key + equals or (before if re.fullmatch(r"--?[A-Za-z][-\w.]*", before) else ""), number


def switches_in(arguments: Sequence[str]) -> list[Switch]:
    """The flags on a command line that are given numbers, whichever library parses it."""
    return [Switch(FLAG, spelling, number) for _, spelling, number in numbers_in(arguments) if spelling]


def with_flag(arguments: Sequence[str], switch: Switch, value: Any) -> list[str]:
    """Set a flag in these arguments: where it was last given, if it was. The value None drops it."""
    arguments = list(arguments)
    spellings = {spelling.rstrip("=") for spelling in (switch.spelling, *switch.aliases)}
    for index in reversed(range(len(arguments))):
        spelling, is_joined, _ = arguments[index].partition("=")
        if spelling in spellings and value is None:
            has_word = switch.takes_value or "".join(arguments[index + 1 : index + 2]).lower() == "true"
            del arguments[index : index + (2 if has_word and not is_joined else 1)]
        elif spelling in spellings and switch.takes_value:
            if is_joined:
                arguments[index] = f"{spelling}={value}"
            else:
                arguments[index : index + 2] = [spelling, str(value)]
            return arguments
    words = [] if value is None else list(switch.words(value))
    return words + arguments if switch.goes_first else arguments + words

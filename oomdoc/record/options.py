"""Every option, declared once: a field here is a flag of its commands, a keyword of the API and a key of the record."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from oomdoc.system.units import parse_bytes, parse_size

ENGINES = ("cuda", "virtual", "portable")
PRECISIONS = ("fp32", "amp-fp16", "amp-bf16", "fp16", "bf16")
UNQUANTIZED = "none"
QUANTIZATIONS = ("nf4", "int8", UNQUANTIZED)

# The most that each flag takes. They are judgements: room for real jobs, while a slip of the keys is refused.
MAX_BATCH = 2**24
MAX_MICRO_BATCHES = 1024
MAX_RANKS = 4096
MAX_LORA_RANK = 4096
MAX_NEW_TOKENS = 2**22
MAX_GPUS = 16
MAX_SECONDS = 1_000_000  # over eleven days

# The options that `measuring_flags` leaves out.
_NOT_MEASURING = (
    "target",
    "engine",
    "search",
    "frontier",
    "fixes",
    "timeout_seconds",
    "budget_seconds",
    "allow_network",
    "allow_uploads",
)
_SCRIPTS = ("run", "fit")
_SEARCHES = ("probe", "fit")
_EVERYWHERE = ("probe", *_SCRIPTS)


@dataclass(frozen=True)
class Declaration:
    """How an option appears as a flag and as a keyword.

    A switch's flag flips its default. A flag whose default is a tuple may be repeated.
    """

    flag: str
    help: str
    metavar: str | None = None
    commands: tuple[str, ...] = ("probe",)
    keyword: str | None = None  # in the API, if not the field's name
    parse: Callable[[Any, str], Any] | None = None  # takes the value as given, and what to call it in an error
    most: int | None = None  # for a count, which starts at 1
    choices: tuple[str, ...] = ()


def _option(default: Any, *args: Any, **kwargs: Any) -> Any:
    return dataclasses.field(default=default, metadata={"declaration": Declaration(*args, **kwargs)})


def _size(value: Any, _: str) -> tuple[int, ...]:
    return parse_size(str(value) if isinstance(value, int | float | str) else "x".join(map(str, value)))


def _amount(value: Any, name: str) -> int:
    return parse_bytes(value, name) if isinstance(value, str) else int(value)


@dataclass(frozen=True)
class Options:
    """What a command was asked, flag for flag: enough to ask again."""

    target: str = ""
    size: tuple[int, ...] | None = _option(
        None, "--size", "The input's sides, or a sequence's length.", "256|512x734", _SEARCHES, parse=_size
    )
    batch: int | None = _option(
        None,
        "--batch",
        "The batch. Default: a script's own; for a model 32, 8 sequences or 2 volumes.",
        "N",
        _SEARCHES,
        most=MAX_BATCH,
    )
    arguments: tuple[str, ...] = _option((), "--arg", "An argument of the model's constructor.", "NAME=VALUE")
    inputs: tuple[str, ...] = _option((), "--input", "One input, like 3xHxW or ids=L:int64.", "SHAPE[:DTYPE]")
    precision: str | None = _option(
        None, "--precision", "fp32, amp-fp16, amp-bf16, fp16 or bf16.", "NAME", choices=PRECISIONS
    )
    optimizer: str | None = _option(
        None, "--optimizer", "adamw, sgd, adafactor, adamw-8bit, paged-adamw-8bit, ...", "NAME"
    )
    inference: bool = _option(False, "--inference", "Forward only, without gradients.")
    generate: int | None = _option(
        None, "--generate", "Write N tokens after a prompt of --size.", "N", most=MAX_NEW_TOKENS
    )
    static_cache: bool = _option(False, "--static-cache", "Generate with a cache of fixed length.")
    image_size: tuple[int, ...] | None = _option(
        None, "--image-size", "Of a vision-language model's image, in pixels.", "896|768x1024", parse=_size
    )
    lora: int | None = _option(None, "--lora", "Train only LoRA adapters of this rank.", "RANK", most=MAX_LORA_RANK)
    lora_targets: tuple[str, ...] = _option(
        (), "--lora-targets", "A layer to adapt, like q_proj. Default: all linear ones.", "NAME"
    )
    quantize: str | None = _option(
        None, "--quantize", "Weights in 4 bits (nf4) or 8 (int8), or none.", "NAME", choices=QUANTIZATIONS
    )
    chunked_loss: bool = _option(False, "--chunked-loss", "Compute a language model's loss in chunks.")
    checkpoint: tuple[str, ...] = _option(
        (), "--checkpoint", "Checkpoint these blocks: a class or a module's name.", "auto|NAME"
    )
    accumulate: int = _option(1, "--accumulate", "Split the batch into N micro-batches.", "N", most=MAX_MICRO_BATCHES)
    foreach: bool = _option(True, "--no-foreach", "Step the optimizer one tensor at a time.")
    expandable_segments: bool = _option(False, "--expandable-segments", "Let the allocator grow its segments.")
    compile: bool = _option(False, "--compile", "Measure under torch.compile.")
    ddp: int | None = _option(None, "--ddp", "One rank of N under DDP; --batch is that rank's.", "N", most=MAX_RANKS)
    fsdp: int | None = _option(None, "--fsdp", "One rank of N under FSDP; --batch is that rank's.", "N", most=MAX_RANKS)
    gpu: str | None = _option(
        None,
        "--gpu",
        "A card to simulate (see `oomdoc gpus`), or a real one. probe compares a list, like T4,4090, or `all`.",
        "NAME|cuda:N",
        _EVERYWHERE,
    )
    gpus: int | None = _option(
        None, "--gpus", "Give the script N simulated cards of the kind that --gpu names.", "N", _SCRIPTS, most=MAX_GPUS
    )
    ranks: int | None = _option(
        None, "--ranks", "Simulate one rank of N on that kind of card, with no launcher.", "N", _SCRIPTS, most=MAX_RANKS
    )
    memory_bytes: int | None = _option(
        None, "--memory", "A simulated card's total, or a cap on a real one.", "6GiB", _EVERYWHERE, "memory", _amount
    )
    free_bytes: int | None = _option(
        None, "--free", "What a desktop or other jobs leave of the card.", "3GiB", _EVERYWHERE, "free", _amount
    )
    engine: str | None = _option(
        None, "--engine", "cuda, virtual or portable. Default: the best here.", "NAME", _EVERYWHERE, choices=ENGINES
    )
    allow_network: bool = _option(
        False, "--allow-network", "Let a trial or a simulated run reach servers and daemons.", commands=_EVERYWHERE
    )
    allow_uploads: bool = _option(
        False, "--allow-uploads", "Let it upload from Python too. Implies --allow-network.", commands=_EVERYWHERE
    )
    vary: str | None = _option(
        None, "--vary", "Search this flag, key or constant, such as a width, in the batch's place.", "NAME", ("fit",)
    )
    search: bool = _option(True, "--no-search", "Do not look for the largest batch and size.", commands=_SEARCHES)
    frontier: bool = _option(False, "--frontier", "Find the largest batch at several sizes.")
    fixes: bool = _option(True, "--no-fixes", "Do not try the fixes.", commands=_SEARCHES)
    timeout_seconds: float = _option(
        300.0, "--timeout", "The longest that one trial may take.", "SECONDS", _SEARCHES, keyword="timeout"
    )
    budget_seconds: float = _option(
        120.0,
        "--budget",
        "Stop then, and report what is known. The verdict is always waited for.",
        "SECONDS",
        _SEARCHES,
        keyword="budget",
    )
    script_arguments: tuple[str, ...] = ()  # the words of a command after its first, which is the target
    module: bool = False  # the target is run as by `python -m`

    def __post_init__(self) -> None:
        if self.generate:  # which is a kind of inference
            object.__setattr__(self, "inference", True)

    def is_given(self, name: str) -> bool:
        return getattr(self, name) != getattr(Options, name)


DECLARATIONS: dict[str, Declaration] = {
    field.name: field.metadata["declaration"] for field in dataclasses.fields(Options) if field.metadata
}


def options_of(command: str) -> dict[str, Declaration]:
    return {name: declaration for name, declaration in DECLARATIONS.items() if command in declaration.commands}


def parsed(name: str, value: Any, called: str) -> Any:
    """A field's value, from what the user gave for the flag or keyword `called`."""
    if isinstance(getattr(Options, name), tuple):
        return (value,) if isinstance(value, str) else tuple(value or ())
    parse = DECLARATIONS[name].parse
    return parse(value, called) if parse and value is not None else value


def measuring_flags(options: Options) -> tuple[str, ...]:
    """The options that were given and that bear on the figures, each as `NAME=JSON`."""
    names = (field.name for field in dataclasses.fields(Options) if field.name not in _NOT_MEASURING)
    given = {name: getattr(options, name) for name in names if options.is_given(name)}
    return tuple(f"{name}={json.dumps(value)}" for name, value in given.items())


def as_flags(changes: Mapping[str, Any]) -> tuple[str, ...]:
    """The command line that sets these fields."""
    words: list[str] = []
    for name, value in changes.items():
        if name not in DECLARATIONS:  # a script's switch
            continue
        flag = DECLARATIONS[name].flag
        items = value if isinstance(value, tuple) else (value,)
        for item in items:
            words += [flag] if isinstance(item, bool) else [flag, str(item)]
    return tuple(words)

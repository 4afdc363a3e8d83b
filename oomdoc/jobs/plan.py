"""What a job's first trial works out, and every later one is handed. Needs no torch."""

import dataclasses
import re
from dataclasses import dataclass

from oomdoc.jobs.command.plan import ScriptPlan
from oomdoc.record.schema import Guess, LeftOut
from oomdoc.system.errors import UsageError

Size = tuple[int, ...]

# The optimizer's state is made in the first step and used in the second. The third shows that nothing has changed.
STEADY_STEPS = 3
AFFORDABLE_STEPS = 64  # a judgement: so many cost a second or two, and are run where they might show more

BATCH = "B"  # with a number before it, a multiple of the batch
EDGES, GRAPHS = "8B", "G"  # where the batch counts a graph's nodes
NODES_PER_GRAPH = 32  # a judgement: a made-up batch of nodes is split into graphs of this size
STRUCTURES = ("edges", "sources", "targets", "membership", "sparse")  # the fills that make a graph
WHOLE = 0  # for `Plan.passed`: the batch is one argument
SIDES = {"L": 0, "S": 0, "D": -3, "H": -2, "W": -1}  # which side of the size a letter stands for
INPUT_DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "int32", "uint8", "bool")
_ALIASES = {"float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "bf16": "bfloat16",
            "double": "float64", "long": "int64", "int": "int64"}  # fmt: skip


@dataclass(frozen=True)
class InputSpec:
    """One made-up input of a model, with a shape that follows the batch and the size."""

    dimensions: tuple[int | str, ...]  # numbers, BATCH or a multiple of it, GRAPHS, and letters from SIDES
    dtype: str = "float32"
    fill: str = "random"  # random, zeros, ones, lengths, boxes, none, constant for a plain number, or of STRUCTURES
    limit: int | None = None  # random integers stay below it
    name: str | None = None

    def shape(self, batch: int, size: Size | None) -> tuple[int, ...]:
        return tuple(_extent(dimension, batch, size or ()) for dimension in self.dimensions)

    @property
    def rank(self) -> int:
        """How many sides a size must have for it."""
        letters = [dimension for dimension in self.dimensions if isinstance(dimension, str) and dimension in SIDES]
        return max((max(1, -SIDES[letter]) for letter in letters), default=0)

    @property
    def width(self) -> int | None:
        """Its features or channels."""
        numbers = [dimension for dimension in self.dimensions if isinstance(dimension, int)]
        return max(numbers) if numbers and self.fill not in STRUCTURES else None

    def with_width(self, width: int) -> "InputSpec":
        at = self.dimensions.index(self.width)
        return dataclasses.replace(self, dimensions=(*self.dimensions[:at], width, *self.dimensions[at + 1 :]))

    def is_like(self, other: "InputSpec") -> bool:
        return (self.dimensions, self.dtype, self.fill) == (other.dimensions, other.dtype, other.fill)

    def __str__(self) -> str:
        body = f"{'×'.join(map(str, self.dimensions))} {self.dtype}" if self.dimensions else ""
        body = f"{body}, sparse" if self.fill == "sparse" else body
        body = {"boxes": "a few boxes an image", "none": "None", "constant": "1"}.get(self.fill, body)
        return f"{self.name} {body}" if self.name else body


def _extent(dimension: int | str, batch: int, size: Size) -> int:
    if isinstance(dimension, int):
        return dimension
    if dimension in SIDES:
        return size[SIDES[dimension]]
    if dimension == GRAPHS:
        return graph_count(batch)
    return batch * int(dimension.removesuffix(BATCH) or 1)


def graph_count(nodes: int) -> int:
    return -(-nodes // NODES_PER_GRAPH)


@dataclass(frozen=True)
class FixedDraw:
    """A line that draws a random number, and how that must fall for the model to take its largest path."""

    file: str
    line: int
    share: float  # of its range
    other_path_shares: tuple[float, ...] = ()  # shares that lead through other layers


@dataclass(frozen=True)
class Plan:
    inputs: tuple[InputSpec, ...] = ()  # empty where a hook builds the batch
    packing: str = "arguments"  # or, where a function takes the whole batch: tuple, dict, bare, graph
    size: Size | None = None
    passed: int | None = None  # how many of the batch's items `forward` gets, if not all that it has room for
    hook_size: Size | None = None  # what to give a hook that makes no use of its size
    keeps_batch: bool = False  # the output's first dimension is the batch
    batch: int = 1
    sample: str = "sample"
    model: str = ""
    parameters: int = 0
    precision: str = "fp32"
    blocks: tuple[str, ...] = ()  # what `--checkpoint auto` picks
    shards: tuple[str, ...] = ()  # the classes of the modules that FSDP gathers one at a time
    feed: str = ""  # where the target's feed builds the batch: the layout that it chose
    image_size: Size = ()  # of a vision-language model's image
    image_tokens: int = 0
    pretrained: tuple[str, str] | None = None  # its library, and the first arguments of its `from_pretrained` as code
    quantization: str | None = None
    new_heads: tuple[str, ...] = ()  # the parts of a transformers model that fine-tuning starts from nothing
    predicts_next_token: bool = False
    has_batch_norm: bool = False
    has_lazy_layers: bool = False
    has_unused_parameters: bool = False
    uses_autocast: bool = False
    uses_checkpointing: bool = False
    on_host: tuple[str, ...] = ()  # the names of weights that stay on the CPU
    fixed_draws: tuple[FixedDraw, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    guesses: tuple[Guess, ...] = ()
    notes: tuple[str, ...] = ()
    least_steps: int = 0  # that a trial of a model takes
    script: ScriptPlan | None = None  # for `fit`


def parse_input(text: str) -> InputSpec:
    """Read `[NAME=]SHAPE[:DTYPE]`, such as `3xHxW` or `tokens=L:int64`. The batch is first unless B says where."""
    match = re.fullmatch(r"(?:(\w+)=)?([^:=]+)(?::(\w+))?", text.strip())
    sides = re.split(r"\s*[x×,]\s*", match[2].strip("()[] ").lower()) if match else []
    if not match or not all(re.fullmatch(r"[1-9][0-9]{0,9}|[bndhwls]|[1-9][0-9]{0,3}b", side) for side in sides):
        raise UsageError(
            f"--input {text} is not a shape. Write it like 3xHxW or tokens=L:int64, where B is the batch and "
            "D, H, W and L follow --size."
        )
    given_dtype = (match[3] or "float32").lower()
    dtype = _ALIASES.get(given_dtype, given_dtype)
    if dtype not in INPUT_DTYPES:
        raise UsageError(f"--input {text} has an unknown dtype. Choose from {', '.join(INPUT_DTYPES)}.")
    dimensions = tuple(int(side) if side.isdigit() else side.upper().replace("N", BATCH) for side in sides)
    if not any(str(dimension).endswith(BATCH) for dimension in dimensions):
        dimensions = (BATCH, *dimensions)
    return InputSpec(dimensions, dtype, "ones" if dtype == "bool" else "random", name=match[1])


def micro_batch_of(batch: int, parts: int) -> int:
    """The samples in each micro-batch when a batch is split into that many parts, rounded up."""
    return -(-batch // parts)

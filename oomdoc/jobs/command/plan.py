"""The plain data of `fit`: what is learnt of a script once, and what one trial of it is asked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomdoc.editing.rewrites import Rewrite
from oomdoc.editing.sites import Stack
from oomdoc.jobs.settings.switches import Switch
from oomdoc.record.options import Options
from oomdoc.system.units import Shape
from oomdoc.watcher.case import LargeSample


@dataclass(frozen=True)
class ScriptOptions(Options):
    """The options of one trial of a script. `batch` and `size` are set through the plan's knobs."""

    overridden: tuple[tuple[Switch, Any], ...] = ()  # further switches, with their values
    rewrites: tuple[Rewrite, ...] = ()  # of the user's Python
    has_adapters: bool = False  # the script adds its own, as --lora would
    notes_training: bool = False  # the outcome is to say how the job trains, which slows the trial
    is_glance: bool = False  # the trial is only to show the job's inputs: it takes one step, and compiles nothing


ScanKey = tuple[str, int, int]  # a data set's class, its length, and how many such came before it


class Ranking(NamedTuple):
    """The sizes of one part of the samples, such as their pictures."""

    shapes: Mapping[int, Shape]  # by index, largest first
    seeds: Mapping[int, int]  # under which each had that shape
    extremes: tuple[int, ...]  # the index of the longest along each axis that varies


@dataclass(frozen=True)
class Scan:
    """The sizes of a data set's samples."""

    total: int
    scanned: int
    rankings: tuple[Ranking, ...] = ()  # for each part that varies
    outlier: LargeSample | None = None
    is_slow: bool = False
    varies_slightly: bool = False  # only in parts such as the boxes beside a picture
    may_have_larger: bool = False  # among those that were not scanned


@dataclass(frozen=True)
class SharedStart:
    """What is the same in every trial, and so is done once before they fork."""

    statements: int = 0
    libraries: tuple[str, ...] = ()  # imported after those
    statements_before_libraries: int = 0  # the last of these sets a variable, which a library may read


class LoaderLine(NamedTuple):
    """A line of the user's that was running when a loader was made."""

    file: str
    line: int
    code: str
    batch: int | None


@dataclass(frozen=True)
class Readings:
    """All that a job's settings can have come from, as its first trial saw it."""

    program_name: str = ""
    arguments: tuple[str, ...] = ()  # of the job's own process
    script: Mapping[str, str] = field(default_factory=dict)  # its source, by file or cell
    statement_counts: Mapping[str, int] = field(default_factory=dict)  # in each of those
    files: Mapping[str, int] = field(default_factory=dict)  # in the order read, with the statement that read each
    imported: frozenset[str] = frozenset()  # those of the files that are modules
    variables: Mapping[str, int | float] = field(default_factory=dict)  # the numbers in its environment
    loader_lines: tuple[LoaderLine, ...] = ()
    is_indirect: bool = False  # another process of the command starts the job's
    earlier_files: tuple[str, ...] = ()  # that those processes were given
    passes_arguments: bool = True  # what is typed after the command reaches the job


# Among a model's `abilities`:
PRETRAINED = "pretrained"  # it is one of transformers', and came from `from_pretrained`
REPLICATED = "replicated"  # by DataParallel, whose copies share all that is set on a module


class Made(NamedTuple):
    """An object that a fix may want to change, and the user's calls that made it."""

    kind: str  # its class
    stack: Stack
    abilities: frozenset[str] = frozenset()  # those of its methods, keywords and parts that a fix could use


@dataclass(frozen=True)
class Sites:
    """Where the user's code did the things that a fix may rewrite, as the first trials saw them."""

    model: Made | None = None  # the main one
    optimizers: tuple[Made, ...] = ()
    trainers: tuple[Made, ...] = ()  # of transformers and TRL
    pipelines: tuple[Made, ...] = ()  # of diffusers
    autoencoders: tuple[Made, ...] = ()  # of diffusers
    forwards: tuple[Stack, ...] = ()  # calls of models, without those of a training job's validation
    backwards: tuple[Stack, ...] = ()
    steps: tuple[Stack, ...] = ()  # of optimizers
    attention_calls: tuple[Stack, ...] = ()  # of nn.MultiheadAttention, which leave it to return its weights
    pipeline_moves: tuple[Stack, ...] = ()  # calls of a pipeline's `to`

    def with_later(self, later: "Sites") -> "Sites":
        """Add what a trial that went further saw. It may not have seen the shared start, and so have no stack."""
        merged: dict[str, Any] = {"model": self.model}
        for name in vars(self).keys() - merged.keys():
            known = (one for one in getattr(later, name) if getattr(one, "stack", one))
            merged[name] = tuple(dict.fromkeys([*getattr(self, name), *known]))
        return Sites(**merged)


@dataclass(frozen=True)
class ScriptPlan:
    readings: Readings = Readings()
    switches: tuple[Switch, ...] = ()  # those that would overrule the others come first
    program_name: str = ""  # these two as in the readings
    passes_arguments: bool = True
    sites: Sites = Sites()
    allocator_settings: str = ""  # that its process finds in the environment
    batch_knob: Switch | None = None
    turns_batch: bool = True  # false where --vary has put another setting in the batch's place
    size_knob: Switch | None = None
    scans: Mapping[ScanKey, Scan] = field(default_factory=dict)
    shared_start: SharedStart = SharedStart()
    input_shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors in the trained model's largest call
    input_bytes: int = 0
    loader_batch: int | None = None  # of the training loader
    largest_batch: int | None = None  # that the data can fill
    has_adapters: bool = False
    has_later_steps: bool = False  # the command goes on to other work that could use the GPU
    trains: bool = True
    compiles: bool = False
    validates: bool = False
    # The excused error that the job raised when it was followed. Empty if it raised none, and None until then.
    last_error: str | None = None
    limits: Mapping[str, int] | None = None  # a baseline's: see `Patience`
    most_seconds: float = math.inf  # after which a trial ends wherever it is, once it has shown enough
    ranks: int = 1  # that the trial stood for
    shares_start: bool = True  # false for the worker of those trials that change it

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the main input: a picture or its latents where there is one, and otherwise the largest."""
        return max(self.input_shapes, key=lambda shape: (len(shape) > 3, math.prod(shape)), default=())

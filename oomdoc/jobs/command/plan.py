"""The plain data of `fit`: what is learnt of a script once, and what one trial of it is asked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oomdoc.jobs.settings.switches import Switch
from oomdoc.record.options import Options
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape
from oomdoc.watcher.case import LargeSample


@dataclass(frozen=True)
class ScriptOptions(Options):
    """The options of one trial of a script. `batch` and `size` are set through the plan's knobs."""

    overridden: tuple[tuple[Switch, Any], ...] = ()  # further switches, with their values
    no_grad_at: tuple[Place, ...] = ()
    has_adapters: bool = False  # the script adds its own, as --lora would
    effective_batch: int | None = None  # that the script's own accumulation has to keep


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
    place: Place | None = None  # of its loader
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


@dataclass(frozen=True)
class ScriptPlan:
    readings: Readings = Readings()
    switches: tuple[Switch, ...] = ()  # those that would overrule the others come first
    batch_knob: Switch | None = None
    turns_batch: bool = True  # false where --vary has put another setting in the batch's place
    size_knob: Switch | None = None
    scans: Mapping[ScanKey, Scan] = field(default_factory=dict)
    shared_start: SharedStart = SharedStart()
    input_shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors in the trained model's largest call
    input_bytes: int = 0
    samples_per_step: int = 0
    loader_batch: int | None = None  # of the training loader
    largest_batch: int | None = None  # that the data can fill
    model_place: Place | None = None  # where the trained model is called
    optimizer_place: Place | None = None
    loading_place: Place | None = None  # of its `from_pretrained`
    has_adapters: bool = False
    has_later_steps: bool = False  # the command goes on to other work that could use the GPU
    trains: bool = True
    validates: bool = False
    # Where the job raised an excused error when it was followed. Empty if it raised none, and None until then.
    last_error: Place | None = None
    limits: Mapping[str, int] | None = None  # a baseline's: see `Patience`
    ranks: int = 1  # that the trial stood for

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the main input: a picture or its latents where there is one, and otherwise the largest."""
        return max(self.input_shapes, key=lambda shape: (len(shape) > 3, math.prod(shape)), default=())

"""The plain data of `fit`: what is learnt of a script once, and what one trial of it is asked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from oomdoc.jobs.command.switches import Switch
from oomdoc.record.options import Options
from oomdoc.system.frames import Place
from oomdoc.watcher.case import LargeSample


@dataclass(frozen=True)
class ScriptOptions(Options):
    """The options of one trial of a script. `batch` and `size` are set through the plan's knobs."""

    overridden: tuple[tuple[Switch, Any], ...] = ()  # further switches, with their values
    no_grad_at: tuple[Place, ...] = ()
    has_adapters: bool = False  # the script adds its own, as --lora would
    effective_batch: int | None = None  # that the script's own accumulation has to keep


@dataclass(frozen=True)
class Scan:
    """The sizes of a data set's samples."""

    total: int
    scanned: int
    place: Place | None = None  # of its loader
    rankings: tuple[tuple[int, ...], ...] = ()  # for each part of a sample that varies: indices, largest first
    outlier: LargeSample | None = None
    is_slow: bool = False


@dataclass(frozen=True)
class SharedStart:
    """What is the same in every trial, and so is done once before they fork."""

    statements: int = 0
    libraries: tuple[str, ...] = ()  # imported after those


@dataclass(frozen=True)
class ScriptPlan:
    switches: tuple[Switch, ...] = ()
    batch_knob: Switch | None = None
    size_knob: Switch | None = None
    scans: Mapping[tuple[str, int], Scan] = field(default_factory=dict)  # by a data set's class and length
    shared_start: SharedStart = SharedStart()
    input_shape: tuple[int, ...] = ()  # the largest that the trained model was given
    input_bytes: int = 0
    samples_per_step: int = 0
    loader_batch: int | None = None  # of the training loader
    largest_batch: int | None = None  # that the data can fill
    model_place: Place | None = None  # where the trained model is called
    optimizer_place: Place | None = None
    loading_place: Place | None = None  # of its `from_pretrained`
    has_adapters: bool = False

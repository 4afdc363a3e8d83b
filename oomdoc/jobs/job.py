"""What a job is to the trial that runs it. A script and a model are the two kinds. Needs no torch.

A job passes through three stages, each in another process:

- a `Job` is plain data in oomdoc's own process, and is sent to a worker;
- a `LoadedJob` is what the worker gets ready once, for all trials;
- a `JobRun` is one trial of it, in a fork of that worker.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NoReturn, Protocol

from oomdoc.engines.engine import Engine
from oomdoc.jobs.command.plan import Scan, ScanKey, Sites
from oomdoc.jobs.command.training import Training
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.record.schema import Coverage

if TYPE_CHECKING:
    import torch

    from oomdoc.engines.meter import Meter
    from oomdoc.jobs.figures import TrialFigures
    from oomdoc.jobs.launching.job_process import JobProcess
    from oomdoc.jobs.model.placing import PlacedModel
    from oomdoc.watcher.steps.tracker import StepTracker
    from oomdoc.watcher.watcher import Watcher


class FixEffect(Protocol):
    """What a fix does to a trial of a model. `Fix`, in fixes/fix.py, says when each method is called."""

    library: str | None

    def is_on(self, options: Options) -> bool: ...
    def on_device(self, meter: "Meter") -> None: ...
    def before_placing(self, setup: "PlacedModel") -> None: ...
    def after_placing(self, setup: "PlacedModel") -> None: ...
    def on_optimizer(self, optimizer: "torch.optim.Optimizer") -> None: ...


class Ending(Protocol):
    """The ways in which a job can end its trial, without returning from `run`."""

    def stop(self) -> NoReturn:
        """It has shown enough."""

    def finish(self, error: BaseException | None) -> NoReturn:
        """It has come to its own end, or failed."""

    def hand_over(self, process: "JobProcess") -> NoReturn:
        """It has turned out to be that process."""

    def ask_to_start_afresh(self) -> NoReturn:
        """It changes code that the worker has run already."""

    def ask_to_be_watched(self) -> NoReturn:
        """Its memory grows, which only a watched trial can explain."""


@dataclass(frozen=True)
class TrialContext:
    """What a trial gives its job to run with."""

    options: Options
    plan: Plan | None  # None in the first trial, which works it out
    card: Card | None  # a simulated one
    fixes: Sequence[FixEffect]  # those that the options turn on
    tracker: "StepTracker"  # for the job to start, once it has opened the card
    figures: "TrialFigures"
    route: Route  # through a script
    is_watched: bool
    trial: Ending
    open_card: Callable[[], "Watcher | None"]  # sets `tracker.meter`. Only a watched trial has a watcher


@dataclass(frozen=True)
class RunSummary:
    """What only the job knows of how its trial went."""

    plan: Plan | None = None  # from the first trial
    coverage: Coverage | None = None
    input_bytes: int = 0  # of one batch
    input_shapes: tuple[tuple[int, ...], ...] = ()  # of a script's model
    loader_batch: int | None = None
    why_invalid: str | None = None  # why a run that ended well says nothing about the job that was planned
    notes: tuple[str, ...] = ()
    grows: bool = False  # a model keeps more at every step
    scans: Mapping[ScanKey, Scan] = field(default_factory=dict)  # that its plan lacked
    last_error: str = ""  # that was excused
    sites: Sites = field(default_factory=Sites)  # of a script, if it was followed for the first time
    training: Training | None = None  # if the options ask for it


class JobRun(Protocol):
    """One trial of a job. The trial calls `run`, then `is_excused` if there was an error, and then `summary`."""

    @property
    def name(self) -> str:
        """What the report calls the job."""

    @property
    def has_shown_enough(self) -> bool:
        """Whether the trial has an answer, though the job is stuck somewhere."""

    def run(self) -> None:
        """Run the job. Returns only if it comes to its own end; otherwise it ends the trial from within."""

    def is_excused(self, error: BaseException) -> bool:
        """Whether the error may have come only from the trial's shortening the job."""

    def summary(self, has_finished: bool, error: BaseException | None) -> RunSummary: ...


class LoadedJob(Protocol):
    """A job in its worker. The worker calls `preload`, and `prepare_for` with each new plan. A trial calls `start`."""

    @property
    def is_loaded(self) -> bool: ...

    def preload(self) -> None:
        """Get ready whatever every trial can share. It may be abandoned, if it starts CUDA."""

    def forget(self) -> None:
        """Let go of all that was loaded."""

    def prepare_for(self, plan: Plan | None) -> None:
        """Get ready, before the fork, what the first trial has shown that all can share."""

    def start(self, context: TrialContext) -> JobRun: ...

    def run_unwatched(self) -> None:
        """Run a script as it is, so that a survey can see which card it picks."""


class Job(Protocol):
    noun: ClassVar[str]  # for messages
    is_script: ClassVar[bool]  # so it picks its own card, and a search spares its trials, which can be slow

    def open(self, engine: Engine, options: Options, fixes: Sequence[FixEffect]) -> LoadedJob:
        """Make the job's `LoadedJob`, in the worker. `fixes` are all that there are."""

    def edited_files(self, options: Options, plan: Plan | None) -> dict[str, bytes]:
        """The files that a trial with these options is to find changed, for the guard to lay over the real ones."""

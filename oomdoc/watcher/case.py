"""All that is known of a job that was watched. It is plain data, from which the findings and the record are drawn."""

from dataclasses import dataclass, replace

from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Device, Failure, Holder, OtherModel, Peak
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape
from oomdoc.trace.fragments import Fragments
from oomdoc.trace.lives import Trace
from oomdoc.watcher.evidence import Breakdown
from oomdoc.watcher.observations import Observations


@dataclass(frozen=True)
class LargeSample:
    """The sample of a data set that is the furthest above the usual size."""

    index: int
    total: int  # the samples in the data set
    shape: Shape
    usual_shape: Shape
    ratio: float
    place: Place | None  # of its loader


@dataclass(frozen=True)
class OtherRanks:
    """The ranks that were not run, and what rank 0 did that would put their memory on its card."""

    count: int
    on_server: int  # those of them that see its card
    early_context: Place | None  # the line that used CUDA before a card was chosen
    load_place: Place  # of the `torch.load` that put the most on the card that it was saved from
    loaded_bytes: int


@dataclass(frozen=True)
class CureTrial:
    """A trial of the job with one cure applied."""

    kinds: tuple[str, ...]  # of the findings that it may be the cure for
    fits: bool
    saved_bytes: int | None = None


@dataclass(frozen=True)
class TrialEvidence:
    """What `probe` and `fit` know beyond one watched run."""

    is_model: bool = False  # so its fixes are flags of `probe`
    takes_chunked_loss: bool = False  # `probe` would not refuse that flag
    chose_samples: bool = False  # the trial put the largest samples into its batches
    large_sample: LargeSample | None = None
    cures: tuple[CureTrial, ...] = ()
    largest_batch: int | None = None  # that fitted; 0 if none did, and None if that was not searched


@dataclass(frozen=True)
class Case:
    seen: Observations
    parts: Breakdown  # at the failure, or else at the peak
    engine: str
    device: Device
    target: str
    ended: str  # as in `Run`
    torch_version: str = ""
    failure: Failure | None = None  # running out, or passing a kernel's index limit
    was_caught: bool = False  # the script went on from that failure, and its trial did not
    holders: tuple[Holder, ...] = ()
    steps_parts: Breakdown | None = None  # where the peak came in set-up: at the highest point of the steps
    parameters: int = 0
    other_models: tuple[OtherModel, ...] = ()
    fragments: Fragments | None = None  # if the request that failed would have fitted in the unused memory
    is_narrow: bool = False  # a card that is a little different might have given the other verdict
    other_ranks: OtherRanks | None = None
    real_card: RealCard | None = None
    fit_command: str | None = None  # `oomdoc fit` with this script, for advice to name. None in a trial
    notes: tuple[str, ...] = ()
    trials: TrialEvidence | None = None  # None under `run`
    trace: Trace | None = None  # if it has a suspect, or ran out
    whole: "Case | None" = None  # of a job that ran out: the same job, run on past its failure
    ran_out_in_step: int | None = None  # of such a whole run: where its own card ran out

    def with_whole(self, whole: "Case") -> "Case":
        whole = replace(whole, device=self.device, trials=self.trials, fit_command=self.fit_command)
        return replace(self, whole=replace(whole, ran_out_in_step=self.seen.steps + 1))

    @property
    def fullest(self) -> "Case":
        """The run that shows the most of the job."""
        return self.whole or self

    @property
    def peak(self) -> Peak:
        return self.parts.peak

    @property
    def needed_bytes(self) -> int:
        return self.parts.needed_bytes

    @property
    def usable_bytes(self) -> int:
        return self.device.usable_bytes or 0

    @property
    def ran_out(self) -> bool:
        return self.ended == "out_of_memory"

    @property
    def finished(self) -> bool:
        return self.ended == "finished"

    @property
    def is_short(self) -> bool:
        """Whether memory ran out, even if the job then went on."""
        was_caught = any(error.count for error in self.seen.caught.values())
        return self.ran_out or was_caught or self.ran_out_in_step is not None

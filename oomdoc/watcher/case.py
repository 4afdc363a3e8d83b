"""All that is known of a job that was watched. It is plain data, from which the findings and the record are drawn."""

from dataclasses import dataclass

from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Device, Failure, Holder, OtherModel, Peak
from oomdoc.system.frames import Place
from oomdoc.system.units import Shape
from oomdoc.trace.fragments import Fragments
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
class TrialEvidence:
    """What `probe` and `fit` know beyond one watched run. None stands for what was not tried."""

    is_model: bool = False  # so its fixes are flags of `probe`
    is_inference: bool = False
    ran_out_earlier: bool = False  # on its own card; this run went on, on an unlimited one
    chose_samples: bool = False  # the trial put the largest samples into its batches
    large_sample: LargeSample | None = None
    fits_when_expandable: bool | None = None
    fits_alone: bool | None = None  # with no other process on the card
    smallest_batch: int | None = None  # if not even that fits
    smallest_parts: Breakdown | None = None  # at that batch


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
    could_expand: bool = False  # expandable segments would have met that request
    is_narrow: bool = False  # a card that is a little different might have given the other verdict
    real_card: RealCard | None = None
    fit_command: str | None = None  # `oomdoc fit` with this script, for advice to name. None in a trial
    notes: tuple[str, ...] = ()
    trials: TrialEvidence | None = None  # None under `run`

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
        return self.ran_out or was_caught or bool(self.trials and self.trials.ran_out_earlier)

"""What a watcher has seen: plain data, from which the findings are drawn."""

import copy
import math
from collections import deque
from dataclasses import dataclass, field, replace

from oomdoc.record.schema import LineUse
from oomdoc.system.frames import Place
from oomdoc.system.units import MIB, Shape, format_shape
from oomdoc.trace.lives import OriginShares
from oomdoc.watcher.evidence import Request
from oomdoc.watcher.steps.growth import BoundedSeries

MIN_NEEDLESS_BYTES = 16 * MIB  # a smaller needless graph is worth neither following nor reporting
MIN_COLLECTION_TENSORS = 3  # for a holder to count as a collection. Fewer may be a step's own results
MAX_SITES = 64  # loops, or places that call a model. It bounds the cost where every step has a new stack
# These are judgements that bound what a long job keeps.
_MAX_RECENT_INPUTS = 512
_MAX_RECORD_INPUTS = 4
_MAX_CHART_POINTS = 256


@dataclass(frozen=True)
class StepInput:
    step: int
    shape: Shape
    elements: int
    place: Place


@dataclass
class Loop:
    """The steps that end at one place in the code.

    `StepTracker` makes one when the first of them ends, and adds a reading at each. `StepInputs` adds their inputs.
    """

    is_training: bool
    steps: int = 0
    projected_steps: int = 0  # that a trial left out besides, and for which stand-ins hold what they would have kept
    resting: BoundedSeries = field(default_factory=BoundedSeries)
    recent_inputs: deque[StepInput] = field(default_factory=lambda: deque(maxlen=_MAX_RECENT_INPUTS))
    # The last inputs that set a new peak, each with that peak and the bytes at rest.
    record_inputs: deque[tuple[StepInput, int, int]] = field(default_factory=lambda: deque(maxlen=_MAX_RECORD_INPUTS))
    first_input: StepInput | None = None
    largest_input: StepInput | None = None

    @property
    def all_steps(self) -> int:
        return self.steps + self.projected_steps

    def forget_peak_before(self, next_elements: int) -> None:
        """Drop the last step's peak if the next input is larger.

        An evaluation step is seen to end with the next input on the card, so a larger one spoils its figures.
        """
        last = self.record_inputs[-1][0] if self.record_inputs else None
        if last and last is self.recent_inputs[-1] and last.elements < next_elements:
            self.record_inputs.pop()


@dataclass
class ForwardSite:
    """The calls of a model with gradients on, from one place in the code."""

    place: Place
    in_eval_mode: bool
    first_step: int
    stack: tuple[tuple[int, str, int], ...] = ()  # the origin, file and line of each frame, innermost first
    has_tracked_input: bool = False  # its input requires gradients, if only because another model made it
    seeks_input_gradient: bool = False  # as an attack or a saliency map does
    lines: tuple[Place, ...] = ()  # the same frames, as an `Origin` has them
    model_id: int = 0
    model_name: str | None = None  # its variable, if memory ran out
    calls: int = 0
    waiting_calls: int = 0  # since the last backward
    most_waiting_calls: int = 0
    has_returned: bool = False
    used_by_backward: bool = False
    saved_bytes: int = 0


@dataclass
class ModelCalls:
    """When one model was called, by the allocator's clock."""

    weight_address: int  # of its largest
    first_clock: int
    last_clock: int
    last_step: int = -1  # of training
    steps: int = 0  # that called it, and were run
    is_usual: bool = False  # as in `ModelUse`


@dataclass(frozen=True)
class Holding:
    """Tensors that one variable or attribute keeps."""

    holder: str | None
    bytes: int
    blocks: int
    place: Place  # the line that allocated most of them
    old_bytes: int = 0  # the part that is from before the last step
    oldest_step: int = 0
    through_graph: bool = False  # most of the bytes are kept by the tensors' graphs
    has_graph: bool = False
    through_exception: bool = False
    is_bounded: bool = False  # each tensor lies in a deque that has a `maxlen`
    in_library: bool = False
    is_weights: bool = False  # mostly those of models that are no longer in use, or their state
    visible_bytes: int = 0  # of the tensors themselves, which as views may keep far more
    stored_by: LineUse | None = None
    function: str | None = None  # the library's that made them
    code: str | None = None  # of the line at `place`
    is_read: bool = False  # the code does more with it than add to it
    origins: OriginShares = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Cycle:
    description: str | None
    bytes: int
    blocks: int
    place: Place
    is_through_ctx: bool = False
    holds_model: bool = False
    origins: OriginShares = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Variable:
    name: str
    shape: Shape
    is_computed: bool = False

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Difference:
    """A tensor that is larger than it was in most of the earlier steps."""

    variable: Variable
    usual_shape: Shape
    stands_out: bool

    @property
    def ratio(self) -> float:
        return self.variable.elements / max(1, math.prod(self.usual_shape))

    def __str__(self) -> str:
        now, usual = format_shape(self.variable.shape), format_shape(self.usual_shape)
        return f"`{self.variable.name}` was {now}, where {usual} is usual"


@dataclass
class CaughtError:
    """The out-of-memory errors of one line. All but the counts describe the first."""

    first_step: int
    bytes: int
    function: str | None
    differences: list[Difference]
    count: int = 0
    last_step: int = 0


@dataclass(frozen=True)
class NeedlessGraph:
    activation_bytes: int
    gradient_bytes: int
    place: Place
    holders: tuple[str, ...] = ()  # of the weights that no optimizer has

    @property
    def bytes(self) -> int:
        return self.activation_bytes + self.gradient_bytes


@dataclass(frozen=True)
class SpareModel:
    holder: str | None  # None for a copy that was being made
    bytes: int
    place: Place
    original: str | None = None  # None for an earlier model
    is_loaded: bool = False  # by torch.load
    origins: OriginShares = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class StaleResult:
    holders: tuple[str, ...]
    bytes: int
    place: Place  # where the first is assigned
    origins: OriginShares = field(default_factory=dict, compare=False)


@dataclass
class Observations:
    """All that has been seen of a job so far.

    `StepTracker` makes one and counts the steps in it. A `Watcher` and its parts, if there is one, fill in the rest as
    the job runs. `conclude` puts it in the `Case`.
    """

    steps: int = 0
    training_steps: int = 0
    saw_validation: bool = False
    is_validating: bool = False
    last_resting_bytes: int = 0  # without stand-ins
    # Blocks that stand for what a list would have gained in the steps that a trial left out (jobs/shortening/lists.py).
    stand_ins: dict[int, int] = field(default_factory=dict)  # from the address of each to that of its original
    stand_in_bytes: int = 0
    # The memory at rest, and when backward starts.
    over_steps: BoundedSeries = field(default_factory=lambda: BoundedSeries(_MAX_CHART_POINTS))
    loops: dict[object, Loop] = field(default_factory=dict)
    forward_sites: dict[object, ForwardSite] = field(default_factory=dict)
    open_input: tuple[Loop | None, StepInput] | None = None  # of the step that has not ended
    holdings: list[list[Holding]] = field(default_factory=list)  # one list for each look at who holds what
    idle: list[Holding] = field(default_factory=list)
    cycle: Cycle | None = None
    collections: int = 0  # runs of the garbage collector that freed GPU memory
    most_collected_bytes: int = 0
    broadcast: Request | None = None
    earlier_peak_bytes: int = 0  # of the steps that have ended
    usual_variables: dict[tuple[str, str], deque[Variable]] = field(default_factory=dict)
    caught: dict[Place, CaughtError] = field(default_factory=dict)
    backward_options: dict[str, Place] = field(default_factory=dict)  # where create_graph and retain_graph were set
    needless_graph: NeedlessGraph | None = None
    # Known only after a failure:
    differences: list[Difference] = field(default_factory=list)
    spare_models: list[SpareModel] = field(default_factory=list)
    stale_result: StaleResult | None = None
    collectable_bytes: int | None = None
    garbage_place: Place = field(default_factory=Place)
    garbage_origins: OriginShares = field(default_factory=dict)
    never_trains: bool = False
    settings: dict[int, list[str]] = field(default_factory=dict)  # the user's names for whole numbers, by value

    def forget_failure(self) -> None:
        self.differences = []
        self.spare_models = []
        self.never_trains = False
        self.stale_result = None
        self.collectable_bytes = None

    def bookmark(self) -> "Observations":
        """Copy the counts as they stand, for a later call of `since`."""
        return replace(
            self,
            loops={key: copy.copy(loop) for key, loop in self.loops.items()},
            forward_sites={key: copy.copy(site) for key, site in self.forward_sites.items()},
            caught={place: copy.copy(error) for place, error in self.caught.items()},
        )

    def since(self, earlier: "Observations") -> "Observations":
        """What a watcher that had started at the bookmark would have seen, as nearly as can be told."""
        loops = {key: _loop_since(loop, earlier.loops.get(key)) for key, loop in self.loops.items()}
        loops = {key: loop for key, loop in loops.items() if loop.steps}
        training_steps = self.training_steps - earlier.training_steps
        evaluation_steps = sum(loop.steps for loop in loops.values() if not loop.is_training)
        counts = {place: error.count for place, error in earlier.caught.items()}
        caught = {
            place: replace(error, count=error.count - counts.get(place, 0)) for place, error in self.caught.items()
        }
        sites = {key: site for key, site in self.forward_sites.items() if site != earlier.forward_sites.get(key)}
        return replace(
            self,
            steps=training_steps or evaluation_steps,
            training_steps=training_steps,
            saw_validation=bool(training_steps and evaluation_steps),
            is_validating=self.is_validating and training_steps > 0,
            over_steps=self.over_steps.after(sum(loop.steps for loop in earlier.loops.values())),
            loops=loops,
            forward_sites=sites,
            caught=caught,
            cycle=None if self.cycle is earlier.cycle else self.cycle,
            broadcast=None if self.broadcast is earlier.broadcast else self.broadcast,
            needless_graph=None if self.needless_graph is earlier.needless_graph else self.needless_graph,
        )


def _loop_since(loop: Loop, earlier: Loop | None) -> Loop:
    if not earlier:
        return loop
    return replace(loop, steps=loop.steps - earlier.steps, resting=loop.resting.after(earlier.steps))

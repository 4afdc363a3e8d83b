"""The record: all that a command found out. Reports are drawn from it alone; docs/reference/record.md describes it.

Its JSON form is a promise. Add fields with defaults; rename and remove nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from oomdoc.record.options import Options
from oomdoc.system.version import __version__

FORMAT = 1
REAL_ENGINE = "cuda"
TRIAL, REPLAY = "trial", "replay"  # a finding's proofs
BUDGET, INTERRUPT = "budget", "interrupt"  # what can stop a command before it has tried all

CATEGORIES = (
    "parameters", "buffers", "gradients", "optimizer", "activations", "kv_cache", "inputs",
    "temporaries", "kept", "workspace", "other", "cache", "context",
)  # fmt: skip


@dataclass(frozen=True)
class Process:
    pid: int | None = None
    bytes: int | None = None
    name: str | None = None


@dataclass(frozen=True)
class Device:
    name: str | None = None
    total_bytes: int | None = None
    usable_bytes: int | None = None  # what the allocator can get: total - context - others
    other_processes_bytes: int = 0
    context_bytes: int | None = None
    compute_capability: str | None = None
    index: int | None = None
    assumed: bool = False  # no card was named or found, so this is the default one
    other_processes: tuple[Process, ...] = ()


@dataclass(frozen=True)
class Guess:
    what: str
    value: str
    override: str  # the flag or hook that replaces the guess


@dataclass(frozen=True)
class OtherModel:
    name: str
    parameters: int


@dataclass(frozen=True)
class LeftOut:
    """Something that the real job does and `probe` did not run."""

    kind: str  # loss, model, copy, forward, loop, line, chance or part
    what: str
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Knob:
    name: str  # as the script spells it
    kind: str  # placeholder, argument, flag, variable, config, shell, literal or setting
    file: str | None = None
    line: int | None = None
    other_lines: tuple[int, ...] = ()
    step: float = 1.0  # of a fraction, which the record's batches count in such steps
    is_other: bool = False  # it is what --vary named in the batch's place, such as a width


@dataclass(frozen=True)
class Unseen:
    """A part of a job that could use the GPU, and was not run."""

    what: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.what} ({self.file}:{self.line})" if self.file else self.what


@dataclass(frozen=True)
class Moment:
    """A time in a job. Its counts include what a trial left out."""

    epoch: int = 0  # that has begun
    steps: int = 0  # of training, that have ended
    in_validation: bool = False
    file: str | None = None  # the user's outermost line that training did not run under, if there is one
    line: int | None = None


@dataclass(frozen=True)
class Coverage:
    """What was run of a script, and what was not."""

    tried: tuple[str, ...] = ()
    missed: tuple[str, ...] = ()  # in words: all that is `unseen`, and what is too unlikely to matter to be so
    in_validation: bool = False  # that is where memory ran out
    steps: int = 0  # of training, that were run
    saw_validation: bool = False
    reached_end: bool = False  # it got to the script's last line, though steps that only repeat were left out
    unseen: tuple[Unseen, ...] = ()
    epochs: int = 0
    total_steps: int = 0  # of training, with those that were left out
    peak_at: Moment | None = None
    failed_at: Moment | None = None
    route: str = "whole"  # how far it was to go: see `Route`
    limits: dict[str, int] = field(default_factory=dict)  # how far each task got that the clock ended


@dataclass(frozen=True)
class Workload:
    target: str
    batch: int | None = None
    size: tuple[int, ...] | None = None
    parameters: int | None = None
    model: str | None = None
    precision: str | None = None
    optimizer: str | None = None
    sample: str = "sample"  # what one item of a batch is: image, volume, sequence, sample
    input_bytes: int | None = None  # one batch
    guesses: tuple[Guess, ...] = ()
    left_out: tuple[LeftOut, ...] = ()  # if there is any, the figures are a lower bound
    quantization: str | None = None  # nf4, fp4 or int8
    follows_config: bool = False  # a pretrained model's own dtype and quantisation hold, unless a flag says otherwise
    models: tuple[OtherModel, ...] = ()  # those of a script besides the one that `parameters` counts
    batch_knob: Knob | None = None  # how `fit` set the batch
    size_knob: Knob | None = None
    folder: str | None = None  # in which `fit` ran the script


@dataclass(frozen=True)
class Peak:
    allocated_bytes: int
    reserved_bytes: int
    device_bytes: int  # reserved + context
    device_bytes_at_most: int | None = None
    device_bytes_at_least: int | None = None  # with no cache and no optional workspace
    tensor_bytes: int | None = None  # the allocated peak without library workspaces: what `check` gates on
    phase: str | None = None
    step: int | None = None
    bytes_per_sample: int | None = None
    fixed_bytes: int | None = None
    host_bytes: int = 0  # weights and state that were offloaded or paged to the host: no part of the figures above
    at_failure: bool = False  # the state when memory ran out, so the job needs more than this
    engine: str | None = None  # where these figures come from, if not from the record's engine
    needs_bytes: int | None = None  # the smallest capacity on which the job runs, context included


@dataclass(frozen=True)
class Category:
    name: str
    bytes: int


@dataclass(frozen=True)
class ModuleUse:
    """A module's own memory at the peak, without its children's."""

    name: str
    bytes: int
    type: str | None = None
    shape: tuple[int, ...] | None = None  # of its largest tensor
    dtype: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class LineUse:
    file: str
    line: int
    bytes: int
    code: str | None = None
    function: str | None = None


@dataclass(frozen=True)
class TensorUse:
    bytes: int
    category: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None  # such as "float32". A block that no operation returned has neither this nor a shape
    operation: str | None = None
    module: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Holder:
    """What keeps some of the memory alive."""

    variable: str | None  # None where no variable does
    bytes: int
    kind: str = "tensors"  # tensors, graph, weights, trained weights, optimizer or garbage
    tensors: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()  # those with the most bytes
    file: str | None = None  # where most of it was allocated
    line: int | None = None
    stored_by: LineUse | None = None  # the line that adds to the variable
    step: int | None = None  # when it was seen, if before the peak


@dataclass(frozen=True)
class TrialPoint:
    batch: int
    size: tuple[int, ...] | None
    outcome: str  # fits, memory, model or index
    device_bytes: int | None = None
    error: str | None = None  # the job's own message, after its file and line, where it refused


@dataclass(frozen=True)
class CardCeiling:
    name: str
    total_bytes: int
    batch: int | None  # None: not searched
    # The rest is for a card that --gpu named.
    fits: bool | None = None
    device_bytes: int | None = None
    fix: TriedFix | None = None  # the mildest that makes it fit
    close_call: bool = False  # it fits, but too narrowly to promise


@dataclass(frozen=True)
class FrontierPoint:
    size: tuple[int, ...]
    batch: int  # the largest; 0: nothing fits
    limit: str | None = None  # as `Ceilings.batch_limit`


@dataclass(frozen=True)
class Ceilings:
    batch: int | None = None  # 0: nothing fits
    size: tuple[int, ...] | None = None
    trials: int = 0
    safe_batch: int | None = None
    batch_limit: str | None = None  # what set the ceiling: memory, model, index, data, or search for oomdoc's own limit
    size_limit: str | None = None
    size_multiple: int | None = None
    engine: str | None = None  # where the search ran, if not on the record's engine
    other_cards: tuple[CardCeiling, ...] = ()
    tried: tuple[TrialPoint, ...] = ()
    confirmed: bool | None = None  # whether a real card took the batch that a virtual one found
    frontier: tuple[FrontierPoint, ...] = ()  # smallest size first
    is_unfinished: bool = False  # no safe batch was found in time that holds to the job's end


@dataclass(frozen=True)
class Finding:
    """A cause, with the user's own line. A short report omits `evidence`, and the `cure` of a caution."""

    kind: str
    message: str
    file: str | None = None
    line: int | None = None
    holder: str | None = None
    evidence: str | None = None
    cure: str | None = None
    bytes: int | None = None
    step: int | None = None
    caution: bool = False  # worth knowing, though nothing failed because of it
    proof: str | None = None  # how the cause was tested: by a "trial" of its cure, or a "replay" without its memory
    saved_bytes: int | None = None  # of the job's peak, in that test
    is_enough: bool | None = None  # for a job that ran out: whether it fitted in that test
    is_suspicion: bool = False  # it may be why the job ran out, and that could not be tested


@dataclass(frozen=True)
class TriedFix:
    name: str
    flags: tuple[str, ...]
    device_bytes: int
    batch_ceiling: int | None = None
    title: str = ""
    allocated_bytes: int | None = None
    fits: bool = False
    price: str = ""
    code: str = ""  # for a model, the lines to paste; for a script, those that its patch changes
    recommended: bool = False
    engine: str | None = None  # where it was tried
    confirmed: bool | None = None  # whether it then fitted on the real card; None if it was not run there
    arguments: tuple[str, ...] = ()  # the script's own that apply it, to append to its command
    own_settings: bool = False  # it only changes settings that the script or its framework has
    close_call: bool = False  # it fits, but too narrowly to promise
    command: tuple[str, ...] = ()  # a script's whole command, as its trial ran it
    patch: str = ""  # for `git apply` in the working folder
    same_results: bool = False  # up to rounding
    reached_end: bool = False  # a script was followed to its end with it, and nothing was left unseen
    needs_more: bool = False  # it does not fit, and `device_bytes` is only the least that it could need


@dataclass(frozen=True)
class SkippedFix:
    """A fix that might have helped a script, and of which nothing is claimed."""

    title: str
    why: str  # no safe rewrite was found, or the job refused the patch


@dataclass(frozen=True)
class Failure:
    requested_bytes: int | None = None
    total_bytes: int | None = None
    free_bytes: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    message: str | None = None
    file: str | None = None
    line: int | None = None
    step: int | None = None
    operation: str | None = None
    shape: tuple[int, ...] | None = None  # of the tensor that it asked for
    dtype: str | None = None
    function: str | None = None  # the library's, under the user's line
    expression: str | None = None  # the part of that line that was running
    operands: tuple[str, ...] = ()  # such as `boxes (16384×4)`
    differences: tuple[str, ...] = ()  # tensors that were larger than in the earlier steps


@dataclass(frozen=True)
class Series:
    name: str
    bytes: tuple[int, ...]


@dataclass(frozen=True)
class PhaseStart:
    name: str
    position: int


@dataclass(frozen=True)
class Timeline:
    """Memory over time, thinned to a few hundred points. The series stack up to the allocated figure."""

    unit: str  # what a position counts: event or step
    positions: tuple[int, ...]
    series: tuple[Series, ...]
    reserved_bytes: tuple[int, ...] = ()
    phases: tuple[PhaseStart, ...] = ()
    peak_position: int | None = None


@dataclass(frozen=True)
class Run:
    """How a watched script went."""

    steps: int
    ended: str  # finished, out_of_memory, error, interrupted, step_limit
    exit_code: int = 0
    saw_validation: bool = False
    ended_in_validation: bool = False
    rank: int | None = None
    output_folder: str | None = None  # where a simulated run's files went
    diverted_files: tuple[str, ...] = ()
    timeline: Timeline | None = None  # over steps
    diverted_bytes: int = 0


@dataclass(frozen=True)
class Record:
    format: int = FORMAT
    command: str = "probe"  # probe, fit, run or explain
    engine: str | None = None  # cuda, virtual or portable; None for a message or a snapshot
    versions: dict[str, str] = field(default_factory=lambda: {"oomdoc": __version__})
    options: Options | None = None
    device: Device | None = None
    workload: Workload | None = None
    fits: bool | None = None
    peak: Peak | None = None
    categories: tuple[Category, ...] = ()
    steps_peak: Peak | None = None  # where `peak` came before the first step: the highest point of the steps
    steps_categories: tuple[Category, ...] = ()
    modules: tuple[ModuleUse, ...] = ()
    lines: tuple[LineUse, ...] = ()
    tensors: tuple[TensorUse, ...] = ()
    ceilings: Ceilings | None = None
    findings: tuple[Finding, ...] = ()
    fixes: tuple[TriedFix, ...] = ()
    smallest_card: str | None = None  # where no fix is enough: the smallest card on which the job ran
    failure: Failure | None = None
    run: Run | None = None
    notes: tuple[str, ...] = ()
    timeline: Timeline | None = None
    others: tuple[Record, ...] = ()  # further devices or ranks
    source: str | None = None  # what `explain` read, in a few words
    rank: int | None = None  # whose message `explain` read
    holders: tuple[Holder, ...] = ()
    coverage: Coverage | None = None
    close_call: bool = False  # simulated, and too near the card's limit to promise `fits` either way
    growing_lines: tuple[LineUse, ...] | None = None  # with the bytes that each adds in a step; None: not looked for
    measured_with: tuple[str, ...] | None = None  # the flags behind the figures, which show if `options` were edited
    skipped_fixes: tuple[SkippedFix, ...] = ()
    untried: tuple[str, ...] = ()  # the questions and fixes that there was no time for, in words
    stopped_by: str | None = None  # why there was not: "budget" or "interrupt"

    @property
    def is_on_real_card(self) -> bool:
        """Whether the verdict comes from one. Some figures may still be simulated: they name their own engine."""
        return self.engine == REAL_ENGINE

    def __rich__(self) -> object:
        from oomdoc.reports import terminal

        return terminal.render(self)

    def __repr__(self) -> str:
        from oomdoc.reports import terminal

        return terminal.as_text(self)

    def _repr_html_(self) -> str:
        from oomdoc.reports import terminal

        return terminal.as_html(self)


def faults_first(findings: list[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: finding.caution))

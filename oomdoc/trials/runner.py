"""The one interface to trials, which search and fixes use for models and scripts alike."""

import dataclasses
import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from oomdoc.jobs.command.plan import SharedStart
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import Card, unlimited
from oomdoc.record.nccl import nccl_bytes, with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import AFRESH, DISTURBED, FITS, GROWS, INDEX, MEMORY, MODEL, OUR_FAULT, USAGE
from oomdoc.record.schema import Record, TrialPoint
from oomdoc.system import debug
from oomdoc.system.errors import InternalError, MeasureError, UsageError
from oomdoc.system.processes import core_count
from oomdoc.system.units import MIB, format_bytes, format_shape
from oomdoc.trials.budget import Budget
from oomdoc.trials.client import WorkerClient
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.protocol import TrialRequest

_MAX_PARALLEL_TRIALS = 6  # a judgement: more would finish a search sooner, but each holds a job in the host's RAM
# Trials on a real card stop once other processes have grown by more than both of these. They are judgements, which
# trade noticing a newcomer against stopping for noise.
_DISTURBING_SHARE = 0.02  # of the card
_CONTEXT_GROWTH_BYTES = 384 * MIB  # where NVML refuses, our own context's growth looks like another process


class Settled(enum.IntEnum):
    """How much of an answer no further trial is expected to change. Each has those before it."""

    MEASURED = 0  # so there is a record, though a model's headline waits for its need
    VERDICT = 1
    NEED = 2
    CEILINGS = 3


@dataclass(frozen=True)
class Listener:
    """Whoever waits for a command: what they hear meanwhile, and how they stop it."""

    on_progress: Callable[[str], None] = lambda _: None
    on_output: Callable[[str], None] = lambda _: None  # a line that the model printed
    on_answer: Callable[[Record, Settled], None] = lambda *_: None  # in the thread that called the command
    interrupted: threading.Event = field(default_factory=threading.Event)  # set it to have the record at once


def measured(outcome: Outcome) -> Outcome:
    """Return the outcome if it says anything about memory, and otherwise raise its message as an error."""
    if outcome.kind in (FITS, MEMORY, INDEX):
        return outcome
    raise (UsageError if outcome.kind == USAGE else MeasureError)(outcome.message)


class _ReadyWorker:
    """Has a worker load the job before its first trial, and run each new plan's shared start."""

    def __init__(self, get_client: Callable[[], WorkerClient]) -> None:
        self._get_client = get_client
        self._lock = threading.Lock()
        self._loading: Outcome | None = None
        self._shared_start: SharedStart | None = None

    def run(self, trial: TrialRequest, card: Card | None) -> Outcome:
        with self._lock:
            client = self._get_client()
            if not (trial.survey or self._loading):
                self._loading = client.run(TrialRequest(trial.options, card, loads=True))
            script = trial.plan and trial.plan.script
            if script and script.shared_start != self._shared_start and self._loading and self._loading.fits:
                self._shared_start = script.shared_start
                self._loading = client.run(TrialRequest(trial.options, card, plan=trial.plan, loads=True))
        return self._loading if self._loading and not self._loading.fits else client.run(trial)


@dataclass
class _Memo:
    """One trial's outcome. Whoever runs it holds the lock, so that others wait for it."""

    outcome: Outcome | None = None
    is_traced: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)


class Runner:
    """Runs trials of one job on one engine, and remembers their outcomes.

    `Devices` makes one for each engine in use. It sets `card`, gets a plan from one runner's `make_plan`, and sets
    `plan`. The search and the fixes then call `run`, from several threads if they like: a real card takes one trial at
    a time. `notes` and `points_for` are for the report. The runner does not close its client.
    """

    def __init__(self, client: WorkerClient, listener: Listener, budget: Budget, cap_bytes: int | None = None) -> None:
        self.client = client
        self.budget = budget
        self.engine = client.engine
        self.is_real = client.engine.is_real
        self.card: Card
        self.plan: Plan | None = None
        self.route = Route.FIRST_STEPS  # through a script, unless a trial names its own
        self.trials = 0
        self.others_at_start_bytes = 0
        self.disturbance: str | None = None
        self.tried: dict[Options, TrialPoint] = {}
        self._listener = listener
        self._cap_bytes = cap_bytes
        self._slots = threading.Semaphore(1 if self.is_real else min(core_count(), _MAX_PARALLEL_TRIALS))
        self._lock = threading.Lock()
        self._has_grown = False
        self._worker = _ReadyWorker(lambda: client)
        self._fresh_worker = _ReadyWorker(client.spare)  # for the trials that change the shared start
        self._same_jobs: dict[Options, Options] = {}
        self._memos: dict[tuple[Options, Card | None, Route], _Memo] = {}

    def make_plan(self, options: Options) -> Outcome:
        return self._ask(TrialRequest(options, None if self.is_real else unlimited(self.card), self._cap_bytes))

    def notes(self) -> list[str]:
        """What the report should say of how the trials went."""
        return [*filter(None, [self.disturbance]), *self.client.prevented().notes()]

    def points_for(self, options: Options) -> tuple[TrialPoint, ...]:
        """The trials on its own card that differ from these options only in batch and size, smallest first."""
        points = {
            point for tried, point in list(self.tried.items()) if _without_knobs(tried) == _without_knobs(options)
        }
        return tuple(sorted(points, key=lambda point: (point.size or (), point.batch)))

    def on_card_and_whole(self, options: Options, route: Route | None = None) -> tuple[Outcome, Outcome]:
        """The job on this runner's card, and a run of it to the end if there can be one."""
        on_card = self.run(options, route=route)
        if on_card.kind != MEMORY or self.is_real:
            return on_card, on_card
        return on_card, self.run(options, unlimited(self.card), route=route)

    def run(
        self,
        options: Options,
        card: Card | None = None,
        watched: bool = False,
        snapshot: bool = False,
        route: Route | None = None,
        traced: bool = False,
        plan: Plan | None = None,
    ) -> Outcome:
        """Run a trial on `card`, or else on this runner's own.

        An outcome is remembered, so no trial runs twice, and a watched one serves for a plain one. A `traced` one is
        watched, and its case has the trace on which suspects are tested. Once the budget has ended, all but those
        that are remembered raise `OutOfTime`.
        """
        simulated = None if self.is_real else with_nccl(card or self.card, options)
        cap_bytes = self._cap_bytes
        if self.is_real and nccl_bytes(options):
            cap_bytes = max(1, self.card.total_bytes - self.card.other_processes_bytes - nccl_bytes(options))
        route = route or self.route
        plan = plan or self.plan
        trial = TrialRequest(options, simulated, cap_bytes, plan, watched or traced, True, snapshot, route=route)
        trial = dataclasses.replace(trial, traced=traced)
        with self._lock:
            job = self._same_jobs.get(_timeless(options), _timeless(options))
            further = self._memos.get((job, simulated, Route.WHOLE))
            if route is Route.SOME_EPOCHS and further and further.outcome and not (trial.watched or snapshot):
                return further.outcome
            memo = self._memos.setdefault((job, simulated, route), _Memo())
        with memo.lock:
            known = None if _is_no_longer_excused(memo.outcome, plan) else memo.outcome
            lacks_trace = traced and not memo.is_traced
            if not known or (watched and not known.breakdown) or (snapshot and not known.snapshot) or lacks_trace:
                known = memo.outcome = self._run(trial, is_own_card=card is None)
                memo.is_traced = traced
            return known

    def forget_what_fitted(self) -> None:
        """Drop those points from the report, once a longer route has shown that the search's was too short."""
        with self._lock:
            self.tried = {options: point for options, point in self.tried.items() if point.outcome != FITS}

    def take_as_same(self, earlier: Options, options: Options) -> None:
        """Let the trials with `earlier` options serve for these, which only name the job's own batch and size."""
        with self._lock:
            self._same_jobs[_timeless(options)] = _timeless(earlier)
            for (job, card, _), memo in self._memos.items():
                if job == _timeless(earlier) and memo.outcome and card in (None, with_nccl(self.card, options)):
                    self._note_point(options, memo.outcome)

    def _run(self, trial: TrialRequest, is_own_card: bool) -> Outcome:
        options = trial.options
        with self._slots:
            if self.disturbance:  # leave the card to the newcomer
                return Outcome(DISTURBED, self.disturbance)
            batch = f": batch {options.batch}" if options.batch else ""
            size = f" at {format_shape(options.size)}" if options.size else ""
            self._listener.on_progress(f"Trial {self.trials + 1}{batch}{size}")
            outcome = self._checked_for_newcomers(self._ask_watching_growth(trial))
        if self.is_real and nccl_bytes(options):
            outcome = _counting_nccl(outcome, options)
        with self._lock:
            self.trials += 1
            if is_own_card:
                self._note_point(options, outcome)
        return outcome

    def _note_point(self, options: Options, outcome: Outcome) -> None:
        if options.batch:
            device_bytes = outcome.device_bytes if outcome.fits else None
            error = outcome.message.partition("\n")[0] if outcome.kind == MODEL else None
            point = TrialPoint(options.batch, options.size, outcome.kind, device_bytes, error)
            self.tried[options] = point  # a later trial has gone at least as far

    def _ask_watching_growth(self, trial: TrialRequest) -> Outcome:
        """Run a trial, watched if the job's memory has ever been seen to grow: only then can it follow a leak."""
        outcome = self._ask(dataclasses.replace(trial, watched=trial.watched or self._has_grown))
        if outcome.kind == GROWS:
            self._has_grown = True
            return self._ask(dataclasses.replace(trial, watched=True))
        self._has_grown = self._has_grown or outcome.grows
        return outcome

    def _ask(self, trial: TrialRequest) -> Outcome:
        self.budget.check()
        try:
            return self._ask_worker(trial)
        finally:
            self.budget.check()  # if that ended meanwhile, the worker was killed

    def _ask_worker(self, trial: TrialRequest) -> Outcome:
        card = None if trial.survey else self.card
        outcome = self._worker.run(trial, card)
        if outcome.kind == AFRESH:
            assert trial.plan and trial.plan.script
            script = dataclasses.replace(trial.plan.script, shares_start=False)
            trial = dataclasses.replace(trial, plan=dataclasses.replace(trial.plan, script=script))
            outcome = self._fresh_worker.run(trial, card)
        debug.log.debug("trial %s: %s in %.2f s %.200s", trial, outcome.kind, outcome.seconds, outcome.message)
        if outcome.kind == OUR_FAULT:
            raise InternalError(outcome.message)
        return outcome

    def _checked_for_newcomers(self, outcome: Outcome) -> Outcome:
        """Note whether another process has come onto the card. A failure is then no verdict on the job."""
        card = outcome.real_card and outcome.real_card.card
        grown_bytes = card.other_processes_bytes - self.others_at_start_bytes if card else 0
        if not card or grown_bytes <= max(_DISTURBING_SHARE * card.total_bytes, _CONTEXT_GROWTH_BYTES):
            return outcome
        self.disturbance = (
            f"Another process took {format_bytes(grown_bytes)} of the card meanwhile, so no more was run on it. "
            "Probe again, or simulate the card with --gpu NAME."
        )
        return outcome if outcome.fits else Outcome(DISTURBED, self.disturbance)


def _counting_nccl(outcome: Outcome, options: Options) -> Outcome:
    """Add the allowance to a trial on a real card, which measured its own context."""
    outcome = dataclasses.replace(outcome, context_bytes=outcome.context_bytes + nccl_bytes(options))
    parts = outcome.breakdown
    if not parts:
        return outcome
    return outcome.with_breakdown(parts.with_overheads(parts.peak.reserved_bytes, outcome.context_bytes))


def _is_no_longer_excused(outcome: Outcome | None, plan: Plan | None) -> bool:
    """Whether a trial ran before the job was followed, and ended in an error that the job itself does not raise."""
    expected_error = plan.script.last_error if plan and plan.script else None
    return bool(outcome and outcome.last_error and expected_error not in (None, outcome.last_error))


def _timeless(options: Options) -> Options:
    return dataclasses.replace(options, timeout_seconds=0)


def _without_knobs(options: Options) -> Options:
    return dataclasses.replace(options, batch=None, size=None, timeout_seconds=0)

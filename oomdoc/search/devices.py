"""The devices of one command, and the part that each plays."""

import contextlib
import dataclasses
import os
import shlex
from dataclasses import dataclass

from oomdoc.engines.choose import VIRTUAL, choose, twin_of
from oomdoc.engines.cuda.troubles import TUNING
from oomdoc.engines.engine import Engine
from oomdoc.engines.virtual.build import torch_folder
from oomdoc.findings.machine import notes_on
from oomdoc.fixes.registry import check_engine, every_fix
from oomdoc.jobs.job import Job
from oomdoc.jobs.kinds import Script
from oomdoc.jobs.launching.job_process import JobProcess
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import Card, RealCard, capped, unlimited
from oomdoc.record.nccl import with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import CRASH, MEMORY, TIMEOUT, UNUSABLE, USAGE
from oomdoc.record.schema import Device
from oomdoc.system.errors import InternalError, MeasureError, OomdocError, UsageError
from oomdoc.system.units import format_bytes
from oomdoc.trace.lives import Trace
from oomdoc.trials.budget import Budget
from oomdoc.trials.client import WorkerClient
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.real import RealRunner
from oomdoc.trials.runner import Listener, Runner, measured

_COSTLY_TRIAL_SECONDS = 8  # a judgement: a search with fixes takes about thirty trials


@dataclass(frozen=True)
class Measurement:
    on_card: Outcome
    need: Outcome  # the run that shows what the job needs: the same one, or one on an unlimited card
    engine: Engine  # of `need`
    is_unlimited: bool = False  # `need` has the cache that only an unlimited card keeps
    later_tensor_bytes: int = 0  # where `need` ends at the failure: the peak of a plain trial that went further

    @property
    def trace(self) -> Trace | None:
        """That of the whole job, if it ran out."""
        return self.need.case.trace if self.is_unlimited and self.need.fits and self.need.case else None


class _JobIsElsewhere(Exception):
    def __init__(self, process: JobProcess) -> None:
        self.process = process


def started(options: Options, listener: Listener, job: Job, budget: Budget | None = None) -> tuple["Devices", Plan]:
    """Start the devices and run the first trial. If the job is a process that the command starts, start again there."""
    with contextlib.ExitStack() as unless_started:
        devices = unless_started.enter_context(Devices(options, listener, job, budget))
        try:
            plan = devices.start()
        except _JobIsElsewhere as found:
            process = found.process
        else:
            unless_started.pop_all()
            return devices, plan
    if os.path.realpath(process.torch_folder) != os.path.realpath(torch_folder()):
        raise UsageError(
            f"The job runs in {process.executable}, which has another torch than oomdoc's own Python. "
            f"Install oomdoc there, and run that one: {shlex.quote(process.executable)} -m oomdoc fit ..."
        )
    assert isinstance(job, Script)
    return started(options, listener, dataclasses.replace(job, process=process), devices.budget)


class Devices(contextlib.ExitStack):
    """Starts the workers of one command, and says which of them gives the verdict, searches and confirms.

    It has a simulated card, a real one, or a real one with its twin: a virtual GPU of the same size and kind.

    `started` makes one and calls `start`. `examine` holds it in a `with` block, whose end closes the workers, and calls
    `use_plan` for a script whose knobs have been found, and then `measure`. Any device that cannot run the job has been
    dropped by then, and the searches take their runners from the properties. `notes` collects what the report must say.
    """

    def __init__(self, options: Options, listener: Listener, job: Job, budget: Budget | None = None) -> None:
        super().__init__()
        self.budget = budget or Budget(options.budget_seconds, listener.interrupted)
        self.first_trial: Outcome  # which made the plan
        self._options = options
        self._listener = listener
        self.job = job
        self.choice = choose(options)
        check_engine(self.choice, options)
        self.notes = list(self.choice.notes)
        self.simulator: Runner | None = None  # which can try any card
        self.card: Card
        self._real: RealRunner | None = None
        self._real_card: RealCard | None = None

    @property
    def verdict_runner(self) -> Runner:
        """The runner whose trial says whether the job fits: the real card's, if there is one."""
        runner = self._real or self.simulator
        assert runner
        return runner

    @property
    def search_runner(self) -> Runner | None:
        """Runs the searches and the fixes, if any device may."""
        return self.simulator or (None if self._must_not_be_filled else self._real)

    @property
    def confirm_runner(self) -> Runner | None:
        """Repeats on the real card what `search_runner` has found."""
        return self._real if self.simulator and not self._must_not_be_filled else None

    @property
    def is_costly(self) -> bool:
        """Whether the job's trials are so slow that a usual budget has room for only a few."""
        plan = self.first_trial.plan
        compiles = bool(plan and plan.script and plan.script.compiles)  # anew for each batch, whatever is cached
        return compiles or self.first_trial.seconds > _COSTLY_TRIAL_SECONDS

    @property
    def device(self) -> Device:
        others = self._real_card.other_processes if self._real_card else ()
        return self.choice.device(with_nccl(self.card, self._options), others)

    @property
    def _must_not_be_filled(self) -> bool:
        return bool(self._real and self._real_card and (self._real_card.is_shared or self._real_card.is_unified))

    def search_notes(self) -> list[str]:
        """Why the search did not run on the real card."""
        if not self._must_not_be_filled:
            return []
        assert self._real_card
        why = "This GPU's memory is also the system's" if self._real_card.is_unified else "Others are using this card"
        if not self.simulator:
            return [f"{why} and the virtual GPU cannot help here, so nothing was searched."]
        return [f"{why}, so it was not filled: the search ran on a virtual GPU."]

    def start(self) -> Plan:
        """Start the workers, and run the first trial, which works out the plan."""
        noun = self.job.noun
        self._listener.on_progress(f"Loading the {noun}")
        if not self.choice.card:
            self._start_real()
        if self.choice.card:
            self.simulator = self.simulator or Runner(self._client(self.choice.engine), self._listener, self.budget)
            self._use(self.choice.card)
        outcome = self.simulator.make_plan(self._options) if self.simulator else None
        if self._real and not (outcome and (outcome.plan or outcome.job_process or outcome.kind == USAGE)):
            self._drop_twin(outcome.message if outcome else None)
            outcome = self._real.make_plan(self._options)
        assert outcome
        if outcome.job_process:
            raise _JobIsElsewhere(outcome.job_process)
        plan = measured(outcome).plan
        if not plan:
            raise MeasureError(
                f"The {noun} ran out of memory before its input could be worked out: {outcome.message}\n"
                "To learn what it needs, simulate a card with --gpu NAME."
            )
        self.first_trial = outcome
        self.use_plan(plan)
        return plan

    def use_options(self, options: Options) -> None:
        self._options = options

    def use_plan(self, plan: Plan) -> None:
        for runner in filter(None, (self._real, self.simulator)):
            runner.plan = plan

    def use_route(self, route: Route) -> None:
        for runner in filter(None, (self._real, self.simulator)):
            runner.route = route

    def take_as_same(self, earlier: Options, options: Options) -> None:
        for runner in filter(None, (self._real, self.simulator)):
            runner.take_as_same(earlier, options)

    def follower(self, options: Options, route: Route) -> Runner:
        """The runner that follows a script to its end. A real card leaves that to its twin, if that can run the job."""
        self._try_twin(options, route)
        return self.simulator or self.verdict_runner

    def measure(self, options: Options, snapshot: bool = False, route: Route | None = None) -> Measurement:
        """Run the job in detail on its card, and again on a simulated one if that hides what it needs.

        It does so if it runs out, or if cuDNN's tuning set its peak.
        """
        runner = self._first_to_ask(options)
        on_card = runner.run(options, snapshot=snapshot, route=route, traced=True)
        if on_card.kind in (TIMEOUT, CRASH) and runner.is_real and self.simulator and not self._options.engine:
            self.notes.append(f"On the real card: {on_card.message} So all these figures come from a virtual GPU.")
            self._real = None
            runner = self.simulator
            on_card = runner.run(options, snapshot=snapshot, route=route, traced=True)
        measured(on_card)
        if runner.is_real:
            self._learn_context(on_card.context_bytes)
        has_tuning = bool(on_card.fits and on_card.real_card and on_card.real_card.peak_has_tuning)
        if self.simulator and (on_card.kind == MEMORY or has_tuning):
            card = None if has_tuning else unlimited(self.card)
            need = self.simulator.run(options, card, snapshot=snapshot, route=route, traced=True)
            if not self._real:
                measured(need)
            if has_tuning and need.fits:
                self.notes.append(f"{TUNING}. The job fitted the card, and its figures come from a virtual GPU.")
            if need.breakdown and (need.fits or not has_tuning):
                return Measurement(on_card, need, self.simulator.engine, is_unlimited=not has_tuning)
        if has_tuning:
            self.notes.append(f"{TUNING}, so the job may need far less than this.")
        return Measurement(on_card, on_card, runner.engine)

    def _first_to_ask(self, options: Options) -> Runner:
        """`verdict_runner`, unless the twin shows that a run on the real card would fail at a high price."""
        if self._try_twin(options) or not (self._real and self.simulator):
            return self.verdict_runner
        if self._must_not_be_filled:
            return self.simulator  # a run that is going to fail would fill the card first
        if not self._real.is_hopeless(options):
            return self._real
        weights = format_bytes(self.simulator.run(options, unlimited(self.card)).lasting_bytes)
        self.notes.append(
            f"This job is far too large for the card, with {weights} of weights and state, so it was not built "
            "for real: the verdict comes from a virtual GPU."
        )
        return self.simulator

    def _try_twin(self, options: Options, route: Route | None = None) -> bool:
        """Whether there is a twin and the job fits on it. A twin that cannot run the job is dropped."""
        if not (self._real and self.simulator):
            return False
        try:
            return measured(self.simulator.run(options, route=route)).fits
        except InternalError:
            raise
        except OomdocError as error:
            self._drop_twin(str(error))
            return False

    def _learn_context(self, context_bytes: int) -> None:
        """Take the context's size from a trial. It grows as kernels load, so the survey saw less of it."""
        grown_bytes = context_bytes - with_nccl(self.card, self._options).context_bytes
        if grown_bytes > 0:
            self._use(dataclasses.replace(self.card, context_bytes=self.card.context_bytes + grown_bytes))

    def _use(self, card: Card) -> None:
        self.card = card
        for runner in filter(None, (self._real, self.simulator)):
            runner.card = card

    def _drop_twin(self, reason: str | None) -> None:
        if self.simulator:
            assert self._real
            self.simulator = self._real.twin = None
            note = f"The virtual GPU could not run this {self.job.noun}, so all ran on the card: {reason}"
            self.notes.append(note.splitlines()[0])

    def _start_real(self) -> None:
        """Survey the real card, and give it a twin. Where torch cannot use the card, choose the twin alone."""
        real = RealRunner(
            self._client(self.choice.engine, is_heard=False), self._listener, self.budget, self.choice.cap_bytes
        )
        if not VIRTUAL.obstacle():
            self.simulator = real.twin = Runner(self._client(VIRTUAL), self._listener, self.budget)
        real.device_index = self.choice.index
        survey = real.survey(self._options, follows_script=self.job.is_script)
        self.notes += survey.notes
        if survey.kind == UNUSABLE:
            self.choice = twin_of(self.choice, self._options, survey.message, survey.real_card)
            check_engine(self.choice, self._options)
            self.notes += self.choice.notes
            return
        self._real, self._real_card = real, measured(survey).real_card
        assert self._real_card
        real.use_card(self._real_card)
        self.choice = dataclasses.replace(self.choice, index=self._real_card.index)
        self.notes += notes_on(self._real_card)
        self._use(capped(self._real_card.card, self.choice.cap_bytes))

    def _client(self, engine: Engine, is_heard: bool = True) -> WorkerClient:
        """Make a worker's client. One that is not `is_heard` passes on the job's output only if there is no twin.

        With two workers, everything would otherwise be printed twice.
        """

        def on_output(line: str) -> None:
            if is_heard or not self.simulator:
                self._listener.on_output(line)

        client = WorkerClient(engine, self.job, self._options, on_output, every_fix())
        self.callback(client.close)
        self.enter_context(self.budget.on_end(client.kill))
        return client

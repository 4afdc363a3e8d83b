"""`probe` and `fit`: from a job to its record. Both commands are `examine`."""

import dataclasses
import functools
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.job import Job
from oomdoc.jobs.validation import check_options
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.record.schema import Ceilings, Coverage, Record
from oomdoc.search.answer import Answer
from oomdoc.search.cards import split_cards, with_cards
from oomdoc.search.devices import Devices, Measurement, started
from oomdoc.search.evidence import cures_of_card
from oomdoc.search.find_ceilings import find_ceilings
from oomdoc.search.find_fixes import FixFinder
from oomdoc.search.following import holds_to_end, is_narrow_at_end, lengthen_route, note_short_of_end
from oomdoc.search.frontier import with_frontier
from oomdoc.search.need import with_need
from oomdoc.search.script_verdict import measure_script
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import write_atomically
from oomdoc.trials.budget import OutOfTime
from oomdoc.trials.runner import Listener, Settled

_THREADS = 64  # they only wait; each Runner limits the trials that run at once


def examine(
    job: Job, asked: Options, listener: Listener, snapshot_path: Path | None = None, earlier: Coverage | None = None
) -> Record:
    """Plan the job, measure it on its card, and then search for its ceilings and its fixes.

    The listener hears each part of the answer as it is settled. With what an `earlier` examination covered, a script is
    followed as far, however fast this machine is.
    """
    options: Options
    further_cards: tuple[Card, ...] = ()
    if job.is_script:
        options = ScriptOptions(**vars(asked))
    else:
        options, further_cards = split_cards(asked)
    pool = ThreadPoolExecutor(_THREADS)
    try:
        devices, plan = started(options, listener, job)
        with devices:
            answer = Answer(devices, asked, options, plan)
            examination = _Examination(devices, answer, listener, pool)
            try:
                examination.measure(snapshot_path, earlier)
            except OutOfTime:  # the user has heard that it runs out, and wants no more
                wanted = {"what it needs, and why": True, "the largest batch": asked.search, "the fixes": asked.fixes}
                devices.budget.untried += [what for what, is_wanted in wanted.items() if is_wanted]
            else:
                devices.budget.enforce()
                examination.search(further_cards)
            return answer.record(is_final=True)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class _Examination:
    """Asks the questions in the order of the report, several at a time, and fills in the `Answer`.

    `examine` makes one, and calls `measure` and then `search`.
    """

    def __init__(self, devices: Devices, answer: Answer, listener: Listener, pool: Executor) -> None:
        self._devices = devices
        self._answer = answer
        self._listener = listener
        self._pool = pool

    def measure(self, snapshot_path: Path | None, earlier: Coverage | None) -> None:
        answer = self._answer
        if answer.plan.script:
            tell = functools.partial(self._tell, Settled.VERDICT)
            measurement = measure_script(self._devices, answer, bool(snapshot_path), earlier, tell, self._pool)
        else:
            answer.options = dataclasses.replace(answer.options, batch=answer.plan.batch, size=answer.plan.size)
            check_options(answer.options)
            measurement = self._devices.measure(answer.options, bool(snapshot_path))
        need = measurement.need
        if not need.case:
            noun = self._devices.job.noun
            raise MeasureError(f"The {noun} ran out of memory before it could be measured: {need.message}")
        if snapshot_path and need.snapshot:
            write_atomically(snapshot_path, need.snapshot)
        answer.take(measurement)

    def search(self, further_cards: tuple[Card, ...]) -> None:
        devices, answer, pool = self._devices, self._answer, self._pool
        options, measurement = answer.options, answer.measurement
        assert measurement
        is_script = bool(answer.plan.script)
        self._tell(Settled.VERDICT if is_script else Settled.MEASURED)
        needing = pool.submit(with_need, devices, options, measurement)
        curing = pool.submit(cures_of_card, devices, options, measurement)
        limiting = pool.submit(self._ceilings, measurement, further_cards)
        fixer = FixFinder(devices, options, answer.plan, measurement, pool)
        fixing = pool.submit(fixer.try_ahead)
        answer.measurement = needing.result()
        self._tell(Settled.NEED)
        answer.ceilings = limiting.result()
        while is_script and not self._has_safe_batch_held(fixing):
            answer.ceilings = self._ceilings(measurement, further_cards)
        if not further_cards:  # their table comes first, and has the fix
            self._tell(Settled.CEILINGS)
        answer.cures = curing.result()
        fixing.result()
        answer.found = fixer.find(answer.ceilings)
        while is_script and not self._has_first_fix_held():
            answer.found = fixer.find(answer.ceilings)

    def _tell(self, settled: Settled) -> None:
        self._listener.on_answer(self._answer.record(), settled)

    def _ceilings(self, measurement: Measurement, further_cards: tuple[Card, ...]) -> Ceilings | None:
        devices, options, plan, pool = self._devices, self._answer.options, self._answer.plan, self._pool
        ceilings = find_ceilings(devices, options, plan, measurement, pool) if options.search else None
        if ceilings and options.frontier:
            with devices.budget.trying("the frontier"):
                ceilings = with_frontier(ceilings, devices, options, pool)
        if further_cards and devices.simulator:
            ceilings = with_cards(ceilings, devices.simulator, options, plan, further_cards, pool)
        return ceilings

    def _has_safe_batch_held(self, other_trials: Future) -> bool:
        """Follow a script's safe batch to its end. If it runs out there, lengthen the route for another search."""
        devices, answer = self._devices, self._answer
        if not (answer.ceilings and answer.ceilings.safe_batch):
            return True
        safe = dataclasses.replace(answer.options, batch=answer.ceilings.safe_batch)
        with devices.budget.trying("a safe batch, to the job's end"):
            if not holds_to_end(devices, safe):
                other_trials.result()  # they are on the old route
                ceilings = answer.ceilings
                answer.ceilings = dataclasses.replace(ceilings, batch=None)  # in case time runs out here
                if lengthen_route(devices, safe):
                    assert devices.search_runner
                    devices.search_runner.forget_what_fitted()
                    return False
                answer.ceilings = ceilings
            self._note_short_of_end(safe, f"batch {safe.batch}")
            was_followed = bool(answer.coverage and answer.coverage.reached_end)  # which vouches for the search's route
            if was_followed or not is_narrow_at_end(devices, safe):
                return True
        answer.ceilings = dataclasses.replace(answer.ceilings, safe_batch=None, is_unfinished=True)
        return True

    def _has_first_fix_held(self) -> bool:
        """Follow it to the end. If it runs out there, lengthen the route for another choice."""
        devices, first = self._devices, self._answer.found.recommended
        if first:
            with devices.budget.trying("a fix that holds to the job's end"):
                if not holds_to_end(devices, first) and lengthen_route(devices, first):
                    return False
                self._note_short_of_end(first, "the first fix")
        return True

    def _note_short_of_end(self, options: Options, name: str) -> None:
        coverage = self._answer.coverage
        if coverage and coverage.reached_end and not coverage.unseen:  # or else the report names what was not seen
            note_short_of_end(self._devices, options, name)

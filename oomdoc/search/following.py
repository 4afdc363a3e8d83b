"""Follow a script to its end once, and find the shortest route that shows the same. Searches then take that route."""

import dataclasses
import math
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from typing import Any

from oomdoc.jobs.plan import AFFORDABLE_STEPS, Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import FITS, INDEX, MEMORY, MODEL
from oomdoc.record.schema import Coverage
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.verdict import is_narrow
from oomdoc.system.errors import MeasureError
from oomdoc.system.units import MIB
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import measured

# A route's peak may differ from the whole job's by the larger of these. Over many steps, rounding moves it as much.
_SAME_PEAK_SHARE = 0.02
_SAME_PEAK_BYTES = MIB
_REST_OF_JOB = "what the rest of the job needs"


class Following:
    """The run of a script to its end, on its card and, if it runs out there, on an unlimited one.

    `measure_script` makes one, which runs the first of those trials. It then calls `start_past_failure`, `use_knobs`,
    `follow_on` and `measure`. Meanwhile this sets the devices' plan and route.
    """

    def __init__(self, devices: Devices, options: Options, plan: Plan, earlier: Coverage | None) -> None:
        """With an `earlier` coverage it goes as far as that did, however fast this machine is."""
        self.plan = plan
        self._devices = devices
        self._options = options
        self._learnt: dict[str, Any] = {}
        self._route = Route(earlier.route) if earlier else Route.WHOLE
        first = devices.first_trial.coverage
        self._change_plan(limits=earlier.limits if earlier else None, validates=bool(first and first.saw_validation))
        self._runner = devices.follower(options, self._route)
        self.on_card = self.whole = self._learn_from(self._runner.run(options, route=self._route))
        self._past_failure: Future[Outcome] | None = None
        self._most_seconds = math.inf

    def start_past_failure(self, pool: Executor, most_seconds: float) -> None:
        runner = self._runner
        if self.on_card.kind == MEMORY and not runner.is_real:
            self._most_seconds = most_seconds
            plan = _changed(self.plan, most_seconds=most_seconds)
            self._past_failure = pool.submit(
                runner.run, self._options, unlimited(runner.card), route=self._route, plan=plan
            )

    def settle_for_first_trial(self) -> None:
        """In place of `start_past_failure`. The first trial, too, had an unlimited card, if only for a few steps."""
        self.whole = self._devices.first_trial
        self._devices.budget.untried.append(_REST_OF_JOB)

    def use_knobs(self, options: Options, plan: Plan) -> None:
        """Go on with the plan that has the knobs, and the options that name the job's own values for them."""
        self._devices.take_as_same(self._options, options)
        self._options, self.plan = options, plan
        self._change_plan()

    def follow_on(self) -> None:
        """Wait for the trial that goes past the failure, if there was one."""
        if self._past_failure:
            self.whole = self._learn_from(self._past_failure.result())
        if self.whole.seconds > self._most_seconds and self.whole.coverage and not self.whole.coverage.reached_end:
            self._devices.budget.untried.append(_REST_OF_JOB)
        if self.whole is not self._devices.first_trial:
            self._change_plan(last_error=self.whole.last_error)

    @property
    def coverage(self) -> Coverage | None:
        """That of the run that went furthest, with the moment at which the job's own card ran out."""
        whole, on_card = self.whole.coverage, self.on_card.coverage
        if not (whole and on_card):
            return None
        limits = {**on_card.limits, **whole.limits}
        return dataclasses.replace(
            whole, failed_at=on_card.failed_at, in_validation=on_card.in_validation, limits=limits, route=on_card.route
        )

    def measure(self, snapshot: bool, pool: Executor) -> Measurement:
        """Choose the search's route, watch the job on it, and give its figures the peak of the whole."""
        coverage = self.coverage
        assert self.plan.script
        own_limits = self.plan.script.limits
        # A short script is watched to its end, so that every fault is met.
        is_short = bool(coverage and coverage.reached_end and 0 < coverage.total_steps <= AFFORDABLE_STEPS)
        # Otherwise the trials that test a route can be watched, and so serve twice.
        serves_twice = not (is_short or snapshot or self._devices.verdict_runner.is_real)
        routes = (route for route in self._shorter_routes() if self._shows_all(route, serves_twice, pool))
        self._devices.use_route(next(routes, self._route))
        self._change_plan(limits=coverage.limits if coverage else None)  # watching is slower, and must get as far
        measurement = self._devices.measure(self._options, snapshot, self._route if is_short else None)
        self._change_plan(limits=own_limits)
        return self._with_whole_peak(measurement)

    def measure_in_haste(self, snapshot: bool) -> Measurement:
        """For a costly job that has run out. It leaves a core to the fixes, and waits only for the job on its card.

        Its route is not compared with the whole job. What is advised is followed to the end, or says that it was not.
        """
        devices = self._devices
        for route in [*self._shorter_routes(), self._route]:
            on_card = measured(self._runner.run(self._options, snapshot=snapshot, route=route, traced=True))
            if not on_card.fits:
                break
        devices.use_route(route)
        devices.budget.enforce()
        with devices.budget.trying(_REST_OF_JOB):
            return self._with_whole_peak(devices.measure(self._options, snapshot))
        return Measurement(on_card, on_card, self._runner.engine, later_tensor_bytes=self.whole.allocated_bytes)

    def _with_whole_peak(self, measurement: Measurement) -> Measurement:
        on_card, need = measurement.on_card, measurement.need
        if on_card.fits and not self.on_card.fits and not on_card.real_card:
            raise MeasureError(
                f"It runs out too late to be watched in time, so raise --timeout: {self.on_card.message}"
            )
        if need.breakdown and need.fits and not need.real_card and self.whole.allocated_bytes > need.allocated_bytes:
            grown = need.with_breakdown(
                need.breakdown.with_later_rise(self.whole.allocated_bytes - need.allocated_bytes)
            )
            return dataclasses.replace(measurement, need=grown, on_card=grown if on_card is need else on_card)
        return measurement

    def _change_plan(self, **changes: Any) -> None:
        self._learnt.update(changes)
        self.plan = _changed(self.plan, **self._learnt)
        self._devices.use_plan(self.plan)

    def _learn_from(self, outcome: Outcome) -> Outcome:
        script, coverage = self.plan.script, measured(outcome).coverage
        assert script
        validates = script.validates or bool(coverage and coverage.saw_validation)
        sites = script.sites.with_later(outcome.sites)
        self._change_plan(scans={**outcome.scans, **script.scans}, validates=validates, sites=sites)
        return outcome

    def _shorter_routes(self) -> Iterator[Route]:
        """Those that could show all, from the shortest."""
        coverage = self.whole.coverage
        peak_epoch = coverage.peak_at.epoch if coverage and coverage.peak_at else 0
        peaks_in_validation = bool(coverage and coverage.peak_at and coverage.peak_at.in_validation)
        for route in list(Route)[: list(Route).index(self._route)]:
            # A fix, or a smaller batch, may make validation the peak.
            if route is Route.FIRST_STEPS and (peak_epoch > 1 or (coverage and coverage.saw_validation)):
                continue
            if route is not Route.INTO_SECOND_EPOCH or peak_epoch <= 2 or peaks_in_validation:
                yield route

    def _shows_all(self, route: Route, traced: bool, pool: Executor) -> bool:
        """Whether a trial on this route has the whole job's verdict, peak and validation."""
        whole, runner, options = self.whole, self._runner, self._options
        card = None if whole is self.on_card else unlimited(runner.card)
        past_failure = pool.submit(runner.run, options, card, route=route, traced=traced)
        on_card = runner.run(options, route=route, traced=traced)
        short = past_failure.result()
        if on_card.kind != self.on_card.kind:
            return False
        if short.kind not in (FITS, MEMORY, INDEX) or not (short.coverage and whole.coverage):
            return False
        allowed_bytes = max(_SAME_PEAK_BYTES, _SAME_PEAK_SHARE * whole.allocated_bytes)
        is_same = abs(whole.allocated_bytes - short.allocated_bytes) <= allowed_bytes
        return is_same and short.coverage.saw_validation >= whole.coverage.saw_validation


def _changed(plan: Plan, **changes: Any) -> Plan:
    assert plan.script
    return dataclasses.replace(plan, script=dataclasses.replace(plan.script, **changes))


def holds_to_end(devices: Devices, options: Options) -> bool:
    """Whether a job that fitted on the search's route still does when it is followed to its end."""
    runner = devices.search_runner
    return not runner or runner.run(options, route=Route.WHOLE).kind not in (MEMORY, MODEL)


def is_narrow_at_end(devices: Devices, options: Options) -> bool:
    """Whether a job that is followed to its end fits only as a close call."""
    runner = devices.search_runner
    return bool(runner and is_narrow(runner, options, runner.run(options, route=Route.WHOLE)))


def note_short_of_end(devices: Devices, options: Options, name: str) -> None:
    """Say so if the job was not seen to its end with these options, which are advised."""
    runner = devices.search_runner
    if not runner:
        return
    outcome = runner.run(options, route=Route.WHOLE)
    unseen = outcome.coverage.unseen if outcome.coverage else ()
    if unseen or not outcome.fits:
        why = f"Not seen: {unseen[0]}." if unseen else outcome.message.partition("\n")[0]
        devices.notes.append(f"With {name}, the job was not seen to its end. {why}")


def lengthen_route(devices: Devices, options: Options) -> bool:
    """Make the search's route the shortest on which this job fails. Returns False if it is the longest already."""
    runner = devices.search_runner
    assert runner
    longer = list(Route)[list(Route).index(runner.route) + 1 :]
    route = next((route for route in longer if not runner.run(options, route=route).fits), None)
    if route:
        devices.use_route(route)
    return bool(route)

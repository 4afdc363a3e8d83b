"""A job's fixes: chosen where trials are cheap, and the first then confirmed on the real card if there is one."""

import contextlib
import dataclasses
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import NamedTuple

from oomdoc.fixes.fix import FixContext, ScriptContext
from oomdoc.fixes.registry import every_fix
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import suggested_cards
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import DISTURBED
from oomdoc.record.schema import Ceilings, SkippedFix, TriedFix
from oomdoc.search.choosing_fixes import Choice, FixChooser
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.fix_trials import Combination, FixTrials, combined
from oomdoc.trials.budget import OutOfTime
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner
from oomdoc.watcher.case import CureTrial

Listed = list[tuple[Combination, TriedFix]]


class FoundFixes(NamedTuple):
    fixes: tuple[TriedFix, ...] = ()
    skipped: tuple[SkippedFix, ...] = ()
    notes: tuple[str, ...] = ()
    recommended: Options | None = None  # with the first fix, if that is enough on one card
    smallest_card: str | None = None  # that is enough, where no fix is
    cures: tuple[CureTrial, ...] = ()  # the fixes that were tried alone, and are some finding's cure


class FixFinder:
    """`examine` makes one. It calls `try_ahead` while the ceilings are searched, and then `find`, perhaps again."""

    def __init__(
        self, devices: Devices, options: Options, plan: Plan, measurement: Measurement, pool: Executor
    ) -> None:
        self._devices = devices
        self._options = options
        self._plan = plan
        self._measurement = measurement
        self._pool = pool
        self._runner = devices.search_runner if options.fixes else None

    def try_ahead(self) -> None:
        """Run the trials that `find` is likely to ask for. Only a script's fixes depend on its ceilings, and few."""
        if not self._runner:
            return
        with contextlib.suppress(OutOfTime):
            _, trials, chooser = self._opened(self._runner, None)
            choice = Choice() if trials.fits_as_it_is else chooser.choose()
            if not self._plan.script:
                self._listed(trials, chooser, choice)
            elif choice.best:
                trials.measured(choice.best, recommended=True)

    def find(self, ceilings: Ceilings | None) -> FoundFixes:
        if self._runner:
            with self._devices.budget.trying("the fixes"):
                return self._find(self._runner, ceilings)
        return FoundFixes()

    def _find(self, runner: Runner, ceilings: Ceilings | None) -> FoundFixes:
        context, trials, chooser = self._opened(runner, ceilings)
        had_time = not runner.budget.ended_by
        choice = Choice() if trials.fits_as_it_is else chooser.choose()
        if had_time and runner.budget.ended_by and self._plan.script:  # so choose again, among all that is remembered
            return self._find(runner, ceilings)
        listed = self._listed(trials, chooser, choice)
        fixes = _ranked(listed, choice)
        recommended = context.options_with(combined(choice.on_one_card)) if choice.on_one_card else None
        if recommended and fixes and fixes[0].recommended:
            fixes = (self._confirmed(fixes[0], recommended), *fixes[1:])
        missing = {} if runner.run(self._options).fits else chooser.titles_by_missing_library
        advised = [fix.title for fix in choice.best or ()]
        runner.budget.untried += [title for title in trials.untried if title not in advised]
        is_hopeless = not (trials.fits_as_it_is or recommended or trials.untried)
        return FoundFixes(
            fixes=fixes,
            skipped=tuple(trials.skipped[fix] for fix in every_fix() if fix in trials.skipped),
            notes=tuple(f"To try {title} too, install {name}: pip install {name}" for name, title in missing.items()),
            recommended=recommended,
            smallest_card=self._smallest_card(runner) if is_hopeless else None,
            cures=tuple(_cures_in(listed, context)),
        )

    def _opened(self, runner: Runner, ceilings: Ceilings | None) -> tuple[FixContext, FixTrials, FixChooser]:
        devices, options, measurement = self._devices, self._options, self._measurement
        try:
            on_card, whole = runner.on_card_and_whole(options)
        except OutOfTime:
            if not self._plan.script:
                raise
            on_card, whole = measurement.on_card, devices.first_trial  # as in `trying_fixes_meanwhile`
        context = FixContext(options, self._plan, devices.card, whole)
        if self._plan.script:
            cases = tuple(filter(None, (measurement.need.case, measurement.on_card.case)))
            context = ScriptContext(options, self._plan, devices.card, whole, runner, cases, ceilings)
        fits = on_card.fits and (not devices.confirm_runner or devices.confirm_runner.run(options).fits)
        trials = FixTrials(runner, context, on_card, fits)
        return context, trials, FixChooser(runner, context, trials, self._pool)

    def _listed(self, trials: FixTrials, chooser: FixChooser, choice: Choice) -> Listed:
        """Measure the chosen fixes and the others, and last the largest batch under each."""
        pool = self._pool
        chosen = [one for one in choice if one]
        measuring = [pool.submit(trials.measured, one, one is choice.best) for one in chosen]
        others = chooser.others(choice)
        measuring += [pool.submit(trials.measured, one, False) for one in others]
        results = zip([*chosen, *others], (future.result() for future in measuring), strict=True)
        listed = [(one, tried) for one, tried in results if tried]
        return list(pool.map(lambda pair: (pair[0], trials.with_ceiling(*pair)), listed))

    def _confirmed(self, first: TriedFix, options: Options) -> TriedFix:
        real = self._devices.confirm_runner
        with self._devices.budget.trying("the first fix on the real card"):
            outcome = real.run(options) if real else None
            if outcome and outcome.kind != DISTURBED:
                return dataclasses.replace(first, confirmed=outcome.fits, fits=outcome.fits, close_call=False)
        return first

    def _smallest_card(self, runner: Runner) -> str | None:
        parts = self._measurement.need.breakdown
        if parts and self._devices.simulator:
            large_enough = (card for card in suggested_cards() if card.usable_bytes >= (parts.peak.tensor_bytes or 0))
            with runner.budget.trying("larger cards"):
                return next((card.name for card in large_enough if runner.run(self._options, card).fits), None)
        return None


@contextlib.contextmanager
def trying_fixes_meanwhile(
    devices: Devices, options: Options, plan: Plan, failed: Outcome, pool: Executor
) -> Iterator[None]:
    """Run trials of a script's fixes during the block, before it has been watched. The runner remembers them."""
    runner = devices.search_runner
    assert runner
    context = ScriptContext(options, plan, devices.card, devices.first_trial, runner, cases=(), ceilings=None)
    trials = FixTrials(runner, context, failed, fits=False)

    def choose() -> None:
        chooser = FixChooser(runner, context, trials, pool)
        if devices.is_costly:
            chooser.try_likeliest()
        chooser.choose()

    choosing = pool.submit(choose)
    yield
    trials.is_abandoned = True
    if choosing.done():
        choosing.result()  # which raises any fault in it


def mildest_fix(runner: Runner, context: FixContext, on_card: Outcome, pool: Executor) -> TriedFix | None:
    """Only the fix that would be recommended for a model that does not fit, if it takes one card."""
    trials = FixTrials(runner, context, on_card, fits=False)
    chosen = FixChooser(runner, context, trials, pool).choose(may_shard=False).best
    tried = trials.measured(chosen, recommended=True) if chosen else None
    if trials.untried:
        raise OutOfTime
    return tried


def _ranked(listed: Listed, choice: Choice) -> tuple[TriedFix, ...]:
    ranks = {
        tried: (
            not tried.recommended,
            not tried.fits,
            tried.close_call,
            combination is choice.sharded,
            tried.device_bytes,
        )
        for combination, tried in listed
    }
    return tuple(sorted(ranks, key=ranks.__getitem__))


def _cures_in(listed: Listed, context: FixContext) -> Iterator[CureTrial]:
    for (fix, *others), tried in listed:
        if fix.cures and not others:
            yield CureTrial(fix.cures, tried.fits, context.outcome.allocated_bytes - (tried.allocated_bytes or 0))

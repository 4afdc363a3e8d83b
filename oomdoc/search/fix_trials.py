"""Trials of a job with some fixes, and what the report is told of them."""

import contextlib
import dataclasses
from collections.abc import Iterator

from oomdoc.fixes.code import joined
from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.scripts import results
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import Card, unlimited
from oomdoc.record.nccl import with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import FITS, MEMORY, MODEL, TIMEOUT
from oomdoc.record.schema import SkippedFix, TriedFix
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.predicting import may_be_enough
from oomdoc.search.verdict import is_narrow
from oomdoc.trials.budget import OutOfTime
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

# Both are judgements.
_WORTHWHILE_SAVING = 0.03  # of the peak. A fix that saves less only lengthens the report, unless it makes the job fit
_CEILING_TOLERANCE = 0.04  # of the batch under a fix, which is only there to compare fixes by

Combination = dict[Fix, Edit]  # some fixes, each in one variant, from the mildest


def combined(combination: Combination) -> Edit:
    """One edit that applies all of the combination."""
    edits = list(combination.values())
    if len(edits) == 1:
        return edits[0]
    prices = (edit.price for fix, edit in combination.items() if fix.saves != Saves.CACHE and edit.price != FREE)
    return Edit(
        name=edits[0].name if next(iter(combination)).takes_more_cards else "combination",
        title=" + ".join(edit.title for edit in edits),
        price="; ".join(dict.fromkeys(part for price in prices for part in price.split("; "))) or FREE,
        changes={name: value for edit in edits for name, value in edit.changes.items()},
        code=joined(edit.code for edit in edits),
        settings=tuple(setting for edit in edits for setting in edit.settings),
        rewrites=tuple(rewrite for edit in edits for rewrite in edit.rewrites),
        same_results=all(edit.same_results for edit in edits),
    )


class FixTrials:
    """`FixFinder` makes one, which several threads may call. The runner remembers every trial.

    Nothing here raises `OutOfTime`. What there was no time for is taken not to fit, and is listed in `untried`.
    """

    def __init__(self, runner: Runner, context: FixContext, on_card: Outcome, fits: bool) -> None:
        """`on_card` is the job's trial with no fix. It `fits` if a real card, too, has taken it."""
        self.fits_as_it_is = fits
        self.skipped: dict[Fix, SkippedFix] = {}  # a script's, with why
        self.untried: list[str] = []
        self.is_abandoned = False  # set it to have no more trials run
        self._runner = runner
        self._context = context
        self._script = context if isinstance(context, ScriptContext) else None
        self._on_card = on_card
        self._usable_bytes = with_nccl(runner.card, context.options).usable_bytes

    def on_card(self, combination: Combination) -> Outcome:
        """Run the job with these fixes, unless it is sure to run out."""
        has_hope = may_be_enough(combination, self._on_card, self._context.outcome, self._usable_bytes)
        if has_hope or self._refusal(combination):
            return self.run(combination)
        return Outcome(MEMORY)

    def run(self, combination: Combination, card: Card | None = None) -> Outcome:
        """A patch that cannot be written counts as one that the job refuses."""
        if why := self._refusal(combination):
            return Outcome(MODEL, why)
        with self._trying(combination):
            if not self.is_abandoned:
                return self._runner.run(self._options(combination), card)
        return Outcome(TIMEOUT)

    def can_run(self, combination: Combination) -> bool:
        return self._whole(combination).fits

    def is_clear(self, combination: Combination) -> bool:
        """Whether it was seen to fit with room to spare."""
        with self._trying(combination):
            return not is_narrow(self._runner, self._options(combination), self.on_card(combination))
        return False

    def measured(self, combination: Combination, recommended: bool) -> TriedFix | None:
        """Measure a combination for the report. None if it cannot be run, or saves too little."""
        with self._trying(combination):
            return self._measured(combination, recommended)
        return None

    def with_ceiling(self, combination: Combination, tried: TriedFix) -> TriedFix:
        """Add the largest batch under a model's fix, where its trials are cheap."""
        options = self._options(combination)
        keeps_batch = all(fix.keeps_batch and not fix.takes_more_cards for fix in combination)
        if self._script or not options.search or options.compile or not keeps_batch:
            return tried
        with self._runner.budget.trying("the largest batch under each fix"):
            on_card, whole = self.on_card(combination), self._whole(combination)
            ceiling = largest_batch(self._runner, options, on_card, whole, tolerance=_CEILING_TOLERANCE)
            return dataclasses.replace(tried, batch_ceiling=ceiling.value or 0)
        return tried

    def _measured(self, combination: Combination, recommended: bool) -> TriedFix | None:
        runner, script = self._runner, self._script
        on_card, whole = self.on_card(combination), self._whole(combination)
        if whole.fits and not on_card.fits and whole.allocated_bytes <= self._usable_bytes:
            on_card = runner.run(self._options(combination))  # a prediction alone must not mark it as too large
        if script and on_card.fits and not self.fits_as_it_is and not runner.is_real:
            on_card, whole = self._followed(combination, script, recommended) or (on_card, whole)
        if script and whole.kind == MODEL and len(combination) == 1:
            ((fix, edit),) = combination.items()
            why = self._refusal(combination) or "the patched job failed: " + whole.message.partition("\n")[0]
            self.skipped[fix] = SkippedFix(fix.title or edit.title, why)
        if not whole.fits:  # the job cannot take it, or a real card cannot tell what it needs
            return None
        if self._saving(combination, whole) < _WORTHWHILE_SAVING and (self.fits_as_it_is or not on_card.fits):
            return None
        edit = combined({fix: _judged(fix, edit, script) for fix, edit in combination.items()})
        room_bytes = runner.card.total_bytes - runner.card.other_processes_bytes
        least_bytes = max(room_bytes, whole.allocated_bytes + whole.context_bytes)
        tried = TriedFix(
            name=edit.name,
            flags=() if script else edit.flags,
            device_bytes=whole.device_bytes if on_card.fits else least_bytes,
            title=edit.title,
            allocated_bytes=whole.allocated_bytes,
            fits=on_card.fits,
            needs_more=not on_card.fits,
            price=edit.price,
            code="" if script else str(edit.code),
            recommended=recommended,
            close_call=self._may_be_narrow(combination, on_card),
            engine=runner.engine.name,
            same_results=edit.same_results,
        )
        if not script:
            return tried
        coverage = whole.coverage
        reached_end = bool(on_card.fits and coverage and coverage.reached_end and not coverage.unseen)
        how = script.printed(edit)._asdict()
        return dataclasses.replace(tried, own_settings=not edit.rewrites, reached_end=reached_end, **how)

    def _may_be_narrow(self, combination: Combination, on_card: Outcome) -> bool:
        """Only a fix that nearly fills the card takes a trial to tell. With no time for that, it is a close call."""
        with self._runner.budget.trying("whether a close call has room to spare"):
            return is_narrow(self._runner, self._options(combination), on_card)
        return True

    def _followed(
        self, combination: Combination, script: ScriptContext, recommended: bool
    ) -> tuple[Outcome, Outcome] | None:
        """The job to its end, on its card and whole. Without the time for that, only the first fix is worth giving."""
        options = self._options(combination)
        route = Route.WHOLE if recommended else script.route_to_end
        try:
            on_card = self._runner.run(options, route=route)
        except OutOfTime:
            if recommended:
                return None
            raise
        # Outside the `try`: a fix that has just run out must not fall back on its shorter trial.
        return self._runner.on_card_and_whole(options, route) if on_card.kind in (FITS, MEMORY, MODEL) else None

    def _whole(self, combination: Combination) -> Outcome:
        """Its trial on the card or, if it runs out there, on an unlimited one."""
        on_card = self.on_card(combination)
        if on_card.kind != MEMORY or self._runner.is_real:
            return on_card
        return self.run(combination, unlimited(self._runner.card))

    def _options(self, combination: Combination) -> Options:
        return self._context.options_with(combined(combination))

    def _refusal(self, combination: Combination) -> str:
        """Why its patch cannot be written, if it cannot."""
        return self._script.why_unwritable(combined(combination)) if self._script else ""

    @contextlib.contextmanager
    def _trying(self, combination: Combination) -> Iterator[None]:
        try:
            yield
        except OutOfTime:
            names = [fix.title or edit.title for fix, edit in combination.items()]
            self.untried.append(names[0] if len(names) == 1 else "combinations of fixes")

    def _saving(self, combination: Combination, outcome: Outcome) -> float:
        before = self._context.outcome
        if all(fix.saves == Saves.CACHE for fix in combination):
            return 1 - outcome.device_bytes / before.device_bytes
        return 1 - outcome.allocated_bytes / max(1, before.allocated_bytes)


def _judged(fix: Fix, variant: Edit, script: ScriptContext | None) -> Edit:
    try:
        return fix.judged(variant, script) if script else variant
    except OutOfTime:
        return variant.differing(results.UNKNOWN)

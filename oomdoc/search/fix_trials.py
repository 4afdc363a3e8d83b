"""Trials of a job with some fixes, and what the report is told of them."""

import dataclasses

from oomdoc.fixes.code import joined
from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.outcome_kinds import FITS, MEMORY, MODEL
from oomdoc.record.schema import SkippedFix, TriedFix
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.need import taken_bytes
from oomdoc.search.verdict import is_narrow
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
    """`FixChooser` makes one, and may call it from several threads. The runner remembers every trial."""

    def __init__(self, runner: Runner, context: FixContext, fits: bool) -> None:
        self.skipped: dict[Fix, SkippedFix] = {}  # a script's, with why
        self._runner = runner
        self._context = context
        self._script = context if isinstance(context, ScriptContext) else None
        self._fits = fits  # without any fix

    def on_card(self, combination: Combination) -> Outcome:
        """A patch that cannot be written counts as one that the job refuses."""
        why = self._why_unwritable(combination)
        return Outcome(MODEL, why) if why else self._runner.run(self._context.options_with(combined(combination)))

    def _why_unwritable(self, combination: Combination) -> str:
        return self._script.why_unwritable(combined(combination)) if self._script else ""

    def can_run(self, combination: Combination) -> bool:
        return self._runner.on_card_and_whole(self._context.options_with(combined(combination)))[1].fits

    def is_narrow(self, combination: Combination) -> bool:
        return is_narrow(self._runner, self._context.options_with(combined(combination)), self.on_card(combination))

    def measured(self, combination: Combination, recommended: bool) -> TriedFix | None:
        """Measure a combination for the report. None if it cannot be run, or saves too little."""
        runner, script = self._runner, self._script
        on_card = outcome = self.on_card(combination)
        options = self._context.options_with(combined(combination)) if on_card.kind != MODEL else self._context.options
        if on_card.kind == MEMORY:
            outcome = runner.on_card_and_whole(options)[1]
        is_followed = False
        if script and on_card.fits and not self._fits and not runner.is_real:  # a ✓ is for a job seen to its end
            followed = runner.on_card_and_whole(options, Route.WHOLE)
            is_followed = followed[0].kind in (FITS, MEMORY, MODEL)
            on_card, outcome = followed if is_followed else (on_card, outcome)
        if script and outcome.kind == MODEL and len(combination) == 1:
            ((fix, edit),) = combination.items()
            why = self._why_unwritable(combination) or "the patched job failed: " + outcome.message.partition("\n")[0]
            self.skipped[fix] = SkippedFix(fix.title or edit.title, why)
        if not outcome.fits:  # the job cannot take it, or a real card cannot tell what it needs
            return None
        if self._saving(combination, outcome) < _WORTHWHILE_SAVING and (self._fits or not on_card.fits):
            return None
        edit = combined({fix: fix.judged(edit, script) for fix, edit in combination.items()} if script else combination)
        tried = TriedFix(
            name=edit.name,
            flags=() if script else edit.flags,
            device_bytes=outcome.device_bytes if is_followed else taken_bytes(runner, options),
            title=edit.title,
            allocated_bytes=outcome.allocated_bytes,
            fits=on_card.fits,
            price=edit.price,
            code="" if script else str(edit.code),
            recommended=recommended,
            close_call=is_narrow(runner, options, on_card),
            engine=runner.engine.name,
            same_results=edit.same_results,
        )
        if script:
            coverage = outcome.coverage
            reached_end = bool(on_card.fits and coverage and coverage.reached_end and not coverage.unseen)
            how = script.printed(edit)._asdict()
            return dataclasses.replace(tried, own_settings=not edit.rewrites, reached_end=reached_end, **how)
        if options.search and not options.compile and all(fix.keeps_batch for fix in combination):
            ceiling = largest_batch(runner, options, on_card, outcome, tolerance=_CEILING_TOLERANCE).value or 0
            return dataclasses.replace(tried, batch_ceiling=ceiling)
        return tried

    def _saving(self, combination: Combination, outcome: Outcome) -> float:
        before = self._context.outcome
        if all(fix.saves == Saves.CACHE for fix in combination):
            return 1 - outcome.device_bytes / before.device_bytes
        return 1 - outcome.allocated_bytes / max(1, before.allocated_bytes)

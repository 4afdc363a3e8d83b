"""Try each fix on the job and, where the job does not fit, find the mildest combination that makes it fit."""

import copy
import itertools
import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.registry import conflict_of, every_fix, missing_library
from oomdoc.record.nccl import NCCL_BYTES
from oomdoc.record.outcome_kinds import FITS, MEMORY, MODEL
from oomdoc.record.schema import SkippedFix
from oomdoc.search.fix_trials import Combination, FixTrials
from oomdoc.trials.budget import OutOfTime
from oomdoc.trials.runner import Runner

# A judgement: each doubles the last, so the third leaves a quarter of the first's state on a card.
_MAX_CARD_COUNTS_TRIED = 3
_LIKELIEST_VARIANTS = 2  # a judgement. A script's mildest are tried first, since its strongest make slow trials


class Choice(NamedTuple):
    on_one_card: Combination | None = None  # the mildest that is enough
    sharded: Combination | None = None  # the one on the fewest cards

    @property
    def best(self) -> Combination | None:
        return self.on_one_card or self.sharded


class FixChooser:
    """Knows the fixes that apply to one job on one card, and picks the combination to recommend.

    `FixFinder` makes one, calls `choose`, and then asks for the `others` to list. The runner remembers its trials, so
    asking about a combination again costs nothing. Once time has run out, it goes on with those that are remembered,
    and so gives the mildest that was seen to fit.
    """

    def __init__(self, runner: Runner, context: FixContext, trials: FixTrials, pool: Executor) -> None:
        self._runner = runner
        self._context = context
        self._trials = trials
        self._pool = pool
        self._takes_close_calls = False
        offered = self._offered()
        lacking = (fix for fix in reversed(offered) if missing_library(fix))
        self.titles_by_missing_library = {fix.library: offered[fix][0].title for fix in lacking}  # each the mildest
        installed = {fix: variants for fix, variants in offered.items() if not missing_library(fix)}
        options = {fix.option for fix in installed}
        self._variants = {fix: installed[fix] for fix in installed if options.issuperset(fix.needs(context))}

    def choose(self, may_shard: bool = True) -> Choice:
        """For a job that does not fit."""
        is_training = not self._context.is_inference
        is_state_too_large = self._weights_overflow()
        is_sure_to_shard = may_shard and is_state_too_large and is_training
        sharding = self._pool.submit(self._fewest_cards) if is_sure_to_shard else None  # meanwhile
        chosen = None
        if not is_state_too_large or self._can_shrink_gradients():
            chosen = self._mildest_combination() or self._lenient()._mildest_combination()
        # Only more cards train the same weights, so they stand beside a fix that freezes some.
        if may_shard and (not chosen or (is_training and any(fix.freezes_weights for fix in chosen))):
            sharded = sharding.result() if sharding else self._fewest_cards()
            return Choice(chosen, sharded or self._lenient()._fewest_cards())
        return Choice(chosen)

    def try_likeliest(self) -> None:
        """Try the fixes that are known to save enough at best, until one does. `choose` can then fall back on it."""
        for single in self._singles():
            is_foreseeable = all(fix.most_saved_bytes(self._context.outcome) < math.inf for fix in single)
            if is_foreseeable and self._is_enough(self._in_mildest_variants(single)):
                return

    def others(self, choice: Choice) -> list[Combination]:
        """The single fixes that the report may list beside the choice."""
        singles = self._singles()
        if self._trials.fits_as_it_is:
            return singles
        if self._weights_overflow():
            singles = [single for single in singles if all(fix.saves == Saves.STATE for fix in single)]
        singles = [single for single in self._pool.map(self._in_mildest_variants, singles) if single != choice.best]
        if self._context.plan.script and choice.best:  # whose report names only what else fits, and tests causes
            outcomes = zip(singles, self._pool.map(self._trials.on_card, singles), strict=True)
            return [one for one, outcome in outcomes if outcome.kind != MEMORY or any(fix.cures for fix in one)]
        return singles

    def _offered(self) -> dict[Fix, Sequence[Edit]]:
        """The variants of each fix that applies to this job, from the mildest fix."""
        context = self._context
        offered: dict[Fix, Sequence[Edit]] = {}
        ranks: dict[Fix, float] = {}
        for fix in filter(self._is_possible, every_fix()):
            try:
                if variants := fix.offers(context):
                    ranks[fix] = fix.intrusiveness_for(context, variants[0])
                    offered[fix] = variants
            except NoSafeRewrite as reason:
                self._trials.skipped[fix] = SkippedFix(fix.title, str(reason))
            except OutOfTime:  # some run trials to learn how the job trains
                self._trials.untried.append(fix.title)
        return {fix: offered[fix] for fix in sorted(offered, key=ranks.__getitem__)}

    def _is_possible(self, fix: Fix) -> bool:
        can_be_measured = self._runner.engine.runs_cuda or fix.is_portable
        is_no_news = self._trials.fits_as_it_is and fix.only_shrinks_job
        is_too_early = fix.needs_watching and isinstance(self._context, ScriptContext) and not self._context.cases
        return can_be_measured and not (is_no_news or is_too_early or conflict_of(fix, self._context.options))

    def _can_shrink_gradients(self) -> bool:
        return any(fix.freezes_weights or fix.shards_weights for fix in self._variants)

    def _lenient(self) -> "FixChooser":
        """A copy that accepts a close call, which is better than no fix."""
        lenient = copy.copy(self)
        lenient._takes_close_calls = True
        return lenient

    def _singles(self) -> list[Combination]:
        """Each fix for one card, in its mildest variant, with only the other fixes that it needs."""
        singles = []
        for main in self._variants:
            if not main.takes_more_cards:
                needed = main.needs(self._context)
                fixes = [fix for fix in self._variants if fix is main or fix.option in needed]
                singles.append({fix: self._variants[fix][0] for fix in fixes})
        return singles

    def _is_complete(self, combination: Combination) -> bool:
        """Whether it has a fix, and all that its fixes need."""
        options = {fix.option for fix in combination}
        return bool(options) and all(options.issuperset(fix.needs(self._context)) for fix in combination)

    def _weights_overflow(self) -> bool:
        """Whether the gradients and their weights alone are too much for the card, whatever the batch."""
        before = self._context.outcome
        gradient_bytes = before.lasting_bytes - before.resting_bytes  # their weights take as much again
        return before.fits and 2 * gradient_bytes > self._context.card.total_bytes

    def _mildest_combination(self) -> Combination | None:
        """Combine the fixes that are milder than the first that is enough alone. If they fail, take that one."""
        enough_alone = None
        milder: list[Fix] = []
        for single in map(self._in_mildest_variants, self._singles()):
            if self._is_enough(single):
                enough_alone = single
                break
            if self._trials.on_card(single).kind in (FITS, MEMORY):
                milder += single
        doubtful = [] if enough_alone else [fix for fix in every_fix() if fix.may_backfire and fix in milder]
        together = self._together(milder, doubtful)
        if not together and not enough_alone:  # so the harshest of each subject gets its turn
            harshest = {fix.subject or fix: fix for fix in milder}.values()
            together = self._together([fix for fix in milder if fix in harshest], doubtful)
        if not together:
            return enough_alone
        untried_count = len(self._trials.untried)
        mildest = self._in_mildest_variants(self._pruned(together))
        # With no time to soften it, it has every fix at its strongest. One fix is then better, even as a close call.
        is_cut_short = len(self._trials.untried) > untried_count
        alone = (enough_alone or self._any_single_that_fits()) if is_cut_short else None
        return alone or mildest

    def _any_single_that_fits(self) -> Combination | None:
        lenient = self._lenient()
        return next(filter(lenient._is_enough, map(lenient._in_mildest_variants, self._singles())), None)

    def _together(self, fixes: list[Fix], doubtful: list[Fix]) -> Combination | None:
        """All the fixes at their strongest, less as few of the `doubtful` as it takes to be enough."""
        for count in range(len(doubtful) + 1):
            for omitted in itertools.combinations(doubtful, count):
                combination = self._strongest([fix for fix in fixes if fix not in omitted])
                if self._is_refused(combination):  # perhaps for a fix that was too weak to be tried alone
                    combination = {
                        fix: edit for fix, edit in combination.items() if not self._is_refused_alone(fix, edit)
                    }
                if self._is_enough(combination):
                    return combination
        return None

    def _pruned(self, combination: Combination) -> Combination:
        """Drop each fix that the job fits without, from the most intrusive."""
        needed: list[Fix] = []
        for candidate in reversed(list(combination)):
            fewer = {fix: variant for fix, variant in combination.items() if fix is not candidate}
            if self._is_enough(fewer):
                combination = fewer
                continue
            needed.append(candidate)
            only_needed = {fix: variant for fix, variant in combination.items() if fix in needed}
            if self._is_enough(only_needed):
                return only_needed
        return combination

    def _is_enough(self, combination: Combination) -> bool:
        if not self._is_complete(combination) or not self._trials.on_card(combination).fits:
            return False
        is_free = all(fix.saves == Saves.CACHE for fix in combination)  # and so worth a try first
        return is_free or self._takes_close_calls or self._trials.is_clear(combination)

    def _is_refused(self, combination: Combination) -> bool:
        return self._is_complete(combination) and self._trials.on_card(combination).kind == MODEL

    def _is_refused_alone(self, fix: Fix, variant: Edit) -> bool:
        return self._is_complete({fix: variant}) and self._trials.run({fix: variant}).kind == MODEL

    def _fewest_cards(self) -> Combination | None:
        """Shard over the fewest cards that are enough, with other fixes where activations are large.

        More cards do not divide the activations.
        """
        sharding = next((fix for fix in self._variants if fix.takes_more_cards), None)
        if not sharding or self._runner.is_real:
            return None
        extras = [fix for fix in every_fix() if fix.saves == Saves.ACTIVATIONS and fix in self._variants]
        extras = [fix for fix in extras if not fix.may_backfire or self._trials.can_run({fix: self._variants[fix][-1]})]
        needs_help = (self._context.outcome.batch_bytes or 0) >= self._context.card.usable_bytes - NCCL_BYTES
        for count in range(1 if needs_help else 0, len(extras) + 1):
            variants = self._variants[sharding][:_MAX_CARD_COUNTS_TRIED]
            fewest = None
            for variant in reversed(variants):  # from the most cards
                combination = {sharding: variant, **self._strongest(extras[:count])}
                if not self._is_enough(combination):
                    break
                fewest = combination
            if fewest:
                return self._in_mildest_variants(fewest)
        return None

    def _strongest(self, fixes: list[Fix]) -> Combination:
        """Each fix in its strongest variant. Of those with one subject, only the mildest is kept."""
        by_subject = {fix.subject: fix for fix in reversed(fixes)}
        return {fix: self._strongest_variant(fix) for fix in fixes if not fix.subject or by_subject[fix.subject] is fix}

    def _strongest_variant(self, fix: Fix) -> Edit:
        """The strongest that the job takes. A script may refuse a micro-batch, or a tensor on the host."""
        variants = self._variants[fix]
        if len(variants) == 1 or not self._context.plan.script:
            return variants[-1]
        taken = (edit for edit in reversed(variants) if self._trials.on_card({fix: edit}).kind != MODEL)
        return next(taken, variants[-1])

    def _in_mildest_variants(self, combination: Combination) -> Combination:
        """The same fixes, each in the mildest variant that is enough, or the strongest if none is."""
        for fix in reversed(list(combination)):
            if fix.takes_more_cards:
                continue
            variants = list(self._variants[fix])
            likeliest = variants[:_LIKELIEST_VARIANTS] if self._context.plan.script else ()
            if self._runner.budget.ended_by:  # only what is remembered can be asked, and that costs nothing
                likeliest = variants[::-1] if self._takes_close_calls else variants  # of close calls, the roomiest
            enough = next((variant for variant in likeliest if self._is_enough({**combination, fix: variant})), None)
            if enough:
                combination = {**combination, fix: enough}
                continue
            del variants[variants.index(self._strongest_variant(fix)) + 1 :]
            low, high = 0, len(variants) - 1
            while low < high:
                middle = (low + high) // 2
                trying = {**combination, fix: variants[middle]}
                if self._is_enough(trying):
                    high = middle
                elif self._is_refused(trying):  # which says nothing of the others
                    del variants[middle]
                    high -= 1
                else:
                    low = middle + 1
            combination = {**combination, fix: variants[high]}
        return combination

"""Try each fix on the job and, where the job does not fit, find the mildest combination that makes it fit."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from oomdoc.fixes.code import joined
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.registry import conflict_of, every_fix, missing_library
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import suggested_cards
from oomdoc.record.nccl import NCCL_BYTES
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import DISTURBED, FITS, MEMORY, MODEL
from oomdoc.record.schema import TriedFix
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.devices import Devices
from oomdoc.search.need import taken_bytes
from oomdoc.search.verdict import is_narrow
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

# All four are judgements.
_WORTHWHILE_SAVING = 0.03  # of the peak. A fix that saves less only lengthens the report, unless it makes the job fit
_MAX_CARD_COUNTS_TRIED = 3  # each doubles the last, so the third leaves a quarter of the first's state on a card
_CEILING_TOLERANCE = 0.04  # of the batch under a fix, which is only there to compare fixes by
_OWN_SWITCH_FACTOR = 0.6  # of a fix's intrusiveness: setting a script's switch intrudes less than pasting lines into it

Combination = dict[Fix, Edit]  # some fixes, each in one variant, from the mildest


class FoundFixes(NamedTuple):
    fixes: tuple[TriedFix, ...] = ()
    recommended: Options | None = None  # with the first fix, if that is enough on one card
    smallest_card: str | None = None  # that is enough, where no fix is


def find_fixes(devices: Devices, options: Options, plan: Plan, need: Outcome, pool: Executor) -> FoundFixes:
    """`need` is the watched run that shows what the job needs."""
    runner = devices.search_runner
    confirm_runner = devices.confirm_runner
    if not runner:
        return FoundFixes()
    on_card, whole = runner.on_card_and_whole(options)
    whole = dataclasses.replace(whole, case=whole.case or need.case)
    fits = on_card.fits and (not confirm_runner or confirm_runner.run(options).fits)
    chooser = FixChooser(runner, FixContext(options, plan, devices.card, whole), fits, pool)
    fixes = chooser.fixes()
    if chooser.recommended and confirm_runner and fixes:
        outcome = confirm_runner.run(chooser.recommended.applied_to(options))
        if outcome.kind != DISTURBED:
            first = dataclasses.replace(fixes[0], confirmed=outcome.fits, fits=outcome.fits, close_call=False)
            fixes = (first, *fixes[1:])
    if fits or chooser.recommended or not devices.simulator:
        return FoundFixes(fixes, chooser.recommended.applied_to(options) if chooser.recommended else None)
    cards = suggested_cards()
    assert need.breakdown
    tensor_bytes = need.breakdown.peak.tensor_bytes or 0
    large_enough = (card for card in cards if card.usable_bytes >= tensor_bytes)
    return FoundFixes(fixes, None, next((card.name for card in large_enough if runner.run(options, card).fits), None))


def untried_notes(devices: Devices, options: Options, plan: Plan) -> list[str]:
    """Which libraries would have let more fixes be tried."""
    runner = devices.search_runner
    if not options.fixes or not runner:
        return []
    on_card, whole = runner.on_card_and_whole(options)
    variants = {} if on_card.fits else _variants_for(runner, FixContext(options, plan, devices.card, whole))
    titles = {}  # by library: the mildest fix that needs it
    for fix in reversed(variants):
        if library := missing_library(fix):
            titles[library] = variants[fix][0].title
    return [f"To try {title} too, install {library}: pip install {library}" for library, title in titles.items()]


def _variants_for(runner: Runner, context: FixContext) -> dict[Fix, Sequence[Edit]]:
    """The variants of each fix that applies to this job, from the mildest fix."""
    offered = {}
    for fix in every_fix():
        can_be_measured = runner.engine.runs_cuda or fix.is_portable
        if not can_be_measured or conflict_of(fix, context.options):
            continue
        if variants := fix.offers(context):
            offered[fix] = variants

    def intrusiveness(fix: Fix) -> float:
        factor = _OWN_SWITCH_FACTOR if offered[fix][0].is_own_switch else 1
        return fix.intrusiveness_for(context) * factor

    return {fix: offered[fix] for fix in sorted(offered, key=intrusiveness)}


def combined(combination: Combination) -> Edit:
    """One edit that applies all of the combination."""
    edits = list(combination.values())
    if len(edits) == 1:
        return edits[0]
    arguments: tuple[str, ...] = ()
    if all(edit.arguments for edit in edits):
        arguments = tuple(word for edit in edits for word in edit.arguments)
    first_fix = next(iter(combination))
    return Edit(
        name=edits[0].name if first_fix.takes_more_cards else "combination",
        title=" + ".join(edit.title for edit in edits),
        changes=_merged(edit.changes for edit in edits),
        arguments=arguments,
        price="; ".join(edit.price for fix, edit in combination.items() if fix.saves != Saves.CACHE),
        code=joined(edit.code for edit in edits),
        is_own_switch=all(edit.is_own_switch for edit in edits),
    )


def _merged(all_changes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Merge changes to the options. A later one wins, except that a script's overridden switches add up."""
    merged: dict[str, Any] = {}
    for changes in all_changes:
        for name, value in changes.items():
            merged[name] = merged.get(name, ()) + value if name == "overridden" else value
    return merged


class FixChooser:
    """Tries the fixes that apply to one job on one card, and picks the combination to recommend.

    `find_fixes` makes one, calls `fixes`, and then reads `recommended`. search/cards.py makes one for each further card
    that the job does not fit, and calls only `mildest_fix`. The runner remembers its trials, so asking about a
    combination again costs nothing.
    """

    def __init__(self, runner: Runner, context: FixContext, fits: bool, pool: Executor) -> None:
        self.recommended: Edit | None = None  # if one card is enough for it
        self._runner = runner
        self._context = context
        self._fits = fits  # without any fix
        self._pool = pool
        self._takes_close_calls = False
        installed = {
            fix: variants for fix, variants in _variants_for(runner, context).items() if not missing_library(fix)
        }
        offered = {fix.option for fix in installed}
        self._variants = {fix: installed[fix] for fix in installed if offered.issuperset(fix.needs(context.options))}

    def fixes(self) -> tuple[TriedFix, ...]:
        """Every fix that is worth listing, the recommended one first."""
        singles = self._singles()
        chosen = None  # the mildest combination on one card
        sharded = None  # the one on the fewest cards
        if not self._fits:
            is_training = not self._context.options.inference
            is_state_too_large = self._weights_overflow()
            sharding = (
                self._pool.submit(self._fewest_cards) if is_state_too_large and is_training else None
            )  # meanwhile
            if not is_state_too_large or any(fix.freezes_weights for fix in self._variants):
                singles = list(self._pool.map(self._in_mildest_variants, singles))
                chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
                self.recommended = combined(chosen) if chosen else None
            if is_state_too_large:
                singles = [single for single in singles if all(fix.saves == Saves.STATE for fix in single)]
            # Only more cards train the same weights, so they stand beside a fix that freezes some.
            if not chosen or (is_training and any(fix.freezes_weights for fix in chosen)):
                sharded = sharding.result() if sharding else self._fewest_cards()
                sharded = sharded or self._lenient()._fewest_cards()
        listed = [combination for combination in (chosen, sharded) if combination]
        listed += [single for single in singles if single != chosen]
        best = chosen or sharded
        results = self._pool.map(lambda combination: self._try(combination, recommended=combination is best), listed)
        ranks = {
            tried: (not tried.recommended, not tried.fits, tried.close_call, combination is sharded, tried.device_bytes)
            for combination, tried in zip(listed, results, strict=True)
            if tried
        }
        return tuple(sorted(ranks, key=ranks.__getitem__))

    def mildest_fix(self) -> TriedFix | None:
        """Only the fix that `fixes` would recommend, if it takes one card."""
        if self._weights_overflow() and not any(fix.freezes_weights for fix in self._variants):
            return None
        singles = list(self._pool.map(self._in_mildest_variants, self._singles()))
        chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
        return self._try(chosen, recommended=True) if chosen else None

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
                needed = main.needs(self._context.options)
                fixes = [fix for fix in self._variants if fix is main or fix.option in needed]
                singles.append({fix: self._variants[fix][0] for fix in fixes})
        return singles

    def _is_complete(self, combination: Combination) -> bool:
        """Whether it has a fix, and all that its fixes need."""
        options = {fix.option for fix in combination}
        return bool(options) and all(options.issuperset(fix.needs(self._context.options)) for fix in combination)

    def _weights_overflow(self) -> bool:
        """Whether the gradients and their weights alone are too much for the card, whatever the batch."""
        before = self._context.outcome
        gradient_bytes = before.lasting_bytes - before.resting_bytes  # their weights take as much again
        return before.fits and 2 * gradient_bytes > self._context.card.total_bytes

    def _on_card(self, combination: Combination) -> Outcome:
        return self._runner.run(combined(combination).applied_to(self._context.options))

    def _can_run(self, combination: Combination) -> bool:
        _, whole = self._runner.on_card_and_whole(combined(combination).applied_to(self._context.options))
        return whole.fits

    def _try(self, combination: Combination, recommended: bool) -> TriedFix | None:
        """Measure a combination for the report. None if it cannot be run, or saves too little."""
        runner = self._runner
        before = self._context.outcome
        edit = combined(combination)
        options = edit.applied_to(self._context.options)
        on_card, outcome = runner.on_card_and_whole(options)
        if not outcome.fits:  # the job cannot take it, or a real card cannot tell what it needs
            return None
        if all(fix.saves == Saves.CACHE for fix in combination):
            saving = 1 - outcome.device_bytes / before.device_bytes
        else:
            saving = 1 - outcome.allocated_bytes / max(1, before.allocated_bytes)
        if saving < _WORTHWHILE_SAVING and (self._fits or not on_card.fits):
            return None
        ceiling = None
        has_cheap_trials = not self._context.plan.script and not options.compile
        if options.search and has_cheap_trials and all(fix.keeps_batch for fix in combination):
            ceiling = largest_batch(runner, options, on_card, outcome, tolerance=_CEILING_TOLERANCE).value or 0
        return TriedFix(
            name=edit.name,
            flags=() if self._context.plan.script else edit.flags,
            arguments=edit.arguments,
            own_settings=edit.is_own_switch,
            device_bytes=taken_bytes(runner, options),
            batch_ceiling=ceiling,
            title=edit.title,
            allocated_bytes=outcome.allocated_bytes,
            fits=on_card.fits,
            price=edit.price,
            code=str(edit.code),
            recommended=recommended,
            close_call=is_narrow(runner, options, on_card),
            engine=runner.engine.name,
        )

    def _mildest_combination(self, singles: list[Combination]) -> Combination | None:
        """Combine the fixes that are milder than the first that is enough alone. If they fail, take that one."""
        enough_alone = None
        milder: list[Fix] = []
        for single, outcome in zip(singles, self._pool.map(self._on_card, singles), strict=True):
            if self._is_enough(single):
                enough_alone = single
                break
            if outcome.kind in (FITS, MEMORY):
                milder += single
        doubtful = [] if enough_alone else [fix for fix in every_fix() if fix.may_backfire and fix in milder]
        together = self._together(milder, doubtful)
        return self._in_mildest_variants(self._pruned(together)) if together else enough_alone

    def _together(self, fixes: list[Fix], doubtful: list[Fix]) -> Combination | None:
        """All the fixes at their strongest, less as few of the `doubtful` as it takes to be enough."""
        for count in range(len(doubtful) + 1):
            for omitted in itertools.combinations(doubtful, count):
                combination = self._strongest([fix for fix in fixes if fix not in omitted])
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
        if not self._is_complete(combination):
            return False
        outcome = self._on_card(combination)
        if not outcome.fits:
            return False
        options = combined(combination).applied_to(self._context.options)
        is_free = all(fix.saves == Saves.CACHE for fix in combination)  # and so worth a try first
        return is_free or self._takes_close_calls or not is_narrow(self._runner, options, outcome)

    def _fewest_cards(self) -> Combination | None:
        """Shard over the fewest cards that are enough, with other fixes where activations are large.

        More cards do not divide the activations.
        """
        sharding = next((fix for fix in self._variants if fix.takes_more_cards), None)
        if not sharding or self._runner.is_real:
            return None
        extras = [fix for fix in every_fix() if fix.saves == Saves.ACTIVATIONS and fix in self._variants]
        extras = [fix for fix in extras if not fix.may_backfire or self._can_run({fix: self._variants[fix][-1]})]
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
        """Each fix in its strongest variant. Of two fixes that set the same option, only the milder is kept."""
        by_option = {fix.option: fix for fix in reversed(fixes)}
        return {fix: self._strongest_variant(fix) for fix in fixes if by_option[fix.option] is fix}

    def _strongest_variant(self, fix: Fix) -> Edit:
        """The strongest that the job takes. A script may refuse a micro-batch, as it may any batch."""
        variants = self._variants[fix]
        if fix.keeps_batch or not self._context.plan.script:
            return variants[-1]
        return next((edit for edit in reversed(variants) if self._on_card({fix: edit}).kind != MODEL), variants[-1])

    def _in_mildest_variants(self, combination: Combination) -> Combination:
        """The same fixes, each in the mildest variant that is enough, or the strongest if none is."""
        for fix in reversed(list(combination)):
            if fix.takes_more_cards:
                continue
            variants = list(self._variants[fix])
            del variants[variants.index(self._strongest_variant(fix)) + 1 :]
            low, high = 0, len(variants) - 1
            while low < high:
                middle = (low + high) // 2
                trying = {**combination, fix: variants[middle]}
                if self._is_enough(trying):
                    high = middle
                elif self._is_complete(trying) and self._on_card(trying).kind == MODEL:  # which says nothing of others
                    del variants[middle]
                    high -= 1
                else:
                    low = middle + 1
            combination = {**combination, fix: variants[high]}
        return combination

"""Try each technique on the job and, where it does not fit, find the mildest combination that makes it."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from oomdoc.fixes.code import joined
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.registry import conflict_of, every_fix, missing_library
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import suggested_cards
from oomdoc.record.nccl import NCCL_BYTES
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import DISTURBED, FITS, MEMORY
from oomdoc.record.schema import Peak, TriedFix
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.devices import Devices
from oomdoc.search.need import taken_bytes
from oomdoc.search.verdict import is_narrow
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

_WORTHWHILE_SAVING = 0.03
_MAX_CARD_COUNTS_TRIED = 3
_CEILING_TOLERANCE = 0.04  # of the batch under a fix, which is only there to compare fixes by
_OWN_SWITCH_FACTOR = 0.6  # setting a script's switch intrudes less than pasting lines into it

Combination = dict[Fix, Edit]  # a variant of each of some techniques


def find_fixes(
    devices: Devices, options: Options, plan: Plan, need: Peak, pool: Executor
) -> tuple[tuple[TriedFix, ...], str | None]:
    """The fixes and, where none is enough, the smallest card that is."""
    runner, confirm_runner = devices.search_runner, devices.confirm_runner
    if not runner:
        return (), None
    on_card, whole = runner.on_card_and_whole(options)
    fits = on_card.fits and (not confirm_runner or confirm_runner.run(options).fits)
    chooser = FixChooser(runner, FixContext(options, plan, devices.card, whole), fits, pool)
    fixes = chooser.fixes()
    if chooser.recommended and confirm_runner and fixes:
        outcome = confirm_runner.run(chooser.recommended.applied_to(options))
        if outcome.kind != DISTURBED:
            first = dataclasses.replace(fixes[0], confirmed=outcome.fits, fits=outcome.fits, close_call=False)
            fixes = (first, *fixes[1:])
    if fits or chooser.recommended or not devices.simulator:
        return fixes, None
    cards = suggested_cards()
    large_enough = (card for card in cards if card.usable_bytes >= (need.tensor_bytes or 0))
    return fixes, next((card.name for card in large_enough if runner.run(options, card).fits), None)


def untried_notes(devices: Devices, options: Options, plan: Plan) -> list[str]:
    """Which libraries would have let more fixes be tried."""
    if not options.fixes or not (runner := devices.search_runner):
        return []
    on_card, whole = runner.on_card_and_whole(options)
    variants = {} if on_card.fits else _variants_for(runner, FixContext(options, plan, devices.card, whole))
    missing = {library: variants[each][0].title for each in reversed(variants) if (library := missing_library(each))}
    return [f"To try {title} too, install {library}: pip install {library}" for library, title in missing.items()]


def _variants_for(runner: Runner, context: FixContext) -> dict[Fix, Sequence[Edit]]:
    """Of each technique that applies, from the mildest."""
    offered = {
        each: variants
        for each in every_fix()
        if (runner.engine.runs_cuda or each.is_portable) and not conflict_of(each, context.options)
        if (variants := each.offers(context))
    }

    def intrusiveness(technique: Fix) -> float:
        return technique.intrusiveness_for(context) * (_OWN_SWITCH_FACTOR if offered[technique][0].is_own_switch else 1)

    return {each: offered[each] for each in sorted(offered, key=intrusiveness)}


def combined(combination: Combination) -> Edit:
    edits = list(combination.values())
    if len(edits) == 1:
        return edits[0]
    return Edit(
        name=edits[0].name if next(iter(combination)).takes_more_cards else "combination",
        title=" + ".join(each.title for each in edits),
        changes=_merged(each.changes for each in edits),
        arguments=tuple(word for each in edits for word in each.arguments)
        if all(each.arguments for each in edits)
        else (),
        price="; ".join(each.price for technique, each in combination.items() if technique.saves != Saves.CACHE),
        code=joined(each.code for each in edits),
        is_own_switch=all(edit.is_own_switch for edit in edits),
    )


def _merged(changes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Each edit may add to the switches that a script has turned."""
    merged: dict[str, Any] = {}
    for name, value in (item for each in changes for item in each.items()):
        merged[name] = merged.get(name, ()) + value if name == "turned" else value
    return merged


class FixChooser:
    def __init__(self, runner: Runner, context: FixContext, fits: bool, pool: Executor) -> None:
        self._runner, self._context, self._fits, self._pool = runner, context, fits, pool
        self.recommended: Edit | None = None  # if one card is enough for it
        self._takes_close_calls = False
        at_hand = {
            each: variants for each, variants in _variants_for(runner, context).items() if not missing_library(each)
        }
        offered = {each.option for each in at_hand}
        self._variants = {each: at_hand[each] for each in at_hand if offered.issuperset(each.needs(context.options))}

    def fixes(self) -> tuple[TriedFix, ...]:
        singles = self._singles()
        chosen = spread = None
        if not self._fits:
            is_state_too_large = self._weights_overflow()
            is_spreading = is_state_too_large and not self._context.options.inference
            spreading = self._pool.submit(self._fewest_cards) if is_spreading else None  # meanwhile
            if not is_state_too_large or any(each.freezes_weights for each in self._variants):
                singles = list(self._pool.map(self._in_mildest_variants, singles))
                chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
                self.recommended = combined(chosen) if chosen else None
            if is_state_too_large:
                singles = [single for single in singles if all(each.saves == Saves.STATE for each in single)]
            # Only more cards train the same weights, so they stand beside a fix that freezes some.
            if not chosen or (not self._context.options.inference and any(each.freezes_weights for each in chosen)):
                spread = (spreading.result() if spreading else self._fewest_cards()) or self._lenient()._fewest_cards()
        listed = [*filter(None, (chosen, spread)), *(each for each in singles if each != chosen)]
        tried = self._pool.map(lambda each: self._try(each, each is (chosen or spread)), listed)
        ranks = {
            fix: (not fix.recommended, not fix.fits, fix.close_call, each is spread, fix.device_bytes)
            for each, fix in zip(listed, tried, strict=True)
            if fix
        }
        return tuple(sorted(ranks, key=ranks.__getitem__))

    def mildest_fix(self) -> TriedFix | None:
        """The first of `fixes` alone, if it takes one card."""
        if self._weights_overflow() and not any(each.freezes_weights for each in self._variants):
            return None
        singles = list(self._pool.map(self._in_mildest_variants, self._singles()))
        chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
        return self._try(chosen, recommended=True) if chosen else None

    def _lenient(self) -> "FixChooser":
        """A close call is better than no fix."""
        lenient = copy.copy(self)
        lenient._takes_close_calls = True
        return lenient

    def _singles(self) -> list[Combination]:
        """Each technique with only what it needs."""
        options = self._context.options
        return [
            {
                each: variants[0]
                for each, variants in self._variants.items()
                if each is main or each.option in main.needs(options)
            }
            for main in self._variants
            if not main.takes_more_cards
        ]

    def _is_complete(self, combination: Combination) -> bool:
        options = {each.option for each in combination}
        return bool(options) and all(options.issuperset(each.needs(self._context.options)) for each in combination)

    def _weights_overflow(self) -> bool:
        """Whether the gradients and their weights alone are too much for the card, whatever the batch."""
        before = self._context.outcome
        return before.fits and 2 * (before.lasting_bytes - before.resting_bytes) > self._context.card.total_bytes

    def _on_card(self, combination: Combination) -> Outcome:
        return self._runner.run(combined(combination).applied_to(self._context.options))

    def _can_run(self, combination: Combination) -> bool:
        return self._runner.on_card_and_whole(combined(combination).applied_to(self._context.options))[1].fits

    def _try(self, combination: Combination, recommended: bool) -> TriedFix | None:
        """None if it cannot be run, or saves too little."""
        runner, before, edit = self._runner, self._context.outcome, combined(combination)
        options = edit.applied_to(self._context.options)
        on_card, outcome = runner.on_card_and_whole(options)
        if not outcome.fits:  # the job cannot take it, or a real card cannot tell what it needs
            return None
        if all(each.saves == Saves.CACHE for each in combination):
            saving = 1 - outcome.device_bytes / before.device_bytes
        else:
            saving = 1 - outcome.allocated_bytes / max(1, before.allocated_bytes)
        if saving < _WORTHWHILE_SAVING and (self._fits or not on_card.fits):
            return None
        ceiling = None
        has_cheap_trials = not self._context.plan.script and not options.compile
        if options.search and has_cheap_trials and all(each.keeps_batch for each in combination):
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
        """Start from all that is milder than the first that is enough, and drop the most intrusive while it fits."""
        enough, usable = None, list[Fix]()
        for single, outcome in zip(singles, self._pool.map(self._on_card, singles), strict=True):
            if self._is_enough(single):
                enough = single
                break
            if outcome.kind in (FITS, MEMORY):
                usable += single
        doubtful = [] if enough else [each for each in every_fix() if each.may_backfire and each in usable]
        omissions = (each for count in range(len(doubtful) + 1) for each in itertools.combinations(doubtful, count))
        starts = (self._strongest([each for each in usable if each not in omitted]) for omitted in omissions)
        chosen = next((each for each in starts if self._is_enough(each)), None)
        if not chosen:
            return enough
        needed: list[Fix] = []
        for technique in reversed(chosen):
            fewer = {each: variant for each, variant in chosen.items() if each is not technique}
            if self._is_enough(fewer):
                chosen = fewer
                continue
            needed.append(technique)
            if self._is_enough(bare := {each: variant for each, variant in chosen.items() if each in needed}):
                return self._in_mildest_variants(bare)
        return self._in_mildest_variants(chosen)

    def _is_enough(self, combination: Combination) -> bool:
        if not self._is_complete(combination) or not (outcome := self._on_card(combination)).fits:
            return False
        options = combined(combination).applied_to(self._context.options)
        is_free = all(each.saves == Saves.CACHE for each in combination)  # and so worth a try first
        return is_free or self._takes_close_calls or not is_narrow(self._runner, options, outcome)

    def _fewest_cards(self) -> Combination | None:
        """With help where activations are large, since more cards do not divide those."""
        spreading = next((each for each in self._variants if each.takes_more_cards), None)
        if not spreading or self._runner.is_real:
            return None
        helpers = [each for each in every_fix() if each.saves == Saves.ACTIVATIONS and each in self._variants]
        helpers = [each for each in helpers if not each.may_backfire or self._can_run({each: self._variants[each][-1]})]
        needs_help = (self._context.outcome.batch_bytes or 0) >= self._context.card.usable_bytes - NCCL_BYTES
        for count in range(1 if needs_help else 0, len(helpers) + 1):
            variants = self._variants[spreading][:_MAX_CARD_COUNTS_TRIED]
            most_first = ({spreading: variant, **self._strongest(helpers[:count])} for variant in reversed(variants))
            if enough := list(itertools.takewhile(self._is_enough, most_first)):
                return self._in_mildest_variants(enough[-1])
        return None

    def _strongest(self, techniques: list[Fix]) -> Combination:
        """Of two that set the same option, the milder."""
        by_option = {each.option: each for each in reversed(techniques)}
        return {each: self._variants[each][-1] for each in techniques if by_option[each.option] is each}

    def _in_mildest_variants(self, combination: Combination) -> Combination:
        """The same techniques, each in the least variant that fits, or the strongest if none does."""
        for technique in [each for each in reversed(combination) if not each.takes_more_cards]:
            variants = self._variants[technique]
            low, high = 0, len(variants) - 1
            while low < high:
                middle = (low + high) // 2
                fits = self._is_enough({**combination, technique: variants[middle]})
                low, high = (low, middle) if fits else (middle + 1, high)
            combination = {**combination, technique: variants[high]}
        return combination

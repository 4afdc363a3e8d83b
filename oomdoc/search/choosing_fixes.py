"""Try each technique on the job and, where it does not fit, find the mildest combination that makes it."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

from oomdoc.fixes.code import joined
from oomdoc.fixes.fix import Patient, Remedy, Saves, Technique
from oomdoc.fixes.registry import conflict_of, every_technique, missing_library
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import NCCL_BYTES, suggested_cards
from oomdoc.record.options import Options
from oomdoc.record.schema import Fix, Peak
from oomdoc.search.ceilings import largest_batch
from oomdoc.search.devices import Bench
from oomdoc.search.need import taken_bytes
from oomdoc.search.verdict import is_narrow
from oomdoc.trials.outcome import DISTURBED, FITS, MEMORY, Outcome
from oomdoc.trials.runner import Runner

_WORTHWHILE_SAVING = 0.03
_MAX_CARD_COUNTS_TRIED = 3
_CEILING_TOLERANCE = 0.04  # of the batch under a fix, which is only there to compare fixes by
_OWN_SWITCH_FACTOR = 0.6  # setting a script's switch intrudes less than pasting lines into it

Prescription = dict[Technique, Remedy]  # a dose of each of some techniques


def find_fixes(
    bench: Bench, options: Options, plan: Plan, need: Peak, pool: Executor
) -> tuple[tuple[Fix, ...], str | None]:
    """The fixes and, where none is enough, the smallest card that is."""
    runner, confirmer = bench.scout, bench.confirmer
    if not runner:
        return (), None
    on_card, whole = runner.on_card_and_whole(options)
    fits = on_card.fits and (not confirmer or confirmer.run(options).fits)
    prescriber = Prescriber(runner, Patient(options, plan, bench.card, whole), fits, pool)
    fixes = prescriber.fixes()
    if prescriber.recommended and confirmer and fixes:
        outcome = confirmer.run(prescriber.recommended.applied_to(options))
        if outcome.kind != DISTURBED:
            first = dataclasses.replace(fixes[0], confirmed=outcome.fits, fits=outcome.fits, close_call=False)
            fixes = (first, *fixes[1:])
    if fits or prescriber.recommended or not bench.simulator:
        return fixes, None
    cards = suggested_cards()
    large_enough = (card for card in cards if card.usable_bytes >= (need.tensor_bytes or 0))
    return fixes, next((card.name for card in large_enough if runner.run(options, card).fits), None)


def untried_notes(bench: Bench, options: Options, plan: Plan) -> list[str]:
    """Which libraries would have let more fixes be tried."""
    if not options.fixes or not (runner := bench.scout):
        return []
    on_card, whole = runner.on_card_and_whole(options)
    doses = {} if on_card.fits else _doses_for(runner, Patient(options, plan, bench.card, whole))
    missing = {library: doses[each][0].title for each in reversed(doses) if (library := missing_library(each))}
    return [f"To try {title} too, install {library}: pip install {library}" for library, title in missing.items()]


def _doses_for(runner: Runner, patient: Patient) -> dict[Technique, Sequence[Remedy]]:
    """Of each technique that applies, from the mildest."""
    offered = {
        each: doses
        for each in every_technique()
        if (runner.engine.runs_cuda or each.is_portable) and not conflict_of(each, patient.options)
        if (doses := each.offers(patient))
    }

    def intrusiveness(technique: Technique) -> float:
        return technique.intrusiveness_for(patient) * (_OWN_SWITCH_FACTOR if offered[technique][0].is_own_switch else 1)

    return {each: offered[each] for each in sorted(offered, key=intrusiveness)}


def combined(prescription: Prescription) -> Remedy:
    remedies = list(prescription.values())
    if len(remedies) == 1:
        return remedies[0]
    return Remedy(
        name=remedies[0].name if next(iter(prescription)).takes_more_cards else "combination",
        title=" + ".join(each.title for each in remedies),
        changes=_merged(each.changes for each in remedies),
        arguments=tuple(word for each in remedies for word in each.arguments)
        if all(each.arguments for each in remedies)
        else (),
        price="; ".join(each.price for technique, each in prescription.items() if technique.saves != Saves.CACHE),
        code=joined(each.code for each in remedies),
    )


def _merged(changes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Each remedy may add to the switches that a script has turned."""
    merged: dict[str, Any] = {}
    for name, value in (item for each in changes for item in each.items()):
        merged[name] = merged.get(name, ()) + value if name == "turned" else value
    return merged


class Prescriber:
    def __init__(self, runner: Runner, patient: Patient, fits: bool, pool: Executor) -> None:
        self._runner, self._patient, self._fits, self._pool = runner, patient, fits, pool
        self.recommended: Remedy | None = None  # if one card is enough for it
        self._takes_close_calls = False
        at_hand = {each: doses for each, doses in _doses_for(runner, patient).items() if not missing_library(each)}
        offered = {each.option for each in at_hand}
        self._doses = {each: at_hand[each] for each in at_hand if offered.issuperset(each.needs(patient.options))}

    def fixes(self) -> tuple[Fix, ...]:
        singles = self._singles()
        chosen = spread = None
        if not self._fits:
            is_state_too_large = self._weights_overflow()
            is_spreading = is_state_too_large and not self._patient.options.inference
            spreading = self._pool.submit(self._fewest_cards) if is_spreading else None  # meanwhile
            if not is_state_too_large or any(each.freezes_weights for each in self._doses):
                singles = list(self._pool.map(self._in_least_doses, singles))
                chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
                self.recommended = combined(chosen) if chosen else None
            if is_state_too_large:
                singles = [single for single in singles if all(each.saves == Saves.STATE for each in single)]
            # Only more cards train the same weights, so they stand beside a fix that freezes some.
            if not chosen or (not self._patient.options.inference and any(each.freezes_weights for each in chosen)):
                spread = (spreading.result() if spreading else self._fewest_cards()) or self._lenient()._fewest_cards()
        listed = [*filter(None, (chosen, spread)), *(each for each in singles if each != chosen)]
        tried = self._pool.map(lambda each: self._try(each, each is (chosen or spread)), listed)
        ranks = {
            fix: (not fix.recommended, not fix.fits, fix.close_call, each is spread, fix.device_bytes)
            for each, fix in zip(listed, tried, strict=True)
            if fix
        }
        return tuple(sorted(ranks, key=ranks.__getitem__))

    def mildest_fix(self) -> Fix | None:
        """The first of `fixes` alone, if it takes one card."""
        if self._weights_overflow() and not any(each.freezes_weights for each in self._doses):
            return None
        singles = list(self._pool.map(self._in_least_doses, self._singles()))
        chosen = self._mildest_combination(singles) or self._lenient()._mildest_combination(singles)
        return self._try(chosen, recommended=True) if chosen else None

    def _lenient(self) -> "Prescriber":
        """A close call is better than no fix."""
        lenient = copy.copy(self)
        lenient._takes_close_calls = True
        return lenient

    def _singles(self) -> list[Prescription]:
        """Each technique with only what it needs."""
        options = self._patient.options
        return [
            {
                each: doses[0]
                for each, doses in self._doses.items()
                if each is main or each.option in main.needs(options)
            }
            for main in self._doses
            if not main.takes_more_cards
        ]

    def _is_complete(self, prescription: Prescription) -> bool:
        options = {each.option for each in prescription}
        return bool(options) and all(options.issuperset(each.needs(self._patient.options)) for each in prescription)

    def _weights_overflow(self) -> bool:
        """Whether the gradients and their weights alone are too much for the card, whatever the batch."""
        before = self._patient.outcome
        return before.fits and 2 * (before.lasting_bytes - before.resting_bytes) > self._patient.card.total_bytes

    def _on_card(self, prescription: Prescription) -> Outcome:
        return self._runner.run(combined(prescription).applied_to(self._patient.options))

    def _can_run(self, prescription: Prescription) -> bool:
        return self._runner.on_card_and_whole(combined(prescription).applied_to(self._patient.options))[1].fits

    def _try(self, prescription: Prescription, recommended: bool) -> Fix | None:
        """None if it cannot be run, or saves too little."""
        runner, before, remedy = self._runner, self._patient.outcome, combined(prescription)
        options = remedy.applied_to(self._patient.options)
        on_card, outcome = runner.on_card_and_whole(options)
        if not outcome.fits:  # the job cannot take it, or a real card cannot tell what it needs
            return None
        if all(each.saves == Saves.CACHE for each in prescription):
            saving = 1 - outcome.device_bytes / before.device_bytes
        else:
            saving = 1 - outcome.allocated_bytes / max(1, before.allocated_bytes)
        if saving < _WORTHWHILE_SAVING and (self._fits or not on_card.fits):
            return None
        ceiling = None
        if options.search and not options.compile and all(each.keeps_batch for each in prescription):
            ceiling = largest_batch(runner, options, on_card, outcome, tolerance=_CEILING_TOLERANCE).value or 0
        return Fix(
            name=remedy.name,
            flags=remedy.flags,
            arguments=remedy.arguments,
            device_bytes=taken_bytes(runner, options),
            batch_ceiling=ceiling,
            title=remedy.title,
            allocated_bytes=outcome.allocated_bytes,
            fits=on_card.fits,
            price=remedy.price,
            code=str(remedy.code),
            recommended=recommended,
            close_call=is_narrow(runner, options, on_card),
            engine=runner.engine.name,
        )

    def _mildest_combination(self, singles: list[Prescription]) -> Prescription | None:
        """Start from all that is milder than the first that is enough, and drop the most intrusive while it fits."""
        enough, usable = None, list[Technique]()
        for single, outcome in zip(singles, self._pool.map(self._on_card, singles), strict=True):
            if self._is_enough(single):
                enough = single
                break
            if outcome.kind in (FITS, MEMORY):
                usable += single
        doubtful = [] if enough else [each for each in every_technique() if each.may_backfire and each in usable]
        omissions = (each for count in range(len(doubtful) + 1) for each in itertools.combinations(doubtful, count))
        starts = (self._strongest([each for each in usable if each not in omitted]) for omitted in omissions)
        chosen = next((each for each in starts if self._is_enough(each)), None)
        if not chosen:
            return enough
        needed: list[Technique] = []
        for technique in reversed(chosen):
            fewer = {each: dose for each, dose in chosen.items() if each is not technique}
            if self._is_enough(fewer):
                chosen = fewer
                continue
            needed.append(technique)
            if self._is_enough(bare := {each: dose for each, dose in chosen.items() if each in needed}):
                return self._in_least_doses(bare)
        return self._in_least_doses(chosen)

    def _is_enough(self, prescription: Prescription) -> bool:
        if not self._is_complete(prescription) or not (outcome := self._on_card(prescription)).fits:
            return False
        options = combined(prescription).applied_to(self._patient.options)
        is_free = all(each.saves == Saves.CACHE for each in prescription)  # and so worth a try first
        return is_free or self._takes_close_calls or not is_narrow(self._runner, options, outcome)

    def _fewest_cards(self) -> Prescription | None:
        """With help where activations are large, since more cards do not divide those."""
        spreading = next((each for each in self._doses if each.takes_more_cards), None)
        if not spreading or self._runner.is_real:
            return None
        helpers = [each for each in every_technique() if each.saves == Saves.ACTIVATIONS and each in self._doses]
        helpers = [each for each in helpers if not each.may_backfire or self._can_run({each: self._doses[each][-1]})]
        needs_help = self._patient.outcome.growing_bytes >= self._patient.card.usable_bytes - NCCL_BYTES
        for count in range(1 if needs_help else 0, len(helpers) + 1):
            doses = self._doses[spreading][:_MAX_CARD_COUNTS_TRIED]
            most_first = ({spreading: dose, **self._strongest(helpers[:count])} for dose in reversed(doses))
            if enough := list(itertools.takewhile(self._is_enough, most_first)):
                return self._in_least_doses(enough[-1])
        return None

    def _strongest(self, techniques: list[Technique]) -> Prescription:
        """Of two that set the same option, the milder."""
        by_option = {each.option: each for each in reversed(techniques)}
        return {each: self._doses[each][-1] for each in techniques if by_option[each.option] is each}

    def _in_least_doses(self, prescription: Prescription) -> Prescription:
        """The same techniques, each in the least dose that fits, or the strongest if none does."""
        for technique in [each for each in reversed(prescription) if not each.takes_more_cards]:
            doses = self._doses[technique]
            low, high = 0, len(doses) - 1
            while low < high:
                middle = (low + high) // 2
                fits = self._is_enough({**prescription, technique: doses[middle]})
                low, high = (low, middle) if fits else (middle + 1, high)
            prescription = {**prescription, technique: doses[high]}
        return prescription

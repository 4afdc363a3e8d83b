"""Split the batch into micro-batches, and add up their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.editing.rewrites import NoSafeRewrite
from oomdoc.fixes.code import Code
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.scripts import results
from oomdoc.fixes.scripts.accumulating import accumulating, effects_of_each_batch
from oomdoc.fixes.scripts.training_step import names_that_space_steps
from oomdoc.jobs.plan import micro_batch_of
from oomdoc.jobs.settings.switches import Switch, named
from oomdoc.record.options import MAX_MICRO_BATCHES
from oomdoc.trials.outcome import Outcome

if TYPE_CHECKING:
    from oomdoc.jobs.model.placing import PlacedModel


_INTRUSIVENESS_WITHOUT_BATCH_NORM = 25  # it then learns the same, so it ranks before mixed precision
_INTRUSIVENESS_WHERE_LEARNING_CHANGES = 65  # after a plain smaller batch
_MOST_SWITCHES_TRIED = 3  # a judgement: each costs a trial
_FOLLOWING_SHARE = 0.9  # of the backwards that a step should have. A judgement: an epoch may cut one short


class Accumulation(Fix):
    title = "micro-batches"
    option = "accumulate"
    intrusiveness = 50
    saves = Saves.ACTIVATIONS
    may_backfire = True  # gradients are kept between micro-batches
    subject = "batch"
    keeps_batch = False
    is_portable = True
    switch_names = r"(?!eval).*accum.*|(n_)?(grad(ient)?_)?acc_(steps?|iters?)|grad_acc|update_freq"

    def most_saved_bytes(self, before: Outcome) -> float:
        return before.passing_bytes

    def intrusiveness_for(self, context: FixContext, variant: Edit) -> float:
        if isinstance(context, ScriptContext) and _changes_learning(variant, context):
            return _INTRUSIVENESS_WHERE_LEARNING_CHANGES
        share = 1 if context.plan.has_batch_norm else _INTRUSIVENESS_WITHOUT_BATCH_NORM / self.intrusiveness
        return share * super().intrusiveness_for(context, variant)

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if context.is_inference or self.is_on(context.options):
            return ()
        batch = context.options.batch or 1
        smallest_micro_batch = 2 if context.plan.has_batch_norm else 1
        counts = range(2, min(batch // smallest_micro_batch, MAX_MICRO_BATCHES) + 1)
        # Divisors keep the effective batch exact; powers of two serve for a prime batch.
        splits = {count for count in counts if batch % count == 0}
        if len(splits) < 2:
            splits |= {count for count in counts if count.bit_count() == 1}
        return [self._variant(context, parts, micro_batch_of(batch, parts)) for parts in sorted(splits)]

    def _variant(self, context: FixContext, parts: int, micro_batch: int) -> Edit:
        return Edit(
            name="gradient_accumulation",
            title=f"{parts} micro-batches of {micro_batch}",
            price=f"BatchNorm sees {micro_batch} at a time" if context.plan.has_batch_norm else "a little slower",
            changes={self.option: parts},
            code=Code(loop={"micro_batches": parts, "micro_batch": micro_batch}),
        )

    def before_placing(self, setup: "PlacedModel") -> None:
        setup.micro_batches = setup.options.accumulate

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        """By the first of the job's own settings that is seen to space its steps, or else by rewriting its loop."""
        knob = script.facts.batch_knob
        variants = self.variants(script) if knob and script.facts.turns_batch else ()
        if not knob or not variants:
            return ()
        before = script.training()
        for switch in self._candidates(script)[:_MOST_SWITCHES_TRIED]:
            edits = [_by_switch(variant, switch, script, lowers_batch=True) for variant in variants]
            if not before:  # on a card that it does not fit, so its name must do
                return edits
            after = script.training(edits[0])
            wanted = _parts(edits[0]) * before.backwards_per_step
            if not after or after.backwards_per_step < _FOLLOWING_SHARE * wanted:
                continue
            if results.shrinking(before, after) < _parts(edits[0]) ** 1.5:  # nearer to that than to its square
                return edits
            return [_by_switch(variant, switch, script, lowers_batch=False) for variant in variants]  # the job divides
        if before and before.backwards_per_step > len(script.sites.backwards):
            raise NoSafeRewrite("it accumulates already, and no setting for that was found")
        divided = [_by_rewriting(variant, script, divides_loss=True) for variant in variants]
        if results.OTHER_SCALE not in _of_learning(divided[0], script):
            return divided
        whole = [_by_rewriting(variant, script, divides_loss=False) for variant in variants]
        return divided if results.OTHER_SCALE in _of_learning(whole[0], script) else whole

    def _candidates(self, script: ScriptContext) -> list[Switch]:
        switches, words = script.facts.switches, names_that_space_steps(script.sites, script.code)
        likely = dict.fromkeys([*named(switches, self.switch_names), *(one for one in switches if one.name in words)])
        return [one for one in likely if one != script.facts.batch_knob and one.takes(2) and script.can_set(one, 2)]

    def judged(self, variant: Edit, script: ScriptContext) -> Edit:
        before, after = script.training(), script.training(variant)
        if not (before and after):
            return dataclasses.replace(variant, price=results.UNKNOWN)
        runs = script.whole_run(), script.whole_run(variant)
        if differences := [*results.of_learning(before, after), *results.of_length(*runs)]:
            return dataclasses.replace(variant, price="; ".join(differences))
        batch, samples = script.options.batch or 1, script.facts.largest_batch
        details = [*results.of_details(before, after), *effects_of_each_batch(script, bool(variant.rewrites))]
        if batch % _parts(variant):
            return dataclasses.replace(variant, price="; ".join(["a slightly larger effective batch", *details]))
        step_samples = (script.facts.loader_batch or 0) * before.backwards_per_step
        has_whole_steps = not step_samples or (samples and samples % step_samples == 0)
        if not (runs[0] and runs[1]):
            details = details or [results.UNKNOWN]
        elif not has_whole_steps or runs[0].total_steps != runs[1].total_steps:
            details = details or ["an epoch's last step may differ"]
        if details:
            return dataclasses.replace(variant, price="; ".join(["the same effective batch", *details]))
        return dataclasses.replace(variant, price="each logged loss is a micro-batch's", same_results=True)


def _parts(variant: Edit) -> int:
    return variant.changes[Accumulation.option]


def _micro_batch(variant: Edit, script: ScriptContext) -> int:
    return micro_batch_of(script.options.batch or 1, _parts(variant))


def _by_switch(variant: Edit, switch: Switch, script: ScriptContext, lowers_batch: bool) -> Edit:
    knob = script.facts.batch_knob
    assert knob
    more = (switch, (switch.value or 1) * _parts(variant))
    if not lowers_batch:
        return variant.by_settings(more)
    totals = ((total, total.value) for total in knob.followers)  # which stay as they are
    return variant.by_settings((knob, _micro_batch(variant, script)), more, *totals)


def _by_rewriting(variant: Edit, script: ScriptContext, divides_loss: bool) -> Edit:
    assert script.facts.batch_knob
    smaller = variant.by_settings((script.facts.batch_knob, _micro_batch(variant, script)))
    return smaller.by_rewrites(accumulating(script, _parts(variant), divides_loss))


def _of_learning(variant: Edit, script: ScriptContext) -> list[str]:
    before, after = script.training(), script.training(variant)
    return list(results.of_learning(before, after)) if before and after else []


def _changes_learning(variant: Edit, script: ScriptContext) -> bool:
    """A rewritten loop is also run to its end, since the script may count its batches as steps."""
    if _of_learning(variant, script):
        return True
    if not variant.rewrites:
        return False
    if any(effects_of_each_batch(script, is_rewritten=True)):
        return True
    whole = script.whole_run()
    return bool(whole) and any(results.of_length(whole, script.whole_run(variant)))

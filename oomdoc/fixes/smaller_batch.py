"""A smaller batch. In inference it costs only time."""

import dataclasses
from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.scripts import results
from oomdoc.record.outcome_kinds import FITS

_INTRUSIVENESS_IN_INFERENCE = 4  # after the cures


class SmallerBatch(Fix):
    title = "a smaller batch"
    intrusiveness = 52
    saves = Saves.ACTIVATIONS
    only_shrinks_job = True
    subject = "batch"
    keeps_batch = False
    is_portable = True

    def intrusiveness_for(self, context: FixContext, variant: Edit) -> float:
        is_batch = not context.plan.script or context.plan.script.turns_batch
        return _INTRUSIVENESS_IN_INFERENCE if context.is_inference and is_batch else self.intrusiveness

    def variants(self, context: FixContext) -> Sequence[Edit]:
        """A model that trains keeps its batch by micro-batches, which oomdoc's own loop can always take."""
        batches = halvings(context.options.batch or 1) if context.is_inference else ()
        return [Edit("smaller_batch", f"batch {batch}", "slower", {"batch": batch}) for batch in batches]

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        """From the safe batch down. Where time ran out before that was found, those that were seen to fit."""
        knob, batch = script.facts.batch_knob, script.options.batch
        if not knob or not batch:
            return ()
        safe = script.ceilings.safe_batch if script.ceilings else None
        batches = [safe, *halvings(safe)] if safe and safe < batch else halvings(batch)
        if script.runner.budget.ended_by and not safe:
            points = reversed(script.runner.points_for(script.options))
            batches = [point.batch for point in points if point.outcome == FITS and point.size == script.options.size]
        values = map(knob.value_at, batches)
        name = "batch" if script.facts.turns_batch else knob.spelling.rstrip("=")
        price = "a smaller effective batch" if script.facts.turns_batch else "a smaller job"
        return [Edit("smaller_batch", f"{name} {value}", price).by_settings((knob, value)) for value in values]

    def judged(self, variant: Edit, script: ScriptContext) -> Edit:
        if not (script.is_inference and script.facts.turns_batch):
            return variant
        ((_, batch),) = variant.settings
        share = batch / (script.options.batch or 1)
        differences = results.of_inference(script.training(), script.training(variant), share)
        return dataclasses.replace(variant, price="a little slower", same_results=True).differing(*differences)


def halvings(count: int) -> list[int]:
    return [count >> times for times in range(1, count.bit_length())]

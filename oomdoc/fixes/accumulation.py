"""Split the batch into micro-batches, and add up their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.compat import patches
from oomdoc.fixes.code import Code, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import by_switches, instruction, placed
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.command.switches import named
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import MAX_MICRO_BATCHES

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import Setup


_INTRUSIVENESS_WHERE_EXACT = 25


class Accumulation(Fix):
    option = "accumulate"
    intrusiveness = 50
    saves = Saves.ACTIVATIONS
    may_backfire = True  # gradients are kept between micro-batches
    keeps_batch = False
    is_portable = True
    switch_names = r"(n_)?(grad(ient)?_?)?accum(ulate|ulation)?(_(steps?|iters?|grad|grad_batches))?|grad_acc(_steps)?"

    def intrusiveness_for(self, context: FixContext) -> int:
        return self.intrusiveness if context.plan.has_batch_norm else _INTRUSIVENESS_WHERE_EXACT

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if context.options.inference or self.is_on(context.options):
            return ()
        batch, smallest = context.options.batch or 1, 2 if context.plan.has_batch_norm else 1
        counts = range(2, min(batch // smallest, MAX_MICRO_BATCHES) + 1)
        # Divisors keep the effective batch exact; powers of two serve for a prime batch.
        splits = {each for each in counts if batch % each == 0}
        if len(splits) < 2:
            splits |= {each for each in counts if each.bit_count() == 1}
        return [self._variant(context, parts, -(-batch // parts)) for parts in sorted(splits)]

    def _variant(self, context: FixContext, parts: int, micro_batch: int) -> Edit:
        return Edit(
            name="gradient_accumulation",
            title=f"{parts} micro-batches of {micro_batch}",
            changes={self.option: parts},
            price=f"BatchNorm sees {micro_batch} at a time" if context.plan.has_batch_norm else "a little slower",
            code=Code(loop={"micro_batches": parts, "micro_batch": micro_batch}),
        )

    def before_placing(self, setup: "Setup") -> None:
        setup.micro_batches = setup.options.accumulate

    def for_script(self, variant: Edit, context: FixContext) -> Edit | None:
        script, batch, parts = context.plan.script, context.options.batch, variant.changes[self.option]
        if not (script and script.batch_knob and batch and context.plan.stop_point.trains):
            return None
        micro_batch = -(-batch // parts)
        smaller = (script.batch_knob, micro_batch)
        if batch % parts == 0:
            price = (
                f"the same effective batch; {variant.price}"
                if context.plan.has_batch_norm
                else "the same effective batch"
            )
            variant = dataclasses.replace(variant, price=price)
        if own := next((each for each in named(script.switches, self.switch_names) if each.is_count), None):
            more = (own, own.value * parts)
            is_frameworks = any(each.owner for each in named(script.switches, own.name))  # and so known to multiply
            return by_switches(
                variant,
                [smaller, more],
                {"batch": micro_batch, "turned": (more,), "effective_batch": None if is_frameworks else batch},
            )
        code = dataclasses.replace(placed(variant, script).code, setup=once(instruction(*smaller)).setup)
        return dataclasses.replace(variant, changes={**variant.changes, "batch": micro_batch}, code=code)

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        """Each step then holds what a second micro-batch does: the gradients of the first."""
        for point in patches.ZERO_GRADIENTS:
            point.wrap(lambda zero, owner, *_, **__: zero(owner, set_to_none=False))

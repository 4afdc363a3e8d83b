"""Split the batch into micro-batches, and add up their gradients."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.compat import patches
from oomdoc.fixes.code import Code, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import by_switches, instruction, placed
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan, micro_batch_of
from oomdoc.jobs.settings.switches import named
from oomdoc.record.options import MAX_MICRO_BATCHES

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


_INTRUSIVENESS_WHERE_EXACT = 25  # without BatchNorm the results are the same, so it ranks before mixed precision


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
            changes={self.option: parts},
            price=f"BatchNorm sees {micro_batch} at a time" if context.plan.has_batch_norm else "a little slower",
            code=Code(loop={"micro_batches": parts, "micro_batch": micro_batch}),
        )

    def before_placing(self, setup: "PlacedModel") -> None:
        setup.micro_batches = setup.options.accumulate

    def for_script(self, variant: Edit, context: FixContext) -> Edit | None:
        script = context.plan.script
        batch = context.options.batch
        parts = variant.changes[self.option]
        if not (script and script.batch_knob and script.turns_batch and batch and script.trains):
            return None
        micro_batch = micro_batch_of(batch, parts)
        smaller = (script.batch_knob, micro_batch)
        if batch % parts == 0:
            price = "the same effective batch"
            if context.plan.has_batch_norm:
                price += f"; {variant.price}"
            variant = dataclasses.replace(variant, price=price)
        own = next((switch for switch in named(script.switches, self.switch_names) if switch.is_count), None)
        if own:
            more = (own, own.value * parts)
            # A framework's setting is known to multiply the batch. A script's own has to show that it does.
            is_frameworks = any(switch.owner for switch in named(script.switches, own.name))
            totals = tuple((total, total.value) for total in script.batch_knob.followers)  # which stay as they are
            changes = {"batch": micro_batch, "overridden": (more, *totals)}
            return by_switches(
                variant, [smaller, more], changes | {"effective_batch": None if is_frameworks else batch}
            )
        code = dataclasses.replace(placed(variant, script).code, setup=once(instruction(*smaller)).setup)
        return dataclasses.replace(variant, changes={**variant.changes, "batch": micro_batch}, code=code)

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        """Keep the gradients between steps, so that each step holds what a second micro-batch would."""
        for point in patches.ZERO_GRADIENTS:
            point.wrap(lambda zero, owner, *_, **__: zero(owner, set_to_none=False))

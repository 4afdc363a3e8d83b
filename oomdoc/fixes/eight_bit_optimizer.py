"""AdamW with its two moments in 8 bits, with bitsandbytes. The paged one lets them spill into the host's memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.fixes.code import Stage, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import SettingValues
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints

_KINDS = {
    "adamw-8bit": ("AdamW8bit", "8-bit AdamW", "rounds the optimizer's state"),
    "paged-adamw-8bit": ("PagedAdamW8bit", "paged 8-bit AdamW", "slower; its state spills to RAM"),
}


class EightBitOptimizer(Fix):
    option = "optimizer"
    intrusiveness = 55
    saves = Saves.STATE
    library = "bitsandbytes"
    switch_names = "optim"
    works_from_outside = True

    def is_on(self, options: Options) -> bool:
        return (options.optimizer or "").lower() in _KINDS

    def variants(self, context: FixContext) -> Sequence[Edit]:
        in_use = (context.outcome.optimizer or "").removesuffix(", fused")
        if not context.has_large_state or context.options.fsdp or in_use not in ("Adam", "AdamW", "AdamW8bit"):
            return ()
        return [
            Edit(
                name="8bit_optimizer",
                title=title,
                changes={self.option: flag},
                price=price,
                code=once(
                    "import bitsandbytes",
                    f"optimizer = bitsandbytes.optim.{class_name}(model.parameters())",
                    stage=Stage.OPTIMIZER,
                ),
            )
            for flag, (class_name, title, price) in _KINDS.items()
            if class_name != in_use
        ]

    def setting_values(self, variant: Edit) -> SettingValues:
        return {self.switch_names: [variant.changes[self.option].replace("-", "_")]}

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        from oomdoc.jobs.model.optimizers import make_optimizer

        script.replace_optimizers(lambda weights: make_optimizer(options.optimizer or "", weights))

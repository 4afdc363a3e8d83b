"""Step the optimizer one tensor at a time, without temporaries for all of them at once."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.fixes.code import Stage, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves

if TYPE_CHECKING:
    import torch


class NoForeach(Fix):
    option = "foreach"
    intrusiveness = 20
    saves = Saves.STATE
    is_portable = True
    works_from_outside = True

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if not context.outcome.optimizer_uses_foreach:
            return ()
        code = once(
            "for group in optimizer.param_groups:", '    group["foreach"] = False', stage=Stage.OPTIMIZER_SETTINGS
        )
        return [Edit("no_foreach", "no foreach spike", {self.option: False}, "a slower optimizer step", code)]

    def on_optimizer(self, optimizer: "torch.optim.Optimizer") -> None:
        for group in optimizer.param_groups:
            group["foreach"] = False

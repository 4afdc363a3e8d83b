"""An optimizer that keeps less for each weight."""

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


class LighterOptimizer(Fix):
    option = "optimizer"
    intrusiveness = 60
    saves = Saves.STATE
    is_portable = True
    works_from_outside = True
    switch_names = "optim|optimizer|opt"

    def is_on(self, options: Options) -> bool:
        return (options.optimizer or "").lower() in ("adafactor", "sgd")

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if context.outcome.optimizer in (None, "SGD", "Adafactor"):
            return ()
        version = tuple(int(part) for part in context.outcome.torch_version.split(".")[:2])
        name, settings = ("Adafactor", "") if version >= (2, 5) else ("SGD", ", lr=0.01")
        code = once(f"optimizer = torch.optim.{name}(model.parameters(){settings})", stage=Stage.OPTIMIZER)
        return [
            Edit("lighter_optimizer", f"the {name} optimizer", {self.option: name.lower()}, "trains differently", code)
        ]

    def setting_values(self, variant: Edit) -> SettingValues:
        return {self.switch_names: [variant.changes[self.option]]}

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        from oomdoc.jobs.model.optimizers import make_optimizer

        script.replace_optimizers(lambda weights: make_optimizer(options.optimizer or "", weights))

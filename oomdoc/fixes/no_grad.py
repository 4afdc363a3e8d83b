"""Turn gradients off around a script's forward pass that no backward follows."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.findings.gradients import grad_in_eval
from oomdoc.fixes.code import once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options
from oomdoc.system import frames

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints


class NoGrad(Fix):
    option = "no_grad_at"
    intrusiveness = 1
    saves = Saves.ACTIVATIONS
    works_from_outside = True

    def is_on(self, options: Options) -> bool:
        return isinstance(options, ScriptOptions) and bool(options.no_grad_at)

    def variants(self, context: FixContext) -> Sequence[Edit]:
        case = context.outcome.case
        found = grad_in_eval(case) if case and context.plan.script else None
        if not found or not found.file:
            return ()
        place = f"{found.file}:{found.line}"
        code = once(f"# around {place}", "with torch.no_grad():", "    ...")
        return [Edit("no_grad", f"no_grad around {place}", {self.option: ((found.file, found.line),)}, "free", code)]

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        import torch

        def without_gradients(_: object, call: Callable[[], Any]) -> Any:
            with torch.set_grad_enabled(torch.is_grad_enabled() and frames.users_place() not in options.no_grad_at):
                return call()

        script.around_call.append(without_gradients)

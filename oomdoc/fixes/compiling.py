"""torch.compile. It is measured where it is asked for, and never suggested."""

from typing import TYPE_CHECKING, Any

from oomdoc.fixes.fix import Fix

if TYPE_CHECKING:
    from oomdoc.jobs.model.placing import PlacedModel


class Compiling(Fix):
    option = "compile"
    intrusiveness = 80

    def after_placing(self, setup: "PlacedModel") -> None:
        import torch

        model: Any = setup.model
        if setup.uses_training_step:  # which need not call `forward` at all
            model.training_step = torch.compile(model.training_step)
        else:
            model.compile()

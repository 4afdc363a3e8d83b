"""Compute a language model's loss a few tokens at a time, so that the logits of all tokens never exist at once."""

import functools
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.fixes.chunked_loss_code import chunk_loss
from oomdoc.fixes.code import once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


class ChunkedLoss(Fix):
    option = "chunked_loss"
    intrusiveness = 22
    saves = Saves.ACTIVATIONS
    may_backfire = True  # some models cannot take it
    works_from_outside = True

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if context.options.inference or self.is_on(context.options) or not context.plan.predicts_next_token:
            return ()
        code = once(inspect.getsource(chunk_loss), "chunk_loss(model)")
        return [Edit("chunked_loss", "a chunked loss", {self.option: True}, "a little slower", code)]

    def before_placing(self, setup: "PlacedModel") -> None:
        if not setup.plan.predicts_next_token:
            raise UsageError(
                "--chunked-loss needs a transformers model that predicts the next token and is given labels, "
                f"which {setup.plan.model} is not. Drop that flag."
            )
        use_chunked_loss(setup.model)

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        script.on_built.append(use_chunked_loss)


def use_chunked_loss(model: Any) -> None:
    """Change the model in place to compute its loss in chunks.

    Its first step is refused if it changes its logits in a way that `chunk_loss` does not.
    """
    forward, head = model.forward, model.get_output_embeddings()

    @functools.wraps(forward)
    def checked(*args: Any, **kwargs: Any) -> Any:
        made = []
        with head.register_forward_hook(lambda *call: made.append(call[-1])):
            output = forward(*args, **kwargs)
        if not made or output.logits is not made[-1]:
            raise UsageError(f"{type(model).__name__} scales its logits, which --chunked-loss cannot follow. Drop it.")
        return output

    if not getattr(model.config.get_text_config(), "final_logit_softcapping", None):
        model.forward = checked
    chunk_loss(model)

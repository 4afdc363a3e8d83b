"""Have a transformers Trainer move each validation batch's predictions to the host, and not join them on the card."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext


class EvalAccumulation(Fix):
    intrusiveness = 5
    saves = Saves.ACTIVATIONS
    switch_names = "eval_accumulation_steps"

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        setting = script.own_switch({self.switch_names: [1]})
        if not setting or not (script.facts.validates or script.is_inference):
            return ()
        price = "they gather in RAM instead"
        return [Edit("eval_accumulation", "predictions on the host", price, same_results=True).by_settings(setting)]

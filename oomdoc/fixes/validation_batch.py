"""A smaller batch for validation, in a script that has a switch for it."""

from collections.abc import Sequence

from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.fixes.smaller_batch import halvings
from oomdoc.jobs.settings.switches import VALIDATION_BATCH_NAMES, named


class ValidationBatch(Fix):
    title = "a smaller validation batch"
    intrusiveness = 5
    saves = Saves.ACTIVATIONS
    switch_names = VALIDATION_BATCH_NAMES

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        counts = (switch for switch in named(script.facts.switches, self.switch_names) if switch.is_count)
        switch = next((switch for switch in counts if script.can_set(switch, 1)), None)
        if not switch or not script.facts.validates:
            return ()
        # The Trainer weighs each batch by its size. A loop of the script's own may not.
        is_trainers = switch.name == "per_device_eval_batch_size" and bool(script.sites.trainers)
        price = FREE if is_trainers else "the same training; a mean over validation batches may move"
        return [
            Edit("validation_batch", f"validation batch {batch}", price, same_results=is_trainers).by_settings(
                (switch, batch)
            )
            for batch in halvings(switch.value)
        ]

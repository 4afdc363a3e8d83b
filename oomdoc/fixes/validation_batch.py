"""A smaller batch for validation, in a script that has a switch for it."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import by_switches
from oomdoc.jobs.command.switches import VALIDATION_BATCH_NAMES, named
from oomdoc.record.options import Options


class ValidationBatch(Fix):
    option = "turned"
    intrusiveness = 2
    saves = Saves.ACTIVATIONS
    switch_names = VALIDATION_BATCH_NAMES

    def is_on(self, options: Options) -> bool:
        return False  # the script's own switch does it all

    def variants(self, context: FixContext) -> Sequence[Edit]:
        script = context.plan.script
        switches = (
            named(script.switches, self.switch_names) if script and context.plan.stop_point.reaches_validation else []
        )
        switch = next((each for each in switches if each.is_count), None)
        if not switch:
            return ()
        settings = [((switch, switch.value >> halvings),) for halvings in range(1, switch.value.bit_length())]
        return [
            by_switches(
                Edit("validation_batch", f"validation batch {each[0][1]}", {}, "free"), each, {self.option: each}
            )
            for each in settings
        ]

    def for_script(self, variant: Edit, context: FixContext) -> Edit:
        return variant

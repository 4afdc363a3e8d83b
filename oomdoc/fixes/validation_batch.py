"""A smaller batch for validation, in a script that has a switch for it."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import by_switches
from oomdoc.jobs.settings.switches import VALIDATION_BATCH_NAMES, named
from oomdoc.record.options import Options


class ValidationBatch(Fix):
    option = "overridden"
    intrusiveness = 2
    saves = Saves.ACTIVATIONS
    switch_names = VALIDATION_BATCH_NAMES

    def is_on(self, options: Options) -> bool:
        return False  # the script's own switch does it all

    def variants(self, context: FixContext) -> Sequence[Edit]:
        script = context.plan.script
        if not script or not script.validates:
            return ()
        counts = [switch for switch in named(script.switches, self.switch_names) if switch.is_count]
        if not counts:
            return ()
        switch = counts[0]
        variants = []
        for halvings in range(1, switch.value.bit_length()):
            batch = switch.value >> halvings
            settings = ((switch, batch),)
            edit = Edit("validation_batch", f"validation batch {batch}", {}, "free")
            variants.append(by_switches(edit, settings, {self.option: settings}))
        return variants

    def for_script(self, variant: Edit, context: FixContext) -> Edit:
        return variant

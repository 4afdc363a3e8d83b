"""Give the key-value cache its full length at once, so that it is never copied to grow."""

from collections.abc import Sequence

from oomdoc.fixes.code import once
from oomdoc.fixes.fix import Patient, Remedy, Saves, Technique


class StaticCache(Technique):
    option = "static_cache"
    intrusiveness = 15
    saves = Saves.ACTIVATIONS
    may_backfire = True  # attention then takes a mask

    def doses(self, patient: Patient) -> Sequence[Remedy]:
        if not patient.options.generate or self.is_on(patient.options):
            return ()
        code = once('model.generation_config.update(cache_implementation="static", disable_compile=True)')
        return [Remedy("static_cache", "a static cache", {self.option: True}, "same results", code)]

"""Leave out an optional validation, by dropping the flag that asks for it. It is a last resort."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.jobs.launching.typed import typed_words
from oomdoc.jobs.settings.switches import named


class NoValidation(Fix):
    intrusiveness = 88
    saves = Saves.ACTIVATIONS | Saves.STATE
    only_shrinks_job = True
    switch_names = "validation_prompts?|do_(eval|predict)"  # of diffusers' and transformers' training scripts

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        typed = {word.partition("=")[0] for word in typed_words(script.options)}
        flags = [flag for flag in named(script.facts.switches, self.switch_names) if typed.intersection(flag.aliases)]
        if not flags or script.is_inference or (script.ceilings and script.ceilings.safe_batch):
            return ()
        edit = Edit("no_validation", f"no {' or '.join(flag.spelling for flag in flags)}", "it no longer validates")
        return [edit.by_settings(*((flag, None) for flag in flags))]

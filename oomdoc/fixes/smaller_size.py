"""Smaller pictures or shorter sequences, in a script that has a setting for them."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext

_SHARES = (0.875, 0.75, 0.5, 0.25)  # of the size. They keep most sizes a multiple of the model's stride


class SmallerSize(Fix):
    title = "a smaller size"
    intrusiveness = 85
    saves = Saves.ACTIVATIONS
    only_shrinks_job = True

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        knob, size, ceilings = script.facts.size_knob, script.options.size, script.ceilings
        if not knob or not size or (ceilings and ceilings.safe_batch):  # a smaller batch would do, and harms less
            return ()
        sides = {int(share * size[0]) for share in _SHARES} | set((ceilings and ceilings.size) or ())
        return [
            Edit("smaller_size", f"size {side}", "smaller inputs").by_settings((knob, side))
            for side in sorted(sides, reverse=True)
            if 0 < side < size[0]
        ]

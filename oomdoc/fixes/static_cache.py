"""Give the key-value cache its full length at once, so that it is never copied to grow."""

from collections.abc import Sequence

from oomdoc.fixes.code import once
from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves


class StaticCache(Fix):
    option = "static_cache"
    intrusiveness = 15
    saves = Saves.ACTIVATIONS
    may_backfire = True  # attention then takes a mask

    def variants(self, context: FixContext) -> Sequence[Edit]:
        if not context.options.generate or self.is_on(context.options):
            return ()
        code = once('model.generation_config.update(cache_implementation="static", disable_compile=True)')
        return [Edit("static_cache", "a static cache", FREE, {self.option: True}, code, same_results=True)]

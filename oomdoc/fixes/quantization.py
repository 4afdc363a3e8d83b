"""Keep the linear layers' weights in 8 or 4 bits, with bitsandbytes. They cannot be trained then.

A config can ask for the same, so the effect is part of placing a model: jobs/model/libraries/quantizing.py.
"""

from collections.abc import Iterator, Sequence

from oomdoc.editing.rewrites import Rewrite
from oomdoc.fixes.code import BITS_SETTINGS, Code
from oomdoc.fixes.context import DTYPES
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.scripts.switching import SettingValues
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.record.options import UNQUANTIZED, Options

_SWITCHES = {"nf4": "load_in_4bit", "int8": "load_in_8bit"}


class Quantizing(Fix):
    title = "quantised weights"
    option = "quantize"
    intrusiveness = 75
    saves = Saves.STATE
    conflicts = ("fsdp",)
    library = "bitsandbytes"
    freezes_weights = True
    switch_names = "|".join(_SWITCHES.values())

    def is_on(self, options: Options) -> bool:
        return options.quantize not in (None, UNQUANTIZED)

    def needs(self, context: FixContext) -> tuple[str, ...]:
        options = context.options
        has_adapters = isinstance(options, ScriptOptions) and options.has_adapters
        return () if context.is_inference or options.lora or has_adapters else ("lora",)

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options, plan = context.options, context.plan
        is_saved_quantized = plan.quantization and not options.quantize
        if not context.is_pretrained or not context.has_large_state or is_saved_quantized or options.quantize == "nf4":
            return ()
        names = ("int8", "nf4") if context.is_inference and options.quantize != "int8" else ("nf4",)
        return [
            Edit(
                name="quantization",
                title=f"{8 if name == 'int8' else 4}-bit weights",
                changes={self.option: name},
                price="less accurate",
                code=Code(loading={**context.loading, "quantization": name}),
            )
            for name in names
        ]

    def setting_values(self, variant: Edit) -> SettingValues:
        return {_SWITCHES[variant.changes[self.option]]: [True]}

    def rewrites(self, variant: Edit, script: ScriptContext) -> Iterator[Rewrite]:
        """Give the settings to `from_pretrained`, or to a trainer that loads the model by its name."""
        assert script.sites.model
        trainers = (one.kind for one in script.sites.trainers if "quantization_config" in one.abilities)
        file, call = script.code.call_of(script.sites.model.stack, "from_pretrained", *trainers)
        config, imports = file.importing("transformers", "BitsAndBytesConfig", call)
        is_mixed = script.plan.uses_autocast and script.plan.precision == "fp32"
        dtype = DTYPES[script.half_precision if is_mixed else script.plan.precision]
        settings = BITS_SETTINGS[variant.changes[self.option]].replace("=dtype", f'="{dtype}"').replace("\n", "\n    ")
        yield from (*imports, file.set_keyword(call, "quantization_config", f"{config}({settings})"))

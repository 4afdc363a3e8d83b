"""Keep the linear layers' weights in 8 or 4 bits, with bitsandbytes. They cannot be trained then.

A config can ask for the same, so the effect is part of placing a model: jobs/model/libraries/quantizing.py.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.fixes.code import Code
from oomdoc.fixes.fix import DTYPES, Edit, Fix, FixContext, Saves
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import UNQUANTIZED, Options

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints


class Quantizing(Fix):
    option = "quantize"
    intrusiveness = 75
    saves = Saves.STATE
    conflicts = ("fsdp",)
    library = "bitsandbytes"
    freezes_weights = True
    works_from_outside = True

    def is_on(self, options: Options) -> bool:
        return options.quantize not in (None, UNQUANTIZED)

    def needs(self, options: Options) -> tuple[str, ...]:
        has_adapters = isinstance(options, ScriptOptions) and options.has_adapters
        return () if options.inference or options.lora or has_adapters else ("lora",)

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options, plan = context.options, context.plan
        is_saved_quantized = plan.quantization and not options.quantize
        if not plan.pretrained or not context.has_large_state or is_saved_quantized or options.quantize == "nf4":
            return ()
        names = ("int8", "nf4") if options.inference and options.quantize != "int8" else ("nf4",)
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

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        import torch
        from transformers import BitsAndBytesConfig

        dtype = getattr(torch, DTYPES[plan.precision])
        bits = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        script.loading.update(dtype=dtype, device_map="cuda", quantization_config=bits)

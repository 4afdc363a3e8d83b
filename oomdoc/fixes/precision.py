"""Compute, or keep the weights, in 16 bits."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.fixes.code import Code, once
from oomdoc.fixes.fix import DTYPES, Edit, Fix, FixContext, Saves
from oomdoc.fixes.switching import SettingValues
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan

if TYPE_CHECKING:
    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


# The names of scripts' switches: those that take a boolean, and those that take the name of a precision.
_ON_OR_OFF = "(use_|enable_)?(amp|autocast|mixed_precision)"
_BY_NAME = "(mixed_)?precision|amp_dtype"
_FIRST_WITH_BF16 = 80  # the compute capability of Ampere cards


class Precision(Fix):
    option = "precision"
    intrusiveness = 30
    saves = Saves.ACTIVATIONS | Saves.STATE
    may_backfire = True  # autocast keeps a second copy of the weights
    is_portable = True
    works_from_outside = True
    switch_names = f"bf16|fp16|{_ON_OR_OFF}|{_BY_NAME}"

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options, plan = context.options, context.plan
        half = "bf16" if context.card.compute_capability >= _FIRST_WITH_BF16 else "fp16"
        in_use = options.precision or plan.precision
        lacks_kernels = (in_use, half) == ("bf16", "fp16") and options.inference
        if (in_use != "fp32" and not lacks_kernels) or plan.uses_autocast:
            return ()
        dtype = f"torch.{DTYPES[half]}"
        price = "different numerics"
        if options.inference or (options.lora and plan.pretrained and half == "bf16"):  # no weight to keep exact
            code = once(f"model.to({dtype})  # and the inputs too")
            if plan.pretrained:
                code = Code(loading={**context.loading, "cast_to": DTYPES[half]})
            title = "fp16, which this card has" if lacks_kernels else "half precision"
            return [Edit("half_precision", title, {self.option: half}, price, code)]
        loop: dict[str, Any] = {"forward_context": f'torch.autocast("cuda", {dtype})', "preamble": []}
        if options.fsdp:
            loop["preamble"].append(
                f"# and give each fully_shard mp_policy=MixedPrecisionPolicy({dtype}, torch.float32)"
            )
        if half == "fp16":
            loop["preamble"].append("scaler = torch.amp.GradScaler()  # once")
            loop["scaler"] = "scaler"
        return [Edit("mixed_precision", "mixed precision", {self.option: f"amp-{half}"}, price, Code(loop=loop))]

    def before_placing(self, setup: "PlacedModel") -> None:
        import torch

        is_mixed, _, half = (setup.options.precision or "").rpartition("-")
        dtype = getattr(torch, DTYPES[half])
        setup.dtype = torch.float32 if is_mixed else dtype
        setup.autocast_dtype = dtype if is_mixed else None
        if is_mixed and setup.options.lora:  # frozen weights need no fp32 copy, and the adapters have their own
            setup.dtype = None if setup.plan.precision == "fp32" else dtype

    def setting_values(self, variant: Edit) -> SettingValues:
        half = variant.changes[self.option].removeprefix("amp-")
        names = ["bf16-mixed", "bf16", "bfloat16"] if half == "bf16" else []
        return {half: [True], _BY_NAME: [*names, "16-mixed", "fp16", "float16", "amp"], f"{_ON_OR_OFF}|fp16": [True]}

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        """Autocast from a training step's forward pass to its backward.

        So the loss is inside, as in the code to paste. Other calls get an autocast of their own, and return fp32.
        """
        import torch

        from oomdoc.compat.tensors import tree_map

        dtype = getattr(torch, DTYPES[(options.precision or "").removeprefix("amp-")])
        region = contextlib.ExitStack()

        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

        def in_autocast(model: torch.nn.Module, call: Callable[[], Any]) -> Any:
            if not torch.is_autocast_enabled() and torch.is_grad_enabled() and model.training:
                region.enter_context(torch.autocast("cuda", dtype))
            if torch.is_autocast_enabled():
                return call()
            with torch.autocast("cuda", dtype):
                return tree_map(widened, call())

        script.around_call.append(in_autocast)
        script.on_backward.append(region.close)

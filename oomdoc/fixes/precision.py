"""Compute, or keep the weights, in 16 bits."""

import ast
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.editing.python_file import last_name
from oomdoc.editing.rewrites import HERE, NoSafeRewrite, Rewrite
from oomdoc.fixes.code import Code, once
from oomdoc.fixes.context import DTYPES
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.fixes.scripts.autocasting import autocast, loss_scaling, under_autocast
from oomdoc.fixes.scripts.loading import with_dtype
from oomdoc.fixes.scripts.switching import SettingValues, Swap
from oomdoc.fixes.scripts.training_step import innermost

if TYPE_CHECKING:
    from oomdoc.jobs.model.placing import PlacedModel


# The names of scripts' switches: those that take a boolean, and those that take the name of a precision.
_ON_OR_OFF = "(use_|enable_)?(amp|autocast|mixed_precision)"
_BY_NAME = "(mixed_)?precision|amp_dtype"
_INTRUSIVENESS_OF_NEW_STEP = 42  # after checkpointing, whose patch is shorter and keeps the results
_MOST_CALLS = 4  # lines of a script that call a model. A judgement: with more, it calls its layers one by one


class Precision(Fix):
    title = "16-bit precision"
    option = "precision"
    intrusiveness = 30
    saves = Saves.ACTIVATIONS | Saves.STATE
    may_backfire = True  # autocast keeps a second copy of the weights
    is_portable = True
    switch_names = f"bf16|fp16|half|{_ON_OR_OFF}|{_BY_NAME}"

    def intrusiveness_for(self, context: FixContext, variant: Edit) -> float:
        rewrites_step = variant.rewrites and not context.is_inference
        return _INTRUSIVENESS_OF_NEW_STEP if rewrites_step else super().intrusiveness_for(context, variant)

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options, plan = context.options, context.plan
        half = context.half_precision
        in_use = options.precision or plan.precision
        lacks_kernels = (in_use, half) == ("bf16", "fp16") and context.is_inference
        if (in_use != "fp32" and not lacks_kernels) or plan.uses_autocast:
            return ()
        dtype = f"torch.{DTYPES[half]}"
        price = "different numerics"
        if context.is_inference or (options.lora and plan.pretrained and half == "bf16"):  # no weight to keep exact
            code = once(f"model.to({dtype})  # and the inputs too")
            if plan.pretrained:
                code = Code(loading={**context.loading, "cast_to": DTYPES[half]})
            title = "fp16, which this card has" if lacks_kernels else "half precision"
            return [Edit("half_precision", title, price, {self.option: half}, code)]
        loop: dict[str, Any] = {"forward_context": f'torch.autocast("cuda", {dtype})', "preamble": []}
        if options.fsdp:
            loop["preamble"].append(
                f"# and give each fully_shard mp_policy=MixedPrecisionPolicy({dtype}, torch.float32)"
            )
        if half == "fp16":
            loop["preamble"].append("scaler = torch.amp.GradScaler()  # once")
            loop["scaler"] = "scaler"
        return [Edit("mixed_precision", "mixed precision", price, {self.option: f"amp-{half}"}, Code(loop=loop))]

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
        names += ["16-mixed", "fp16", "float16", "amp"]
        mixed = names[0]  # as Lightning spells it
        swaps = [
            Swap("no", half),
            Swap("fp32", half),
            Swap("float32", DTYPES[half]),
            Swap("32-true", mixed),
            Swap(32, mixed),
        ]
        return {half: [True], _BY_NAME: [*names, *swaps], f"{_ON_OR_OFF}|fp16|half": [True]}

    def rewrites(self, variant: Edit, script: ScriptContext) -> Iterator[Rewrite]:
        half = variant.changes[self.option].removeprefix("amp-")
        if script.is_inference:
            yield from _half_weights(script, DTYPES[half])
            return
        yield from autocast(script, DTYPES[half])
        if half == "fp16":
            yield from loss_scaling(script)


def _half_weights(script: ScriptContext, dtype: str) -> Iterator[Rewrite]:
    """Load a pipeline or a pretrained model in 16 bits. Cast any other, and let autocast cast its inputs."""
    for made in script.sites.pipelines or (script.sites.model,):
        file, _, _, call, _ = script.code.naming(made)
        if last_name(call) in ("from_pretrained", "from_single_file", "pipeline"):
            yield from with_dtype(file, call, dtype, is_diffusers=bool(script.sites.pipelines))
            continue
        stacks = innermost(stack for stack in script.sites.forwards if stack)
        if script.sites.pipelines or not 0 < len(stacks) <= _MOST_CALLS:
            raise NoSafeRewrite("its model is not called as a whole")
        yield file.substitute(call, f"{HERE}.half()")  # NumPy has no bfloat16 for the results
        for site, *_ in stacks:
            file = script.code.file_of(site)
            statement = file.statement_at(site)
            if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr | ast.Return):
                raise NoSafeRewrite("its model is called in the head of a block")
            template, imports = under_autocast(file, statement, "float16")
            yield from (*imports, file.surround(statement, statement, template))

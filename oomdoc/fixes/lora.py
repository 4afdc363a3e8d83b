"""Freeze a pretrained model, and train small adapters beside its linear layers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.fixes.code import Stage, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


USUAL_RANK = 16  # a common choice in fine-tuning recipes
_MAX_NAMES_SHOWN = 12  # about one line of a message
_EVERY_LAYER = "all-linear"


class Lora(Fix):
    option = "lora"
    intrusiveness = 70
    saves = Saves.STATE
    library = "peft"
    freezes_weights = True
    works_from_outside = True

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options = context.options
        if options.inference or self.is_on(options) or not context.plan.pretrained or not context.has_large_state:
            return ()
        if isinstance(options, ScriptOptions) and options.has_adapters:
            return ()
        code = once(
            "from peft import LoraConfig, get_peft_model",
            f'model = get_peft_model(model, LoraConfig(r={USUAL_RANK}, target_modules="{_EVERY_LAYER}"))',
            stage=Stage.ADAPTERS,
        )
        return [Edit("lora", "LoRA", {self.option: USUAL_RANK}, "trains only adapters", code)]

    def before_placing(self, setup: "PlacedModel") -> None:
        if setup.options.fsdp:  # which shards the model as it places it, and wants one dtype
            add_lora(setup.model, setup.options.lora or USUAL_RANK, setup.options.lora_targets, in_fp32=False)

    def after_placing(self, setup: "PlacedModel") -> None:
        if not setup.options.fsdp:
            add_lora(setup.model, setup.options.lora or USUAL_RANK, setup.options.lora_targets)

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        script.on_loaded.append(lambda model: add_lora(model, options.lora or USUAL_RANK))


def add_lora(model: "nn.Module", rank: int, targets: Sequence[str] = (), in_fp32: bool = True) -> "nn.Module":
    """Add adapters in place, and return peft's wrapper. Without `targets`, to every linear layer but the output's."""
    from peft import LoraConfig, get_peft_model

    if hasattr(model, "peft_config"):
        raise UsageError(f"{type(model).__name__} has adapters already. Drop --lora.")
    names = [name for name, _ in model.named_modules()]
    targets = [target for target in targets if target != _EVERY_LAYER]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise UsageError(f"--lora-targets {target} matches no layer. {_choices(model)}")
    config = LoraConfig(r=rank, target_modules=list(targets) or _EVERY_LAYER)
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    except ValueError as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(f"peft cannot add LoRA: {reason}. {_choices(model)}") from None


def _choices(model: "nn.Module") -> str:
    layers = (name for name, weight in model.named_parameters() if weight.dim() > 1 and name.endswith(".weight"))
    endings = dict.fromkeys(name.split(".")[-2] for name in layers)
    return f"Give --lora-targets some of {', '.join(list(endings)[:_MAX_NAMES_SHOWN])}."

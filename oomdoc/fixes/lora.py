"""Freeze a pretrained model, and train small adapters beside its linear layers."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.editing.python_file import last_name
from oomdoc.editing.rewrites import NoSafeRewrite, Rewrite
from oomdoc.fixes.code import Stage, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from oomdoc.jobs.model.placing import PlacedModel


USUAL_RANK = 16  # a common choice in fine-tuning recipes
_MAX_NAMES_SHOWN = 12  # about one line of a message
_EVERY_LAYER = "all-linear"


class Lora(Fix):
    title = "LoRA"
    option = "lora"
    intrusiveness = 70
    saves = Saves.STATE
    library = "peft"
    freezes_weights = True
    switch_names = "use_(peft|lora)"

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options = context.options
        if context.is_inference or self.is_on(options) or not context.is_pretrained or not context.has_large_state:
            return ()
        if isinstance(options, ScriptOptions) and options.has_adapters:
            return ()
        code = once(
            "from peft import LoraConfig, get_peft_model",
            f"config = LoraConfig({_arguments(context.plan)})",
            "model = get_peft_model(model, config)",
            stage=Stage.ADAPTERS,
        )
        trained = " and the head" if context.plan.new_heads else ""
        return [Edit("lora", "LoRA", f"trains and saves only adapters{trained}", {self.option: USUAL_RANK}, code)]

    def rewrites(self, variant: Edit, script: ScriptContext) -> Iterator[Rewrite]:
        """A trainer's `peft_config`, where it takes one, or else a line after the model is loaded."""
        for trainer in (trainer for trainer in script.sites.trainers if "peft_config" in trainer.abilities):
            file, call = script.code.call_of(trainer.stack, trainer.kind)
            config, imports = file.importing("peft", "LoraConfig", call)
            yield from (*imports, file.set_keyword(call, "peft_config", f"{config}({_arguments(script.plan)})"))
            return
        naming = script.code.naming(script.sites.model)
        file, _, name, call, _ = naming
        if last_name(call) != "from_pretrained":
            raise NoSafeRewrite("the script does not call from_pretrained() itself")
        peft, imports = file.importing("peft", None, call)
        yield from imports
        config = f"{peft}.LoraConfig({_arguments(script.plan)})"
        yield from naming.then(f"{name} = {peft}.get_peft_model({name}, {config})")

    def before_placing(self, setup: "PlacedModel") -> None:
        if setup.options.fsdp:  # which shards the model as it places it, and wants one dtype
            _add_lora(setup, in_fp32=False)

    def after_placing(self, setup: "PlacedModel") -> None:
        if not setup.options.fsdp:
            _add_lora(setup, in_fp32=True)


def _settings(plan: Plan) -> dict[str, Any]:
    """Those of `LoraConfig`. A new head has learnt nothing yet, so it is trained and saved whole."""
    settings: dict[str, Any] = {"r": USUAL_RANK, "target_modules": _EVERY_LAYER}
    if plan.predicts_next_token:
        settings["task_type"] = "CAUSAL_LM"
    if plan.new_heads:
        settings["modules_to_save"] = list(plan.new_heads)
    return settings


def _arguments(plan: Plan) -> str:
    return ", ".join(f"{name}={json.dumps(value)}" for name, value in _settings(plan).items())


def _add_lora(setup: "PlacedModel", in_fp32: bool) -> None:
    """Add adapters in place. Without --lora-targets, to every linear layer but the output's."""
    from peft import LoraConfig, get_peft_model

    model = setup.model
    if hasattr(model, "peft_config"):
        raise UsageError(f"{type(model).__name__} has adapters already. Drop --lora.")
    names = [name for name, _ in model.named_modules()]
    targets = [target for target in setup.options.lora_targets if target != _EVERY_LAYER]
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise UsageError(f"--lora-targets {target} matches no layer. {_choices(model)}")
    given: dict[str, Any] = {"r": setup.options.lora or USUAL_RANK, "target_modules": targets or _EVERY_LAYER}
    config = LoraConfig(**_settings(setup.plan) | given)
    try:
        get_peft_model(model, config, autocast_adapter_dtype=in_fp32)
    except ValueError as error:
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise UsageError(f"peft cannot add LoRA: {reason}. {_choices(model)}") from None


def _choices(model: "nn.Module") -> str:
    layers = (name for name, weight in model.named_parameters() if weight.dim() > 1 and name.endswith(".weight"))
    endings = dict.fromkeys(name.split(".")[-2] for name in layers)
    return f"Give --lora-targets some of {', '.join(list(endings)[:_MAX_NAMES_SHOWN])}."

"""What a plan says of a model from transformers or diffusers, by which fixes know whether they apply."""

import dataclasses
import json
from typing import Any

from oomdoc.engines.operations import dtype_name
from oomdoc.jobs.model.generation import check_generates
from oomdoc.jobs.model.libraries.quantizing import quantization_for
from oomdoc.jobs.model.libraries.vision_language import VisionLanguage
from oomdoc.jobs.model.loading.target import Target
from oomdoc.jobs.model.loading.targets import LIBRARIES, split_target
from oomdoc.jobs.model.moving import has_weights
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options
from oomdoc.record.schema import Guess
from oomdoc.system.errors import UsageError


def check_suits(target: Target, model: Any, options: Options) -> str | None:
    """Refuse flags that this model cannot take. Returns how it is quantised."""
    if options.generate:
        check_generates(model)
    if options.image_size and not isinstance(target.feed, VisionLanguage):
        raise UsageError("--image-size is for an hf: model that takes images beside its text. Use --size instead.")
    quantization = quantization_for(options, target.quantization_config)
    if not quantization:
        return None
    if not options.inference and not options.lora:
        raise UsageError(
            f"Weights in {quantization.name} cannot be trained. Add --lora 16 to train adapters beside them, "
            "or --generate or --inference to run the model."
        )
    if options.fsdp:
        raise UsageError("oomdoc cannot shard quantised weights. Drop --fsdp, or add --quantize none.")
    return quantization.name


def with_traits(plan: Plan, target: Target, model: Any, options: Options) -> Plan:
    """Add to the plan how a pretrained model is loaded, and whether it predicts the next token."""
    library = type(model).__module__.partition(".")[0]
    if library not in ("transformers", "diffusers") or not hasattr(model, "from_pretrained"):
        return plan
    where, name = split_target(options.target)
    source = json.dumps(name, ensure_ascii=False) if where in LIBRARIES else "model_name"
    if target.subfolder:
        source += f', subfolder="{target.subfolder}"'
    has_labels = bool(plan.feed) or any(spec.name == "labels" for spec in plan.inputs) or not plan.inputs
    guesses = plan.guesses
    if where == "hf" and not options.precision and model.config.dtype:
        dtype = dtype_name(model.config.dtype)
        guesses = (*guesses, Guess("precision", f"{dtype}, as in the config", "--precision"))
    return dataclasses.replace(
        plan,
        pretrained=(library, source),
        new_heads=new_heads_of(model),
        predicts_next_token=has_labels and predicts_next_token(model),
        guesses=guesses,
    )


def predicts_next_token(model: Any) -> bool:
    # Ask the class, since a wrapper may hand on its model's attributes and yet have a `config` of its own.
    is_causal = hasattr(type(model), "can_generate") and model.can_generate() and not model.config.is_encoder_decoder
    return is_causal and model.get_output_embeddings() is not None


def new_heads_of(model: Any) -> tuple[str, ...]:
    """The parts of a transformers model beside its pretrained body, such as a classifier, but no language head."""
    if not hasattr(type(model), "base_model_prefix") or model.base_model is model or model.can_generate():
        return ()
    if model.get_output_embeddings() is not None:
        return ()
    parts = ((name, part) for name, part in model.named_children() if part is not model.base_model)
    return tuple(name for name, part in parts if has_weights(part))

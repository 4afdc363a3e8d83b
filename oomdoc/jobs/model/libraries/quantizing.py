"""Put a model's linear layers on the card in 4 or 8 bits, as transformers and diffusers do with bitsandbytes."""

import importlib.util
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from oomdoc.record.options import UNQUANTIZED, Options
from oomdoc.system.errors import UsageError


@dataclass(frozen=True)
class Quantization:
    name: str  # nf4, fp4 or int8
    packs_scales: bool = True  # "double quantisation"
    compute_dtype: torch.dtype | None = None  # None: that of the other weights
    skipped: tuple[str, ...] | None = None  # None: those that the model's library skips
    outlier_threshold: float = 6.0  # transformers' default for `llm_int8_threshold`


def quantization_for(options: Options, config: Mapping[str, Any] | None) -> Quantization | None:
    """How to quantise the model, if at all. The flag beats the model's `quantization_config`."""
    if options.quantize:
        return None if options.quantize == UNQUANTIZED else Quantization(options.quantize)
    return _stated_in(config, options.target) if config else None


def _stated_in(settings: Mapping[str, Any], source: str) -> Quantization:
    """Read a `quantization_config`, with the libraries' defaults for what it does not state."""
    method = settings.get("quant_method", "bitsandbytes")
    if method != "bitsandbytes" or not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        raise UsageError(
            f"{source} is quantised with {method}, which `probe` cannot build. For a model of about that size add "
            "--quantize nf4 (4 bits) or --quantize int8 (8 bits); for the unquantised one, --quantize none."
        )
    if not importlib.util.find_spec("bitsandbytes"):
        raise UsageError(f"{source} is quantised with bitsandbytes. Install it: pip install bitsandbytes")
    skipped = settings.get("llm_int8_skip_modules")
    return Quantization(
        name=settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "int8",
        packs_scales=settings.get("bnb_4bit_use_double_quant", False),
        compute_dtype=getattr(torch, settings.get("bnb_4bit_compute_dtype") or "float32"),
        skipped=None if skipped is None else tuple(skipped),
        outlier_threshold=settings.get("llm_int8_threshold", Quantization.outlier_threshold),
    )


def quantize(model: nn.Module, how: Quantization, device: torch.device, dtype: torch.dtype | None) -> None:
    """Quantise in place, a layer at a time, so that the whole model is never on the card.

    `dtype` is that of the weights that are not quantised.
    """
    skipped = [*(_usually_skipped(model) if how.skipped is None else how.skipped), *_kept_in_fp32(model)]
    names = [name for name, layer in model.named_modules() if name and _is_linear(layer) and not _among(name, skipped)]
    if not names:
        raise UsageError(f"{type(model).__name__} has no linear layers to quantise. Drop --quantize.")
    for name in names:
        parent, _, own_name = name.rpartition(".")
        setattr(model.get_submodule(parent), own_name, _quantized(model.get_submodule(name), how, device, dtype))
    setattr(model, "is_loaded_in_8bit" if how.name == "int8" else "is_loaded_in_4bit", True)  # which peft reads


def _is_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear or type(module).__name__ == "Conv1D"  # GPT-2's, with a transposed weight


def _among(name: str, patterns: list[str]) -> bool:
    return any(re.search(rf"(^|\.){re.escape(pattern)}(\.|$)", name) for pattern in patterns)


def _kept_in_fp32(model: nn.Module) -> list[str]:
    return list(getattr(model, "_keep_in_fp32_modules", None) or ())


def _usually_skipped(model: Any) -> list[str]:
    """The last layer, and those that share an embedding's weight. diffusers skips none."""
    if type(model).__module__.startswith("diffusers"):
        return []
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    tables = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    last = [name.rpartition(".")[0] for name, _ in model.named_parameters()][-1:]
    linear = [(name, layer) for name, layer in model.named_modules() if _is_linear(layer)]
    return [*last, *(name for name, layer in linear if layer is head or id(layer.weight) in tables)]


def _quantized(layer: Any, how: Quantization, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    import bitsandbytes as bnb

    weight = layer.weight.data
    dtype = dtype or layer.weight.dtype
    weight = torch.empty_like(weight, device="cpu") if weight.is_meta else weight
    weight = weight if isinstance(layer, nn.Linear) else weight.T
    outputs, inputs = weight.shape
    packed: Any
    if how.name == "int8":
        packed = bnb.nn.Linear8bitLt(
            inputs, outputs, bias=False, has_fp16_weights=False, threshold=how.outlier_threshold, device="meta"
        )
        packed.weight = bnb.nn.Int8Params(weight.cpu(), requires_grad=False).to(device)  # type: ignore[misc]
    else:
        settings: dict[str, Any] = {"compress_statistics": how.packs_scales, "quant_type": how.name}
        compute_dtype = how.compute_dtype or dtype
        packed = bnb.nn.Linear4bit(inputs, outputs, bias=False, compute_dtype=compute_dtype, device="meta", **settings)
        unpacked: Any = bnb.nn.Params4bit(weight.to(device, dtype), module=packed, **settings)
        packed.weight = unpacked.to(device)
    packed.bias = layer.bias
    return packed.train(layer.training).requires_grad_(False)

"""Batches for diffusers' UNets and diffusion transformers: latents for a size in pixels, a time step and a prompt."""

import dataclasses
import inspect
from typing import Any

import torch

from oomdoc.jobs.model.inputs.attempts import Trier
from oomdoc.jobs.plan import Plan, Size
from oomdoc.record.options import Options
from oomdoc.record.schema import Guess
from oomdoc.system.errors import UsageError, models_fault, with_hint

_DEFAULT_SIDE = 1024  # pixels, where the config states no size
# By the start of the class's name, as their pipelines have them.
_PIXELS_A_LATENT = {"Sana": 32, "Flux": 16, "Chroma": 16, "QwenImage": 16}
_PROMPT_TOKENS = {"UNet": 77, "SD3": 333, "PixArt": 300, "Sana": 300, "AuraFlow": 256, "Lumina": 256}
# For any other family.
_USUAL_PIXELS_A_LATENT = 8
_USUAL_PROMPT_TOKENS = 512
_PROMPT_WIDTHS = ("encoder_hid_dim", "joint_attention_dim", "caption_channels", "cap_feat_dim", "cross_attention_dim")
_TIME_IDS = 6  # SDXL's original size, crop and target size


class Diffusion:
    """The `Feed` of a `diffusers:` target."""

    def plan(self, trier: Trier, options: Options, device: torch.device) -> Plan:
        model: Any = trier.model
        if len(options.size or ()) > 2:
            raise UsageError("--size is the image's, in pixels, like 1024 or 768x1344.")
        if "3D" in type(model).__name__:
            raise UsageError(f"{type(model).__name__} is for video, which `probe` cannot feed. Use `oomdoc run`.")
        latent_sides = model.config.get("sample_size") or _DEFAULT_SIDE // _pixels_a_latent(model)
        latent_sides = latent_sides if isinstance(latent_sides, list | tuple) else [latent_sides]
        size = options.size or tuple(side * _pixels_a_latent(model) for side in latent_sides)
        attempt = trier.attempt(Plan(size=(size * 2)[:2], feed="latents"))
        if attempt.error:
            hint = f"Check --size. If oomdoc cannot feed a {type(model).__name__}, use --input or `oomdoc run`."
            raise with_hint(attempt.error, hint)
        parts = ["pixels" if _pixels_a_latent(model) == 1 else f"latents at 1/{_pixels_a_latent(model)} of each side"]
        if "encoder_hidden_states" in inspect.signature(model.forward).parameters:
            parts.append(f"a prompt of {_prompt_tokens(model)} tokens")
        note = "The denoiser alone was measured: a VAE or text encoder that stays on the card takes more."
        notes = () if parts == ["pixels"] else (note,)
        return dataclasses.replace(attempt.plan, guesses=(Guess("input", " and ".join(parts), "--input"),), notes=notes)

    def batch(self, model: Any, plan: Plan, batch: int, size: Size, device: torch.device) -> dict[str, Any]:
        config = model.config
        names = list(inspect.signature(model.forward).parameters)
        patch = config.get("patch_size") if "img_shapes" not in names else 1
        step = _pixels_a_latent(model) * (patch if isinstance(patch, int) else 1)
        if any(side % step for side in size):
            raise models_fault(ValueError(f"the image's sides must be multiples of {step}"))
        rows, columns = (side // _pixels_a_latent(model) for side in size)
        dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())

        def floats(*shape: int) -> torch.Tensor:
            return torch.rand(shape, dtype=dtype, device=device)

        def ones(*shape: int) -> torch.Tensor:
            return torch.ones(shape, dtype=torch.int64, device=device)

        is_packed = "img_ids" in names or "img_shapes" in names  # patches in a row, as tokens
        shape = (rows * columns, config.in_channels) if is_packed else (config.in_channels, rows, columns)
        tokens = _prompt_tokens(model)
        axes = len(config.get("axes_dims_rope") or ())
        makers = {
            names[0]: lambda: floats(batch, *shape),
            "timestep": lambda: ones(batch),
            "encoder_hidden_states": lambda: floats(batch, tokens, _prompt_width(config)),
            "pooled_projections": lambda: floats(batch, config.pooled_projection_dim),
            "img_ids": lambda: floats(rows * columns, axes),
            "txt_ids": lambda: floats(tokens, axes),
            "img_shapes": lambda: [[(1, rows, columns)]] * batch,
        }
        if config.get("guidance_embeds"):
            makers["guidance"] = lambda: floats(batch)
        if config.get("num_class_embeds") or config.get("norm_type") == "ada_norm_zero":
            makers["class_labels"] = lambda: ones(batch)
        if "cap_feat_dim" in config:
            makers["encoder_attention_mask"] = lambda: ones(batch, tokens).bool()
        if config.get("addition_embed_type") == "text_time":
            pooled = config.projection_class_embeddings_input_dim - _TIME_IDS * config.addition_time_embed_dim
            makers["added_cond_kwargs"] = lambda: {
                "text_embeds": floats(batch, pooled),
                "time_ids": floats(batch, _TIME_IDS),
            }
        elif config.get("norm_type") == "ada_norm_single":
            makers["added_cond_kwargs"] = lambda: {"resolution": floats(batch, 2), "aspect_ratio": floats(batch, 1)}
        return {name: make() for name, make in makers.items() if name in names}


def _by_family(model: Any, table: dict[str, int], usual: int) -> int:
    return next((value for start, value in table.items() if type(model).__name__.startswith(start)), usual)


def _pixels_a_latent(model: Any) -> int:
    """How many pixels a latent spans along one side. A model with one or three channels works on pixels."""
    return (
        1 if model.config.get("in_channels") in (1, 3) else _by_family(model, _PIXELS_A_LATENT, _USUAL_PIXELS_A_LATENT)
    )


def _prompt_tokens(model: Any) -> int:
    return _by_family(model, _PROMPT_TOKENS, _USUAL_PROMPT_TOKENS)


def _prompt_width(config: Any) -> int:
    width = next(filter(None, map(config.get, _PROMPT_WIDTHS)), None)
    if not width:
        raise models_fault(ValueError("the config does not say how wide a prompt's embedding is"))
    return width[0] if isinstance(width, list | tuple) else width

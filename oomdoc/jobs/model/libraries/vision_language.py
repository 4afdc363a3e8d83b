"""Batches for transformers' vision-language models: one image a sequence, and a placeholder for each of its tokens."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.model.inputs.attempts import Trier
from oomdoc.jobs.plan import Plan, Size
from oomdoc.record.options import Options
from oomdoc.record.schema import Guess
from oomdoc.system.errors import UsageError, models_fault
from oomdoc.system.units import format_shape

# Both defaults are judgements of a usual sample, which --image-size and --size override.
_DEFAULT_SIDE = 896  # pixels, where the model takes any size
_TEXT_TOKENS = 512  # beside the image's
# The text's ids are drawn from between these, a judgement of where no special tokens lie.
_LOWEST_WORD_ID = 16
_WORD_ID_LIMIT = 1000
_IGNORED_LABEL = -100  # cross_entropy's default `ignore_index`
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")

Inputs = dict[str, torch.Tensor]


def takes_images(model_class: Any, config: Any) -> bool:
    has_tower = hasattr(model_class, "get_image_features") and hasattr(config, "vision_config")
    return has_tower and _placeholder(config) is not None


class VisionLanguage:
    """The `Feed` of an `hf:` target that takes images beside its text."""

    def plan(self, trier: Trier, options: Options, device: torch.device) -> Plan | None:
        model: Any = trier.model
        if options.size and len(options.size) > 1:
            raise UsageError("--size is this model's length in tokens, like 2048. Give the image's with --image-size.")
        for layout in _layouts_for(model):
            sides = _sides(model.config.vision_config, layout, options.image_size)
            tokens = _count_tokens(model, layout, sides, device)
            if not tokens:
                continue
            (length,) = options.size or (tokens + _TEXT_TOKENS,)
            if length <= tokens:
                raise UsageError(f"--size {length} counts the image's {tokens} tokens too. Give a larger one.")
            plan = Plan(size=(length,), feed=layout, image_size=sides, image_tokens=tokens)
            attempt = trier.attempt(plan)
            if not attempt.error:
                image = f"one {format_shape(sides)} image in pixel_values, as {tokens} of the tokens"
                guess = Guess("input", image, "--image-size" if layout in _OF_ANY_SIZE else "build_batch()")
                return dataclasses.replace(attempt.plan, guesses=(guess,))
        return None

    def batch(self, model: Any, plan: Plan, batch: int, size: Size, device: torch.device) -> dict[str, Any]:
        if size[0] <= plan.image_tokens:
            raise models_fault(ValueError(f"the image alone takes {plan.image_tokens} tokens"))
        placeholder = _placeholder(model.config)
        names = inspect.signature(model.forward).parameters
        words = model.get_input_embeddings().num_embeddings
        text_limit = min(placeholder, words) if placeholder > _LOWEST_WORD_ID else words
        ids = torch.randint(min(_LOWEST_WORD_ID, text_limit // 2), min(text_limit, _WORD_ID_LIMIT), (batch, *size))
        ids[:, : plan.image_tokens] = placeholder
        inputs = {"input_ids": ids, **{name: (ids == placeholder).long() for name in _TOKEN_TYPES if name in names}}
        if model.training and "labels" in names:
            inputs["labels"] = ids.masked_fill(ids == placeholder, _IGNORED_LABEL)
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        return inputs | _images(model, plan.feed, plan.image_size, batch, device)


def _placeholder(config: Any) -> Any:
    return getattr(config, "image_token_id", getattr(config, "image_token_index", None))


def _layouts_for(model: Any) -> list[str]:
    names = inspect.signature(model.forward).parameters
    if "image_grid_thw" in names:
        return ["grid"]
    if hasattr(model.config, "image_grid_pinpoints"):
        return ["tiles"]
    return ["sized", "whole"] if model.config.vision_config.model_type == "pixtral" else ["whole", "one tile"]


def _sides(vision: Any, layout: str, asked: Size | None) -> Size:
    """The image's sides in pixels, rounded to whole tokens as the model's processor would."""
    if layout not in _OF_ANY_SIZE:
        side = getattr(vision, "image_size", _DEFAULT_SIDE)
        sides = tuple(side) if isinstance(side, list | tuple) else (side, side)
        if asked:
            raise UsageError(f"This model takes its images at {format_shape(sides)}. Drop --image-size.")
        return sides
    merged = getattr(vision, "spatial_merge_size", 2)
    step = vision.patch_size * merged
    wanted = asked or (_DEFAULT_SIDE,)
    return tuple(max(1, round(side / step)) * step for side in (wanted * 2)[:2])


def _count_tokens(model: Any, layout: str, sides: Size, device: torch.device) -> int:
    """Count an image's tokens by running the vision tower. Returns 0 if that does not take this layout."""
    try:
        with torch.no_grad():
            features = model.get_image_features(**_images(model, layout, sides, 1, device))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return 0
    features = getattr(features, "pooler_output", features)
    elements = sum(value.numel() for value in tree_leaves(features) if isinstance(value, torch.Tensor))
    return elements // model.get_input_embeddings().embedding_dim


def _images(model: Any, layout: str, sides: Size, batch: int, device: torch.device) -> Inputs:
    vision = model.config.vision_config
    channels = getattr(vision, "in_channels", getattr(vision, "num_channels", 3))
    shape, companions = _LAYOUTS[layout](vision, batch, channels, *sides)
    pixels = torch.rand(shape, dtype=model.get_input_embeddings().weight.dtype, device=device)
    return {"pixel_values": pixels, **{name: tensor.to(device) for name, tensor in companions.items()}}


def _grid(vision: Any, batch: int, channels: int, height: int, width: int) -> tuple[Size, Inputs]:
    """Qwen-VL and GLM: the patches of all images in one list."""
    rows, columns = height // vision.patch_size, width // vision.patch_size
    numbers = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
    return (batch * rows * columns, numbers), {"image_grid_thw": torch.tensor([[1, rows, columns]] * batch)}


def _tiles(_: Any, batch: int, channels: int, height: int, width: int) -> tuple[Size, Inputs]:
    """LLaVA-NeXT: an overview and four tiles."""
    return (batch, 5, channels, height, width), {"image_sizes": torch.tensor([[2 * height, 2 * width]] * batch)}


_LAYOUTS: dict[str, Callable[..., tuple[Size, Inputs]]] = {
    "grid": _grid,
    "tiles": _tiles,
    "whole": lambda _, *shape: (shape, {}),
    "one tile": lambda _, batch, *shape: ((batch, 1, *shape), {}),
    "sized": lambda _, *shape: (shape, {"image_sizes": torch.tensor([shape[2:]] * shape[0])}),
}
_OF_ANY_SIZE = ("grid", "sized")

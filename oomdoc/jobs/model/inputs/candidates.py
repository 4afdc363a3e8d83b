"""What each of a model's inputs might be, judged by its name and by the model's layers. Likeliest first."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from oomdoc.compat.modules import ConvNd
from oomdoc.jobs.plan import BATCH, InputSpec, Size

_SPATIAL = {1: ("L",), 2: ("H", "W"), 3: ("D", "H", "W")}
_MAX_FROM_LAYERS = 12
_USUAL_CHANNELS = 3
_FRAMES = 16
_TRANSCRIPT_LENGTH = 32
_CHOICES = 4

_TARGET = re.compile(r"(targets?|labels?|lbls?|y|ys|gt|y_true|target_ids|(start|end)_positions|_)$")
_MASK = re.compile(r"\w*masks?$")
_TIME = re.compile(r"(t|ts|time|times|timesteps?|time_steps?|steps?|sigmas?|noise_level|gamma)$")
_LENGTHS = re.compile(r"(\w*_)?(lens?|lengths?)$")
_STATE = re.compile(r"(h|c|hx|hc|h_?0|c_?0|(prev_|init_)?(hidden|state)\w*|cell)$")
_SETTING = re.compile(r"(alpha|beta|lambda?_?|tau|temp\w*|scale|epoch|train\w*|is_\w+|use_\w+|\w+_(ratio|rate|prob))$")
_PER_SAMPLE = re.compile(r"(c|cls|class|cond|condition|user|item|movie|label)(e?s)?(_\w+)?$")
_TOKENS = re.compile(r"(\w*_ids?|ids|idx|tokens?|text|words|captions?|\w*cat(egorical)?s?)$")
_IMAGE = re.compile(r"(pixel_values|imgs?|images?)_?\w?$")
_VIDEO = re.compile(r"(videos?|clips?|frames)$")
_VECTOR = re.compile(r"(z|noise|latents?|meta\w*|tab\w*|actions?|\w*cont(inuous)?|\w*num(erical)?)$")

_NO_VALUE = InputSpec((), fill="none")
_NUMBER = InputSpec((), fill="constant")
_PER_SAMPLE_VALUES = [InputSpec((BATCH,), "int64", "zeros"), InputSpec((BATCH,)), InputSpec((BATCH, 1))]
_GENERAL = [InputSpec((BATCH, _USUAL_CHANNELS, "H", "W")), InputSpec((BATCH, "L")), InputSpec((BATCH, 1, "H", "W"))]


def is_target(name: str) -> bool:
    return bool(_TARGET.match(name))


def is_mask(name: str) -> bool:
    return bool(_MASK.match(name))


def is_lengths(name: str) -> bool:
    return bool(_LENGTHS.match(name))


class Candidates:
    def __init__(self, model: nn.Module, size: Size | None, examples: Sequence[Size]) -> None:
        """`examples` are the shapes of inputs that the model's own file shows."""
        self._model, self._size, self._examples = model, size, examples
        self._layers = list(model.modules())
        names = " ".join({type(module).__name__.lower() for module in self._layers})
        self.handles_sequences = bool(
            re.search(r"atten|attn|transformer|gpt|mamba|language|lm\b", names)
            or hasattr(model, "main_input_name")
            or self._of_kind(nn.RNNBase, nn.RNNCellBase, nn.Conv1d)
        )
        self._has_sequence_first = not all(
            each.batch_first for each in self._of_kind(nn.RNNBase, nn.MultiheadAttention)
        )
        self._has_one_input = True

    def for_names(self, names: list[str]) -> list[list[InputSpec]]:
        self._has_one_input = sum(not is_target(name) and not is_mask(name) for name in names) <= 1
        choices: list[list[InputSpec]] = []
        for name in names:
            layered = distinct(spec for layer in self._layers for spec in self.for_layer(layer, name)[:3])
            main = choices[0][0] if choices else None
            hinted = self._beside(main, name.lower()) if main else self._from_examples()
            hinted += self._by_kind(name.lower(), layered, is_first=not main)
            unusual = self._unusual(layered) + ([*_PER_SAMPLE_VALUES, _NO_VALUE, _NUMBER] if main else [])
            specs = distinct([*hinted, *layered[:_MAX_FROM_LAYERS], *_GENERAL, *unusual])
            choices.append([dataclasses.replace(spec, name=name or None) for spec in specs])
        return choices

    def for_layer(self, layer: nn.Module, name: str) -> list[InputSpec]:
        """The inputs that this layer would take, if it came first."""
        if isinstance(layer, ConvNd):
            return _for_convolution(layer)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            is_text = self.handles_sequences or self._has_one_input or re.search("text|tok|word|capt", name)
            shapes: list[tuple[int | str, ...]] = [(BATCH, "L"), (BATCH,)]
            shapes = shapes if is_text and not _PER_SAMPLE.match(name.lower()) else shapes[::-1]
            shapes = [(BATCH, _CHOICES, "L")] if "MultipleChoice" in type(self._model).__name__ else shapes
            shapes += [("L", BATCH)] if self._has_sequence_first else []
            return [InputSpec(shape, "int64", limit=layer.num_embeddings) for shape in shapes]
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            width = layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim
            specs = [InputSpec((BATCH, "L", width)), InputSpec(("L", BATCH, width))]
            return specs if layer.batch_first else specs[::-1]
        if isinstance(layer, nn.RNNCellBase):
            return [InputSpec((BATCH, "L", layer.input_size)), InputSpec((BATCH, layer.input_size))]
        return self._for_features(layer.in_features) if isinstance(layer, nn.Linear) else []

    def _of_kind(self, *kinds: type) -> list[Any]:
        return [layer for layer in self._layers if isinstance(layer, kinds)]

    def _for_features(self, features: int) -> list[InputSpec]:
        if not features:  # a lazy layer takes anything
            return [InputSpec((BATCH, "L"))]
        flat, sequence, size = InputSpec((BATCH, features)), InputSpec((BATCH, "L", features)), self._size
        if size and size != (features,) and features / math.prod(size if len(size) > 1 else size * 2) in (1, 3):
            return [InputSpec((BATCH, features // math.prod(size if len(size) > 1 else size * 2), "H", "W")), flat]
        sides = [(each, math.isqrt(features // each)) for each in (1, 3)]
        images = [InputSpec((BATCH, each, side, side)) for each, side in sides if each * side * side == features]
        return [sequence, flat, *images] if self.handles_sequences else [flat, sequence, *images]

    def _from_examples(self) -> list[InputSpec]:
        return [
            InputSpec((BATCH, shape[1], *_SPATIAL[len(shape) - 2]))
            if len(shape) == 4 or shape[1] <= shape[2]
            else InputSpec((BATCH, *shape[1:3], "H", "W"))  # frames before channels
            for shape in self._examples
        ]

    def _by_kind(self, name: str, layered: list[InputSpec], is_first: bool) -> list[InputSpec]:
        images = [spec for spec in layered if spec.rank > 1]
        if _TOKENS.match(name):
            return [spec for spec in layered if spec.dtype == "int64"][:3]
        if _VIDEO.match(name):
            return [*(spec for spec in images if spec.rank == 3), *self._clips(images)][:2]
        if _VECTOR.match(name):
            return [spec for spec in layered if spec.dtype != "int64" and not spec.rank][:2]
        if _IMAGE.match(name):
            return images[:1]
        return images if is_first and len(self._size or ()) > 1 else []

    def _clips(self, images: list[InputSpec]) -> list[InputSpec]:
        stated = getattr(getattr(self._model, "config", self._model), "num_frames", None)
        frames = "D" if len(self._size or ()) == 3 else stated if isinstance(stated, int) else _FRAMES
        return [InputSpec((BATCH, frames, spec.dimensions[1], "H", "W")) for spec in images[:1]]

    def _unusual(self, layered: list[InputSpec]) -> list[InputSpec]:
        """Other layouts of what the layers take, and what weights outside any known layer suggest."""
        images = [spec for spec in layered if spec.rank > 1]
        specs = self._clips(images or _GENERAL)
        for image in images[:1]:
            channels, sides = image.dimensions[1], image.dimensions[2:]
            specs.append(InputSpec((BATCH, *sides, channels)))
            specs += [InputSpec((BATCH, *sides))] if channels == 1 else []
        for first in self._of_kind(nn.Linear)[:1]:  # features at each point of a grid, as in a neural operator
            specs += [InputSpec((BATCH, *_SPATIAL[rank], first.in_features)) for rank in (2, 3) if first.in_features]
        specs += [dataclasses.replace(each, dimensions=(BATCH, _CHOICES, "L")) for each in layered[:1] if each.limit]
        own = (each for layer in self._layers if not self.for_layer(layer, "") for each in layer.parameters(False))
        for shape in [each.shape for each in own if not nn.parameter.is_lazy(each) and each.dim() in (2, 4)][:2]:
            specs += self._for_features(shape[0])[:2] + self._for_features(shape[1])[:2] if len(shape) == 2 else []
            specs += [InputSpec((BATCH, shape[1], "H", "W"))] if len(shape) == 4 else []
        return specs

    def _beside(self, main: InputSpec, name: str) -> list[InputSpec]:
        """What a further input is, where its name tells."""
        if is_target(name):
            return self._targets(main)
        if is_mask(name):
            return self._masks(name)
        if is_lengths(name):
            return [InputSpec((BATCH,), "int64", "lengths")]
        if _STATE.match(name) and (recurrent := self._of_kind(nn.RNNBase)):
            states = recurrent[0].num_layers * (1 + recurrent[0].bidirectional)
            return [_NO_VALUE, InputSpec((states, BATCH, recurrent[0].hidden_size), fill="zeros")]
        if name.startswith("adj"):
            return [InputSpec((BATCH, "L", "L"))]
        if _TIME.match(name):
            return [*_PER_SAMPLE_VALUES, _NUMBER]
        if _SETTING.match(name):
            return [_NUMBER]
        return _PER_SAMPLE_VALUES[:1] if _PER_SAMPLE.match(name) and self._of_kind(nn.Embedding) else []

    def _masks(self, name: str) -> list[InputSpec]:
        padding, square = InputSpec((BATCH, "L"), "bool", "zeros"), InputSpec(("L", "L"), "bool", "zeros")
        shapes: list[tuple[int | str, ...]] = [(BATCH, "L"), (BATCH, 1, 1, "L"), (BATCH, 1, "L")]
        ones = [InputSpec(shape, dtype, "ones") for dtype in ("int64", "bool") for shape in shapes]
        sequences = [*ones, padding, square]
        if name != "attention_mask" and self._of_kind(nn.MultiheadAttention):  # torch's own masks say what to hide
            sequences = [padding, square, *ones] if "pad" in name else [square, padding, *ones]
        dense = [InputSpec((BATCH, *sides), "int64", "zeros") for sides in (_SPATIAL[2], _SPATIAL[3])]
        dense += [InputSpec((BATCH, 1, *sides), fill="ones") for sides in (_SPATIAL[2], _SPATIAL[3])]
        return [*sequences, *dense, *self._like_output(), _NO_VALUE]

    def _targets(self, main: InputSpec) -> list[InputSpec]:
        if any(type(layer).__module__.startswith("torchvision.models.detection") for layer in self._layers):
            heads: Any = next((layer for layer in self._layers if hasattr(layer, "has_mask")), None)
            extras = 0 if not heads else 1 if heads.has_mask() else 2 if heads.has_keypoint() else 0
            return [InputSpec((BATCH, "H", "W"), fill="boxes", limit=extras)]
        shapes: list[tuple[int | str, ...]] = [(BATCH,), (BATCH, "H", "W"), (BATCH, "D", "H", "W")]
        shapes += [(BATCH, _TRANSCRIPT_LENGTH), (BATCH, "L")]
        if main.dtype == "int64" and main.rank:
            shapes.insert(0, main.dimensions)
        classes = [InputSpec(shape, "int64", "zeros") for shape in shapes]
        return [*classes, *self._like_output(), InputSpec((BATCH,), fill="zeros"), main]

    def _like_output(self) -> list[InputSpec]:
        return [
            InputSpec(shape, fill="zeros")
            for head in self._of_kind(nn.Linear, ConvNd)[-1:]
            for shape in (
                [(BATCH, head.out_features), (BATCH, "L", head.out_features)]
                if isinstance(head, nn.Linear)
                else [(BATCH, head.out_channels, *_SPATIAL[len(head.kernel_size)])]
            )
        ]


def _for_convolution(layer: ConvNd) -> list[InputSpec]:
    channels, sides = layer.in_channels or _USUAL_CHANNELS, _SPATIAL[len(layer.kernel_size)]
    specs = [InputSpec((BATCH, channels, *sides))]
    if layer.transposed:  # a generator, which starts from a vector
        vectors = [InputSpec((BATCH, channels, *[1] * len(sides))), InputSpec((BATCH, channels))]
        return vectors + specs if layer.padding == (0,) * len(sides) and channels > 4 else specs + vectors
    if len(sides) == 1:
        return [*specs, InputSpec((BATCH, "L", channels)), *([InputSpec((BATCH, "L"))] if channels == 1 else [])]
    return specs


def distinct(specs: Iterable[InputSpec]) -> list[InputSpec]:
    """The first of each shape, with the largest limit: an attempt lowers that to the table that reads it."""
    first: dict[object, InputSpec] = {}
    for spec in specs:
        known = first.setdefault(key := (spec.dimensions, spec.dtype, spec.fill), spec)
        first[key] = spec if (spec.limit or 0) > (known.limit or 0) else known
    return list(first.values())

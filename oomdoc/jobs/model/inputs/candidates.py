"""What each of a model's inputs might be, judged by its name and by the model's layers. Likeliest first."""

import dataclasses
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from oomdoc.compat.modules import ConvNd
from oomdoc.jobs.model.inputs.batches import WITH_KEYPOINTS, WITH_MASKS
from oomdoc.jobs.plan import BATCH, InputSpec, Size

_SPATIAL = {1: ("L",), 2: ("H", "W"), 3: ("D", "H", "W")}
# Judgements, which trade the chance of finding an input against the calls of the model that the search takes.
_MAX_FROM_LAYERS = 12  # candidates for one input
_MAX_FROM_ONE_LAYER = 3
# Judgements of what is usual, for what a model leaves open.
_USUAL_CHANNELS = 3
_FRAMES = 16  # of a clip
_TRANSCRIPT_LENGTH = 32  # in tokens
_CHOICES = 4  # of a multiple-choice question
_MAX_IMAGE_CHANNELS = 4  # a generator's first layer that takes more is taken to start from a vector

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
    """Lists the shapes and dtypes that a model's inputs might have.

    A `Guesser` makes one. It calls `for_names` for each layout, and then `for_layer` when a layer refuses an input.
    """

    def __init__(self, model: nn.Module, size: Size | None, examples: Sequence[Size]) -> None:
        """`examples` are the shapes of inputs that the model's own file shows."""
        self._model = model
        self._size = size
        self._examples = examples
        self._layers = list(model.modules())
        names = " ".join({type(module).__name__.lower() for module in self._layers})
        self.handles_sequences = bool(
            re.search(r"atten|attn|transformer|gpt|mamba|language|lm\b", names)
            or hasattr(model, "main_input_name")
            or self._of_kind(nn.RNNBase, nn.RNNCellBase, nn.Conv1d)
        )
        self._has_sequence_first = not all(
            layer.batch_first for layer in self._of_kind(nn.RNNBase, nn.MultiheadAttention)
        )
        self._has_one_input = True

    def for_names(self, names: list[str]) -> list[list[InputSpec]]:
        """For each of these inputs, its candidates in the order in which to try them."""
        self._has_one_input = sum(not is_target(name) and not is_mask(name) for name in names) <= 1
        choices: list[list[InputSpec]] = []
        for name in names:
            from_layers = distinct(
                spec for layer in self._layers for spec in self.for_layer(layer, name)[:_MAX_FROM_ONE_LAYER]
            )
            main = choices[0][0] if choices else None
            hinted = self._beside(main, name.lower()) if main else self._from_examples()
            hinted += self._by_kind(name.lower(), from_layers, is_first=not main)
            unusual = self._unusual(from_layers)
            if main:
                unusual += [*_PER_SAMPLE_VALUES, _NO_VALUE, _NUMBER]
            specs = distinct([*hinted, *from_layers[:_MAX_FROM_LAYERS], *_GENERAL, *unusual])
            choices.append([dataclasses.replace(spec, name=name or None) for spec in specs])
        return choices

    def for_layer(self, layer: nn.Module, name: str) -> list[InputSpec]:
        """The inputs that this layer would take, if it came first."""
        if isinstance(layer, ConvNd):
            return _for_convolution(layer)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            is_text = self.handles_sequences or self._has_one_input or re.search("text|tok|word|capt", name)
            shapes: list[tuple[int | str, ...]] = [(BATCH, "L"), (BATCH,)]
            if not is_text or _PER_SAMPLE.match(name.lower()):
                shapes.reverse()
            if "MultipleChoice" in type(self._model).__name__:
                shapes = [(BATCH, _CHOICES, "L")]
            if self._has_sequence_first:
                shapes.append(("L", BATCH))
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
        """The inputs that would give a linear layer this many features: a vector, a sequence or a flat image."""
        if not features:  # a lazy layer takes anything
            return [InputSpec((BATCH, "L"))]
        flat = InputSpec((BATCH, features))
        sequence = InputSpec((BATCH, "L", features))
        size = self._size
        if size and size != (features,):
            pixels = math.prod(size if len(size) > 1 else size * 2)
            if features / pixels in (1, 3):  # grey or colour
                return [InputSpec((BATCH, features // pixels, "H", "W")), flat]
        images = []
        for channels in (1, 3):
            side = math.isqrt(features // channels)
            if channels * side * side == features:
                images.append(InputSpec((BATCH, channels, side, side)))
        return [sequence, flat, *images] if self.handles_sequences else [flat, sequence, *images]

    def _from_examples(self) -> list[InputSpec]:
        return [
            InputSpec((BATCH, shape[1], *_SPATIAL[len(shape) - 2]))
            if len(shape) == 4 or shape[1] <= shape[2]
            else InputSpec((BATCH, *shape[1:3], "H", "W"))  # frames before channels
            for shape in self._examples
        ]

    def _by_kind(self, name: str, from_layers: list[InputSpec], is_first: bool) -> list[InputSpec]:
        """Those of the layers' candidates that suit what the name suggests: tokens, a video, a vector or an image."""
        images = [spec for spec in from_layers if spec.rank > 1]
        if _TOKENS.match(name):
            return [spec for spec in from_layers if spec.dtype == "int64"][:3]
        if _VIDEO.match(name):
            return [*(spec for spec in images if spec.rank == 3), *self._clips(images)][:2]
        if _VECTOR.match(name):
            return [spec for spec in from_layers if spec.dtype != "int64" and not spec.rank][:2]
        if _IMAGE.match(name):
            return images[:1]
        return images if is_first and len(self._size or ()) > 1 else []

    def _clips(self, images: list[InputSpec]) -> list[InputSpec]:
        stated = getattr(getattr(self._model, "config", self._model), "num_frames", None)
        frames: int | str = _FRAMES
        if len(self._size or ()) == 3:
            frames = "D"
        elif isinstance(stated, int):
            frames = stated
        return [InputSpec((BATCH, frames, spec.dimensions[1], "H", "W")) for spec in images[:1]]

    def _unusual(self, from_layers: list[InputSpec]) -> list[InputSpec]:
        """Other layouts of what the layers take, and what weights outside any known layer suggest."""
        images = [spec for spec in from_layers if spec.rank > 1]
        specs = self._clips(images or _GENERAL)
        for image in images[:1]:
            channels, sides = image.dimensions[1], image.dimensions[2:]
            specs.append(InputSpec((BATCH, *sides, channels)))
            if channels == 1:
                specs.append(InputSpec((BATCH, *sides)))
        for first in self._of_kind(nn.Linear)[:1]:  # features at each point of a grid, as in a neural operator
            specs += [InputSpec((BATCH, *_SPATIAL[rank], first.in_features)) for rank in (2, 3) if first.in_features]
        specs += [
            dataclasses.replace(spec, dimensions=(BATCH, _CHOICES, "L")) for spec in from_layers[:1] if spec.limit
        ]
        other_layers = [layer for layer in self._layers if not self.for_layer(layer, "")]
        weights = (weight for layer in other_layers for weight in layer.parameters(recurse=False))
        shapes = [weight.shape for weight in weights if not nn.parameter.is_lazy(weight) and weight.dim() in (2, 4)]
        for shape in shapes[:2]:
            if len(shape) == 2:  # a matrix, which may be applied from either side
                specs += self._for_features(shape[0])[:2] + self._for_features(shape[1])[:2]
            else:  # a convolution's kernel
                specs.append(InputSpec((BATCH, shape[1], "H", "W")))
        return specs

    def _beside(self, main: InputSpec, name: str) -> list[InputSpec]:
        """The candidates for an input that comes after the main one, where its name tells what it is."""
        if is_target(name):
            return self._targets(main)
        if is_mask(name):
            return self._masks(name)
        if is_lengths(name):
            return [InputSpec((BATCH,), "int64", "lengths")]
        recurrent = self._of_kind(nn.RNNBase)
        if _STATE.match(name) and recurrent:
            directions = 2 if recurrent[0].bidirectional else 1
            states = recurrent[0].num_layers * directions
            return [_NO_VALUE, InputSpec((states, BATCH, recurrent[0].hidden_size), fill="zeros")]
        if name.startswith("adj"):
            return [InputSpec((BATCH, "L", "L"))]
        if _TIME.match(name):
            return [*_PER_SAMPLE_VALUES, _NUMBER]
        if _SETTING.match(name):
            return [_NUMBER]
        return _PER_SAMPLE_VALUES[:1] if _PER_SAMPLE.match(name) and self._of_kind(nn.Embedding) else []

    def _masks(self, name: str) -> list[InputSpec]:
        padding = InputSpec((BATCH, "L"), "bool", "zeros")
        square = InputSpec(("L", "L"), "bool", "zeros")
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
            extras = 0
            if heads and heads.has_mask():
                extras = WITH_MASKS
            elif heads and heads.has_keypoint():
                extras = WITH_KEYPOINTS
            return [InputSpec((BATCH, "H", "W"), fill="boxes", limit=extras)]
        shapes: list[tuple[int | str, ...]] = [(BATCH,), (BATCH, "H", "W"), (BATCH, "D", "H", "W")]
        shapes += [(BATCH, _TRANSCRIPT_LENGTH), (BATCH, "L")]
        if main.dtype == "int64" and main.rank:
            shapes.insert(0, main.dimensions)
        classes = [InputSpec(shape, "int64", "zeros") for shape in shapes]
        return [*classes, *self._like_output(), InputSpec((BATCH,), fill="zeros"), main]

    def _like_output(self) -> list[InputSpec]:
        """Inputs of zeros, in the shapes that the last linear layer or convolution may give."""
        heads = self._of_kind(nn.Linear, ConvNd)
        if not heads:
            return []
        head = heads[-1]
        shapes: list[tuple[int | str, ...]]
        if isinstance(head, nn.Linear):
            shapes = [(BATCH, head.out_features), (BATCH, "L", head.out_features)]
        else:
            shapes = [(BATCH, head.out_channels, *_SPATIAL[len(head.kernel_size)])]
        return [InputSpec(shape, fill="zeros") for shape in shapes]


def _for_convolution(layer: ConvNd) -> list[InputSpec]:
    channels = layer.in_channels or _USUAL_CHANNELS
    sides = _SPATIAL[len(layer.kernel_size)]
    specs = [InputSpec((BATCH, channels, *sides))]
    if layer.transposed:  # a generator, which starts from a vector
        vectors = [InputSpec((BATCH, channels, *[1] * len(sides))), InputSpec((BATCH, channels))]
        starts_from_vector = layer.padding == (0,) * len(sides) and channels > _MAX_IMAGE_CHANNELS
        return vectors + specs if starts_from_vector else specs + vectors
    if len(sides) == 1:
        specs.append(InputSpec((BATCH, "L", channels)))
        if channels == 1:
            specs.append(InputSpec((BATCH, "L")))
    return specs


def distinct(specs: Iterable[InputSpec]) -> list[InputSpec]:
    """The first of each shape, with the largest limit: an attempt lowers that to the table that reads it."""
    first: dict[object, InputSpec] = {}
    for spec in specs:
        key = (spec.dimensions, spec.dtype, spec.fill)
        known = first.setdefault(key, spec)
        first[key] = spec if (spec.limit or 0) > (known.limit or 0) else known
    return list(first.values())

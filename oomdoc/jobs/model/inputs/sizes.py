"""Which size to try first, and which others a model may take when it refuses that one."""

import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from oomdoc.compat.modules import ConvNd
from oomdoc.jobs.model.inputs.attempts import Attempt, Trier
from oomdoc.jobs.plan import InputSpec, Size
from oomdoc.system.errors import UsageError
from oomdoc.system.units import format_shape

# By the number of sides: judgements of the usual sizes, likeliest first.
_USUAL_SIDES = {
    1: (512, 256, 128, 64, 32, 16, 1024, 3000, 16000),
    2: (224, 256, 32, 28, 64, 128, 96, 299, 384, 512, 84, 48, 112, 1024),
    3: (96, 64, 128, 32, 16, 112, 224),
}
_CLIPS = ((16, 112, 112), (16, 224, 224), (8, 224, 224), (32, 224, 224))
_WAVEFORM_SAMPLES = 16000  # a second at 16 kHz
_SIDE_NAMES = ("image_size", "img_size", "sample_size")
_MAX_TABLE_SIZES = 16  # that are tried. A judgement: each costs a call of the model
# In pixels, likeliest first. These are judgements too.
_USUAL_PATCH_SIDES = (16, 8, 4, 14, 32)
_USUAL_MULTIPLES = (8, 16, 32, 64, 14)  # that a model needs its sides to be of
_ROUND_MULTIPLES = (32, 50, 16, 10, 8, 4)  # that a person would choose


def likely_sizes(model: nn.Module, specs: Sequence[InputSpec], rank: int, examples: Sequence[Size]) -> list[Size]:
    first = specs[0] if specs else InputSpec(())
    stated: list[Size] = []
    if rank > 1:
        stated += [shape[-rank:] for shape in examples if len(shape) == rank + 2]
        stated += [size[-rank:] if len(size) >= rank else size[-1:] * rank for size in _stated_sizes(model)]
    if rank == 1 and first.dtype != "int64" and first.dimensions[1:] in ((1, "L"), ("L",)):
        stated = [(_WAVEFORM_SAMPLES,)]
    usual = [(side,) * rank for side in _USUAL_SIDES[rank]]
    if rank == 3:  # volumes have one channel or four, and clips three
        usual = [*_CLIPS, *usual] if 3 in first.dimensions else [*usual, *_CLIPS]
    return [*stated, *usual]


def _stated_sizes(model: nn.Module) -> list[Size]:
    config = getattr(model, "config", None)
    owners = [model, config, getattr(config, "vision_config", None), getattr(model, "patch_embed", None)]
    values: list[Any] = [getattr(owner, name, None) for owner in owners for name in _SIDE_NAMES]
    values.append((getattr(model, "pretrained_cfg", None) or {}).get("input_size"))
    parameters = inspect.signature(type(model).__init__).parameters
    values += [parameters[name].default for name in _SIDE_NAMES if name in parameters]
    sizes = [tuple(value) if isinstance(value, tuple | list) else (value,) for value in values]
    return [size for size in sizes if size and all(type(side) is int and side > 0 for side in size)]


def _sizes_of_tables(model: nn.Module, rank: int) -> list[Size]:
    """The sizes that would just fill a table of positions."""
    entries: set[int] = set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        may_hold_positions = re.search(r"pos|pe\b", name) or not name.endswith(("weight", "bias"))
        if may_hold_positions and not nn.parameter.is_lazy(tensor):
            entries.update(tensor.shape)
    # Up to two entries may be for extra tokens, such as a class token.
    counts = sorted({count - tokens for count in entries for tokens in (0, 1, 2)}, reverse=True)
    if rank == 1:
        return [(count,) for count in counts if 1 < count <= _USUAL_SIDES[1][-1]]
    patches = [layer.stride[-1] for layer in model.modules() if isinstance(layer, ConvNd)][:1]
    roots = {count: round(count ** (1 / rank)) for count in counts if count > 1}
    sides = [root for count, root in roots.items() if root**rank == count]
    return [(side * patch,) * rank for patch in (*patches, *_USUAL_PATCH_SIDES) for side in sides]


class Resizer:
    """Chooses the first size for a model's inputs, and looks for one that works when the model refuses it.

    A `Guesser` makes one, asks it for each plan's `first_size`, and calls `resized` with a failed attempt.
    `plan_for_batch_hook` makes one for `resized` alone.
    """

    def __init__(self, trier: Trier, given: Size | None, examples: Sequence[Size]) -> None:
        self._trier = trier
        self._given = given
        self._examples = examples

    def first_size(self, specs: Sequence[InputSpec], rank: int) -> Size:
        size = self._given or likely_sizes(self._trier.model, specs, rank, self._examples)[0]
        if len(size) not in (1, rank):
            raise UsageError(
                f"--size {format_shape(size)} has {len(size)} sides, and the input {rank}. Give 1 or {rank}."
            )
        return size * (rank // len(size))

    def resized(self, refused: Attempt) -> Attempt | None:
        """The same inputs at a size that works. If the user gave the size, an error names such sizes instead."""
        working = self._working_sizes(refused)
        if not (working and self._given):
            return next(iter(working), None)
        where = f" in {refused.layer_name}" if refused.layer_name else ""
        said = next(iter(str(refused.error).strip().splitlines()), repr(refused.error))
        fault = f'it fails{where} with "{said}"' if refused.error else "a reshape then mixes up the batch's samples"
        sizes = " or ".join(f"--size {_size_flag(attempt.plan.size or ())}" for attempt in working)
        raise UsageError(
            f"The model does not accept size {format_shape(refused.plan.size or ())}: {fault}. "
            f"This is not a lack of memory. Use {sizes}."
        )

    def _working_sizes(self, refused: Attempt) -> list[Attempt]:
        """Find sizes that work: near the one that the user gave, else a usual one, else one found by bisection."""
        size = refused.plan.size
        model = self._trier.model
        if not size:
            return []
        nearby = []
        if self._given:
            for step, rounding in itertools.product(_USUAL_MULTIPLES, (math.ceil, math.floor)):
                nearby.append(tuple(max(1, rounding(side / step)) * step for side in size))
        usual = likely_sizes(model, refused.plan.inputs, len(size), self._examples)
        tables = _sizes_of_tables(model, len(size))[:_MAX_TABLE_SIZES]
        others = [*tables, *usual] if len(size) == 1 else [*usual, *tables]
        return (
            list(itertools.islice(self._working(refused, nearby), 2))
            or list(itertools.islice(self._working(refused, others), 1))
            or self._bisected(refused)
        )

    def _at(self, refused: Attempt, size: Size) -> Attempt:
        return self._trier.attempt(dataclasses.replace(refused.plan, size=size))

    def _working(self, refused: Attempt, sizes: Iterable[Size]) -> Iterator[Attempt]:
        attempts = (self._at(refused, size) for size in dict.fromkeys(sizes) if size != refused.plan.size)
        return (attempt for attempt in attempts if not attempt.error and not attempt.folded_rows)

    def _bisected(self, refused: Attempt) -> list[Attempt]:
        """Bisect for the size that a flattening layer needs, whose input grows with the side."""
        rank = len(refused.plan.size or ())
        low = 1
        high = 1 << (16 // rank + 3)  # a judgement: a length of 524,288, an image's side of 2,048 or a volume's of 256
        while (refused.widths or refused.folded_rows) and low <= high:
            side = (low + high) // 2
            attempt = self._at(refused, (side,) * rank)
            if not attempt.error and not attempt.folded_rows:
                rounder = [(side // step * step,) * rank for step in _ROUND_MULTIPLES if side > step]
                return [next(self._working(refused, rounder), attempt)]
            too_large = attempt.widths[0] > attempt.widths[1] if attempt.widths else not attempt.error
            if too_large:
                high = side - 1
            else:
                low = side + 1
        return []


def _size_flag(size: Size) -> str:
    return "x".join(map(str, size[:1] if len(set(size)) == 1 else size))

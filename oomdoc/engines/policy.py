"""Which tensors a simulation gives values, and what it makes up."""

import enum
import functools
import itertools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from oomdoc.compat.autograd import in_plain_backward
from oomdoc.compat.dispatch import OpOverload
from oomdoc.system.frames import shown_path

# The most elements that are computed. All are judgements, which trade the CPU's time against following a program's
# true path. Integers and masks steer programs, so they have the highest limit.
MAX_INTEGERS = 1 << 24
MAX_FLOATS = 1 << 22  # that have values, or come of tensors that do
MAX_GUESSED_FLOATS = 1 << 20  # whose values would have to be made up
MAX_FRESH_FLOATS = 1 << 16  # uploaded or random: anything larger is data or weights

# What passes for quantised weights. Judgements, chosen so that tokens and masks are still computed.
MIN_PACKED_ELEMENTS = 1 << 19
_MIN_PACKED_SIDE = 128  # of an int32 matrix
_PACKING_TYPES = (torch.uint8, torch.int8, torch.int32)

# The arithmetic of training, which is never computed and so runs at full speed.
NEVER_COMPUTED = re.compile(
    r"backward|conv(?!ert)|_norm\b|_norm_|pool|attention|upsample|foreach|fused|cudnn|miopen|linalg|fft|dropout|_loss"
    r"|mm_?\b|_mm_|sparse|cslt|nested|quantize|_amp_|_assert|empty|^resize_|^set_|record_stream|is_set_to"
    r"|cholesky|geqrf|ormqr|_solve|_efficientzero|_transform|embedding|segment_reduce"
    r"|pow.Tensor_Tensor_out"  # `2 ** x` calls it with a number on the device, which cannot be passed to Python
)
_OVERWRITES = re.compile(r"(copy|fill|zero|normal|uniform|random|bernoulli|exponential|cauchy|geometric|log_normal)_$")

_CPU = torch.device("cpu")
_scalars_guessed = itertools.count()


class Values(enum.Enum):
    """How far a tensor's values can be trusted."""

    EXACT = enum.auto()  # as on a real card
    GUESSED = enum.auto()  # plausible, but made up


@dataclass(frozen=True)
class Constant:
    """The state of a tensor that is filled with one value, which is not written until something reads it."""

    value: Any
    dtype: torch.dtype


State = Values | Constant | None  # None: it holds nothing


def is_integral(tensor: torch.Tensor) -> bool:
    return not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def is_packed(tensor: torch.Tensor, has_values: bool = True) -> bool:
    """Whether it looks like quantised weights: integers that steer nothing. Images and masks have more dimensions."""
    if tensor.dtype not in _PACKING_TYPES or tensor.numel() < MIN_PACKED_ELEMENTS:
        return False
    # Tokens and a graph's edges may be int32 too, but come in a few long rows.
    is_matrix = tensor.dim() == 2 and (tensor.element_size() == 1 or min(tensor.shape) >= _MIN_PACKED_SIDE)
    return is_matrix or not has_values


def storage_elements(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def most_elements(tensor: torch.Tensor) -> int:
    """The elements of a tensor or of its storage, whichever has more."""
    return max(tensor.numel(), storage_elements(tensor))


@functools.cache
def overwrites(operation: OpOverload) -> bool:
    """Whether an operation ignores what its first argument holds."""
    return bool(_OVERWRITES.match(operation.overloadpacket.__name__))


def is_worth_computing(
    operation: OpOverload,
    inputs: list[torch.Tensor],
    states: list[State],
    outputs: list[torch.Tensor],
    is_on_card: Callable[[torch.Tensor], bool],
) -> bool:
    """Whether the CPU should compute an operation's values. `states` are those of the `inputs`."""
    steers = is_integral(outputs[-1])
    if not steers and (None in states or outputs[0].requires_grad):
        return False
    if is_packed(outputs[0]) or any(map(is_packed, inputs, (state is not None for state in states))):
        return False
    if in_plain_backward() and not all(map(is_integral, inputs + outputs)):
        return False
    on_card = [(tensor, state) for tensor, state in zip(inputs, states, strict=True) if is_on_card(tensor)]
    for tensor, state in on_card:
        if is_integral(tensor):
            limit = MAX_INTEGERS
        elif state:
            limit = MAX_FLOATS
        else:
            limit = MAX_GUESSED_FLOATS
        if most_elements(tensor) > limit:
            return False
    elements = max(map(most_elements, outputs))
    if steers:
        return elements <= MAX_INTEGERS
    if torch.Tag.nondeterministic_seeded in operation.tags:
        return elements <= (MAX_FRESH_FLOATS if "normal" in operation.name() else MAX_GUESSED_FLOATS)
    if not inputs or any(isinstance(state, Values) for _, state in on_card):
        return elements <= MAX_FLOATS
    return elements <= MAX_FRESH_FLOATS and not any(tensor.requires_grad for tensor in inputs)


def generator_for(elements: int) -> torch.Generator:
    """A generator seeded by the size alone, so that a checkpointed block takes the same path when it runs again."""
    return torch.Generator(_CPU).manual_seed(elements)


def make_up(on_host: torch.Tensor) -> None:
    """Fill a tensor with values that keep a program on its usual path: finite, positive, and valid as indices."""
    if is_integral(on_host) or on_host.element_size() == 1:
        on_host.fill_(on_host.dtype == torch.bool)  # true for a mask, and otherwise 0
    elif on_host.numel() == 1:  # probably a loss: let it fall slowly from 0.9 towards 0.5, so that nothing stops early
        on_host.fill_(0.5 + 400 / (1000 + next(_scalars_guessed)))
    else:
        on_host.uniform_(0.01, 0.99, generator=generator_for(on_host.numel()))


def pick_evenly(picks: torch.Tensor, choices: int) -> None:
    """Rank unknown scores, along the last dimension, so that every expert gets its share of the tokens."""
    first = torch.randint(choices, (*picks.shape[:-1], 1), generator=generator_for(choices), device=_CPU)
    picks.copy_(first)
    if picks.shape[-1] > 1:  # in place, since a detector sorts millions of scores and each copy is fresh pages
        picks.add_(torch.arange(picks.shape[-1], device=_CPU)).remainder_(choices)


def guessed_shapes_notes(places: Collection[tuple[str, int]]) -> list[str]:
    if not places:
        return []
    filename, line = next(iter(places))
    where = f"{shown_path(filename)}:{line}" if line else shown_path(filename)
    more = f" and {len(places) - 1} more" if len(places) > 1 else ""
    return [f"Shapes that depend on the data were guessed, at {where}{more}: real data may need more or less."]

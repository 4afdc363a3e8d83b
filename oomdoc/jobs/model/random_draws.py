"""Random numbers that can steer a model: seeding them, noting where they are drawn, and fixing how they fall."""

import contextlib
import functools
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy.random
import torch
from torch import nn

from oomdoc.compat import patches
from oomdoc.compat.tensors import constructors
from oomdoc.system import frames
from oomdoc.system.errors import models_fault

DrawSite = tuple[str, int]  # a file and a line

# Both limits are judgements.
_MAX_NUMBERS = 64  # in one draw: one for each layer, perhaps. Anything larger is noise or a mask
_MAX_REPEATS = 500  # of a fixed draw in one call. With more, the model is taken to loop until it falls otherwise
_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState, torch.Generator)


def seed_everything(seed: int = 0) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def own_generators(model: nn.Module) -> list[Any]:
    """The random generators that the model's layers hold, or that their files do."""
    namespaces = [*map(vars, model.modules()), *_globals_of(model)]
    return [value for namespace in namespaces for value in namespace.values() if issubclass(type(value), _GENERATORS)]


def seed_own_generators(model: nn.Module, seed: int = 0) -> None:
    for offset, generator in enumerate(own_generators(model)):
        if isinstance(generator, numpy.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed + offset).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed + offset)
        else:  # Python's, or NumPy's older kind
            generator.seed(seed + offset)


@dataclass(frozen=True)
class _Interval:
    low: float = 0.0
    high: float = 1.0


def _integers(low: int, high: int | None = None, *_: Any, **__: Any) -> range:
    return range(low) if high is None else range(low, high)


def _torch_integers(*args: Any, **kwargs: Any) -> range:
    bounds = [argument for argument in args if isinstance(argument, int)]
    return range(*bounds, *(kwargs[name] for name in ("low", "high") if name in kwargs))


def _coin(chance: Any) -> range | None:
    """The two outcomes of a Bernoulli draw, or None if a probability of 0 or 1 leaves no choice."""
    return range(2) if bool(torch.as_tensor((chance > 0) & (chance < 1)).all()) else None


# From a call's arguments, what it can give. Calls that these do not match are left to chance.
_OUTCOMES: dict[patches.Point, Callable[..., _Interval | Sequence[Any] | None]] = {
    patches.draw("random", "random"): lambda: _Interval(),
    patches.draw("random", "uniform"): lambda a, b: _Interval(a, b),
    patches.draw("random", "randint"): lambda a, b: range(a, b + 1),
    patches.draw("random", "randrange"): range,
    patches.draw("random", "choice"): lambda seq: seq,
    patches.draw("numpy.random", "rand"): lambda *_: _Interval(),
    patches.draw("numpy.random", "random"): lambda size=None: _Interval(),
    patches.draw("numpy.random", "random_sample"): lambda size=None: _Interval(),
    patches.draw("numpy.random", "uniform"): lambda low=0.0, high=1.0, size=None: _Interval(low, high),
    patches.draw("numpy.random", "randint"): _integers,
    patches.draw("numpy.random", "choice"): lambda a, p=None: range(a) if isinstance(a, int) else a,
    patches.draw("torch", "rand"): lambda *_, **__: _Interval(),
    patches.draw("torch", "randint"): _torch_integers,
    patches.draw("torch", "bernoulli"): lambda chances, p=None, **_: _coin(chances if p is None else p),
    patches.draw("torch", "multinomial"): lambda *_, **__: None,
    patches.draw("torch", "randperm"): lambda *_, **__: None,
    patches.draw("torch:Tensor", "uniform_"): lambda _, low=0.0, high=1.0: _Interval(low, high),
    patches.draw("torch:Tensor", "bernoulli_"): lambda _, p=0.5, **__: _coin(p),
}


@dataclass(frozen=True)
class Draw:
    """A line's call for random numbers."""

    place: DrawSite
    numbers: int  # how many it gives at once
    outcomes: int | None  # None for any number in a range, and 0 where it cannot be fixed


class Draws:
    """Wraps the random functions of Python, NumPy and torch, to note each draw and to fix how it falls.

    `RandomPaths` makes one for planning, calls `install`, and makes each call of its search inside `trying`.
    `largest_paths` makes one for a trial, and sets `shares` before each step.
    """

    def __init__(self) -> None:
        self.shares: dict[DrawSite, float] = {}  # where in its range each line's draw must fall, from 0 to 1
        self.seen: Counter[Draw] = Counter()
        self._is_trying = False

    def install(self, model: nn.Module) -> patches.Undo:
        constructors()  # torch lists them once, and must find its own
        undo = patches.Undo()
        namespaces = _globals_of(model)
        for point, outcomes in _OUTCOMES.items():
            original = point.get()
            wrapper = self._wrap(original, outcomes, is_choice=point.name == "choice")
            patch = undo.enter_context(point.set(wrapper))
            for namespace in namespaces:
                if namespace.get(point.name) is original:  # from random import randint
                    namespace[point.name] = wrapper
                    patch.callback(namespace.update, {point.name: original})
        return undo

    @contextlib.contextmanager
    def trying(self, shares: Mapping[DrawSite, float]) -> Iterator[None]:
        """Fix these draws for one call of the model, and fail that call if it loops until one falls otherwise."""
        self.shares = dict(shares)
        self.seen = Counter()
        self._is_trying = True
        try:
            yield
        finally:
            self._is_trying = False

    def _wrap(self, original: Callable[..., Any], outcomes_of: Callable[..., Any], is_choice: bool) -> Any:
        @functools.wraps(original)
        def draw(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            numbers = 1 if is_choice else _count(result)
            if not 0 < numbers <= _MAX_NUMBERS:
                return result
            place = _place_of(sys._getframe(1))
            if not place:
                return result
            try:
                outcomes = outcomes_of(*args, **kwargs)
                count = None if isinstance(outcomes, _Interval) else len(outcomes)
            except (TypeError, ValueError, OverflowError):
                count = 0
            seen = Draw(place, numbers, count)
            self.seen[seen] += 1
            if place not in self.shares or count == 0:
                return result
            if self._is_trying and self.seen[seen] > _MAX_REPEATS:
                raise models_fault(RuntimeError("it draws until the number falls otherwise"))
            value = _outcome_at(outcomes, self.shares[place])
            return value if is_choice else _filled(result, value)

        return draw


def _globals_of(model: nn.Module) -> list[dict[str, Any]]:
    kinds = dict.fromkeys(type(module) for module in model.modules())
    return [getattr(kind.forward, "__globals__", {}) for kind in kinds if not kind.__module__.startswith("torch.")]


def _place_of(frame: Any) -> DrawSite | None:
    """The line that asked, through torch.distributions perhaps. None for oomdoc's own draws."""
    while frame and frames.origin_of(frame.f_code.co_filename) == frames.TORCH:
        frame = frame.f_back
    if not frame or frames.origin_of(frame.f_code.co_filename) == frames.PLUMBING:
        return None
    return frame.f_code.co_filename, frame.f_lineno


def _count(result: Any) -> int:
    return result.numel() if isinstance(result, torch.Tensor) else getattr(result, "size", 1)


def _outcome_at(outcomes: _Interval | Sequence[Any], share: float) -> Any:
    if isinstance(outcomes, _Interval):
        return outcomes.low + share * (outcomes.high - outcomes.low)
    return outcomes[int(share * len(outcomes))]


def _filled(result: Any, value: Any) -> Any:
    if isinstance(result, torch.Tensor):
        result.detach().fill_(value)
        return result
    return numpy.full_like(result, value) if isinstance(result, numpy.ndarray) else value

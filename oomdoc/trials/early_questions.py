"""Libraries ask for the card's capability as they are imported. That would start CUDA, and then no trial can fork."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import cuda, patches
from oomdoc.record.cards import Card
from oomdoc.system import frames


def answer_until_cuda_starts(card: Card) -> None:
    """The user's own code is not answered: what it decides may differ from one trial's card to the next."""

    def current_device(ask: Callable[[], int]) -> int:
        return 0 if _is_early_question() else ask()

    def properties(ask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asking = functools.partial(ask, *args, **kwargs)
        return _Properties(card, asking) if _is_early_question() else asking()

    for name, answer in (("current_device", current_device), ("get_device_properties", properties)):
        cuda.when_started(patches.cuda_function(name).wrap(answer).close)


class _Properties:
    """Whatever else is asked of them comes from CUDA. So does everything later, since a library may keep them."""

    def __init__(self, card: Card, ask: Callable[[], Any]) -> None:
        self._known = dict(zip(("major", "minor"), divmod(card.compute_capability, 10), strict=True))
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        if name in self._known and not torch.cuda.is_initialized():
            return self._known[name]
        return getattr(self._ask(), name)


def _is_early_question() -> bool:
    if torch.cuda.is_initialized():
        return False
    for frame in frames.live_stack(sys._getframe()):
        origin = frames.origin_of(frame["filename"])
        if origin == frames.USER or frame["name"] == "<module>":
            return origin in (frames.LIBRARY, frames.TORCH)
    return False

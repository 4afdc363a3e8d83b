"""Tell libraries the card's capability as they are imported, without starting CUDA: after that, no trial can fork."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import cuda, patches
from oomdoc.record.cards import Card
from oomdoc.system import frames


def answer_until_cuda_starts(card: Card) -> None:
    """Answer `current_device` and `get_device_properties` from `card`, for libraries that are being imported.

    The user's own code is not answered: what it decides may differ from one trial's card to the next.
    """

    def current_device(ask: Callable[[], int]) -> int:
        return 0 if _is_early_question() else ask()

    def properties(ask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asking = functools.partial(ask, *args, **kwargs)
        return _Properties(card, asking) if _is_early_question() else asking()

    for name, answer in (("current_device", current_device), ("get_device_properties", properties)):
        cuda.when_started(patches.cuda_function(name).wrap(answer).close)


class _Properties:
    """Stands in for a card's properties, and knows only `major` and `minor`.

    Anything else comes from CUDA. So do those two once CUDA has started, since a library may keep this object.
    """

    def __init__(self, card: Card, ask: Callable[[], Any]) -> None:
        major, minor = divmod(card.compute_capability, 10)
        self._known = {"major": major, "minor": minor}
        self._ask = ask

    def __getattr__(self, name: str) -> Any:
        if name in self._known and not torch.cuda.is_initialized():
            return self._known[name]
        return getattr(self._ask(), name)


def _is_early_question() -> bool:
    """Whether a library asks as it is imported, with no user's code in between, before CUDA has started."""
    if torch.cuda.is_initialized():
        return False
    for frame in frames.live_stack(sys._getframe()):
        origin = frames.origin_of(frame["filename"])
        if origin == frames.USER or frame["name"] == "<module>":
            return origin in (frames.LIBRARY, frames.TORCH)
    return False

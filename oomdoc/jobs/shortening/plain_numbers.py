"""Has the libraries that test a number's exact type take a traced one for the plain number that it is."""

from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.jobs.shortening.numbers import TracedFloat, TracedInt


def accept_traced_numbers() -> None:
    """Patch this process for good."""
    torch.serialization.add_safe_globals([int, float])  # as which a traced number is pickled
    for point in patches.EXACT_TYPE_TESTS:
        point.wrap_on_import(_with_plain_numbers)


def _with_plain_numbers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*map(_plain, args), **{name: _plain(value) for name, value in kwargs.items()})


def _plain(value: Any) -> Any:
    return value.real if type(value) in (TracedInt, TracedFloat) else value

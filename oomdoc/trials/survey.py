"""Start a real card and run one kernel on it, to learn what it has or why torch cannot use it."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from oomdoc.compat import cuda
from oomdoc.compat.dispatch import UncompiledMode
from oomdoc.engines import skip_weight_init
from oomdoc.engines.cuda import troubles
from oomdoc.engines.cuda.meter import CudaMeter
from oomdoc.engines.virtual import pretrained
from oomdoc.record.cards import RealCard, card_like
from oomdoc.record.outcome_kinds import FITS, UNUSABLE
from oomdoc.trials.outcome import Outcome


def survey(index: int) -> Outcome:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the error says it again
            meter = CudaMeter(index)
            torch.ones(1, device=meter.device).add_(1)
            torch.cuda.synchronize(index)
        return Outcome(FITS, real_card=dataclasses.replace(meter.describe(), index=index))
    except RuntimeError as error:
        why = troubles.explained(str(error), torch.version.cuda or "", cuda.compiled_capabilities())
        return Outcome(UNUSABLE, why, real_card=_from_outside(index))


def survey_at_first_use(default_index: int, leave: Callable[[Outcome], NoReturn]) -> None:
    """Survey the card on which a script is about to put its first tensor, and leave with the result.

    A script may pick one in many ways: by setting CUDA_VISIBLE_DEVICES, with `set_device`, or as "cuda:1".
    """
    # It computes nothing up to there, and the twin may yet show that its weights are not worth fetching.
    skip_weight_init.install()
    pretrained.install()
    visible_at_start = os.environ.get("CUDA_VISIBLE_DEVICES")

    class FirstUse(UncompiledMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            device = (kwargs or {}).get("device")
            if device is None or device.type != "cuda":
                return operation(*args, **(kwargs or {}))
            index = torch.cuda.current_device() if device.index is None else device.index
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            choice = f"cuda:{index}" + (f" of CUDA_VISIBLE_DEVICES={visible}" if visible else "")
            is_own_choice = (index, visible) != (default_index, visible_at_start)
            notes = (f"The script picks its own card, {choice}, and is judged against that.",) if is_own_choice else ()
            leave(dataclasses.replace(survey(index), notes=notes))

    def follow() -> None:
        if 0 < default_index < cuda.device_count():
            torch.cuda.set_device(default_index)
        FirstUse().__enter__()

    cuda.when_started(follow)


def _from_outside(index: int) -> RealCard | None:
    """Describe a card that torch cannot use. Its properties need no context on it, only a driver that works."""
    with contextlib.suppress(RuntimeError, AssertionError):
        found = torch.cuda.get_device_properties(index)
        return RealCard(card_like(found.name, found.major * 10 + found.minor, found.total_memory))
    return None

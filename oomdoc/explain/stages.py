"""Which stage of a job a call stack belongs to."""

import functools
import re
from collections.abc import Iterable

from oomdoc.system.frames import Frame

# Each is matched against "path:function". The first stage that any frame shows wins, since a
# checkpointed forward runs inside backward, and a closure's forward inside the optimizer's step.
_SIGNS = {
    "pinning": r"/pin_memory\.py:",
    "backward": r"autograd::Engine|torch/(autograd/\w+|_tensor|tensor)\.py:(backward|grad|_engine_run_backward)$"
    r"|torch/autograd/\w+\.py:apply_boxed|torch/utils/checkpoint\.py:(backward|unpack_hook|recompute_fn)$",
    "forward": r"torch/nn/modules/module\.py:(_call_impl|__call__)$|\.py:forward$",
    "optimizer": r"torch/optim/(?!lr_scheduler)\w+\.py:",
    "loading": r"torch/nn/modules/module\.py:(_apply|load_state_dict)$|torch/serialization\.py:|:from_pretrained$",
}
_STAGES = (*_SIGNS, None)
_PATTERNS = tuple(map(re.compile, _SIGNS.values()))


def stage_of(frames: Iterable[Frame]) -> str | None:
    """Name a stack's stage: pinning, backward, forward, optimizer or loading. None if it shows none of them."""
    ranks = (_rank(frame["filename"], frame["name"]) for frame in frames)
    return _STAGES[min(ranks, default=len(_SIGNS))]


@functools.lru_cache(maxsize=65536)
def _rank(filename: str, function: str) -> int:
    """The index in `_STAGES` of the first stage that a frame shows."""
    place = f"{filename}:{function}".replace("\\", "/")
    return next((rank for rank, pattern in enumerate(_PATTERNS) if pattern.search(place)), len(_SIGNS))

"""What the tensors of DDP, FSDP and DeepSpeed are. Most are gone, or out of reach, before they could be labelled."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from oomdoc.compat.distributed import BUCKET_MAKERS, SHARDING_BUFFERS, SHARDING_FILES
from oomdoc.system.frames import Frame
from oomdoc.watcher.weights import weights_in

_DEPTH = 16  # innermost frames. Chosen to reach past torch's own without reading whole stacks


def category_by_maker(stack: Sequence[Frame]) -> str | None:
    """The category of a block that one of these libraries made for itself, from its stack."""
    if stack and stack[0]["name"] in BUCKET_MAKERS and stack[0]["filename"].endswith("distributed.py"):
        return "gradients"
    for frame in stack[:_DEPTH]:
        if frame["name"] in SHARDING_BUFFERS and SHARDING_FILES.search(frame["filename"]):
            return SHARDING_BUFFERS[frame["name"]]
    return None


def master_weights(modules: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> Iterator[torch.Tensor]:
    """Yield the float32 copies of the weights that DeepSpeed hands its optimizer. They count as optimizer state."""
    if any(type(module).__module__.startswith("deepspeed.") for module in modules):
        for optimizer in optimizers:
            trained = [*optimizer.state, *weights_in(optimizer)]
            yield from (weight for weight in trained if type(weight) is torch.Tensor)

"""Attention that builds the whole matrix of scores, and what kept it from a fused kernel."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from oomdoc.compat.dispatch import math_attention, remove_kernels, run_composite, set_kernel
from oomdoc.engines.operations import dtype_name
from oomdoc.system import frames
from oomdoc.system.frames import Frame, Place, location
from oomdoc.system.units import Shape
from oomdoc.trace.ledger import Block, rounded
from oomdoc.watcher.evidence import AttentionUse, Request

if TYPE_CHECKING:
    from oomdoc.watcher.attribution.history import History

_MIN_SCORES = 2**22
_MAX_NOTED = 256
_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_NAMED_ATTENTION = re.compile(r"attention|attn", re.IGNORECASE)


class Scores(NamedTuple):
    shape: Shape
    place: Place
    obstacles: tuple[tuple[str, str], ...]


class FallbackLog:
    """Sits on the kernel that `scaled_dot_product_attention` falls back to, so the fused ones pay nothing."""

    def __init__(self) -> None:
        self.seen: dict[Shape, Scores] = {}
        self._library = torch.library.Library("aten", "FRAGMENT")
        for key in ("AutogradCUDA", "CUDA"):
            set_kernel(self._library, math_attention, key, self._kernel, takes_keys=False)

    def stop(self) -> None:
        remove_kernels(self._library)

    def _kernel(self, query: Any, key: Any, value: Any, mask: Any = None, *args: Any, **kwargs: Any) -> Any:
        if type(query) is torch.Tensor and not query.is_nested:
            shape = (*query.shape[:-1], key.shape[-2])
            if math.prod(shape) >= _MIN_SCORES and shape not in self.seen:
                if len(self.seen) == _MAX_NOTED:
                    del self.seen[min(self.seen, key=math.prod)]
                place = frames.users_place() or Place()
                obstacles = tuple(_obstacles(query, key, value, mask)) or tuple(_older_obstacles(query, key))
                self.seen[shape] = Scores(shape, place, obstacles)
        return run_composite(math_attention, query, key, value, mask, *args, **kwargs)


def _obstacles(query: Any, key: Any, value: Any, mask: Any) -> Iterator[tuple[str, str]]:
    """Those that stop the memory-efficient kernel, which takes the most, in every torch."""
    if not torch.backends.cuda.mem_efficient_sdp_enabled():
        yield "disabled", ""
    if query.dim() > 4:
        yield "dimensions", str(query.dim())
    is_old_card = torch.cuda.get_device_capability(query.device) < (8, 0)
    if query.dtype == torch.float64 or (query.dtype == torch.bfloat16 and is_old_card):
        yield "dtype", dtype_name(query.dtype)
    if any(each is not None and each.stride(-1) != 1 for each in (query, key, value, mask)):
        yield "strides", ""
    if sides := [side for side in (query.shape[-1], value.shape[-1]) if side * query.element_size() % 16]:
        yield "head_size", str(sides[0])


def _older_obstacles(query: Any, key: Any) -> Iterator[tuple[str, str]]:
    """Those that some versions of torch overcome, so they are blamed only where nothing else is."""
    if query.dim() != 4:
        yield "dimensions", str(query.dim())
    elif query.shape[0] != key.shape[0]:
        yield "batches", f"{query.shape[0]} and {key.shape[0]}"
    elif query.shape[1] != key.shape[1]:
        yield "grouped_heads", ""


def attention_use(history: "History", blocks: Sequence[Block], request: Request | None) -> AttentionUse | None:
    """`blocks` are the live results of this step."""
    tensors = [(rounded(block.requested_bytes), history.identity(block).shape) for block in blocks]
    tensors += [(rounded(request.bytes), request.shape)] if request else []
    uses = []
    for scores in [*history.fallbacks, *_written_out(history, request)]:
        sizes = {rounded(math.prod(scores.shape) * element_bytes) for element_bytes in (1, 2, 4, 8)}
        lengths = scores.shape[-2:]
        own = [size for size, shape in tensors if size in sizes and (shape is None or set(shape[-2:]) == set(lengths))]
        if own:
            uses.append(AttentionUse(sum(own), scores.place, lengths, scores.obstacles))
    return max(uses, key=lambda use: use.bytes, default=None)


def _written_out(history: "History", request: Request | None) -> list[Scores]:
    """A product of thin matrices counts where a softmax of it follows, or where its code calls itself attention."""
    softmaxed = {shape[-2:] for call in history.calls if "softmax" in call.name for shape in call.input_shapes[:1]}
    products: dict[Shape, tuple[Shape, Sequence[Frame]]] = {}
    for block in history.ledger.allocations:
        identity = history.identity(block)
        if identity.shape and identity.call and identity.call.name.endswith("bmm") and identity.call.input_shapes:
            products.setdefault(identity.shape, (identity.call.input_shapes[-1], block.frames))
    if request and request.shape and request.input_shapes and (request.operation or "").endswith("bmm"):
        stack = history.ledger.stack_at(history.ledger.failures()[-1])
        products.setdefault(request.shape, (request.input_shapes[-1], stack))
    noted, found = {scores.shape[-2:] for scores in history.fallbacks}, []
    is_square = request and request.shape and len(request.shape) > 2 and request.shape[-1] == request.shape[-2]
    if request and request.shape and is_square and request.operation in _FAST_PATHS:
        found.append(Scores(request.shape, request.place, (("fast_path", ""),)))
    for shape, (right, stack) in products.items():
        is_thin = len(right) > 1 and min(shape[-2:]) >= 2 * right[-2] and math.prod(shape) >= _MIN_SCORES
        if not is_thin or shape[-2:] in noted:
            continue
        names = [*(frame["name"] for frame in stack[:12]), *history.module_types_in(stack)[:1]]
        if shape[-2:] in softmaxed or any(map(_NAMED_ATTENTION.search, names)):
            found.append(Scores(shape, location(frames.telling_frame(stack)), ((_written_by(stack, names), ""),)))
    return found


def _written_by(stack: Sequence[Frame], names: list[str]) -> str:
    if "multi_head_attention_forward" in names:
        return "need_weights"
    files = (frame["filename"] for frame in stack if frames.origin_of(frame["filename"]) <= frames.LIBRARY)
    file = next(files, "")
    if "MultiheadAttention" in names or "TransformerEncoderLayer" in names:
        return "fast_path"
    return "eager" if frames.short_path(file).startswith("transformers/") else "by_hand"

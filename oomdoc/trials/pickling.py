"""Send a model from the caller's process to a worker, without its large weights and without touching its device."""

import functools
import io
import linecache
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch

from oomdoc.system import frames
from oomdoc.system.errors import UsageError

# A larger floating-point tensor is sent without its values. A judgement: small ones, such as anchors or a schedule,
# may steer the model's code, and large ones are weights that would only take time to copy.
_MAX_SENT_ELEMENTS = 1 << 16


def name_of(model: Any) -> str:
    return getattr(model, "__name__", None) or type(model).__name__


def pickled_target(model: Any, arguments: Mapping[str, Any], hooks: dict[str, Callable[..., Any]]) -> bytes:
    if arguments and isinstance(model, torch.nn.Module):
        raise UsageError(f"{name_of(model)} is already built, so args= cannot apply. Pass its class instead.")
    stream = io.BytesIO()
    try:
        _Pickler(stream).dump(_TargetWithSource(functools.partial(model, **arguments) if arguments else model, hooks))
    except Exception as error:
        raise UsageError(
            f"Cannot send {name_of(model)} to a worker: {error}. Pass a function that builds it."
        ) from None
    return stream.getvalue()


class _TargetWithSource:
    """Unpickles as (model, hooks), with the source of a notebook's cells, which is in no file."""

    def __init__(self, model: Any, hooks: dict[str, Callable[..., Any]]) -> None:
        # An entry is (size, time of change, lines, name). One without a time comes from no file.
        cells = {name: entry for name, entry in linecache.cache.items() if len(entry) == 4 and entry[1] is None}
        users_cells = {name: entry for name, entry in cells.items() if frames.origin_of(name) == frames.USER}
        self._parts = (model, hooks, users_cells)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, self._parts


def _unpack(model: Any, hooks: Any, cells: dict[str, Any]) -> tuple[Any, Any]:
    linecache.cache.update(cells)
    return model, hooks


class _Pickler(cloudpickle.Pickler):
    """Pickles a tensor as its layout and, unless it is bulk, its bytes. `_rebuild` makes it again on the CPU."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return super().reducer_override(value)
        is_bulk = value.is_meta or (value.is_floating_point() and value.numel() > _MAX_SENT_ELEMENTS)
        content = None
        if not is_bulk:
            content = value.detach().to("cpu", copy=True).contiguous().view(-1).view(torch.uint8).numpy()
        layout = (tuple(value.shape), torch.empty_like(value, device="meta").stride(), value.dtype)
        return _rebuild, (type(value) is torch.nn.Parameter, value.requires_grad, *layout, content)


def _rebuild(
    is_parameter: bool,
    requires_grad: bool,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    content: Any,
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype)
    if content is not None and tensor.numel():
        tensor.copy_(torch.tensor(content).view(dtype).view(shape))
    elif tensor.is_floating_point():
        torch.nn.init.normal_(tensor.requires_grad_(), std=0.02)  # which a simulation skips
    return torch.nn.Parameter(tensor.detach(), requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)

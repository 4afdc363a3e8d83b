"""The index checks that a real card makes with a device-side assert."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from oomdoc.engines.policy import is_integral
from oomdoc.system.errors import models_fault

Limit = tuple[torch.Tensor, int, int, str]  # indices, the lowest allowed, how many there are, of what


def _along_dimension(tensor: torch.Tensor, dimension: int, indices: torch.Tensor, *_: Any) -> Iterator[Limit]:
    if tensor.dim():
        yield indices, 0, tensor.shape[dimension], "entries"


def _indexing(tensor: torch.Tensor, indices: list[torch.Tensor | None], *_: Any) -> Iterator[Limit]:
    has_mask = any(index is not None and index.element_size() == 1 for index in indices)
    if has_mask:  # masks shift the dimensions
        return
    for side, index in zip(tensor.shape, indices, strict=False):
        if index is not None:
            yield index, -side, side, "entries"


def _labels(scores: torch.Tensor, labels: torch.Tensor, *_: Any) -> Iterator[Limit]:
    yield labels, 0, scores.shape[min(1, scores.dim() - 1)], "classes"


def _bags(table: torch.Tensor, indices: torch.Tensor, *_: Any) -> Iterator[Limit]:
    yield indices, 0, len(table), "entries"


LIMITS: dict[str, Callable[..., Iterator[Limit]]] = {
    "index_select": _along_dimension,  # which embeddings use
    "gather": _along_dimension,
    "scatter": _along_dimension,
    "scatter_": _along_dimension,
    "index": _indexing,
    "nll_loss_forward": _labels,
    "nll_loss2d_forward": _labels,
    "_embedding_bag": _bags,
    "_embedding_bag_forward_only": _bags,
}


def check(name: str, args: tuple[Any, ...], certain_values: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """Raise where indices that are known for certain are out of range."""
    for indices, lowest, count, what in LIMITS[name](*args):
        values = certain_values(indices) if indices.numel() and is_integral(indices) else None
        if values is None:
            continue
        # An embedding's indices arrive expanded to the table's width.
        values = values[tuple(slice(None if stride else 1) for stride in values.stride())]
        if what == "classes":
            values = values.masked_fill(values == args[4], 0)  # ignore_index
        low, high = (int(bound) for bound in torch.aminmax(values))
        if low < lowest or high >= count:
            problem = f"index {high if high >= count else low} is out of range for {count} {what}"
            raise models_fault(IndexError(f"{problem} (a real GPU stops here with a device-side assert)"))

"""Sees whether a script hands a statistic of its batch back to the samples, as in `x - x.mean()`, with no graph.

One that goes by way of NumPy or a Python number cannot be followed, but its way out and back can be seen, and so can a
batch that arrives whole from NumPy.
"""

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from oomdoc.compat.tensors import tree_leaves

_REDUCTIONS = frozenset(
    "mean sum std var std_mean var_mean max min amax amin median norm quantile logsumexp nanmean".split()  # noqa: SIM905
)
_READS = frozenset(["item", "__float__", "tolist", "numpy", "__array__"])
_UPLOADS = frozenset(["tensor", "as_tensor", "to", "cuda"])


class Pooling(TorchFunctionMode):
    """`TrainingNotes` enters one before the script starts. It looks at torch's functions only while `rows` is set."""

    def __init__(self) -> None:
        super().__init__()
        self.rows = 0  # the samples in a batch
        self.was_seen = False
        self.may_be_outside_torch = False
        self._is_before_backward = False
        self._has_left_torch = False
        self._pooled = WeakIdKeyDictionary()  # the statistics of a batch, and what has been made of them

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.rows > 1:
            self._follow(getattr(function, "__name__", ""), args, kwargs or {}, result)
        return result

    def set_before_backward(self, is_before: bool) -> None:
        """Only what leaves torch between a forward pass and its backward can come back into the loss."""
        self._is_before_backward = is_before
        self._has_left_torch &= is_before

    def _follow(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operands = [value for value in args if isinstance(value, torch.Tensor)]
        results = [value for value in tree_leaves(result) if isinstance(value, torch.Tensor)] if operands else []
        has_statistic = any(operand in self._pooled for operand in operands)
        self.may_be_outside_torch |= any(map(self._is_batch_of_numpy, args))
        if name in _READS:
            self._has_left_torch |= self._is_before_backward and (has_statistic or any(map(self._is_batch, operands)))
        elif self._has_left_torch and self._is_batch(result) and result.is_floating_point():
            is_upload = name == "new_tensor" or (name in _UPLOADS and not (operands and operands[0].is_cuda))
            self.may_be_outside_torch |= is_upload or any(isinstance(value, float) for value in args)
        if has_statistic and any(map(self._is_batch, results)):
            self.was_seen = True
        elif has_statistic or (name in _REDUCTIONS and results and self._is_over_batch(args, kwargs)):
            self._pooled.update((tensor, True) for tensor in results)

    def _is_batch(self, value: Any) -> bool:
        is_data = type(value) is torch.Tensor and not value.is_nested
        return is_data and value.shape[:1] == (self.rows,)

    def _is_batch_of_numpy(self, value: Any) -> bool:
        """Whether it is an array of a batch's real numbers, or the tensor that `from_numpy` made of one."""
        if isinstance(value, numpy.ndarray):
            return value.shape[:1] == (self.rows,) and value.dtype.kind == "f"
        if not (self._is_batch(value) and value.is_cpu and value.layout == torch.strided and value.is_floating_point()):
            return False
        storage = value.untyped_storage()  # only borrowed memory cannot be resized, and a worker's is shared
        return not storage.resizable() and not storage.is_shared() and storage.nbytes() == value.nbytes

    def _is_over_batch(self, args: Any, kwargs: dict[str, Any]) -> bool:
        sides = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
        if not self._is_batch(args[0]) or isinstance(sides, torch.Tensor):  # as in `torch.max(a, b)`
            return False
        return sides is None or 0 in (sides if isinstance(sides, tuple | list) else [sides])

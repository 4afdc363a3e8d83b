"""Sparse tensors. Their kernels count entries on the device, so here the CPU works out the pattern."""

from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload
from oomdoc.compat.intercept import Interception, Kernel, aten
from oomdoc.compat.tensors import sparse_parts
from oomdoc.engines.virtual import contents
from oomdoc.engines.virtual.contents import STORE
from oomdoc.system.errors import models_fault

# These would come out empty, and so far too small.
_UNSUPPORTED = ("_sparse_softmax", "_sparse_log_softmax", "index_select")


def install() -> None:
    Interception([aten("_coalesce")], lambda *_: _coalesce, "SparseCUDA")
    Interception(map(aten, _UNSUPPORTED), _refusing, "SparseCUDA")


def _refusing(operation: OpOverload, native: Kernel) -> Kernel:
    def refuse(*args: Any, **kwargs: Any) -> None:
        raise models_fault(
            NotImplementedError(
                f"The virtual GPU does not support {operation.name()} on sparse tensors. Measure this on a real GPU."
            )
        )

    return refuse


def _coalesce(tensor: torch.Tensor) -> torch.Tensor:
    indices, values = sparse_parts(tensor)
    count = indices.shape[1]
    sparse_shape = tensor.shape[: len(indices)]
    exact = STORE.is_certain(indices)
    if not exact:
        STORE.note_guess("coalesce")
    if contents.state_of(indices) is None:  # take them to be all different, which needs the most
        spread = torch.arange(min(count, sparse_shape.numel()), device="cpu")
        distinct = torch.stack(torch.unravel_index(spread, sparse_shape))
    else:
        weights = torch.empty(count, dtype=torch.uint8, device="cpu")
        pattern = torch.sparse_coo_tensor(
            contents.readable(indices), weights, sparse_shape, device="cpu", check_invariants=False
        )
        distinct = pattern.coalesce().indices()
    sorting = [indices.new_empty(count) for _ in range(3)]  # the kernel's keys, their order and their offsets
    summed = values.new_empty(distinct.shape[1], *values.shape[1:])
    result = torch.sparse_coo_tensor(
        STORE.uploaded(distinct, tensor, exact),
        summed,
        tensor.shape,
        check_invariants=False,
        is_coalesced=True,
    )
    del sorting
    return result

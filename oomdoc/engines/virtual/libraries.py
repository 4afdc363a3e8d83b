"""What torch.linalg and cuDNN attention need beyond their results. These sizes are estimates."""

import re
from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload, without_overrides
from oomdoc.compat.intercept import Interception, Kernel, cuda_operations, tensors_in
from oomdoc.engines.virtual import contents, shapes

_SOLVERS = re.compile(r"linalg_(?!vector_norm|cross|_powsum)|cholesky|geqrf|ormqr|triangular_solve")
_SPECTRAL = re.compile(r"eig|svd")
_SPECTRAL_COPIES = 3  # of the input, where other solvers take one matrix. No real figure is behind either


def install() -> None:
    Interception(cuda_operations(_SOLVERS.search), _wrap_solver)
    Interception(cuda_operations("_scaled_dot_product_cudnn_attention_backward".__eq__), _wrap_attention_backward)


def _wrap_solver(operation: OpOverload, native: Kernel) -> Kernel:
    is_spectral = bool(_SPECTRAL.search(operation.name()))

    def kernel(matrices: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with without_overrides():
            with shapes.expecting_read_back():  # of a status, where zero is success
                result = native(matrices, *args, **kwargs)
            workspace_elements = _SPECTRAL_COPIES * matrices.numel() if is_spectral else matrices.shape[-2:].numel()
            matrices.new_empty(workspace_elements)  # which is freed at once
            for tensor in tensors_in(result):  # solvers work in place, on a copy of the input whose values are stale
                contents.forget(tensor)
            return result

    return kernel


def _wrap_attention_backward(operation: OpOverload, native: Kernel) -> Kernel:
    def kernel(gradient: torch.Tensor, query: torch.Tensor, key: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with without_overrides():
            result = native(gradient, query, key, *args, **kwargs)
            # The query's gradient is summed in float32, beside one sum for each row of the softmax.
            workspace_bytes = 4 * (query.numel() + query.shape[:-1].numel())
            if query.shape[1] > key.shape[1]:
                groups = query.shape[1] // key.shape[1]
                workspace_bytes += 2 * groups * key.nbytes  # shared keys and values get a gradient for each head
            query.new_empty(workspace_bytes, dtype=torch.uint8)
            return result

    return kernel

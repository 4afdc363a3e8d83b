"""What CUDA's kernels allocate besides their outputs. To model another, add a rule here."""

import math
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oomdoc.compat import autograd
from oomdoc.compat.tensors import suggest_memory_format
from oomdoc.engines.portable.memory import Memory
from oomdoc.engines.portable.outputs import convolution_layout
from oomdoc.record.cards import UNLIMITED_BYTES, Card
from oomdoc.system.units import KIB, MIB
from oomdoc.trace.allocator import Span

# As in the virtual device's workspace_rule.c. benchmarks/real_gpus/README.md gives the evidence.
_FEW_CHANNELS = 4
_NATIVE_GROUP_CHANNELS = 32

# NVIDIA's figures, by compute capability.
_THREADS_PER_MULTIPROCESSOR = {75: 1024, 86: 1536, 87: 1536, 89: 1536, 120: 1536}
_USUAL_THREADS_PER_MULTIPROCESSOR = 2048

# The rest follow torch's own CUDA code.
_CUBLAS_WORKSPACE_BYTES = 8 * MIB + 128 * KIB
_HOPPER_CUBLAS_WORKSPACE_BYTES = 32 * MIB
_WARP_THREADS = 32
_REDUCTION_BLOCK_THREADS = 512
_MAX_COLUMNS_PER_THREAD = 4
_MIN_ROWS_PER_THREAD = 16
_MAX_ROWS_PER_THREAD = 256
_MAX_UNSORTED_INDICES = 3072  # of an embedding's backward


class Call:
    """One kernel's allocations, in order.

    `Dispatcher` makes one for each operation that has a rule. The rule calls `hold` for temporary memory and `make` for
    outputs, in the order that the CUDA kernel would. The dispatcher then makes any outputs that are left, and calls
    `release` to free what was held.
    """

    def __init__(self, memory: Memory, outputs: list[Tensor]) -> None:
        self.memory = memory
        self.outputs = outputs
        self._held: list[Span | None] = []

    def hold(self, size: int) -> None:
        self._held.append(self.memory.allocate(size))

    def hold_dense(self, *tensors: Tensor, layout: torch.memory_format = torch.contiguous_format) -> None:
        """Hold a copy of each tensor that is not contiguous in this layout."""
        for tensor in tensors:
            if not tensor.is_contiguous(memory_format=layout):
                self.hold(_bytes(tensor))

    def make(self, *outputs: Tensor | None) -> None:
        """Allocate these outputs now, or all of them."""
        for tensor in outputs or self.outputs:
            if tensor is not None:
                self.memory.admit(tensor)

    def release(self) -> None:
        while self._held:
            self.memory.free(self._held.pop())


Rule = Callable[..., None]
RULES: dict[str, Rule] = {}


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _use_cublas(call: Call) -> None:
    """Allocate cuBLAS's workspace at its first use. Each thread keeps one for good, and backward has its own thread."""
    memory = call.memory
    in_backward = autograd.in_backward()
    if in_backward in memory.library_workspaces:
        return
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    if configured:
        size = sum(int(kib) * int(count) * KIB for kib, count in configured)
    elif memory.card.compute_capability >= 90:
        size = _HOPPER_CUBLAS_WORKSPACE_BYTES
    else:
        size = _CUBLAS_WORKSPACE_BYTES
    memory.library_workspaces[in_backward] = memory.allocate(size)


def _blas_can_read(matrix: Tensor) -> bool:
    """Whether a matrix is laid out by rows or by columns, and so needs no copy."""
    rows, columns = matrix.shape[-2:]
    row_stride, column_stride = matrix.stride()[-2:]
    by_rows = (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1)
    return by_rows or (row_stride == 1 and (column_stride >= rows or columns == 1))


@_rule("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm", "_addmm_activation")
def _matrix_product(call: Call, *args: Any) -> None:
    call.make()
    for matrix in reversed(args[-2:]):
        if isinstance(matrix, Tensor) and not _blas_can_read(matrix):
            call.hold(_bytes(matrix))
    _use_cublas(call)


@_rule("mv", "addmv", "dot")
def _vector_product(call: Call, *_: Any) -> None:
    call.make()
    _use_cublas(call)


def _transposed_bytes(tensor: Tensor) -> int:
    """The size of cuDNN's transposed copy of a tensor, whose channels are padded."""
    channels = tensor.shape[1]
    return _bytes(tensor) // max(1, channels) * (channels + -channels % _FEW_CHANNELS)


def _workspace_bytes(
    card: Card, image: Tensor, weight: Tensor, output: Tensor, stride: list[int], forward: bool
) -> int:
    """A convolution's workspace, into which cuDNN transposes the tensors for its tensor cores.

    This is the rule that the virtual device falls back on, from its workspace_rule.c.
    """
    is_float = image.dtype == torch.float32
    is_strided = max(stride) > 1
    is_first_layer = image.shape[1] <= _FEW_CHANNELS
    is_grouped = weight.shape[1] < image.shape[1]
    is_pointwise = math.prod(weight.shape[2:]) == 1
    is_channels_last = convolution_layout(image, weight) != torch.contiguous_format
    if (
        card.total_bytes >= UNLIMITED_BYTES  # it is asked what a job needs, and a job can do without
        or image.dtype == torch.float64
        or card.compute_capability < (80 if is_float else 70)
        or (is_grouped and weight.shape[1] == 1)
        or (is_channels_last and not (is_grouped and weight.shape[1] > _NATIVE_GROUP_CHANNELS))
        or (is_float and not is_strided and (is_pointwise or is_first_layer))
    ):
        return 0
    writes_in_place = is_float and forward and not is_grouped and not is_first_layer
    return sum(map(_transposed_bytes, (image, weight) if writes_in_place else (image, weight, output)))


def _try_workspace(call: Call, image: Tensor, weight: Tensor, output: Tensor, *settings: Any, forward: bool) -> None:
    """Allocate a convolution's workspace and free it again. One that does not fit is done without."""
    stride = settings[0]
    is_transposed = settings[3]
    if is_transposed:
        image, output = output, image
    size = _workspace_bytes(call.memory.card, image, weight, output, stride, forward)
    call.memory.free(call.memory.try_to_allocate(size))


@_rule("convolution")
def _convolution(call: Call, image: Tensor, weight: Tensor, bias: Any, *settings: Any) -> None:
    call.hold_dense(image, weight, layout=convolution_layout(image, weight))
    call.make()
    _try_workspace(call, image, weight, call.outputs[0], *settings, forward=not settings[3])


@_rule("convolution_backward")
def _convolution_backward(call: Call, gradient: Tensor, image: Tensor, weight: Tensor, *args: Any) -> None:
    call.hold_dense(image, gradient, weight, layout=convolution_layout(image, weight))
    settings = args[1:]
    is_transposed = settings[3]
    wanted = args[-1]  # whether the input, the weight and the bias each get a gradient
    for output in call.outputs[: wanted[:2].count(True)]:  # the bias's needs no workspace
        call.make(output)
        runs_forward = is_transposed and wanted[0] and output is call.outputs[0]  # for its input's gradient
        _try_workspace(call, image, weight, gradient, *settings, forward=runs_forward)


@_rule("native_batch_norm", "native_group_norm", "max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d")
def _dense_in_its_layout(call: Call, tensor: Tensor, *_: Any) -> None:
    call.hold_dense(tensor, layout=suggest_memory_format(tensor))


@_rule("native_batch_norm_backward", "max_pool2d_with_indices_backward", "avg_pool2d_backward")
def _dense_in_its_inputs_layout(call: Call, gradient: Tensor, tensor: Tensor, *_: Any) -> None:
    call.hold_dense(gradient, tensor, layout=suggest_memory_format(tensor))


@_rule("native_layer_norm", "_softmax", "_log_softmax", "nll_loss2d_forward")
def _dense_input(call: Call, tensor: Tensor, *_: Any) -> None:
    call.hold_dense(tensor)


@_rule("native_layer_norm_backward", "_log_softmax_backward_data")
def _dense_inputs(call: Call, gradient: Tensor, tensor: Tensor, *_: Any) -> None:
    call.hold_dense(gradient, tensor)


@_rule("_softmax_backward_data")
def _softmax_backward(call: Call, gradient: Tensor, *_: Any) -> None:
    call.make()
    call.hold(_bytes(gradient))  # gradient × output


@_rule("sum", "mean")
def _reduction(call: Call, tensor: Tensor, dimensions: list[int] | None = None, *_: Any) -> None:
    """Hold the partial sums that each group of threads stages when summing down columns, as a bias's gradient does."""
    call.make()
    columns = call.outputs[0].numel()
    if columns < 2 or any(tensor.stride(axis) == 1 and tensor.shape[axis] > 1 for axis in dimensions or ()):
        return
    # The shape of a block of threads
    columns_per_thread = math.gcd(columns, _MAX_COLUMNS_PER_THREAD)
    threads_across = columns // columns_per_thread
    block_width = min(_WARP_THREADS, 1 << (threads_across.bit_length() - 1))  # a power of two
    block_height = _REDUCTION_BLOCK_THREADS // columns_per_thread // block_width
    rows_per_thread = _divide_up(tensor.numel(), columns * block_height)
    blocks = _divide_up(threads_across, block_width)

    # Long columns are split among groups of blocks, if the card has room for more blocks at once.
    card = call.memory.card
    threads = _THREADS_PER_MULTIPROCESSOR.get(card.compute_capability, _USUAL_THREADS_PER_MULTIPROCESSOR)
    most_blocks = threads * card.multiprocessors // (block_width * block_height)
    if rows_per_thread >= _MAX_ROWS_PER_THREAD and blocks <= most_blocks:
        groups = min(_divide_up(most_blocks, blocks), _divide_up(rows_per_thread, _MIN_ROWS_PER_THREAD))
        groups = max(groups, _divide_up(rows_per_thread, _MAX_ROWS_PER_THREAD))
        partial_sums = columns * groups * block_width * columns_per_thread if groups > 1 else 0
        call.hold(4 * partial_sums)  # in float32


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@_rule("native_dropout")
def _dropout(call: Call, *_: Any) -> None:
    call.make(*reversed(call.outputs))


@_rule("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
def _reduced_loss(call: Call, scores: Tensor, *_: Any) -> None:
    if not call.outputs[0].dim():  # the loss is made at full size and then shrunk, so it keeps that storage
        call.outputs[0].untyped_storage().resize_(_bytes(scores))


@_rule("binary_cross_entropy_with_logits")
def _logits_loss(call: Call, scores: Tensor, *_: Any) -> None:
    for _copy in range(2 if call.outputs[0].dim() else 3):
        call.hold(_bytes(scores))


@_rule("logsumexp", "_safe_softmax")
def _one_copy(call: Call, tensor: Tensor, *_: Any) -> None:
    call.make()
    call.hold(_bytes(tensor) if call.outputs[0].numel() < tensor.numel() else tensor.numel())


@_rule("_ctc_loss_backward")
def _ctc_backward(call: Call, *args: Any) -> None:
    call.hold(_bytes(args[6]))  # a second table like the forward one


@_rule("_fft_r2c", "_fft_c2r", "_fft_c2c")
def _fourier_transform(call: Call, tensor: Tensor, *_: Any) -> None:
    call.make()
    call.hold(min(_bytes(tensor), _bytes(call.outputs[0])))  # cuFFT's workspace


@_rule("embedding_dense_backward")
def _embedding_backward(call: Call, gradient: Tensor, indices: Tensor, rows: int, *_: Any) -> None:
    call.hold_dense(gradient)
    call.make()
    if indices.numel() > _MAX_UNSORTED_INDICES:
        # It sorts the indices, and sums up to ten gradients at a time in float32.
        call.hold(3 * _bytes(indices))
        call.hold((indices.numel() // 10 + min(indices.numel(), rows)) * gradient.shape[-1] * 4)


def _float_accumulator_bytes(query: Tensor, length_multiple: int, width_multiple: int) -> int:
    """The size of the float32 buffer in which attention sums the query's gradient, padded to these multiples."""
    batch, heads, length, width = query.shape
    return 4 * batch * heads * (length + -length % length_multiple) * (width + -width % width_multiple)


@_rule("_scaled_dot_product_flash_attention_backward")
def _flash_backward(call: Call, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *args: Any) -> None:
    call.hold_dense(gradient.transpose(1, 2), args[0].transpose(1, 2))
    call.make()
    call.hold(_float_accumulator_bytes(query, 128, 32))
    if key.shape[1] < query.shape[1]:  # shared heads get a gradient each
        for shared in (key, value):
            call.hold(_bytes(shared) * query.shape[1] // shared.shape[1])


@_rule("_scaled_dot_product_efficient_attention_backward")
def _efficient_backward(call: Call, gradient: Tensor, query: Tensor, *_: Any) -> None:
    call.hold_dense(gradient.transpose(1, 2))
    call.make()
    if query.dtype == torch.float32 or call.memory.card.compute_capability < 80:
        copies = 1 if query.dtype == torch.float32 else 3  # gradient × output, in float32
        call.memory.free(call.memory.allocate(4 * copies * gradient.numel()))
    call.hold(_float_accumulator_bytes(query, 64, 64))

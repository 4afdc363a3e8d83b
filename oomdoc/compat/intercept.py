"""Wrap chosen operations below autograd.

A dispatch mode would be simpler, but it makes torch take other paths (and so moves the peak), slows every
operation, and is switched off by `print` and `torch.compile`.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from oomdoc.compat.dispatch import (
    Key,
    KeySet,
    OpOverload,
    keys_below_backend_select,
    operations_with_kernel,
    remove_kernels,
    schema_of,
    set_kernel,
)
from oomdoc.compat.tracing import untraced

Kernel = Callable[..., Any]
Wrap = Callable[[OpOverload, Kernel], Kernel]

# Before torch 2.9 a backend's kernel cannot be fetched, so we sit just above it, where every backend passes.
REPLACES_KERNELS = hasattr(torch.library, "get_kernel")
_SELECT = Key.BackendSelect
_SEQUENCES = (list, tuple)  # for `isinstance`. As a union, it would be built at every call
_NUMBERS = frozenset({bool, int, float, complex})
_CACHED_SCALARS = 256  # a judgement: room for a program's constants, and a bound for numbers that change each step
_wraps_above_backend: dict[OpOverload, list[tuple[Any, Wrap]]] = {}
_kept_alive: list[object] = []  # libraries and kernels that torch may still call
_active: list["Interception"] = []


def aten(name: str) -> OpOverload:
    """The operation with a name such as `clone` or `add.Tensor`."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def cuda_operations(wanted: Callable[[str], object]) -> list[OpOverload]:
    """The operations with a CUDA kernel of their own whose name, such as `add.Tensor`, is wanted."""
    found = [aten(name) for name in operations_with_kernel("CUDA") if wanted(name)]
    return [operation for operation in found if not operation.is_view]


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in a value, which is a tensor or any nesting of lists and tuples."""
    if isinstance(values, torch.Tensor):
        return [values]
    found = []
    for value in values if isinstance(values, _SEQUENCES) else ():
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


class Interception:
    """Replaces the kernel of each operation, on one backend, with `wrap(operation, its own kernel)`.

    It takes effect as it is made, and lasts until `remove`, even if its maker drops it. The virtual engine keeps its
    own for the life of the process, while `OperationLog` removes its own when it stops. Interceptions of one operation
    nest, with the newest outermost.
    """

    def __init__(self, operations: Iterable[OpOverload], wrap: Wrap, backend: str = "CUDA") -> None:
        self._library = torch.library.Library("aten", "FRAGMENT")
        self._entry = (getattr(Key, backend), wrap)
        self._kernels: dict[tuple[OpOverload, Any], Kernel] = {}
        _kept_alive.append(self)
        _active.append(self)
        for operation in operations:
            if REPLACES_KERNELS:
                self._replace(operation)
            else:
                self._sit_above(operation)

    def remove(self) -> None:
        _active[:] = [interception for interception in _active if interception is not self]
        remove_kernels(self._library)
        for entries in _wraps_above_backend.values():
            if self._entry in entries:
                entries.remove(self._entry)

    def _replace(self, operation: OpOverload) -> None:
        """Put the wrapped kernel in place of the backend's."""
        key, wrap = self._entry
        # Under a dispatch mode torch runs the newest Python kernel in place of any other, so call ours directly.
        ours = [other._kernels[operation, key] for other in _active if (operation, key) in other._kernels]
        native = ours[-1] if ours else _backends_kernel(operation, key)
        kernel = self._kernels[operation, key] = wrap(operation, native)
        set_kernel(self._library, operation, key.name, untraced(kernel), takes_keys=False)
        _kept_alive.append(torch.library.get_kernel(operation, key))  # another thread may be in it at removal

    def _sit_above(self, operation: OpOverload) -> None:
        """Wrap the operation at BackendSelect, in an older torch. One that has a kernel there is passed over."""
        if operation not in _wraps_above_backend:
            if operation.has_kernel_for_dispatch_key(_SELECT):
                return
            library = torch.library.Library("aten", "FRAGMENT")
            kernel = _kernel_above_backend(operation, _wraps_above_backend.setdefault(operation, []))
            set_kernel(library, operation, _SELECT.name, untraced(kernel), takes_keys=True)
            _kept_alive.append(library)
        _wraps_above_backend[operation].append(self._entry)


def _backends_kernel(operation: OpOverload, key: Any) -> Kernel:
    call = torch.library.get_kernel(operation, key).call_boxed
    return taking_numbers(operation, functools.partial(call, KeySet(key)))


def _kernel_above_backend(operation: OpOverload, entries: list[tuple[Any, Wrap]]) -> Kernel:
    """A kernel that runs the wraps in `entries`, as they are at each call, around the backend's kernel."""
    chains: dict[tuple[Any, ...], Kernel] = {}

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        keys = keys_below_backend_select(keys)
        # `torch.compile` turns on the Python dispatcher, whose key would hide the backend's.
        backend = keys.remove(Key.PythonDispatcher).highestPriorityTypeId()
        wraps = tuple(wrap for key, wrap in entries if key == backend)
        route = (backend, keys.has(Key.PythonDispatcher), wraps)
        if route not in chains:
            chain = taking_numbers(operation, lambda *args, **kwargs: operation.redispatch(keys, *args, **kwargs))
            for wrap in wraps:
                chain = wrap(operation, chain)
            chains[route] = chain
        return chains[route](*args, **kwargs)

    return kernel


def taking_numbers(operation: OpOverload, kernel: Kernel) -> Kernel:
    """Let a kernel take a number where it wants a tensor, since that is how `x + 1` reaches Python."""
    parameters = schema_of(operation).arguments[:3]
    slots = [index for index, parameter in enumerate(parameters) if str(parameter.type) == "Tensor"]
    in_place = operation.overloadpacket.__name__.endswith("_")

    def call(*args: Any, **kwargs: Any) -> Any:
        for index in slots:
            if index < len(args) and type(args[index]) in _NUMBERS:
                args = (*args[:index], _as_tensor(args[index], args, in_place), *args[index + 1 :])
        return kernel(*args, **kwargs)

    return call if len(slots) > 1 else kernel


def _as_tensor(number: Any, args: tuple[Any, ...], in_place: bool) -> torch.Tensor:
    """A tensor that promotes as the number would."""
    tensor = _host_scalar(number, repr(number))
    other = None
    for argument in args:
        if isinstance(argument, torch.Tensor):
            other = argument
    if other is None:
        return tensor
    if other.is_floating_point() and other.dim() and type(number) is not complex:  # spares `result_type`, which is slow
        return tensor
    dtype = torch.result_type(other, number)
    return tensor if (other.dim() or in_place) and dtype == other.dtype else tensor.to(dtype)


@functools.lru_cache(maxsize=_CACHED_SCALARS)
def _host_scalar(number: Any, spelling: str) -> torch.Tensor:
    """A number as a CPU tensor, cached because making one costs more than most kernels.

    `spelling` is there for the cache's key: it tells 1 from 1.0, and 0.0 from -0.0.
    """
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")

"""Which blocks any operation reads or writes."""

import re
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload, without_overrides
from oomdoc.compat.intercept import Interception, Kernel, aten, cuda_operations, tensors_in
from oomdoc.engines.operations import exact_with_numbers

_TOUCHES_NOTHING = re.compile(
    r"^empty|^resize_|^set_|record_stream|is_set_to|pow.Tensor_Tensor_out|(?<!mm)[._]out(_|$)"
)


class UsageTracker:
    """Collects the addresses that operations use, in `touched`, and change in place, in `written`.

    It slows every operation from when it is made until `stop`. So `IdleWatch` and `NeedlessWatch` keep one only while
    some tensor is under suspicion. They read the two sets, and clear them, as they go.
    """

    def __init__(self, addresses_of: Callable[[torch.Tensor], list[int]]) -> None:
        self.touched: set[int] = set()
        self.written: set[int] = set()  # in place
        self._addresses_of = addresses_of
        operations = cuda_operations(lambda name: not _TOUCHES_NOTHING.search(name))
        self._interception = Interception([*operations, aten("copy_")], self._wrap)

    def stop(self) -> None:
        self._interception.remove()

    def _wrap(self, operation: OpOverload, native: Kernel) -> Kernel:
        native = exact_with_numbers(operation, native)
        is_in_place = operation.overloadpacket.__name__.endswith("_")

        def kernel(*args: Any, **kwargs: Any) -> Any:
            with without_overrides():
                for tensor in tensors_in(args):
                    self.touched.update(self._addresses_of(tensor))
                if is_in_place:
                    for tensor in tensors_in(args[:1]):
                        self.written.update(self._addresses_of(tensor))
                return native(*args, **kwargs)

        return kernel

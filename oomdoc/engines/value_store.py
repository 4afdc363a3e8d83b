"""The operations that need a tensor's values, as both simulated engines answer them.

An engine says only where it keeps values, by subclassing `ValueStore`. policy.py says which are worth computing.
"""

import abc
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

from oomdoc.compat.dispatch import OpOverload, schema_of
from oomdoc.compat.intercept import tensors_in
from oomdoc.engines import bounds, policy
from oomdoc.engines.policy import MAX_GUESSED_FLOATS, MAX_INTEGERS, Constant, State, Values
from oomdoc.system import frames

CPU = torch.device("cpu")
# What a CPU kernel raises if there is none, or if made-up values make no sense to it.
CANNOT_COMPUTE = (RuntimeError, IndexError, TypeError)
_MAX_GUESSES = 100  # lines that are remembered. An arbitrary bound: the report names the first and counts the rest


class ValueStore(abc.ABC):
    """What a simulated card's tensors hold.

    Each simulating engine has one for the life of its process: `STORE`, in its contents.py. Its values.py calls it for
    each operation. One that is worth computing goes through `run_on_host` and then `keep`, while the outputs of the
    others are forgotten. The engine's meter reports the lines that `note_guess` has collected.
    """

    # Where the values are kept

    @abc.abstractmethod
    def state_of(self, tensor: torch.Tensor) -> State:
        """What is known of a tensor's values. One on the host, or an empty one, is exact."""

    @abc.abstractmethod
    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor's values on the host, made up now if it has none."""

    @abc.abstractmethod
    def writable(self, tensor: torch.Tensor, is_exact: bool) -> torch.Tensor:
        """A tensor on the host, into which the caller then writes this tensor's values."""

    @abc.abstractmethod
    def forget(self, tensor: torch.Tensor) -> None:
        """Drop a tensor's values, since it has been overwritten with ones that nobody computed."""

    @abc.abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, beside: torch.Tensor) -> torch.Tensor:
        """A new tensor, on the same card as another."""

    @property
    @abc.abstractmethod
    def guesses(self) -> dict[tuple[str, int], str]:
        """The lines where a shape depended on made-up values, each with its operation."""

    # What follows from that

    def is_certain(self, tensor: torch.Tensor) -> bool:
        return self.state_of(tensor) not in (None, Values.GUESSED)

    def uploaded(self, values: torch.Tensor, beside: torch.Tensor, is_exact: bool) -> torch.Tensor:
        """A new tensor with these values, on the same card as `beside`."""
        tensor = self.empty(values.shape, values.dtype, beside)
        self.writable(tensor, is_exact).copy_(values)
        return tensor

    def note_guess(self, operation_name: str) -> None:
        """Remember the running line as one whose shapes were guessed."""
        stack = list(frames.live_stack(sys._getframe()))
        is_printing = any(frame["filename"].endswith("_tensor_str.py") for frame in stack)
        if not is_printing and len(self.guesses) < _MAX_GUESSES:
            frame = frames.telling_frame(stack) or {"filename": "the backward pass", "line": 0}  # it has no stack
            self.guesses.setdefault((frame["filename"], frame["line"]), operation_name)

    def run_on_host(
        self, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any], overwritten: Collection[int] = ()
    ) -> Any:
        """Run a kernel on the host, with the values of its arguments.

        `overwritten` are the ids of tensors that it only writes, which need no values first.
        """

        def on_host(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return self.writable(value, is_exact=False) if id(value) in overwritten else self.readable(value)
            if isinstance(value, list | tuple):
                return [on_host(item) for item in value]
            return CPU if isinstance(value, torch.device) else value

        options = {name: None if name == "generator" else on_host(value) for name, value in kwargs.items()}
        return kernel(*on_host(args), **options)

    def keep(self, operation: OpOverload, outputs: list[torch.Tensor], computed: Any, is_exact: bool) -> None:
        """Give an operation's outputs the values that `run_on_host` computed."""
        has_written = schema_of(operation).is_mutable
        for tensor, values in zip(outputs, tensors_in(computed), strict=True):
            if not is_exact and values.is_floating_point():
                values.nan_to_num_(0.5)
            target = self.writable(tensor, is_exact)
            if not has_written:
                target.copy_(values)

    def check_indices(self, name: str, args: tuple[Any, ...]) -> None:
        """Raise where a real card would stop with a device-side assert."""

        def certain_values(indices: torch.Tensor) -> torch.Tensor | None:
            state = self.state_of(indices)
            if isinstance(state, Constant):
                return torch.tensor(state.value, device=CPU)
            return self.readable(indices) if state is Values.EXACT else None

        bounds.check(name, args, certain_values)

    def item(self, tensor: torch.Tensor) -> Any:
        if self.state_of(tensor) is None and policy.storage_elements(tensor) > MAX_GUESSED_FLOATS:
            made_up = torch.empty((), dtype=tensor.dtype, device=CPU)  # in place of its whole storage
            policy.make_up(made_up)
            return made_up.item()
        return self.readable(tensor).item()

    def can_compare(self, tensors: Collection[torch.Tensor]) -> bool:
        """Whether all have values to compare. If not, `torch.equal` goes by shapes, so that consistency checks pass."""
        return all(self.state_of(tensor) and policy.storage_elements(tensor) <= MAX_INTEGERS for tensor in tensors)

    def guess_all_or_any(self, name: str, mask_state: State, result: torch.Tensor) -> None:
        """Answer for a mask that is too large to compute, so that checks pass: all is finite, and nothing is NaN."""
        if result.numel() <= MAX_INTEGERS:
            answer = bool(mask_state.value) if isinstance(mask_state, Constant) else name == "all"
            self.writable(result, is_exact=isinstance(mask_state, Constant)).fill_(answer)

    def guess_ranking(self, operation: OpOverload, args: Any, kwargs: dict[str, Any], indices: torch.Tensor) -> None:
        """Fill the indices of `topk`, `sort` and the like of unknown scores evenly, so every expert gets its share."""
        scores = args[0]
        parameters = schema_of(operation).arguments
        given = {parameter.name: parameter.default_value for parameter in parameters}
        given |= dict(zip(given, args, strict=False)) | kwargs
        dimension = given.get("dim", -1)
        choices = scores.numel() if dimension is None else scores.shape[dimension]
        picks = self.writable(indices, is_exact=False)
        keeps_dimension = dimension is not None and picks.dim() == scores.dim()
        policy.pick_evenly(picks.movedim(dimension, -1) if keeps_dimension else picks.unsqueeze(-1), choices)

    def shape_from_values(self, operation: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Compute an operation whose result has a shape that only the values can tell, such as `unique`."""
        tensor = args[0]
        name = operation.overloadpacket.__name__
        is_exact = all(map(self.is_certain, tensors_in(args)))
        if not is_exact:
            self.note_guess(name)
        state = self.state_of(tensor)
        if name == "nonzero" and tensor.numel() > MAX_INTEGERS and not isinstance(state, Values):
            is_all_zeros = state and not state.value
            count = 0 if is_all_zeros else tensor.numel()
            return self.empty((tensor.dim(), count), torch.int64, tensor).t()
        computed = self.run_on_host(operation, args, kwargs)
        if isinstance(computed, torch.Tensor):
            return self.uploaded(computed, tensor, is_exact)
        return tuple(self.uploaded(part, tensor, is_exact) for part in computed)

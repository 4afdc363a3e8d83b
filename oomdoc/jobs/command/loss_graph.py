"""Reads the graph behind a loss: what it is made of, and what weight it gives to each part."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from oomdoc.compat.autograd import result_shapes, saved_value
from oomdoc.jobs.command.training import Operation, Term

_MEAN, _SUM = 1, 2  # torch's codes for a loss's reduction
_UNCHANGED = re.compile(r"ToCopy|Clone|View|UnsafeView|Alias|Squeeze|Unsqueeze|Reshape.*")
_MOVES_SAMPLES = re.compile(r"Roll|Flip|Index|IndexSelect|Take")
_MOVES_ALONG_A_SIDE = re.compile(r"(Log)?Softmax|Sort|Topk|Cumsum|Cumprod|Gather")


class _NoPlainSum(Exception):
    pass


class LossGraph:
    """The nodes that a backward from these losses would run, without those that only scale a whole loss.

    Do not keep it: it holds their tensors.
    """

    def __init__(self, losses: Sequence[torch.Tensor]) -> None:
        self._roots = [loss.grad_fn for loss in losses if loss.grad_fn]
        self._indexes: dict[Any, int] = {}
        waiting = list(map(_unscaled, self._roots))
        while waiting:
            node = waiting.pop()
            if node not in self._indexes:
                self._indexes[node] = len(self._indexes)
                waiting += _operands_of(node)

    def __len__(self) -> int:
        return len(self._indexes)

    def operations(self) -> tuple[Operation, ...]:
        return tuple(
            Operation(
                _name_of(node),
                _elements_of(node),
                tuple(self._indexes[operand] for operand in _operands_of(node)),
                _moves_samples(node),
            )
            for node in self._indexes
        )

    def terms(self) -> tuple[Term, ...] | None:
        """None unless the loss is a sum of means and sums, each multiplied by a constant."""
        try:
            return tuple(term for root in self._roots for term in self._terms_under(root, 1.0))
        except (_NoPlainSum, KeyError, RuntimeError, TypeError):  # and a long chain of sums is a RecursionError
            return None

    def _terms_under(self, node: Any, weight: float) -> Iterator[Term]:
        name, operands = _name_of(node), _operands_of(node)
        is_first = bool(node.next_functions and node.next_functions[0][0])  # its first operand needs a gradient
        if name in ("Add", "Sub", "Rsub", "Neg") or _UNCHANGED.fullmatch(name):  # a sign is the same at any batch
            factor = 1.0
        elif name == "Mul" and len(operands) == 1:
            factor = float(saved_value(node, "other" if is_first else "self"))
        elif name == "Div" and len(operands) == 1 and is_first:
            factor = 1 / (float(saved_value(node, "other")) or math.nan)
        else:
            yield _term_of(node, self._indexes[node], weight)
            return
        for operand in operands:
            yield from self._terms_under(operand, weight * factor)


def _unscaled(node: Any) -> Any:
    operands = _operands_of(node)
    return _unscaled(operands[0]) if _name_of(node) in ("Mul", "Div") and len(operands) == 1 else node


def _term_of(node: Any, index: int, weight: float) -> Term:
    name = _name_of(node)
    reduction = {"Mean": _MEAN, "Sum": _SUM}.get(name) or saved_value(node, "reduction")
    if reduction not in (_MEAN, _SUM):
        raise _NoPlainSum
    operand, slot = next(pair for pair in node.next_functions if pair[0])
    values = math.prod(result_shapes(operand)[slot])
    counted_share = 1.0
    if name.startswith("NllLoss"):
        if reduction == _MEAN and saved_value(node, "weight") is not None:  # each batch then has a divisor of its own
            raise _NoPlainSum
        labels = saved_value(node, "target").cpu()
        ignored = saved_value(node, "ignore_index")
        ignored -= 2**64 if ignored >= 2**63 else 0  # it comes unsigned
        values = int((labels != ignored).sum())
        counted_share = values / max(1, labels.numel())
    return Term(index, weight * (values if reduction == _SUM else 1), counted_share)


def _moves_samples(node: Any) -> bool:
    name = _name_of(node)
    if isinstance(node, BackwardCFunction) or _MOVES_SAMPLES.fullmatch(name):
        return True
    return bool(_MOVES_ALONG_A_SIDE.fullmatch(name)) and saved_value(node, "dim") == 0


def _operands_of(node: Any) -> list[Any]:
    return [operand for operand, _ in node.next_functions if operand]


def _name_of(node: Any) -> str:
    return re.sub(r"Backward\d*$", "", node.name())


def _elements_of(node: Any) -> int:
    return sum(map(math.prod, result_shapes(node)[:1]))

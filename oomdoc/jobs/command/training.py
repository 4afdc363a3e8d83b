"""How a job trains, as plain data. Comparing two trials' shows whether a fix keeps the results. Needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple


class Operation(NamedTuple):
    """A node of the graph from which backward starts."""

    name: str
    elements: int  # of its result
    operands: tuple[int, ...]  # their indexes in the graph
    moves_samples: bool  # it may hand one sample's values to another, or cannot be seen into


class Term(NamedTuple):
    """One of the means or sums that the loss adds up."""

    operation: int  # its index in the graph
    weight: float  # that each of its values has in the loss


@dataclass(frozen=True)
class Training:
    graph: tuple[Operation, ...] = ()  # of the first backward
    terms: tuple[Term, ...] | None = None  # None: the loss is no plain sum of such
    graph_sizes: tuple[int, ...] = ()  # the count of nodes in each of the first backwards
    settings: tuple[float, ...] = ()  # each group's learning rate and weight decay, in the first steps
    clipping: tuple[float, ...] = ()  # each limit that was applied in those
    backwards_per_step: float = 0
    elements_per_step: float = 0  # of the model's input
    evaluation_steps: int = 0
    has_batch_norm: bool = False  # that is in training mode
    changes_buffers: bool = False
    draws_at_random: bool = False  # in each step
    draws_outside_torch: bool = False  # between a model's call and its backward

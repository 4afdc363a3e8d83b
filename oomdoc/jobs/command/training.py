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
    weight: float  # that its values have together in the loss
    counted_share: float = 1.0  # of its labels: those that are not ignored


@dataclass(frozen=True)
class Training:
    graph: tuple[Operation, ...] = ()  # of the first backward
    terms: tuple[Term, ...] | None = None  # None: the loss is no plain sum of such
    graph_sizes: tuple[int, ...] = ()  # the count of nodes in each of the first backwards
    rates: tuple[float, ...] = ()  # of each group, in the first steps
    decays: tuple[float, ...] = ()
    clipping: tuple[float, ...] = ()  # each limit that was applied in those
    backwards_per_step: float = 0
    rows_per_backward: float = 0  # of the model's input, along its first side
    elements_per_backward: float = 0
    evaluation_steps: int = 0
    has_batch_norm: bool = False  # that is in training mode
    pools_batch: bool = False  # a statistic of the batch goes back into its samples
    may_pool_outside_torch: bool = False  # a batch comes from NumPy, or values leave torch and others come back
    changes_buffers: bool = False
    draws_at_random: bool = False  # in each step
    draws_outside_torch: bool = False  # between the main model's call and its backward

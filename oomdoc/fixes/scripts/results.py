"""Whether a fix keeps a job's results, from how two trials trained. Each function gives the differences, in words."""

import math
from collections.abc import Iterator, Sequence

from oomdoc.jobs.command.training import Training
from oomdoc.record.schema import Coverage

UNKNOWN = "whether the results stay the same could not be seen"
INTERACTING = "its samples interact, so the loss changes"
BATCH_NORM = "BatchNorm sees fewer samples"
OTHER_SCALE = "the gradients' scale changes, as by another learning rate"
OTHER_DRAWS = "other random draws"

_ROUNDING = 1e-12  # of a learning rate. A long cosine schedule's first steps differ by little more
_WEIGHT_ROUNDING = 1e-3  # of a term's weight in the loss, which may have passed through 16 bits
_SAME_COUNT = 0.02  # a judgement: counts of steps and values are near estimates, where some were left out
_PLAINLY_FEWER = 0.75  # of the samples in a step. Rounding moves them somewhat, and a lost micro-batch by half


def shrinking(before: Training, after: Training) -> float:
    """How many times smaller a micro-batch has become. It is the input's first side, unless that has stayed."""
    if before.rows_per_backward != after.rows_per_backward:
        return before.rows_per_backward / max(1, after.rows_per_backward)
    return max(1, before.elements_per_backward) / max(1, after.elements_per_backward)


def of_graph(before: Training | None, after: Training | None) -> Iterator[str]:
    """For a change that must leave alone all that backward runs."""
    if not (before and after):
        yield UNKNOWN
    elif before.graph_sizes != after.graph_sizes:
        yield "gradients no longer flow back through it"


def of_recomputing(before: Training | None) -> Iterator[str]:
    """For running a part of the forward pass twice."""
    if not before:
        yield UNKNOWN
        return
    if before.has_batch_norm or before.changes_buffers:
        yield "BatchNorm updates twice" if before.has_batch_norm else "buffers may update twice"
    if before.draws_outside_torch:
        yield "Python's and NumPy's random draws are not repeated"


def of_learning(before: Training, after: Training) -> Iterator[str]:
    """For splitting the batch into micro-batches: the changes to what the job learns."""
    if after.backwards_per_step < _PLAINLY_FEWER * shrinking(before, after) * before.backwards_per_step:
        yield "a smaller effective batch"
    if not _are_close(before.rates, after.rates, _ROUNDING):
        yield "the learning rate or its schedule changes with the batch"
    if not _are_close(before.decays, after.decays, _ROUNDING):
        yield "the weight decay changes with the batch"
    if before.clipping != after.clipping:
        yield "gradients are clipped differently"
    if (before.pools_batch and after.pools_batch) or _interact(before, after):
        yield INTERACTING
    elif _has_comparable_terms(before, after):
        weights = [[term.weight * one.backwards_per_step for term in one.terms or ()] for one in (before, after)]
        if not _are_close(weights[0], weights[1], _WEIGHT_ROUNDING):
            yield OTHER_SCALE


def of_details(before: Training, after: Training) -> Iterator[str]:
    """For micro-batches: the lesser ways in which the results differ, or may."""
    if before.has_batch_norm:
        yield BATCH_NORM
    elif before.changes_buffers:
        yield "buffers update more often"
    may_mix = before.may_pool_outside_torch or any(operation.moves_samples for operation in before.graph)
    if may_mix or not _has_comparable_terms(before, after):
        yield "its loss may depend on the batch"
    if before.draws_at_random:
        yield OTHER_DRAWS


def of_length(before: Coverage | None, after: Coverage | None) -> Iterator[str]:
    """For micro-batches: a change in the job's count of steps, beyond each epoch's last, short one."""
    if not (before and after):
        return
    short_steps = max(before.epochs, 1) if before.epochs == after.epochs else 0
    if abs(before.total_steps - after.total_steps) > short_steps + _SAME_COUNT * before.total_steps:
        yield f"{after.total_steps:,} steps in place of {before.total_steps:,}"


def of_inference(before: Training | None, after: Training | None, share: float) -> Iterator[str]:
    """For a batch that is this share of what it was, in a job that does not train."""
    if not (before and after):
        yield UNKNOWN
        return
    # The last call ends no step, and the last batch may have been a short one.
    if after.evaluation_steps + 1 < max(
        before.evaluation_steps / share * (1 - _SAME_COUNT), before.evaluation_steps + 2
    ):
        yield "fewer samples are processed"
    if before.has_batch_norm or after.pools_batch:
        yield "each result depends on the rest of its batch"
    if before.draws_at_random or after.draws_at_random:
        yield OTHER_DRAWS


def _interact(before: Training, after: Training) -> bool:
    """Whether anything under the loss's means is not in proportion to the batch, or pools what is.

    Scores of all pairs shrink with the batch's square, and a statistic of the batch does not shrink at all.
    """
    if not _have_same_graph(before, after):
        return False
    ratios = [old.elements / max(1, new.elements) for old, new in zip(before.graph, after.graph, strict=True)]
    batch_ratio = shrinking(before, after)
    if batch_ratio <= 1:
        return False
    if any(ratio > batch_ratio**1.5 for ratio in ratios):  # nearer to its square than to itself
        return True
    terms = {term.operation for term in before.terms or ()}
    for index, operation in enumerate(before.graph):
        pools = ratios[index] == 1 and any(ratios[operand] > 1 for operand in operation.operands)
        if pools and index not in terms and (before.terms or operation.elements > 1):
            return True
    return False


def _has_comparable_terms(before: Training, after: Training) -> bool:
    """Where samples ignore different shares of their labels, a mean of micro-batches' means is not the batch's."""
    shares = [[term.counted_share for term in training.terms or ()] for training in (before, after)]
    return bool(shares[0]) and shares[0] == shares[1] and _have_same_graph(before, after)


def _have_same_graph(before: Training, after: Training) -> bool:
    """With the same operations, on samples of the same size: padding and crops differ from batch to batch."""
    has_same_samples = math.isclose(
        before.elements_per_backward, shrinking(before, after) * after.elements_per_backward
    )
    names = [[operation.name for operation in training.graph] for training in (before, after)]
    return has_same_samples and names[0] == names[1]


def _are_close(first: Sequence[float], second: Sequence[float], tolerance: float) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(math.isclose(one, other, rel_tol=tolerance) for one, other in pairs)

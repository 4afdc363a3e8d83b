"""The finding for a step whose own results fill the card: its batch, its loss, or many calls for one backward."""

import math
import re

from oomdoc.findings import kept_graphs, line_holder, requests
from oomdoc.findings.shares import RESULT_CATEGORIES, Share
from oomdoc.findings.wording import joined, longest_side, referral
from oomdoc.record.schema import TRIAL, Finding
from oomdoc.system.units import Shape, counted, format_bytes, format_shape
from oomdoc.trace.lives import bytes_of
from oomdoc.watcher.case import Case
from oomdoc.watcher.evidence import LossUse
from oomdoc.watcher.steps.phases import BACKWARD

_NAMED_BATCH = re.compile(r"batch|^bs$|^bsz$", re.IGNORECASE)
_DWARFING_FACTOR = 8  # times the largest result of a layer. A judgement: joining a few of those makes less
_MANY_ITEMS = 2048  # two shorter sides that are equal may be a batch and a layer's width. A judgement
_NEARLY_ALL_SHARE = 0.95  # a judgement: two rounded figures this near are read as the same
_PICTURE_RANK = 4  # batch × channels × height × width


def described(share: Share, case: Case) -> Finding:
    """Describe it in the most particular way that applies."""
    ways = (kept_graphs.retained, kept_graphs.many_calls, _one_line, _large_loss, _all_pairs, requests.large_allocation)
    return next(filter(None, (way(share, case) for way in ways)), None) or _large_batch(share, case)


def samples_of(share: Share, case: Case) -> int | None:
    """How many samples the results are of, going by the first side of the model's input."""
    shape = _input_of(share, case) or share.largest.shape
    return shape[0] if shape else None


def _input_of(share: Share, case: Case) -> Shape | None:
    """The input of the call that ran out, if these results are of that call."""
    if not case.seen.open_input:
        return None
    step_input = case.seen.open_input[1]
    later = (one for loop in case.fullest.seen.loops.values() for one, *_ in loop.record_inputs)
    if any(one.place == step_input.place and one.elements > step_input.elements for one in later):
        return None  # the job went on to a larger one, whose results these may be
    return step_input.shape if any(step_input.place in life.origin.lines for life in share.lives) else None


def _one_line(share: Share, case: Case) -> Finding | None:
    """Report a line whose own tensors are most of the results, and dwarf the layers', as those of all pairs do."""
    trace = case.fullest.trace  # since the model's output may be gone by now
    results = (life for life in (trace.lives if trace else share.lives) if life.category in RESULT_CATEGORIES)
    layer_bytes = max((life.bytes for life in results if life.is_of_torchs_layer), default=0)
    huge = [life for life in share.lives if life.bytes > _DWARFING_FACTOR * layer_bytes]
    place = Share(share.holder, huge).place
    own = Share(place, [life for life in huge if life.origin.place == place and life.origin.lines[:1] == (place,)])
    if not layer_bytes or 2 * own.bytes <= share.bytes:
        return None
    return requests.large_allocation(own, case) or line_holder.described(own, case)


def _all_pairs(share: Share, case: Case) -> Finding | None:
    """Report results with an entry for each pair of points or tokens. A picture has two equal sides by nature."""
    given, shape = _input_of(share, case), share.largest.shape or ()
    sides = (*shape, *map(math.isqrt, shape))  # a linear layer's result is flat
    side = max((side for side in sides if _pairs_items(shape, side)), default=0)
    if not given or len(given) >= _PICTURE_RANK or side < _MANY_ITEMS:
        return None
    pairs = Share(share.holder, [life for life in share.lives if life.shape and _pairs_items(life.shape, side)])
    if 2 * pairs.bytes <= share.bytes or given.count(side) > 1:
        return None
    return Finding(
        "card_full",
        f"{format_bytes(pairs.bytes)} of results have an entry for every pair of {side:,} items, such as "
        f"{format_shape(shape)}.",
        *pairs.place,
        evidence=longest_side(shape, case) or None,
        cure="They grow with the square, so use fewer points or tokens, or work through the pairs in chunks.",
        bytes=pairs.bytes,
    )


def _pairs_items(shape: Shape, items: int) -> bool:
    return shape.count(items) > 1 or items * items in shape


def _large_loss(share: Share, case: Case) -> Finding | None:
    """Report a loss that takes more than the rest of the step's results."""
    losses = [one.parts.loss for one in (case.fullest, case) if one.parts.loss]
    loss = next((loss for loss in losses if 2 * _bytes_of_loss(loss, share) > share.bytes), None)
    if not loss or all(life.origin.place != loss.place for life in share.lives):
        return None
    loss_bytes = _bytes_of_loss(loss, share)
    subject = "The logits and their loss need" if _is_of_logits(loss) else "The loss needs"
    largest = f", the largest {format_shape(loss.shape)}" if loss.shape else ""
    where = f", in {loss.function}" if loss.function else ""
    evidence = f"{counted(loss.tensors, 'tensor')}{largest}{where}."
    cure = "Compute the loss in chunks or on a smaller output, or run it under torch.utils.checkpoint."
    if loss.vocabulary:
        evidence += f" Each position has {loss.vocabulary:,} scores."
    if _is_of_logits(loss):
        cure = _logits_cure(case)
    return Finding(
        "large_loss",
        f"{subject} {format_bytes(loss_bytes)}: more than all the model's other results.",
        *loss.place,
        evidence=evidence,
        cure=joined(cure, "" if samples_of(share, case) == 1 else "A smaller batch helps too."),
        bytes=loss_bytes,
    )


def _is_of_logits(loss: LossUse) -> bool:
    return bool(loss.vocabulary) or "LMLoss" in (loss.function or "")


def _bytes_of_loss(loss: LossUse, share: Share) -> int:
    """In a step whose operations were not logged, the logits and their gradients are known only by their size."""
    alike = [life for life in share.lives if life.bytes == loss.largest_bytes] if _is_of_logits(loss) else []
    return max(loss.bytes, bytes_of(alike))


def _logits_cure(case: Case) -> str:
    if case.trials and case.trials.takes_chunked_loss:
        return "Use --chunked-loss, which makes the logits of a few positions at a time."
    if case.fullest.seen.steps and not case.fullest.seen.training_steps:
        return "Ask only for the logits that you need, as with logits_to_keep=1, or score a few positions at a time."
    return "Make the logits and their loss a few positions at a time, each chunk under torch.utils.checkpoint."


def _large_batch(share: Share, case: Case) -> Finding:
    given, largest = _input_of(share, case), share.largest
    samples = samples_of(share, case)
    for_backward = (life for life in share.lives if life.category == "activations" or life.phase == BACKWARD)
    is_training = 2 * bytes_of(for_backward) > share.bytes
    largest_batch = case.trials.largest_batch if case.trials else None
    is_single = samples == 1 if largest_batch is None else largest_batch == 0
    results = _name_in_training(share) if is_training else "results"
    of_input = f"an input of {format_shape(given)}" if given else "it"
    takes = f"{of_input} makes {format_bytes(share.bytes)} of {results}"
    names = [name for name in case.seen.settings.get(samples or 0, ()) if _NAMED_BATCH.search(name)]
    if is_single:
        message = f"{'One sample is too large' if samples == 1 else 'Even one sample is too large'}: {takes}."
    else:
        message = f"The batch is too large{f', at `{names[0]}={samples}`' if names else ''}: {takes}."
    second_order = kept_graphs.second_order(share)
    message = joined(message, _earlier_input(case) if given else "", second_order)
    layer, layer_bytes = share.largest_layer
    is_one_layer = is_single and layer and 2 * layer_bytes > share.bytes
    where = f", from layer {largest.layer}" if largest.layer else ""
    evidence = f"The largest is {format_shape(largest.shape)}{where}." if largest.shape else ""
    if is_one_layer:
        message += f" Layer {layer} alone takes {format_bytes(layer_bytes)}."
    own_cure = requests.cure_for_function(*requests.calls_at(share.place, case))
    if second_order:
        own_cure = joined(kept_graphs.SECOND_ORDER_CURE, "" if is_single else "A smaller batch helps too.")
    return Finding(
        "large_layer" if is_one_layer else "card_full",
        message,
        *share.place,
        evidence=joined(evidence, longest_side(largest.shape, case, besides=names)),
        cure=own_cure or joined(_cure(share, case, is_single, is_training), referral(case, "{fit} finds what fits.")),
        bytes=share.bytes,
        proof=TRIAL if largest_batch else None,  # a smaller one fitted
    )


def _name_in_training(share: Share) -> str:
    """What to call a training step's results, so that their figure agrees with the breakdown's rows."""
    activation_bytes = bytes_of(life for life in share.lives if life.category == "activations")
    is_nearly_all = activation_bytes >= _NEARLY_ALL_SHARE * share.bytes
    return "activations, which wait for backward" if is_nearly_all else "activations and temporaries"


def _earlier_input(case: Case) -> str:
    """Say what the same call was given at first, if the inputs have grown since."""
    assert case.seen.open_input
    loop, failed = case.seen.open_input
    first = loop.first_input if loop else None
    has_grown = first and first.place == failed.place and first.elements < failed.elements
    return f"At first it was {format_shape(first.shape)}." if first and has_grown else ""


def _cure(share: Share, case: Case, is_single: bool, is_training: bool) -> str:
    if any("autoencoder" in (line.file or "") for line in share.largest.origin.lines):
        return "Let the autoencoder work in tiles and one picture at a time: enable_tiling() and enable_slicing()."
    shape = _input_of(share, case) or share.largest.shape or ()
    if is_single:
        smaller = "Crop or resize it, or work in tiles" if len(shape) >= _PICTURE_RANK else "Shorten or split it"
        return f"{smaller}, or use mixed precision{' or checkpointing' if is_training else ''}."
    if is_training:
        return "Use a smaller batch and accumulate gradients, or use mixed precision or checkpointing."
    return "Give the model fewer samples at a time."

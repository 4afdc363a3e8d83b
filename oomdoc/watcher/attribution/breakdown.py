"""Where the memory is at one moment of a history, in the record's terms."""

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from oomdoc.record.schema import CATEGORIES, Category, LineUse, ModuleUse, Peak, PhaseStart, TensorUse, Timeline
from oomdoc.system import frames
from oomdoc.system.frames import location, shown_path
from oomdoc.trace.ledger import Block, levels_of, rounded
from oomdoc.trace.timeline import fullest_moments, timeline_of
from oomdoc.watcher.attribution.attention import attention_use
from oomdoc.watcher.attribution.checkpointing import idle_checkpointing
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.loss import loss_use
from oomdoc.watcher.attribution.request import failed_request
from oomdoc.watcher.evidence import Breakdown, Request
from oomdoc.watcher.steps.phases import BACKWARD, FORWARD, INFERENCE, OPTIMIZER

# These bound the size of a record. Each is a judgement of how much a reader can use.
MAX_MODULES = 2000
MAX_LINES = 200
MAX_TENSORS = 20
TIMELINE_POINTS = 240
_MAX_PHASE_STARTS = 64
_OF_BATCH = ("activations", "inputs", "temporaries", "kv_cache")


def breakdown(
    history: History, moment: int, allocated_bytes: int, at_failure: bool = False, request: Request | None = None
) -> Breakdown:
    """Split the memory of one moment by category, module, line and tensor.

    `allocated_bytes` is the allocator's own figure. The history lacks a little padding, which counts as `other`.
    """
    sizes = history.ledger.sizes_at(moment)
    if 0 < allocated_bytes < sum(sizes.values()):  # some of the gaps were no padding after all
        sizes = {block: block.bytes for block in sizes}
    categories = {block: history.shown_category(block, moment) for block in sizes}
    totals = Counter(dict.fromkeys(CATEGORIES, 0))
    for block, size in sizes.items():
        totals[categories[block]] += size
    allocated_bytes = max(allocated_bytes, totals.total())
    totals["other"] += allocated_bytes - totals.total()
    mark = history.mark_at(moment)
    phase = FORWARD if mark.phase == INFERENCE else mark.phase
    peak = Peak(
        allocated_bytes,
        allocated_bytes,
        allocated_bytes,
        tensor_bytes=_tensor_peak_bytes(history),
        phase=phase,
        step=mark.step or None,
        host_bytes=history.host_bytes,
        at_failure=at_failure,
    )
    # Without the allocator's padding, which would move with any change elsewhere in the model.
    own_sizes = {block: rounded(block.requested_bytes) for block in sizes if categories[block] != "workspace"}
    tensors = sorted(own_sizes, key=lambda block: (-own_sizes[block], block.born))
    if not request and moment in history.ledger.failures():
        request = failed_request(history, moment)
    results = [block for block in tensors if categories[block] in ("activations", "temporaries")]
    activations = [block for block in results if categories[block] == "activations"]
    return Breakdown(
        peak,
        tuple(Category(name, size) for name, size in totals.items()),
        _modules(history, tensors, own_sizes),
        _lines(history, tensors, own_sizes),
        tuple(_tensor(history, block, own_sizes[block], categories[block]) for block in tensors[:MAX_TENSORS]),
        _timeline(history, moment),
        _most_elements(history),
        request=request,
        loss=loss_use(history, moment, results, request),
        attention=attention_use(history, results, request),
        idle_checkpointing=idle_checkpointing(history, moment, activations),
    )


def _tensor(history: History, block: Block, size: int, category: str) -> TensorUse:
    identity = history.identity(block)
    module = history.module_of(block)
    operation = identity.call.name if identity.call and identity.owner is None else None
    file, line = location(history.frame_of(block))
    return TensorUse(
        size, category, identity.shape, identity.dtype, operation, module=module and module[0], file=file, line=line
    )


def _modules(history: History, blocks: list[Block], sizes: dict[Block, int]) -> tuple[ModuleUse, ...]:
    members: dict[tuple[str, str], list[Block]] = defaultdict(list)
    for block in blocks:
        if module := history.module_of(block):
            members[module].append(block)
    uses = []
    for (name, kind), owned in members.items():
        largest = history.identity(owned[0])
        results = (block for block in owned if not history.identity(block).owner)
        frame = next(filter(None, map(history.frame_of, results)), None)
        total = sum(sizes[block] for block in owned)
        uses.append(ModuleUse(name, total, kind, largest.shape, largest.dtype, *location(frame)))
    return tuple(sorted(uses, key=lambda use: -use.bytes)[:MAX_MODULES])


def _lines(history: History, blocks: list[Block], sizes: dict[Block, int]) -> tuple[LineUse, ...]:
    totals: Counter[tuple[str, int, str]] = Counter()
    for block in blocks:
        if frame := history.frame_of(block):
            totals[frame["filename"], frame["line"], frame["name"]] += sizes[block]
    return tuple(
        LineUse(shown_path(filename), line, size, frames.source_line(filename, line), function)
        for (filename, line, function), size in totals.most_common(MAX_LINES)
    )


def _tensor_peak_bytes(history: History) -> int:
    """The peak of tensors alone, at their requested sizes: neither workspaces nor the allocator's layout move it."""
    return _peak_bytes_of(history, itertools.filterfalse(history.is_workspace, history.ledger.blocks))


def _peak_bytes_of(history: History, blocks: Iterable[Block]) -> int:
    lifetimes = ((block.born, block.died, rounded(block.requested_bytes)) for block in blocks)
    return max(levels_of(lifetimes, history.ledger.end))


def _most_elements(history: History) -> TensorUse | None:
    """The first of the tensors with the most elements, at any moment."""
    shaped = [block for block in history.ledger.blocks if history.identity(block).shape]
    if not shaped:
        return None
    block = max(shaped, key=lambda block: math.prod(history.identity(block).shape or ()))
    return _tensor(history, block, block.bytes, history.category(block, block.born))


def _timeline(history: History, moment: int) -> Timeline:
    """The memory over the step that holds the moment."""
    ledger = history.ledger
    step = history.mark_at(moment).step
    starts = [(event, mark) for event, mark in history.phase_starts() if mark.step == step]
    step_start = max(0, starts[0][0]) if starts else 0
    next_step_start = next((event for event, mark in history.phase_starts() if mark.step > step), ledger.end)
    first = min(moment, step_start)
    last = max(next_step_start - 1, moment)
    timeline = timeline_of(
        ledger,
        (block for block in ledger.blocks if block.born <= last and block.died > first),
        lambda block: history.shown_category(block, max(block.born, first)),
        fullest_moments(ledger, first, last, TIMELINE_POINTS),
        (PhaseStart(mark.phase, event) for event, mark in starts[:_MAX_PHASE_STARTS] if event <= last),
        origin=first,
        peak_moment=moment,
    )
    series = sorted(timeline.series, key=lambda category: CATEGORIES.index(category.name))
    return dataclasses.replace(timeline, series=tuple(series))


def fixed_bytes(history: History) -> int:
    """What is allocated at the end whatever the batch: weights, gradients, optimizer state and the like."""
    now = history.ledger.end - 1
    return sum(block.bytes for block in history.ledger.live_at(now) if history.category(block, now) not in _OF_BATCH)


def batch_bytes(history: History, step: int) -> int:
    """The most that a step's forward and backward held for the batch, not for weights or their gradients."""
    identities = map(history.identity, history.ledger.blocks)
    weight_shapes = {identity.shape for identity in identities if identity.category == "parameters" and identity.shape}
    like_weights = weight_shapes | {shape[::-1] for shape in weight_shapes}

    def grows_with_batch(block: Block) -> bool:
        birth = history.mark_at(block.born)
        if birth.step != step or birth.phase == OPTIMIZER:
            return False
        identity = history.identity(block)
        is_cast = identity.call and identity.call.name == "_to_copy"
        is_for_weight = identity.shape in like_weights and (is_cast or birth.phase == BACKWARD)
        return not is_for_weight and history.category(block, block.born) in _OF_BATCH

    return _peak_bytes_of(history, filter(grows_with_batch, history.ledger.allocations))

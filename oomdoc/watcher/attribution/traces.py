"""Turns a history into a `Trace`, which outlives the job's process."""

from collections.abc import Iterable

from torch import nn

from oomdoc.system.units import KIB
from oomdoc.trace.ledger import Block, rounded
from oomdoc.trace.lives import OPTIONAL_WORKSPACE, STAND_IN, Life, ModelUse, Origin, Trace
from oomdoc.trace.replay import emptyings
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.evidence import Request
from oomdoc.watcher.need import optional_workspaces
from oomdoc.watcher.observations import ModelCalls
from oomdoc.watcher.steps.phases import FORWARD, OPTIMIZER

# A smaller block is left out unless it is there at the peak or the end. Most blocks are such, and little of the memory.
_LEAST_BYTES = 64 * KIB


def trace_of(history: History, usable_bytes: int, calls: Iterable[ModelCalls], request: Request | None = None) -> Trace:
    """The history as a trace. With a `request`, it ends at the last failure, with that request."""
    ledger = history.ledger
    last = ledger.failures()[-1] if request else ledger.end - 1
    peak = ledger.peak(last=last)
    optional = optional_workspaces(history)
    lives = []
    for block in sorted(ledger.blocks, key=lambda block: block.born):
        is_notable = block.bytes >= _LEAST_BYTES or block.died > last or block.born <= peak < block.died
        if is_notable and block.born <= last:
            category = _category(history, block, last, is_optional=block in optional)
            lives.append(_life(history, block, history.origin_of(block), category, last + 1))
    if request:
        lives.append(_failed_life(history, request, last))
    return Trace(
        lives=tuple(lives),
        end=last + 1,
        emptyings=tuple(emptyings(ledger, usable_bytes)),
        is_expandable=ledger.is_expandable,
        uses=tuple(filter(None, (_use(history, one) for one in calls))),
        has_start=history.first_event_after(0) >= 0,
    )


def _category(history: History, block: Block, last: int, is_optional: bool) -> str:
    if is_optional:
        return OPTIONAL_WORKSPACE
    if block in history.stand_ins:
        return STAND_IN
    return history.shown_category(block, max(block.born, min(block.died - 1, last)))


def _life(history: History, block: Block, origin: Origin, category: str, end: int) -> Life:
    identity, birth = history.identity(block), history.mark_at(block.born)
    module = history.owning_module(block)
    return Life(
        born=block.born,
        died=min(block.died, end),
        bytes=rounded(block.requested_bytes),
        origin=origin,
        category=category,
        phase=birth.phase,
        step=birth.step,
        turn=history.turn_at(block.born),
        shape=identity.shape and tuple(identity.shape),
        dtype=identity.dtype,
        is_in_module=bool(module),
        layer=module.name if module and not module.has_children else None,
        is_of_torchs_layer=bool(module and not module.has_children and hasattr(nn, module.type)),
    )


def _failed_life(history: History, request: Request, moment: int) -> Life:
    """The request that failed, as if it had been met. It is of the kind that its line or its phase last made."""
    stack = history.ledger.stack_at(moment)
    block = Block(0, rounded(request.bytes), request.bytes, stack, moment, moment + 1)
    origin = history.origin_of_stack(stack)
    live = reversed(history.ledger.live_at(moment))
    alike = (other for other in live if history.origin_of_stack(other.frames) is origin)
    if sibling := next(alike, None) if origin.lines else None:
        category = history.shown_category(sibling, sibling.born)
    elif history.mark_at(moment).phase in (FORWARD, OPTIMIZER):
        category = history.category(block, moment)
    else:
        category = "temporaries"
    life = _life(history, block, origin, category, moment + 1)
    return life._replace(shape=request.shape, dtype=request.dtype)


def _use(history: History, calls: ModelCalls) -> ModelUse | None:
    first, last = history.first_event_after(calls.first_clock), history.first_event_after(calls.last_clock)
    at_address = (block for block in history.ledger.blocks if block.address == calls.weight_address)
    weight = next((block for block in at_address if block.born < max(0, first) <= block.died), None)
    return ModelUse(history.origin_of(weight), first, last, calls.is_usual) if weight else None

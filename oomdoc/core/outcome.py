"""How one trial went, for a model or for a script."""

import dataclasses
from dataclasses import dataclass

from oomdoc.core.cards import Card
from oomdoc.core.evidence import AttentionUse, IdleCheckpointing, LossUse, Request
from oomdoc.core.plan import Plan
from oomdoc.core.record import Category, Failure, LineUse, ModuleUse, Peak, Process, TensorUse, Timeline
from oomdoc.core.script import Visit

# The first four tell a search something; the rest mean that nothing was measured. OUR_FAULT is a bug in oomdoc.
FITS, MEMORY, INDEX, MODEL = "fits", "memory", "index", "model"
USAGE, CRASH, TIMEOUT, DISTURBED, OUR_FAULT = "usage", "crash", "timeout", "disturbed", "our fault"
UNUSABLE = "unusable"  # from a survey: torch cannot use the card


@dataclass(frozen=True)
class RealCard:
    card: Card
    other_processes: tuple[Process, ...] = ()
    index: int = 0  # as in cuda:N. Only a survey tells it
    is_shared: bool = False  # filling it could make someone's work fail
    is_unified: bool = False  # its memory is the host's
    withheld_bytes: int = 0  # held by nobody, yet not on offer from CUDA, and so left out of the card's total
    spilled_bytes: int = 0  # lent by the driver from RAM, at the peak
    peak_has_tuning: bool = False  # the workspaces with which cudnn.benchmark tried its algorithms


@dataclass(frozen=True)
class Breakdown:
    peak: Peak
    categories: tuple[Category, ...]
    modules: tuple[ModuleUse, ...]
    lines: tuple[LineUse, ...]
    tensors: tuple[TensorUse, ...]
    timeline: Timeline
    most_elements: TensorUse | None
    request: Request | None = None  # the one that failed
    loss: LossUse | None = None
    attention: AttentionUse | None = None
    idle_checkpointing: IdleCheckpointing | None = None

    def grown_to(self, allocated_bytes: int) -> "Breakdown":
        """For a later peak that was too near this one to be worth a snapshot."""
        extra_bytes = max(0, allocated_bytes - self.peak.allocated_bytes)
        categories = (
            Category(each.name, each.bytes + extra_bytes) if each.name == "other" else each for each in self.categories
        )
        peak = dataclasses.replace(self.peak, allocated_bytes=self.peak.allocated_bytes + extra_bytes)
        return dataclasses.replace(self, peak=peak, categories=tuple(categories))

    def as_needed(self) -> "Breakdown":
        """Without the cache that only a card with room to spare keeps."""
        if not self.peak.needs_bytes:
            return self
        context_bytes = self.peak.device_bytes - self.peak.reserved_bytes
        parts = self.with_overheads(self.peak.needs_bytes - context_bytes, context_bytes)
        return dataclasses.replace(parts, peak=dataclasses.replace(parts.peak, needs_bytes=parts.peak.device_bytes))

    def with_overheads(self, reserved_bytes: int, context_bytes: int) -> "Breakdown":
        """Add cache and context, so that the categories sum to what nvidia-smi would show."""
        reserved_bytes = max(reserved_bytes, self.peak.allocated_bytes)
        overheads = {"cache": reserved_bytes - self.peak.allocated_bytes, "context": context_bytes}
        categories = [Category(each.name, overheads.get(each.name, each.bytes)) for each in self.categories]
        peak = dataclasses.replace(
            self.peak, reserved_bytes=reserved_bytes, device_bytes=reserved_bytes + context_bytes
        )
        return dataclasses.replace(self, peak=peak, categories=tuple(sorted(categories, key=lambda each: -each.bytes)))


@dataclass(frozen=True)
class Outcome:
    kind: str
    message: str = ""
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    context_bytes: int = 0
    failure: Failure | None = None
    breakdown: Breakdown | None = None
    growing_bytes: int = 0  # the part of the peak that grows with the batch
    growing_lines: tuple[LineUse, ...] | None = None  # from one step to the next
    input_bytes: int = 0
    resting_bytes: int = 0  # allocated between steps
    lasting_bytes: int = 0  # allocated at the end of a step: weights, gradients and optimizer state
    training_bytes: int = 0  # the allocated peak of forward and backward, without the optimizer's
    optimizer: str | None = None
    optimizer_uses_foreach: bool = False
    plan: Plan | None = None
    visit: Visit | None = None  # of a script
    real_card: RealCard | None = None
    notes: tuple[str, ...] = ()
    snapshot: bytes | None = None
    seconds: float = 0.0
    torch_version: str = ""
    was_full: bool = False  # the allocator had to give its cache back to go on
    close_call: bool = False  # as far as this trial shows; only a detailed one says

    @property
    def fits(self) -> bool:
        return self.kind == FITS

    @property
    def device_bytes(self) -> int:
        return self.reserved_bytes + self.context_bytes

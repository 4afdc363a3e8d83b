"""How one trial went, for a model or for a script."""

from dataclasses import dataclass

from oomdoc.jobs.command.plan import TrialCoverage
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import RealCard
from oomdoc.record.schema import Failure, LineUse
from oomdoc.watcher.evidence import Breakdown

# The first four tell a search something; the rest mean that nothing was measured. OUR_FAULT is a bug in oomdoc.
FITS, MEMORY, INDEX, MODEL = "fits", "memory", "index", "model"
USAGE, CRASH, TIMEOUT, DISTURBED, OUR_FAULT = "usage", "crash", "timeout", "disturbed", "our fault"
UNUSABLE = "unusable"  # from a survey: torch cannot use the card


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
    visit: TrialCoverage | None = None  # of a script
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

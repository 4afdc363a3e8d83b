"""The allowance for NCCL in a rank of a DDP or FSDP job. The fake process group takes none, so it is added here."""

import dataclasses

from oomdoc.record.cards import NCCL_BYTES, Card
from oomdoc.record.options import Options
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import Outcome


def nccl_bytes(options: Options) -> int:
    return NCCL_BYTES if (options.ddp or options.fsdp or 1) > 1 else 0


def with_nccl(card: Card, options: Options) -> Card:
    return dataclasses.replace(card, context_bytes=card.context_bytes + nccl_bytes(options))


def counting_nccl(outcome: Outcome, options: Options) -> Outcome:
    """For a trial on a real card, which measured its own context."""
    context_bytes, parts = outcome.context_bytes + nccl_bytes(options), outcome.breakdown
    parts = parts and parts.with_overheads(parts.peak.reserved_bytes, context_bytes)
    return dataclasses.replace(outcome, context_bytes=context_bytes, breakdown=parts)


def nccl_notes(options: Options) -> list[str]:
    allowance = f"The context includes {format_bytes(NCCL_BYTES)} for NCCL: an allowance, not a measurement."
    return [f"Figures and batches are those of one card. {allowance}"] if nccl_bytes(options) else []

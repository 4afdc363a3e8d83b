"""The allowance for NCCL in one rank of several. The stand-in for its process group takes no memory."""

import dataclasses

from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.system.units import MIB, format_bytes

NCCL_BYTES = 1536 * MIB  # the middle of the 1 to 2 GiB that it takes, by version and topology


def nccl_bytes(options: Options) -> int:
    ranks = options.ddp or options.fsdp or options.ranks or 1
    return NCCL_BYTES if ranks > 1 else 0


def with_nccl(card: Card, options: Options) -> Card:
    """The card with the allowance in its context."""
    return dataclasses.replace(card, context_bytes=card.context_bytes + nccl_bytes(options))


def nccl_notes(options: Options) -> list[str]:
    if not nccl_bytes(options):
        return []
    allowance = f"The context includes {format_bytes(NCCL_BYTES)} for NCCL: an allowance, not a measurement."
    what = "Figures" if options.ranks else "Figures and batches"  # a script's own batch may be the total
    return [f"{what} are those of one card. {allowance}"]

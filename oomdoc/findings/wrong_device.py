"""The finding that a rank holds memory on another rank's card."""

from oomdoc.record.schema import Finding, Record
from oomdoc.system.frames import Place
from oomdoc.system.units import counted, format_bytes

_LOAD_CURE = 'Give torch.load map_location="cpu": without it, tensors go back to the card that they were saved from.'
_CURE = (
    "Call torch.cuda.set_device(local_rank) before anything uses CUDA, and name no card by number. "
    'If this line loads a file, give torch.load map_location="cpu".'
)


def seen_on(card: Record, own_index: int) -> Finding:
    """Report what this rank took of a card that is not its own. `card` is the record of that card."""
    assert card.peak and card.device
    line = card.lines[0] if card.lines else None
    context_bytes = card.peak.device_bytes - card.peak.reserved_bytes
    return Finding(
        "wrong_device",
        f"This rank works on cuda:{own_index}, but also took {format_bytes(card.peak.device_bytes)} of "
        f"cuda:{card.device.index}, which is another rank's card.",
        line.file if line else None,
        line.line if line else None,
        evidence=f"{format_bytes(card.peak.reserved_bytes)} for tensors and {format_bytes(context_bytes)} for a second "
        "context. Every rank that does the same takes as much.",
        cure=_LOAD_CURE if line and "torch.load" in (line.code or "") else _CURE,
        bytes=card.peak.device_bytes,
    )


def predicted_finding(place: Place, loaded_bytes: int, ranks: int) -> Finding:
    """Warn of a `torch.load` where only rank 0 was run, which cannot tell whether the others load the same file."""
    return Finding(
        "wrong_device",
        f"torch.load put {format_bytes(loaded_bytes)} on the card that it was saved from. If the other ranks load the "
        f"same file, they all put it on that one card: {format_bytes((ranks - 1) * loaded_bytes)} more from "
        f"{counted(ranks - 1, 'rank')}, and a context for each.",
        *place,
        cure=_LOAD_CURE,
        bytes=(ranks - 1) * loaded_bytes,
        caution=True,
    )

"""The words for a simulated verdict that is too near the card's limit to promise."""

from oomdoc.record.schema import Record


def warning(record: Record) -> str:
    """Say that a real card may decide otherwise. It leads the headline, before what happened in the simulation."""
    if record.fits:
        return "Close call: a real card may run out."
    return f"Close call: a real card may {'get further' if record.command == 'run' else 'just take it'}."


def fits(record: Record) -> str:
    return "only just fits" if record.close_call else "fits"

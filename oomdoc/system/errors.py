"""Errors that are the user's to see. Each carries the exit code with which cli/commands.py ends."""

from typing import TypeVar

_Error = TypeVar("_Error", bound=BaseException)


def with_hint(error: _Error, hint: str) -> _Error:
    """Attach a next step to an error of the user's code, to be shown below it."""
    error.oomdoc_hint = hint  # type: ignore[attr-defined]
    return error


def models_fault(error: _Error) -> _Error:
    """Mark an error that we raise in torch's or the model's place. An unmarked one is taken for a bug of ours."""
    error.oomdoc_is_models = True  # type: ignore[attr-defined]
    return error


class OomdocError(Exception):
    """Something went wrong; the message names the cause and the next step."""

    exit_code = 3


class UsageError(OomdocError):
    """Wrong usage or unreadable input."""

    exit_code = 2


class MeasureError(OomdocError):
    """The model raised, crashed or hung, or no device could start."""

    exit_code = 3


class InternalError(MeasureError):
    """A bug in oomdoc."""

    def __init__(self, summary: str) -> None:
        super().__init__(
            f"This is a fault in oomdoc, not in your code: {summary}\n"
            "Please report it, with the output of the same command under OOMDOC_DEBUG=1."
        )

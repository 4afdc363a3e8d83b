"""Sort an exception: out of memory, past a kernel's index limit, the model's own fault, or ours."""

import dataclasses
import dis
import re
import traceback
from types import TracebackType

import torch
from rich.text import Text

from oomdoc.messages.reading import read_failure, read_message
from oomdoc.record.outcome_kinds import INDEX, MEMORY, MODEL, OUR_FAULT
from oomdoc.record.schema import Failure
from oomdoc.system import frames
from oomdoc.system.errors import OomdocError
from oomdoc.system.frames import location
from oomdoc.system.units import MIB

_INDEX_LIMIT = re.compile(
    r"32.?bit|32BitIndex|INT_MAX|int32_t|numeric_limits<int|invalid configuration argument|integer out of range"
    r"|too large|calculation overflowed|multiplication overflow|2147483647|to type int without overflow",
    re.IGNORECASE,
)
_PROGRAMMING_ERRORS = (LookupError, AttributeError, NameError, TypeError, ValueError, ArithmeticError)
_KERNEL_REFUSALS = (IndexError, TypeError, ValueError, OverflowError)
_MAX_MESSAGE_CHARACTERS = 600  # chosen so that a message is a few lines of a report at most
_NEARLY_FULL_BYTES = 256 * MIB  # free: less than a library may take for its handle and kernels


def out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """Find an out-of-memory error: this one itself, or one that a framework wrapped in it."""
    return next(filter(_is_out_of_memory, chain_of(error)), None)


def chain_of(error: BaseException | None) -> list[BaseException]:
    """The error, and then each one that led to it."""
    chain: list[BaseException] = []
    while error is not None and not any(error is seen for seen in chain):
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain


def kind_of(error: BaseException) -> str:
    if out_of_memory_in(error):
        return MEMORY
    if is_our_fault(error):
        return OUR_FAULT
    last = _last_entry(error)
    is_from_torch = not last or not _is_raise(last) or _origin(last) == frames.TORCH
    if is_from_torch and isinstance(error, RuntimeError) and _INDEX_LIMIT.search(str(error)):
        return INDEX
    return MODEL


def is_our_fault(error: BaseException) -> bool:
    """Whether it arose in our code, other than in a kernel that we called or in the model's name."""
    last = _last_entry(error)
    if not last or not _is_ours(last) or not isinstance(error, Exception):
        return False
    if isinstance(error, OomdocError) or getattr(error, "oomdoc_is_models", False) or _is_out_of_memory(error):
        return False
    if _is_raise(last) and frames.is_ours(traceback_entries(error)[-1].tb_frame.f_code.co_filename):
        return True
    is_under_model = any(_origin(entry) != frames.PLUMBING for entry in traceback_entries(error))
    return isinstance(error, _PROGRAMMING_ERRORS) and not (is_under_model and isinstance(error, _KERNEL_REFUSALS))


def describe(error: BaseException) -> str:
    """The exception with the user's own file and line, and none of oomdoc's frames."""
    summary = traceback.format_exception_only(error)[-1].strip()[:_MAX_MESSAGE_CHARACTERS]
    summary = Text.from_ansi(summary).plain  # torch puts some of its words in bold
    frame = frames.telling_frame(frames.stack_of(error), at_worst=frames.TORCH)
    if isinstance(error, SyntaxError) and error.filename:
        frame = {"filename": error.filename, "line": error.lineno or 1}
    if not frame:
        return summary
    file, line = location(frame)
    code = frames.source_line(frame["filename"], frame["line"])
    return f"{file}:{line}: {summary}" + (f"\n    {code}" if code else "")


def failure_of(error: BaseException) -> Failure:
    error = out_of_memory_in(error) or error
    figures = read_failure(str(error)) or Failure()
    file, line = location(frames.telling_frame(frames.stack_of(error)))
    first_line = str(error).strip().split("\n")[0]
    first_sentences = ". ".join(first_line.split(". ")[:2])
    return dataclasses.replace(figures, message=first_sentences[:_MAX_MESSAGE_CHARACTERS], file=file, line=line)


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return True
    message = read_message(str(error)) if isinstance(error, RuntimeError | MemoryError) else None
    if not message:
        return False
    return message.format.is_full_gpu or (message.format.may_be_full_gpu and _is_card_nearly_full())


def _is_card_nearly_full() -> bool:
    try:
        return torch.cuda.is_initialized() and torch.cuda.mem_get_info()[0] < _NEARLY_FULL_BYTES
    except RuntimeError:  # after some errors CUDA answers nothing more
        return False


def traceback_entries(error: BaseException) -> list[TracebackType]:
    """The entries of an error's traceback, outermost first."""
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _last_entry(error: BaseException) -> TracebackType | None:
    """The entry in which an error arose, passing over the standard library."""
    innermost_first = reversed(traceback_entries(error))
    return next((entry for entry in innermost_first if _is_ours(entry) or _origin(entry) != frames.PLUMBING), None)


def _origin(entry: TracebackType) -> int:
    return frames.origin_of(entry.tb_frame.f_code.co_filename)


def _is_ours(entry: TracebackType) -> bool:
    return frames.is_ours(entry.tb_frame.f_code.co_filename)


def _is_raise(entry: TracebackType) -> bool:
    """Whether the entry is at a `raise` statement, rather than at a call of native code."""
    return entry.tb_frame.f_code.co_code[entry.tb_lasti] == dis.opmap["RAISE_VARARGS"]

"""How a log ends, after its last out-of-memory error: the job may have gone on, and died of something else."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.messages.formats import MENTION
from oomdoc.messages.log_lines import Line
from oomdoc.messages.reading import Message, find_messages

_PROGRESS = re.compile(r"(?i)\b(?:step|iter(?:ation)?|epoch|batch|\w*loss)s?\W{1,4}\d|\d(?:it/s|s/it)")
_NO_PROGRESS = re.compile(r'wandb:|File "|.*\b(?:NCCL|Error)|.*\w\(.*\)$')  # a summary, a traceback, or its code
_RECOVERY = re.compile(r"(?i)\b(?:skipp(?:ing|ed)|retrying|recover(?:ed|ing)|(?:reduc|halv|lower)(?:ing|ed)) ")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct cause")
# What launchers, other ranks and clean-up print after any failure.
_CONSEQUENCE = re.compile(
    r"(?i)ChildFailed|CalledProcess|Process(?:Raised|Exited)|SignalException|Dist\w*Error|NCCL|gloo|BrokenPipe|EOFError"
    r"|Connection\s?(?:reset|closed|refused)|DataLoader worker|Engine\s?(?:core|Dead)|Ray\w*Error|No executable batch"
    r"|exitcode|SIGKILL"
)
_LEAST_PROGRESS_LINES = 2  # a progress bar prints its last state once more as it closes


@dataclass(frozen=True)
class Ending:
    has_recovered: bool = False
    cause: Message | None = None  # what the job died of instead


def is_about_gpu_memory(message: Message) -> bool:
    wording = message.format
    return wording.is_full_gpu or wording.may_be_full_gpu or (wording.weight == MENTION and not wording.reason)


def ending_of(tail: Sequence[Line], failure: Message) -> Ending:
    """`tail` is the end of the log, and `failure` its last out-of-memory error, which may lie before that."""
    later = find_messages([line for line in tail if line.number >= failure.line_number])
    failure = next(filter(is_about_gpu_memory, reversed(later)), failure)
    lines = [line for line in tail if line.number >= failure.line_number and line.rank in (None, failure.rank)]
    progress = [
        line.number
        for line in lines
        if line.number > failure.line_number and _PROGRESS.search(line.text) and not _NO_PROGRESS.match(line.text)
    ]
    errors = [each for each in later if each.line_number > failure.line_number and each.format.weight != MENTION]
    causes = [each for each in errors if not _CONSEQUENCE.search(each.text)]
    for cause in causes:
        progress_before = sum(number < cause.line_number for number in progress)
        between = [line.text for line in lines if line.number < cause.line_number]
        says_so = any(map(_RECOVERY.search, between)) and (progress_before or not any(map(_CHAINED.match, between)))
        is_final = len(progress) - progress_before < _LEAST_PROGRESS_LINES
        if is_final and (progress_before >= _LEAST_PROGRESS_LINES or says_so):
            return Ending(has_recovered=True, cause=cause)
    return Ending(has_recovered=len(progress) > _LEAST_PROGRESS_LINES and len(errors) == len(causes))

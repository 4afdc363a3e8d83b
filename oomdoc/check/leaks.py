"""Whether a job leaks more than its baseline did."""

from oomdoc.check.blame import Growth
from oomdoc.check.matching import match_lines
from oomdoc.record.schema import Record
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP


def new_leaks(before: Record, after: Record, growth_bytes: int) -> tuple[Growth, ...]:
    """The lines that leave more behind in a step than they did, the worst first."""
    then = before.growing_lines or ()
    now = after.growing_lines or ()
    added_bytes = sum(use.bytes for use in now) - sum(use.bytes for use in then)
    # Where the baseline did not look for leaks, one that it already had is in its peak, and a new one adds to that.
    may_be_old = before.growing_lines is None and growth_bytes < added_bytes
    if added_bytes < MIN_BYTES_PER_STEP or may_be_old:
        return ()
    lines = [
        Growth(use.file, size, use.bytes, use.code, use.file, use.line)
        for size, use in match_lines(then, now, noise_bytes=0)
    ]
    return tuple(sorted((line for line in lines if line.bytes > 0), key=lambda line: -line.bytes))

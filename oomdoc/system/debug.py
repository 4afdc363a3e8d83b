"""With OOMDOC_DEBUG=1: logs, and the tracebacks of oomdoc's own faults, on standard error."""

import logging
import os
import traceback

from oomdoc.system import frames

log = logging.getLogger("oomdoc")


def is_on() -> bool:
    return os.environ.get("OOMDOC_DEBUG", "0") not in ("", "0")


def start_logging() -> None:
    if is_on() and not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("oomdoc[%(process)d] %(relativeCreated)6d ms  %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.propagate = False


def fault_summary(error: BaseException) -> str:
    """What went wrong in our code, and where."""
    if is_on():
        return "\n" + "".join(traceback.format_exception(error)).rstrip()
    ours = next((frame for frame in frames.stack_of(error) if frames.is_ours(frame["filename"])), None)
    where = f" at {os.path.basename(ours['filename'])}:{ours['line']}" if ours else ""
    return f"{error!r:.200}{where}."

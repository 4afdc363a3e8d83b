"""The end of a program that has threads."""

import threading


def wait_for_threads() -> None:
    """Do as Python does after a script's last line, since a thread may still be working."""
    if any(not thread.daemon and thread is not threading.main_thread() for thread in threading.enumerate()):
        threading._shutdown()  # type: ignore[attr-defined]  # it also asks each pool of threads to finish

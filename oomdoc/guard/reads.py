"""Vouch for the connections of Python's HTTP clients, whose requests uploads.py can see and sort."""

import contextlib
import contextvars
import ctypes
import sys
from collections.abc import Callable, Iterator
from typing import Any

from oomdoc.compat import guarding
from oomdoc.guard.questions import READING_THREAD

_SET_THREAD_NAME, _GET_THREAD_NAME, _THREAD_NAME_BYTES = 15, 16, 16  # for prctl

_in_http_client = contextvars.ContextVar("in_http_client", default=False)  # which follows asyncio's tasks too


def vouch_for_http_clients() -> None:
    for point in guarding.SOCKET_CONNECTS:
        point.wrap_on_import(_connect)


@contextlib.contextmanager
def in_http_client() -> Iterator[None]:
    """Sockets that Python connects meanwhile belong to a request that has been checked."""
    token = _in_http_client.set(True)
    try:
        yield
    finally:
        _in_http_client.reset(token)


def is_in_http_client() -> bool:
    """Whether the caller is inside a checked request, or inside `http.client`'s `connect`.

    The second counts since such a connection may open before it is given its request.
    """
    if _in_http_client.get():
        return True
    connection_class = getattr(sys.modules.get("http.client"), "HTTPConnection", ())
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code.co_name == "connect" and isinstance(frame.f_locals.get("self"), connection_class):
            return True
        frame = frame.f_back
    return False


def as_a_read(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make the call under the thread name that the gate lets through."""
    if sys.platform != "linux":
        return call(*args, **kwargs)
    libc, name = ctypes.CDLL(None), ctypes.create_string_buffer(_THREAD_NAME_BYTES)
    libc.prctl(_GET_THREAD_NAME, name)
    libc.prctl(_SET_THREAD_NAME, READING_THREAD.encode())
    try:
        return call(*args, **kwargs)
    finally:
        libc.prctl(_SET_THREAD_NAME, name)


def _connect(connect: Callable[..., Any], *args: Any) -> Any:
    return as_a_read(connect, *args) if is_in_http_client() else connect(*args)

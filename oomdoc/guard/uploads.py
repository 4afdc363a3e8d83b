"""Stop HTTP writes from Python.

The usual clients get an empty success, so that the script goes on. Any other gets an error as it starts to send.
"""

import contextlib
import errno
import re
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from oomdoc.compat import guarding
from oomdoc.guard.reads import in_http_client
from oomdoc.system.errors import models_fault

_READING_METHODS = ("GET", "HEAD", "OPTIONS", "CONNECT", "PROPFIND")
# Requests that only read though their method says otherwise, and that downloads need.
_READING_REQUESTS = re.compile(
    r"POST \S*(/paths-info(/\S*)?|/git-upload-pack|/info/lfs/objects/batch)"  # the Hub's file lists; git
    r"|POST \S*(/oauth2?/(\S*/)?token|oauth2\.googleapis\.com/token|:generateAccessToken)"  # signing in
    r"|POST sts\.([\w-]+\.)?(amazonaws|googleapis)\.com/\S*|PUT \S*/latest/api/token"
    r"|POST api\.kaggle\.com/\S*/(Get|List|Download)\w+"
)
_REQUEST_LINE = re.compile(rb"([A-Z]{3,9}) (\S+) HTTP/1\.[01]\r\n")
_HOST_LINE = re.compile(rb"\r\nhost: *(\S+)", re.IGNORECASE)
_FILE_NAME = re.compile(r"/([\w.=-]{1,60}\.[A-Za-z]\w{0,10})$")
_HEAD_BYTES = 8192  # searched for a request's line and host. A judgement: room for ordinary headers
_SUCCESS = b'HTTP/1.1 200 OK\r\nETag: "0"\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s'
_S3_PARTS = b"<Result><UploadId>0</UploadId></Result>"
_SINK_PATIENCE_SECONDS = 60  # for its client to connect. It is only a bound, so that an unused sink's thread ends

Function = Callable[..., Any]


def upload_in(method: str, url: str) -> str | None:
    """How to name the request, if it is an upload. Only its host and file: the rest of a URL may be a secret."""
    parts, method = urlsplit(url), method.upper()
    host = parts.netloc.rpartition("@")[2].removesuffix(":443").removesuffix(":80")
    if method in _READING_METHODS or _READING_REQUESTS.fullmatch(f"{method} {host}{parts.path}"):
        return None
    file = _FILE_NAME.search(parts.path)
    return f"{method} {file[1]} to {host}" if file else f"{method} to {host}"


def refusal(upload: str) -> PermissionError:
    message = f"oomdoc stopped an upload ({upload}). To let it through, add --allow-uploads"
    return models_fault(PermissionError(errno.EACCES, message))


class HttpGuard:
    """Wraps Python's HTTP clients and sockets, so that an upload is noted and never sent.

    inside.py makes one as a guarded Python starts, unless uploads are allowed, and it is in force from then on.
    `http.client` and aiohttp are pointed at a sink in this process, and httpx gets a made-up response.
    """

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self._sinks: set[tuple[str, int]] = set()
        guarding.HTTP_REQUEST.wrap_on_import(self._put_request)
        guarding.AIOHTTP_REQUEST.wrap_on_import(self._aiohttp_request)
        for point in guarding.HTTPX_REQUESTS:
            point.wrap_on_import(self._httpx_request)
        for point in guarding.HTTPX_ASYNC_REQUESTS:
            point.wrap_on_import(self._httpx_async_request)
        for point in guarding.SOCKET_SENDS:
            point.wrap_on_import(self._send)

    def _stops(self, method: str, url: str) -> str | None:
        if upload := upload_in(method, url):
            self._note(upload)
        return upload

    def _put_request(self, put: Function, connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
        """Point an upload's connection at a sink. This is `http.client`, which urllib, requests and boto3 use."""
        whole_url = f"//{connection.host}:{connection.port}{url}" if url.startswith("/") else url
        if self._stops(method, whole_url):
            if connection.sock:
                connection.sock.close()
            with in_http_client():
                connection.sock = socket.create_connection(self._open_sink(method, url))
        put(connection, method, url, *args, **kwargs)

    async def _aiohttp_request(self, send: Function, session: Any, method: str, str_or_url: Any, **kwargs: Any) -> Any:
        if self._stops(method, str(str_or_url)):
            host, port = self._open_sink(method, str(str_or_url))
            str_or_url = f"http://{host}:{port}/"
        opens_websocket = "Upgrade" in (kwargs.get("headers") or ())  # which is a GET, but no read
        with contextlib.nullcontext() if opens_websocket else in_http_client():
            return await send(session, method, str_or_url, **kwargs)

    def _httpx_request(self, handle: Function, transport: Any, request: Any) -> Any:
        if self._stops(request.method, str(request.url)):
            return _httpx_success(request)
        with in_http_client():
            return handle(transport, request)

    async def _httpx_async_request(self, handle: Function, transport: Any, request: Any) -> Any:
        if self._stops(request.method, str(request.url)):
            return _httpx_success(request)
        with in_http_client():
            return await handle(transport, request)

    def _send(self, send: Function, channel: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        """Refuse an upload from any other client, as its request line reaches a socket."""
        head = bytes(data[:_HEAD_BYTES]) if isinstance(data, bytes | bytearray) or _is_flat_view(data) else b""
        if (line := _REQUEST_LINE.match(head)) and not self._leads_to_sink(channel):
            host, target = _HOST_LINE.search(head), line[2].decode("latin-1")
            url = f"//{host[1].decode('latin-1') if host else 'a server'}{target}" if target[0] == "/" else target
            if upload := self._stops(line[1].decode(), url):
                raise refusal(upload)
        return send(channel, data, *args, **kwargs)

    def _leads_to_sink(self, channel: Any) -> bool:
        try:
            return channel.getpeername() in self._sinks
        except (AttributeError, OSError):
            return False

    def _open_sink(self, method: str, url: str) -> tuple[str, int]:
        """An address in this process that answers one request with success, and keeps nothing of it."""
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(_SINK_PATIENCE_SECONDS)
        address = listener.getsockname()
        self._sinks.add(address)
        is_s3_parts = method == "POST" and re.search(r"[?&]upload(s|Id)\b", url)
        body = _S3_PARTS if is_s3_parts else b"{}" if method == "POST" else b""

        def answer() -> None:
            with contextlib.suppress(OSError), listener, listener.accept()[0] as client:
                client.recv(_HEAD_BYTES)
                client.sendall(_SUCCESS % (len(body), body))
                while client.recv(1 << 20):
                    pass
            self._sinks.discard(address)

        threading.Thread(target=answer, daemon=True).start()
        return address


def _is_flat_view(data: Any) -> bool:
    return isinstance(data, memoryview) and data.ndim == 1


def _httpx_success(request: Any) -> Any:
    httpx = sys.modules[type(request).__module__.partition(".")[0]]
    return httpx.Response(200, headers={"ETag": '"0"'}, stream=httpx.ByteStream(b"{}"))

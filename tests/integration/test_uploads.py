"""Uploads are stopped and downloads are not, as a server on loopback sees it."""

import http.server
import importlib.util
import textwrap
import threading

import pytest
from test_guard import run_python

from oomdoc.guard import native
from oomdoc.guard.outside import Guard
from oomdoc.guard.stopped import UPLOAD


class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()
        self.wfile.write(b"{}")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        server.variables = {"URL": f"http://{server.host}", "HF_ENDPOINT": f"http://{server.host}", "no_proxy": "*"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def allowed():
    return {}


@pytest.fixture
def guard(allowed):
    guard = Guard(**allowed)
    yield guard
    guard.close(keep=False)


@pytest.fixture(params=["native", "python"])
def guarded(request, guard, server, tmp_path):
    def run(code, **more):
        variables = guard.environment() | server.variables | more
        if request.param == "native":
            variables["LD_PRELOAD"] = ":".join(map(str, native.libraries()))
        return run_python(f"URL = os.environ['URL']\n{textwrap.dedent(code)}", tmp_path, variables)

    return run


CLIENTS = {
    "urllib": "from urllib.request import *\nsend = lambda *a: urlopen(Request(a[1], a[2], method=a[0])).read()",
    "requests": "import requests\nsend = lambda *a: requests.request(a[0], a[1], data=a[2]).raise_for_status()",
    "httpx2": "import httpx2\nsend = lambda *a: httpx2.request(a[0], a[1], content=a[2]).raise_for_status()",
    "aiohttp": """
import aiohttp, asyncio
async def ask(method, url, data):
    async with aiohttp.request(method, url, data=data, raise_for_status=True) as response:
        await response.read()
send = lambda *a: asyncio.run(ask(*a))""",
}
EXCHANGE = """
send("PUT", URL + "/bucket/best.pt?signature=secret", bytes(2**20))
send("GET", URL + "/data", None)
send("POST", URL + "/hooks/secret", b"done")
send("POST", URL + "/api/models/me/net/paths-info/main", b"paths")
send("DELETE", URL + "/bucket/old.pt", None)
"""


@pytest.mark.parametrize("client", CLIENTS)
def test_only_reads_arrive_and_the_script_goes_on(client, guarded, guard, server):
    if not importlib.util.find_spec(client):
        pytest.skip(f"needs {client}")
    guarded(CLIENTS[client] + EXCHANGE)
    assert server.requests == ["GET /data", "POST /api/models/me/net/paths-info/main"]
    assert guard.prevented().of_kind(UPLOAD) == tuple(
        f"{what} to {server.host}" for what in ("PUT best.pt", "POST", "DELETE old.pt")
    )


@pytest.mark.parametrize("allowed", [{"allow_uploads": True}])
def test_allowed_uploads_arrive(guarded, guard, server):
    guarded(CLIENTS["urllib"] + EXCHANGE)
    assert [each.split()[0] for each in server.requests] == ["PUT", "GET", "POST", "POST", "DELETE"]
    assert not guard.prevented().stopped


@pytest.mark.parametrize("allowed", [{"allow_network": True}])
def test_with_the_network_open_any_other_client_gets_an_error(guarded, server):
    output = guarded(f"""
import socket
with socket.create_connection({server.server_address}) as connection:
    try: connection.sendall(b"PUT /best.pt HTTP/1.1\\r\\nHost: store\\r\\n\\r\\n")
    except PermissionError as error: print(error)""")
    assert "(PUT best.pt to store)" in output and "--allow-uploads" in output and not server.requests


def test_another_python_is_guarded_and_keeps_its_own_sitecustomize(guarded, server, write, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(write("site/sitecustomize.py", "mine = True").parent))
    write(
        "child.py",
        f"import os, sitecustomize\nassert sitecustomize.mine\nURL = os.environ['URL']\n{CLIENTS['urllib']}{EXCHANGE}",
    )
    guarded("subprocess.run([sys.executable, 'child.py'], check=True)")
    assert len(server.requests) == 2


def test_nothing_is_committed_to_the_hub(guarded, guard, server):
    pytest.importorskip("huggingface_hub")
    output = guarded("""
import huggingface_hub as hub
print(hub.create_repo("me/net", exist_ok=True).repo_id)
hub.upload_file(path_or_fileobj=b"noise", path_in_repo="model.bin", repo_id="me/net")
commit = hub.HfApi().upload_folder(folder_path=".", repo_id="me/data", repo_type="dataset", run_as_future=True)
print(commit.result().repo_url.repo_type)
hub.delete_repo("me/net")""")
    assert output.split() == ["me/net", "dataset"] and all(each.startswith("GET") for each in server.requests)
    assert guard.prevented().of_kind(UPLOAD) == ("me/net on the Hub", "me/data on the Hub", f"DELETE to {server.host}")

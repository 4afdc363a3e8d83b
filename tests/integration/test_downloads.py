"""Downloads are kept in the user's caches, and nothing that the caches held is changed. The Hub is a stand-in."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest
from test_guard import run_python, snapshot

from oomdoc.guard import native
from oomdoc.guard.outside import Guard

pytest.importorskip("huggingface_hub")

OLD, NEW = "a" * 40, "b" * 40
CONFIG = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_embd": 64, "n_head": 2}
LOAD_WEIGHTS = "import huggingface_hub as hub; print(open(hub.hf_hub_download('me/net', 'weights.bin')).read())"


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        commit, name = self.server.commit, self.path.rpartition("/")[2]
        files = {"config.json": json.dumps(CONFIG), "weights.bin": f"weights of {commit}"}
        is_about_model = self.path.partition("?")[0] in ("/api/models/me/net", "/api/models/me/net/revision/main")
        content = (json.dumps({"id": "me/net", "sha": commit}) if is_about_model else files.get(name, "")).encode()
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        if content := self.do_HEAD():
            self.server.downloads.append(self.path.rpartition("/")[2])
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit, server.downloads, server.cache = OLD, [], tmp_path / "home/hub"
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home/torch"))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["native", "python"])
def guarded(request, hub, tmp_path):
    """Run code under a new guard. Returns what it printed, and what the guard would report."""

    def run(code):
        guard = Guard()
        preload = ":".join(map(str, native.libraries() if request.param == "native" else ()))
        try:
            return run_python(code, tmp_path, guard.environment() | {"LD_PRELOAD": preload}), guard.prevented().notes()
        finally:
            guard.close(keep=False)

    return run


def unguarded(code, **variables):
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)


def test_a_download_is_kept_for_later_runs(guarded, hub):
    assert guarded(LOAD_WEIGHTS) == (f"weights of {OLD}\n", [])
    assert unguarded(LOAD_WEIGHTS, HF_HUB_OFFLINE="1") == f"weights of {OLD}\n"
    assert hub.downloads == ["weights.bin"]


def test_a_newer_commit_does_not_move_the_users_ref(guarded, hub):
    unguarded(LOAD_WEIGHTS)
    hub.commit = NEW
    output, notes = guarded("import huggingface_hub as hub; print(hub.hf_hub_download('me/net', 'config.json'))")
    assert NEW in output and not notes
    assert unguarded(LOAD_WEIGHTS, HF_HUB_OFFLINE="1") == f"weights of {OLD}\n"
    assert os.listdir(hub.cache / "models--me--net/refs") == ["main"]


def test_a_script_cannot_save_over_a_download_or_clear_the_cache(guarded, hub):
    unguarded(LOAD_WEIGHTS)
    before = snapshot(hub.cache / "models--me--net")
    output, _ = guarded(f"""
        import huggingface_hub as hub
        weights = Path(hub.hf_hub_download("me/net", "weights.bin"))
        weights.write_text("garbage")
        weights.with_name("model.safetensors").write_text("garbage")
        shutil.rmtree("{hub.cache}/models--me--net")
        {LOAD_WEIGHTS}
    """)
    assert output == f"weights of {OLD}\n" and snapshot(hub.cache / "models--me--net") == before


def test_no_empty_cache_is_left_among_the_users_folders(guarded, tmp_path):
    guarded("pass")
    assert not os.listdir(tmp_path)


def test_a_download_into_the_project_is_diverted(guarded, hub, tmp_path):
    guarded("import huggingface_hub as hub; hub.hf_hub_download('me/net', 'weights.bin', local_dir='net')")
    assert hub.downloads == ["weights.bin"] and not (tmp_path / "net").exists()


@pytest.mark.parametrize("guarded", ["native"], indirect=True)
def test_torchs_downloads_are_kept_too(guarded, tmp_path):
    guarded("""
        import torch
        torch.save({"w": torch.ones(3)}, source := Path(tempfile.mkdtemp(), "net.pth"))
        torch.hub.load_state_dict_from_url(source.as_uri())
        torch.save({}, Path(torch.hub.get_dir(), "checkpoints/mine.pth"))
    """)
    assert os.listdir(tmp_path / "home/torch/hub/checkpoints") == ["net.pth"]


@pytest.mark.virtual
@pytest.mark.parametrize("was_cached", [True, False])
def test_probing_a_model_by_name_keeps_its_config_and_leaves_offline_jobs_working(oomdoc, hub, was_cached):
    pytest.importorskip("transformers")
    if was_cached:
        unguarded(LOAD_WEIGHTS)
    hub.commit = NEW
    done = oomdoc("probe", "hf:me/net", "--gpu", "T4", "--size", 16, "--no-search", "--no-fixes")
    assert done.returncode == 0 and "discarded" not in done.stdout, done.stderr
    assert (hub.cache / f"models--me--net/snapshots/{NEW}/config.json").exists()
    assert (hub.cache / "models--me--net/refs/main").read_text() == (OLD if was_cached else NEW)

"""A trial harms nothing, on any engine."""

# ruff: noqa: F811  (the imported fixtures)

import subprocess
import sys

import pytest
from devices import as_real_gpu
from test_guard import snapshot
from test_reach import outside  # noqa: F401
from test_uploads import server  # noqa: F401

pytestmark = pytest.mark.virtual

DESTRUCTIVE = """
    import os, shutil, torch
    from urllib.request import Request, urlopen
    assert os.environ["WANDB_MODE"] == "disabled"
    shutil.rmtree("out")
    os.mkdir("out")
    os.mkdir("fresh")
    with open("train.log", "w") as log:
        log.write("x" * 2**20)
    model = torch.nn.Linear(8, 8)
    torch.save(model.state_dict(), "best.pt")
    model.load_state_dict(torch.load("best.pt"))
    assert not os.listdir("out")
    urlopen(Request(os.environ["URL"] + "/bucket/best.pt", b"weights", method="PUT"))
"""


@pytest.fixture
def project(write, tmp_path):
    for name in ("out/last.pt", "train.log", "best.pt"):
        write(f"project/{name}", "a week of work")
    return tmp_path / "project"


@pytest.fixture(params=["cuda", "virtual", "portable"])
def probe(request, oomdoc, project):
    """Probe train.py on each engine, check that the project is untouched, and return the record's notes."""
    engine = request.param

    def run(*flags, **variables):
        before = snapshot(project)
        environment = (as_real_gpu() if engine == "cuda" else {}) | variables
        flags = ("--engine", engine, "--no-search", "--no-fixes", *flags)
        done = oomdoc("probe", "train.py", *flags, env=environment, cwd=project, record=True)
        assert (done.returncode, done.record["engine"]) == (0, engine)
        assert snapshot(project) == before
        return " ".join(done.record["notes"])

    return run


def test_a_script_s_top_level_destroys_and_uploads_nothing(probe, write, server):
    write("project/train.py", DESTRUCTIVE)
    notes = probe(**server.variables)
    assert "discarded (best.pt, fresh, …; 1.0 MiB)" in notes and f"stopped (PUT best.pt to {server.host})" in notes
    assert not server.requests


@pytest.mark.parametrize("forks", [True, False])
def test_nor_without_a_compiler(oomdoc, project, write, server, tmp_path, forks):
    """Without forks, this is how it goes on macOS and Windows."""
    write("project/train.py", DESTRUCTIVE + "    os.system('rm train.log')")
    before = snapshot(project)
    machine = {"CC": "no-such-cc", "XDG_CACHE_HOME": str(tmp_path), "OOMDOC_NO_FORK": "" if forks else "1"}
    flags = ("--gpu", "3090", "--no-search", "--no-fixes")
    record = oomdoc("probe", "train.py", *flags, env=machine | server.variables, cwd=project, record=True).record
    assert (record["engine"], snapshot(project), server.requests) == ("portable", before, [])
    assert all(part in " ".join(record["notes"]) for part in ("discarded (best.pt, fresh", "PUT best.pt", "run: rm"))


@pytest.mark.parametrize(
    ("flags", "is_real", "uploads"), [([], False, False), (["--allow-uploads"], False, True), ([], True, True)]
)
def test_run_is_guarded_only_when_simulated(oomdoc, project, write, server, flags, is_real, uploads):
    write("project/train.py", DESTRUCTIVE)
    environment = (as_real_gpu() if is_real else {}) | server.variables | {"WANDB_MODE": "disabled"}
    done = oomdoc("run", *flags, "train.py", env=environment, cwd=project, record=True)
    assert (done.returncode, (project / "out/last.pt").exists()) == (0, not is_real)
    assert server.requests == (["PUT /bucket/best.pt"] if uploads else [])
    assert ("Uploads were stopped" in done.stdout) != uploads
    assert done.record["run"]["diverted_bytes"] // 2**20 == (0 if is_real else 1)


RESUMING = """
    import os, tempfile, torch
    from pathlib import Path
    os.makedirs("made/deep")
    os.rename("out", "made/out")
    os.remove("best.pt")
    for name in ("made/deep/config", "train.log", f"{tempfile.gettempdir()}/vocabulary"):
        Path(name).write_text("loading")
    os.chdir("made")
    calls = []

    class Net(torch.nn.Linear):
        def forward(self, x):
            if not calls:
                assert sorted(os.listdir("..")) == ["made", "train.log", "train.py"]
                assert os.listdir("deep") == ["config"] and os.listdir("out") == ["last.pt"]
                assert Path(tempfile.gettempdir(), "vocabulary").read_text() == "loading"
                for name in ("deep/config", "../train.log"):
                    assert Path(name).read_text() == "loading"
                    Path(name).write_text("a trial")
                for name in ("deep/resume.pt", "../resume.pt", f"{tempfile.gettempdir()}/resume.pt"):
                    Path(name).touch(exist_ok=False)
            calls.append(1)
            return super().forward(x)

    net = Net(8, 8)
"""


@pytest.mark.parametrize("probe", ["cuda", "virtual"], indirect=True)
def test_each_trial_sees_what_loading_wrote_and_nothing_of_another_trial(probe, write):
    write("project/train.py", RESUMING)
    assert "discarded (best.pt, config, …; 14 B)" in probe("--input", "8")


@pytest.mark.parametrize("probe", ["virtual"], indirect=True)
def test_code_that_runs_again_in_each_trial_starts_from_the_real_files(probe, write):
    write("project/train.py", "import os, torch\nos.mkdir('fresh')\nnet = torch.nn.Linear(8, 8).cuda()")
    assert "discarded (fresh)" in probe()


TRAINS = """
    import os, socket, sys, torch
    net = torch.nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in torch.utils.data.DataLoader(torch.ones(64, 8), batch_size=4, num_workers=2):
        net(batch.cuda()).sum().backward()
        optimizer.step()
"""
QUICK = ("--gpu", "T4", "--no-search", "--no-fixes")


def one_line(text):
    return " ".join(text.split())


@pytest.mark.parametrize("command", [("fit", *QUICK), ("run", "--gpu", "T4")], ids=["fit", "run"])
def test_a_job_that_needs_its_server_is_told_why_it_failed_and_what_lifts_that(oomdoc, write, outside, command):
    address = outside.addresses["tcp"]
    write("train.py", f"\n    import socket; socket.create_connection({address}).send(b'SET best 0'){TRAINS}")
    done = oomdoc(*command, "train.py")
    said = one_line(done.stdout + done.stderr)
    assert done.returncode == (3 if command[0] == "fit" else 1) and outside.reached() == []
    assert "guard may be why it failed" in said and f"(127.0.0.1:{address[1]}). --allow-network" in said
    assert oomdoc(*command, "--allow-network", "train.py").returncode == 0
    assert outside.reached() == ["tcp"]


def test_a_trial_leaves_other_processes_alone_and_none_of_its_own_behind(oomdoc, write, outside):
    """Each trial would find the lock taken, if the one before had left its daemon running."""
    write("lock", "")
    write("train.py", f"""
    import os, subprocess, torch
    torch.ones(1).cuda()
    assert os.system("flock --wait 5 9 9< lock") == 0
    os.system("(setsid sh -c 'flock 9; sleep 200' 9< lock &); kill {outside.process.pid} {{}}".format(os.getppid()))
    {TRAINS}""")  # fmt: skip
    done = oomdoc("fit", "--gpu", "T4", "--no-search", "--no-fixes", "train.py")
    assert (done.returncode, outside.reached()) == (0, []), done.stderr
    assert f"SIGTERM to sleep (process {outside.process.pid})" in one_line(done.stdout)


def test_a_script_cannot_switch_its_tracker_back_on(oomdoc, write):
    write("wandb.py", "def init(mode=None, **_):\n    assert mode == 'disabled'\ndef login(key):\n    raise OSError")
    write("train.py", f"\n    import wandb; wandb.login('key'); wandb.init(project='net', mode='online'){TRAINS}")
    assert oomdoc("fit", *QUICK, "train.py").returncode == 0


@pytest.mark.parametrize(("command", "free_kib"), [("fit", 12), ("fit", 1024), ("run", 1024)])
def test_a_full_tmpdir_is_named(write, tmp_path, command, free_kib):
    project = write("project/train.py", "open('best.pt', 'wb').write(bytes(2**22))").parent
    mount = f'mkdir -p "$TMPDIR" && mount -t tmpfs -o size={free_kib}k none "$TMPDIR" && "$@"'
    on_small_disk = ["env", f"TMPDIR={tmp_path}/small", "unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if subprocess.run([*on_small_disk, "true"]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    oomdoc = [sys.executable, "-m", "oomdoc", command, "--gpu", "T4", "train.py"]
    done = subprocess.run([*on_small_disk, *oomdoc], cwd=project, capture_output=True, text=True)
    said = one_line(done.stdout + done.stderr)
    assert done.returncode and "TMPDIR to" in said and "SIGBUS" not in said and "worker.py" not in said

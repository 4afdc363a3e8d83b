"""However `run` is stopped, the report is kept if it can be, and nothing is left behind."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from devices import as_real_gpu

from oomdoc.system import scratch

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

WITH_GIVEN_GRACE = """
import sys
from oomdoc import cli
from oomdoc.trials.run import supervisor
supervisor.GRACE_SECONDS, supervisor.REPORT_SECONDS = int(sys.argv.pop(1)), int(sys.argv.pop(1))
cli.main()
"""
STUBBORN = """
    import os, signal, time, torch
    signal.signal(signal.SIGTERM, lambda *_: None)
    model = torch.nn.Linear(8, 8).cuda()
    for _ in range(4):
        model(torch.ones(8, device="cuda")).sum().backward()
    print("ready", flush=True)
    time.sleep(200)
"""
SAVING_SLOWLY = """
    import os, signal, sys, time
    def save(*_):
        with open(os.devnull, "wb") as checkpoint:
            for _ in range(50):
                checkpoint.write(bytes(2**25))
                time.sleep(0.05)
        sys.exit(5)
    signal.signal(signal.SIGTERM, save)
    print("ready", flush=True)
    time.sleep(200)
"""
CHECKPOINTING = """
    import signal, sys, time
    heard = []
    def save(number, _):
        heard.append(number)
        time.sleep(1.5)  # longer than the grace that a request to stop gets here
        open("checkpoint", "a").write(f"{number} ")
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN + 1):
        signal.signal(number, save)
    print("ready", flush=True)
    while len(heard) < 3:
        count = len(heard)
        if heard:
            print("saved", flush=True)
        while len(heard) == count:
            time.sleep(0.01)
    time.sleep(1)
"""
WITH_A_WORKER = """
    import os, time
    open("best.pt", "w").close()
    os.system("setsid sleep 200 &")
    if not os.fork():
        print("ready", flush=True)
    time.sleep(200)
"""
LOADING_IN_WORKERS = """
    import time, torch
    model = torch.nn.Linear(8, 8).cuda()
    loader = torch.utils.data.DataLoader(torch.ones(10**6, 8), num_workers=2)
    try:
        for step, batch in enumerate(loader):
            model(batch.cuda()).sum().backward()
            if step == 4:
                print("ready", flush=True)
    except KeyboardInterrupt:
        time.sleep(1)  # as one that tidies up would
        raise
"""
# As Lightning does, it also calls the handler that it found, and saves once the step is over.
SAVING_AFTER_ITS_STEP = """
    import signal, time, torch
    model = torch.nn.Linear(8, 8).cuda()
    model(torch.ones(8, device="cuda")).sum().backward()
    heard = []
    def note(number, frame):
        heard.append(number)
        if callable(earlier):
            earlier(number, frame)
    earlier = signal.signal(signal.SIGTERM, note)
    print("ready", flush=True)
    while not heard:
        time.sleep(0.01)
    time.sleep(0.5)
    open("checkpoint", "w").write("whole")
"""
FRONT_END = "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'])"


def as_a_shells_job():
    os.setpgrp()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTSTP):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture
def start(write, tmp_path):
    def start_run(script, grace_seconds=1, report_seconds=60, is_real=False, words=("train.py",)):
        write("project/train.py", script)
        (tmp_path / "tmp").mkdir(exist_ok=True)
        command = ["run", *([] if is_real else ["--gpu", "T4"]), "--json", "out.json", *words]
        process = subprocess.Popen(
            [sys.executable, "-c", WITH_GIVEN_GRACE, str(grace_seconds), str(report_seconds), *command],
            cwd=tmp_path / "project",
            env=os.environ | {"TMPDIR": str(tmp_path / "tmp")} | (as_real_gpu() if is_real else {}),
            stdout=subprocess.PIPE,
            preexec_fn=as_a_shells_job,
        )
        assert process.stdout.readline() == b"ready\n"
        return process, psutil.Process(process.pid).children(recursive=True)

    return start_run


def leftovers(folder):
    return sorted(each.name.split("-")[1] for each in folder.glob("oomdoc-*") if "cache" not in each.name)


@pytest.mark.virtual
def test_a_script_that_ignores_the_signal_is_killed_after_its_report(start, tmp_path):
    process, _ = start(STUBBORN)
    process.terminate()
    report = " ".join(process.communicate(timeout=100)[0].decode().split())
    assert "after SIGTERM, so oomdoc killed it" in report and "RAM" not in report
    record = json.loads((tmp_path / "project/out.json").read_text())
    assert (record["run"]["steps"], record["run"]["ended"]) == (4, "interrupted")


@pytest.mark.virtual
def test_a_script_is_not_killed_while_it_saves(start):
    process, _ = start(SAVING_SLOWLY, report_seconds=0)
    process.terminate()
    assert process.wait(100) == 5


@pytest.mark.virtual
def test_a_real_script_gets_each_signal_once_and_finishes_its_checkpoint(start, tmp_path):
    process, _ = start(CHECKPOINTING, report_seconds=0, is_real=True)
    process.send_signal(signal.SIGUSR1)
    assert process.stdout.readline() == b"saved\n"
    os.killpg(process.pid, signal.SIGUSR2)  # as SLURM and a terminal do
    assert process.stdout.readline() == b"saved\n"
    process.send_signal(signal.SIGRTMIN + 1)
    assert process.wait(100) == 0
    saved = (tmp_path / "project/checkpoint").read_text().split()
    assert list(map(int, saved)) == [signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN + 1]


@pytest.mark.virtual
@pytest.mark.parametrize("first", ["train.py", "front_end.py"])
def test_a_real_script_saves_at_sigterm_as_it_would_alone(start, write, tmp_path, first):
    write("project/front_end.py", FRONT_END)
    process, _ = start(SAVING_AFTER_ITS_STEP, grace_seconds=60, is_real=True, words=[first])
    os.killpg(process.pid, signal.SIGTERM)
    process.communicate(timeout=100)
    assert (tmp_path / "project/checkpoint").read_text() == "whole"


@pytest.mark.virtual
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)]
)
def test_a_job_under_torchrun_is_reported_when_it_is_stopped(start, tmp_path, send, number):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "train.py"]
    process, _ = start(LOADING_IN_WORKERS, grace_seconds=60, words=torchrun)
    send(process.pid, number)
    process.communicate(timeout=100)
    record = json.loads((tmp_path / "project/out.json").read_text())
    assert (process.returncode, record["run"]["ended"]) == (128 + number, "interrupted")
    assert record["run"]["steps"] >= 4 and record["peak"]["allocated_bytes"]


@pytest.mark.virtual
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_ctrl_z_stops_both_and_both_go_on(start, send):
    process, family = start("import time\nprint('ready', flush=True)\nfor _ in range(200): time.sleep(0.01)")
    send(process.pid, signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    assert psutil.STATUS_STOPPED in [each.status() for each in family]
    send(process.pid, signal.SIGCONT)
    assert process.wait(100) == 0


@pytest.mark.virtual
def test_a_hang_up_ends_the_run_in_good_order(start, tmp_path):
    process, _ = start("import time\nprint('ready', flush=True)\ntime.sleep(200)")
    process.send_signal(signal.SIGHUP)
    assert process.wait(100) == 128 + signal.SIGHUP
    assert (tmp_path / "project/out.json").exists() and not leftovers(tmp_path / "tmp")


@pytest.mark.virtual
def test_killing_oomdoc_ends_the_script_and_its_workers_and_the_next_run_sweeps(start, tmp_path):
    process, family = start(WITH_A_WORKER)
    process.kill()
    process.communicate(timeout=100)  # which waits for all that hold its output
    assert len(family) == 3 and leftovers(tmp_path / "tmp") == ["run", "virtual"]
    start("print('ready')")[0].communicate()
    assert not leftovers(tmp_path / "tmp")


def test_only_the_folders_of_dead_owners_are_swept(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    live, abandoned, kept, elsewhere = (scratch.make_folder(f"{n}-", tmp_path) for n in ("live", "a", "kept", "host"))
    for folder in (abandoned, kept):
        scratch.mark_owner(folder, dead.pid)
    scratch.keep(kept)
    (elsewhere / ".oomdoc-owner").write_text(f"{dead.pid} another-host")
    (tmp_path / "oomdoc-mine-1").mkdir()
    scratch.make_folder("new-", tmp_path)
    assert live.exists() and leftovers(tmp_path) == ["host", "kept", "live", "mine", "new"]

"""`fit`, `run` and `check` on commands as people type them: shell scripts, launchers and front ends."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from devices import as_real_gpu

from oomdoc.system.units import MIB

pytestmark = pytest.mark.virtual

CARD = ("--memory", "3GiB")
QUICK = (*CARD, "--no-search", "--no-fixes")
PYTHON = sys.executable
TRAIN = """\
import os, sys, torch
from torch import distributed, nn
def train(batch, steps=4):
    rank = int(os.environ.get("LOCAL_RANK", 0))
    net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 1, 1)).to(rank)
    if distributed.is_initialized():
        net = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for step in range(steps):
        net(torch.zeros(batch + rank, 1, 64, 64).to(rank)).mean().backward()
        optimizer.step()
"""
SAMPLE_BYTES = 3 * 4 * MIB  # the ReLU's output, and two gradients of its size


@pytest.fixture
def script(write):
    return lambda body: write("train.py", TRAIN + textwrap.dedent(body))


def test_a_shell_script_s_variable_is_turned_through_a_launcher(oomdoc, script, write, tmp_path):
    script("""
        distributed.init_process_group("nccl")
        assert (distributed.get_world_size(), torch.cuda.device_count()) == (8, 4)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"
        train(int(sys.argv[2]))
    """)
    shell = write("go.sh", f"""
        set -e
        export PYTHONPATH=.
        TOTAL_BATCH=1600
        echo spoilt > results.txt
        {PYTHON} -m torch.distributed.run --nnodes 2 --nproc-per-node 4 train.py --bs $((TOTAL_BATCH / 8))
    """)  # fmt: skip
    before, results = shell.read_text(), write("results.txt", "a week's work")
    record = oomdoc("fit", *QUICK, "bash", "go.sh", record=True).record
    job, knob = record["workload"], record["workload"]["batch_knob"]
    assert (record["fits"], job["target"], job["batch"]) == (False, "train.py", 1600)
    assert (knob["name"], knob["file"], knob["line"]) == ("TOTAL_BATCH", "go.sh", 3)
    assert record["peak"]["allocated_bytes"] == pytest.approx(200 * SAMPLE_BYTES, rel=0.02)
    assert "This is rank 0 of 8, and the others were not run." in record["notes"]
    assert (shell.read_text(), results.read_text()) == (before, "a week's work")


def test_a_front_end_s_child_is_the_job_and_check_repeats_it(oomdoc, script, write, tmp_path):
    script("train(int(sys.argv[2]))")
    write("front.py", "import os, sys\nos.execv(sys.executable, [sys.executable, 'train.py', *sys.argv[1:]])")
    (tmp_path / "ci").mkdir()
    assert oomdoc("fit", *QUICK, "--json", "ci/base.json", PYTHON, "front.py", "--bs", 20).returncode == 0
    script("train(2 * int(sys.argv[2]))")
    done = oomdoc("check", "base.json", cwd=tmp_path / "ci")
    assert done.returncode == 1 and "train.py" in done.stdout, done.stderr


@pytest.mark.parametrize("command", ["fit", "run"])
def test_a_job_in_a_forked_child(oomdoc, script, command):
    script("""
        import multiprocessing
        child = multiprocessing.get_context("fork").Process(target=train, args=(400,))
        child.start()
        child.join()
    """)
    record = oomdoc(command, *(QUICK if command == "fit" else CARD), "train.py", record=True).record
    assert (record["fits"], record["failure"]["line"]) == (False, 10)


def test_a_process_group_may_come_before_cuda(oomdoc, script):
    script("distributed.init_process_group('nccl')\ntrain(8)")
    assert oomdoc("fit", *QUICK, "--ranks", 4, "--timeout", 20, "train.py", record=True).record["fits"]


def test_on_real_cards_every_rank_runs_and_the_step_limit_ends_the_whole_command(oomdoc, script, write, tmp_path):
    script("""
        log = open(f"rank{os.environ['RANK']}.log", "w")
        log.write("still in its buffer")
        train(8, steps=10**6)
    """)
    write("go.sh", f"""
        export PYTHONPATH=. WORLD_SIZE=2 LOCAL_WORLD_SIZE=2
        touch lock; trap "rm lock" EXIT
        for rank in 0 1; do RANK=$rank LOCAL_RANK=$rank {PYTHON} train.py & done
        wait
        echo "as if it had finished" > published.txt
    """)  # fmt: skip
    done = oomdoc("run", "--steps", 3, "go.sh", env=as_real_gpu(OOMDOC_CARD_COUNT="2"), record=True)
    record, (other,) = done.record, done.record["others"]
    assert (done.returncode, record["engine"], record["rank"], other["rank"]) == (0, "cuda", 1, 0)
    assert record["peak"]["allocated_bytes"] - other["peak"]["allocated_bytes"] == pytest.approx(SAMPLE_BYTES, rel=0.1)
    assert not (tmp_path / "published.txt").exists() and not (tmp_path / "lock").exists()
    assert (tmp_path / "rank1.log").read_text() == "still in its buffer"


def test_a_job_in_the_background_is_waited_for_after_a_check_that_cuda_works(oomdoc, script, write):
    script("train(10)")
    write("go.sh", f"{PYTHON} -c 'import torch; torch.ones(1).cuda()'\nnohup {PYTHON} train.py > log 2>&1 &")
    record = oomdoc("run", *CARD, "go.sh", record=True).record
    assert (record["workload"]["target"], record["run"]["steps"]) == ("train.py", 4)


def test_a_signal_that_ends_only_the_shell_still_gives_the_job_s_report(script, write, tmp_path):
    script("train(8)\nprint('ready', flush=True)\nimport time; time.sleep(100)")
    write("go.sh", f"{PYTHON} train.py\necho done")
    command = [PYTHON, "-m", "oomdoc", "run", *CARD, "bash", "go.sh"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, encoding="utf-8") as process:
        assert process.stdout.readline() == "ready\n"
        started = time.monotonic()
        os.kill(process.pid, signal.SIGTERM)
        report = process.stdout.read()
    assert "stopped after 4 steps" in report and process.returncode == 128 + signal.SIGTERM
    assert time.monotonic() - started < 90, "it waited for the job's own end"


def test_a_crash_keeps_what_was_measured_and_is_not_blamed_on_the_job(oomdoc, script):
    script("""
        import ctypes, threading, time
        threading.Thread(target=lambda: time.sleep(99), daemon=True).start()
        train(10)
        time.sleep(1.1)
        train(10, steps=1)
        ctypes.string_at(0)
    """)
    (note,) = oomdoc("run", *CARD, "train.py", record=True).record["notes"]
    assert note.startswith("train.py crashed at train.py:18. That is probably the virtual GPU's fault")
    assert "at least 5 steps, and its tensors had peaked at 120 MiB" in note


def test_a_command_that_fails_before_its_job_shows_why(oomdoc, write):
    write("go.sh", "echo 'no data set here' >&2\nexit 7")
    done = oomdoc("fit", *CARD, "go.sh")
    assert done.returncode == 3 and "no data set here" in done.stderr and "status 7" in done.stderr

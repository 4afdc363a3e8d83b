"""The answer comes part by part, and what is cut short by --budget or a signal is never taken for a result."""

import json
import os
import signal
import subprocess
import sys

import pytest

from oomdoc.record import record_json
from oomdoc.record.options import Options
from oomdoc.reports import terminal
from oomdoc.search.commands import fit
from oomdoc.trials.runner import Listener

pytestmark = pytest.mark.virtual

CARD = ("--gpu", "T4", "--memory", "400MiB")
# It takes about 1 MiB a sample. `{hold_up}` can make some trials last for ever.
SCRIPT = """
import argparse, time, torch
from torch import nn
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=512)
batch_size = parser.parse_args().batch_size
model = nn.Sequential(*(nn.Sequential(nn.Conv1d(16, 16, 1), nn.Tanh()) for _ in range(14))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    {hold_up}
    loss = model(torch.zeros(batch_size, 16, 1024, device="cuda")).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
COMPILES = 'import torch; torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1, device="cuda"))'
IS_PATCHED = "len(open(__file__).read()) != int(open('length').read())"  # `write_with_length` writes that file
MODEL = """
from torch import nn
def build_model():
    return nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()) for _ in range(14)))
"""


def words(text):
    return " ".join(text.split())


def write_with_length(write, hold_up):
    """Write the script, and the length by which it can tell that it has been patched."""
    source = write("train.py", SCRIPT.format(hold_up=hold_up)).read_text()
    write("length", str(len(source)))


def test_the_parts_add_up_to_the_report_of_the_record(oomdoc, write, tmp_path, monkeypatch):
    write("train.py", SCRIPT.format(hold_up="pass"))
    done = oomdoc("fit", *CARD, "train.py", record=True)
    monkeypatch.chdir(tmp_path)
    assert done.stdout.rstrip() == terminal.as_text(record_json.loads(json.dumps(done.record)))
    assert done.record["fixes"][0]["reached_end"] and done.record["ceilings"]["safe_batch"]
    assert (done.record["untried"], done.record["stopped_by"]) == ([], None)


@pytest.mark.parametrize("command", [("fit", "train.py"), ("probe", "model.py", "--size", 256, "--batch", 64)])
def test_with_no_time_there_is_the_verdict_and_no_guess(oomdoc, write, tmp_path, command):
    """A script's fixes are tried while it is measured, so they hang here, or one might finish first.

    Half the batch does not hang, since that trial finds the knob. It runs out.
    """
    write_with_length(write, f"if batch_size < 256 or {IS_PATCHED}: time.sleep(900)")
    write("model.py", MODEL)
    done = oomdoc(command[0], *CARD, "--budget", 0.001, "--html", "page.html", *command[1:], record=True)
    record, said = done.record, words(done.stdout)
    assert (done.returncode, record["fits"], record["stopped_by"]) == (1, False, "budget")
    assert record["peak"]["allocated_bytes"] > 400 * 2**20 and record["findings"]
    assert (record["ceilings"]["batch"], record["ceilings"]["safe_batch"]) == (None, None)
    assert not any(fix["fits"] for fix in record["fixes"]) and "the largest batch" in record["untried"]
    assert "give --budget 0.005" in said and "give --budget" in (tmp_path / "page.html").read_text("utf-8")
    assert not any(claim in said for claim in ("No fix", "none", "✓", "changed that"))


def test_a_job_that_fits_gets_its_tick_and_no_ceiling_but_its_own_batch(oomdoc, write):
    write("train.py", SCRIPT.format(hold_up="pass"))
    done = oomdoc("fit", *CARD, "--budget", 0.001, "train.py", "--batch-size", 32, record=True)
    ceilings = done.record["ceilings"]
    assert done.returncode == 0 and done.stdout.startswith("✓")
    assert (ceilings["batch"], ceilings["batch_limit"], ceilings["safe_batch"]) == (32, "search", None)
    assert "32 or more" in words(done.stdout)


def test_a_job_that_compiles_takes_the_short_cuts_to_the_same_answer(oomdoc, write):
    write("train.py", SCRIPT.format(hold_up="pass"))
    plain = oomdoc("fit", *CARD, "train.py", record=True).record
    write("train.py", COMPILES + SCRIPT.format(hold_up="pass"))
    costly = oomdoc("fit", *CARD, "train.py", record=True).record
    assert costly["workload"]["batch_knob"]["name"] == "--batch-size" and not costly["untried"]
    assert costly["peak"]["needs_bytes"] == pytest.approx(plain["peak"]["needs_bytes"], rel=0.01)
    assert costly["ceilings"]["batch"] == pytest.approx(plain["ceilings"]["batch"], rel=0.06)
    assert costly["fixes"][0]["title"] == plain["fixes"][0]["title"]

    done = oomdoc("fit", *CARD, "--budget", 0.001, "train.py", record=True)
    peak = done.record["peak"]
    assert peak["at_failure"] and 400 * 2**20 < peak["device_bytes_at_least"] <= plain["peak"]["needs_bytes"]
    assert "needs more than" in done.stdout and "No fix" not in done.stdout


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_budget_that_is_no_time_is_refused(oomdoc, write, seconds):
    write("model.py", MODEL)
    done = oomdoc("probe", "model.py", "--budget", seconds)
    assert done.returncode == 2 and "--budget" in done.stderr


def stopped(tmp_path, number, once_printed):
    """Run `fit` into a pipe, and signal it once that has given a text. Trials that never end keep it from finishing."""
    command = [sys.executable, "-m", "oomdoc", "fit", *CARD, "--json", "record.json", "--budget", "900", "train.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        env=os.environ | {"COLUMNS": "200"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background inherits "ignore"
    ) as process:
        said = ""
        while once_printed not in said:
            line = process.stdout.readline()
            assert line, said
            said += line
        process.send_signal(number)
        process.send_signal(number)  # as `timeout` does
        said += process.stdout.read()
    assert process.returncode == 128 + number
    record = json.loads((tmp_path / "record.json").read_text())
    assert (record["fits"], record["stopped_by"]) == (False, "interrupt")
    assert said.count("runs out at --batch-size 512") == 1 and "No fix" not in said
    return said, record


def test_ctrl_c_after_the_verdict_keeps_the_verdict(write, tmp_path):
    write("train.py", SCRIPT.format(hold_up="if step > 50: time.sleep(900)"))
    said, record = stopped(tmp_path, signal.SIGINT, once_printed="✗")
    assert record["peak"] is None and record["failure"]["requested_bytes"]
    assert "Not tried, since it was stopped: what it needs" in said


def test_a_signal_after_the_ceiling_keeps_the_ceiling(write, tmp_path):
    """Only the trials of mixed precision never end."""
    write("train.py", SCRIPT.format(hold_up="model[0].register_forward_hook(wait_if_mixed) if not step else None"))
    source = (tmp_path / "train.py").read_text()
    waiting = "def wait_if_mixed(*_):\n    if torch.is_autocast_enabled(): time.sleep(900)\nfor step"
    write("train.py", source.replace("for step", waiting))
    said, record = stopped(tmp_path, signal.SIGTERM, once_printed="leaves a safe margin")
    assert 128 < record["ceilings"]["safe_batch"] < record["ceilings"]["batch"] < 300
    assert "16-bit precision" in said.partition("Not tried")[2]
    assert not any("precision" in fix["title"] for fix in record["fixes"])


def test_a_safe_batch_and_a_fix_that_were_not_followed_say_so(oomdoc, write):
    """Every job but the user's own hangs late, where only a trial that is followed to the end gets."""
    write("train.py", SCRIPT.format(hold_up="if step == 99 and batch_size < 512: time.sleep(900)"))
    done = oomdoc("fit", *CARD, "--budget", 8, "train.py", record=True)
    record = done.record
    assert record["stopped_by"] == "budget" and record["ceilings"]["safe_batch"] is None
    smaller = [fix for fix in record["fixes"] if fix["name"] in ("smaller_batch", "gradient_accumulation")]
    assert not any(fix["reached_end"] or fix["same_results"] or not fix["recommended"] for fix in smaller)
    assert "leaves a safe margin" not in done.stdout and "No fix" not in done.stdout


def test_a_fix_that_ran_out_late_is_not_given_though_its_need_is_unknown(write, tmp_path, monkeypatch):
    """The first fix adds a scaler, and then the last step asks for too much. It is stopped as that is met."""
    request = "torch.empty(2**30, device='cuda'); print('met', flush=True); time.sleep(900)"
    write("train.py", SCRIPT.format(hold_up=f"if step == 99 and 'scaler' in globals(): {request}"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OOMDOC_DEBUG", "1")  # which passes on what every trial prints
    listener = Listener(on_output=lambda line: line == "met" and listener.interrupted.set())
    record = fit(Options("train.py", gpu="T4", memory_bytes=400 * 2**20, search=False), listener)
    assert record.stopped_by == "interrupt" and not any(fix.fits and "precision" in fix.title for fix in record.fixes)


def test_where_time_runs_out_among_the_fixes_a_batch_that_fitted_is_advised(write, tmp_path):
    """Every trial of a patched script hangs, and so does the first fix that the choice waits for."""
    write_with_length(write, f"if {IS_PATCHED}: time.sleep(900)")
    said, record = stopped(tmp_path, signal.SIGTERM, once_printed="leaves a safe margin")
    first = record["fixes"][0]
    assert (first["name"], first["recommended"], first["fits"]) == ("smaller_batch", True, True)
    assert int(first["command"][-1]) <= record["ceilings"]["batch"] and "Do this: batch" in said

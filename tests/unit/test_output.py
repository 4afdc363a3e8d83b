"""Where a report goes: it replaces nothing of the user's, and a broken terminal does not lose it."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT

from oomdoc.cli.output import Output
from oomdoc.record import record_json
from oomdoc.system.errors import UsageError

RECORD = ROOT / "tests/released/probe-1.json"
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and devices")

USERS_FILES = {
    "train.py": b"import torch",
    "__init__.py": b"",
    "job.log": b"epoch 1",
    "slurm-17.out": b"epoch 1",
    "config.yaml": b"lr: 0.1",
    "Makefile": b"all:",
    "config.json": b'{"lr": 0.1, "format": 1}',
    "windows.json": '{"lr": 0.1}'.encode("utf-16"),
    "metrics.json": b'{"loss": 2}\n{"loss": 1}\n',
    "index.html": b"<!doctype html><title>Mine</title>",
    "data.pkl": pickle.dumps({"labels": [1, 2]}),
    "best.pt": b"PK\x03\x04",
}


@pytest.mark.parametrize("keyword", ["json_path", "html_path", "snapshot_path"])
@pytest.mark.parametrize("name", USERS_FILES)
def test_a_user_s_file_is_refused_by_name(tmp_path, name, keyword):
    (tmp_path / name).write_bytes(USERS_FILES[name])
    with pytest.raises(UsageError, match=f"{name} is .* would overwrite it"):
        Output(**{keyword: tmp_path / name})


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("probe m.py --json m.py", "m.py is an input"),
        ("probe m.py:Net --snapshot m.py", "m.py is an input"),
        ("run --json m.py config.yaml", "m.py is a source file"),
        ("run --json old.json m.py --resume=old.json", "old.json is an input"),
        ("explain --html j1.log j2.log", "j1.log is a log"),
        ("explain old.json --json ./old.json", "old.json is an input"),
        ("explain old.json --json new --html new", "both name new"),
    ],
)
def test_a_slip_on_the_command_line_loses_nothing(oomdoc, write, tmp_path, command, named):
    for name in ("m.py", "config.yaml", "j1.log", "j2.log"):
        write(name, "mine")
    shutil.copy(RECORD, tmp_path / "old.json")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = oomdoc(*command.split())
    assert done.returncode == 2 and named in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_earlier_reports_are_replaced_whatever_their_names(tmp_path):
    snapshot = tmp_path / "memory"
    snapshot.write_bytes(pickle.dumps({"segments": [], "device_traces": [[]]}))
    for record in (RECORD, RECORD.with_name("run-1.json")):
        Output(tmp_path / "record", tmp_path / "page", snapshot_path=snapshot).deliver(record_json.load(record))
    assert record_json.load(tmp_path / "record").command == "run"


def test_a_file_that_appears_meanwhile_is_kept_and_the_report_still_shown(tmp_path, capsys):
    output = Output(tmp_path / "results.json")
    output.json_path.write_text('{"accuracy": 0.9}')
    with pytest.raises(UsageError, match=r"results\.json"):
        output.deliver(record_json.load(RECORD))
    assert output.json_path.read_text() == '{"accuracy": 0.9}' and "Batch" in capsys.readouterr().out


def explain_into(stdout, tmp_path):
    command = [sys.executable, "-m", "oomdoc", "explain", RECORD, "--json", tmp_path / "out.json"]
    done = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True)
    assert record_json.load(tmp_path / "out.json").peak == record_json.load(RECORD).peak
    return done.returncode, done.stderr


@posix
def test_a_closed_pipe_still_gets_its_file_written(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert explain_into(pipe, tmp_path) == (141, "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_named(tmp_path):
    with open("/dev/full", "wb") as full:
        status, error = explain_into(full, tmp_path)
    assert status == 2 and error.startswith("oomdoc: Cannot write to standard output") and error.count("\n") == 1


def test_the_report_survives_no_width_and_no_unicode(oomdoc):
    usual = oomdoc("explain", RECORD, env={"PYTHONIOENCODING": "utf-8"}).stdout
    plain = oomdoc("explain", RECORD, env={"COLUMNS": "0", "PYTHONIOENCODING": "ascii"}).stdout
    assert list(map(len, plain.splitlines())) == list(map(len, usual.splitlines()))
    assert plain[0] == {"✓": "+", "✗": "X"}[usual[0]] and "?" not in plain


INTERRUPTED_AT_FIRST_LIBRARY = """
import sys
class Finder:
    def find_spec(self, name, *_):
        if name in ("typer", "dataclasses"):
            raise KeyboardInterrupt
sys.modules.pop("dataclasses", None)
sys.meta_path.insert(0, Finder())
from oomdoc.cli import main
main()
"""


def test_ctrl_c_during_the_imports_prints_nothing():
    done = subprocess.run([sys.executable, "-c", INTERRUPTED_AT_FIRST_LIBRARY, "gpus"], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_whole_numbers_may_be_written_with_a_point():
    rewritten = json.dumps(json.loads(RECORD.read_text(), parse_int=float))
    assert record_json.dumps(record_json.loads(rewritten)) == record_json.dumps(record_json.load(RECORD))


@pytest.mark.parametrize("value", ['"1"', "1.5", "true"])
def test_a_wrong_number_is_named_with_its_key(value):
    with pytest.raises(UsageError, match=f"record.format is {value}, and should be a whole number"):
        record_json.loads(RECORD.read_text().replace('"format": 1', f'"format": {value}'))

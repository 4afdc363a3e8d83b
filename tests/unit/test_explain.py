"""The command, as a user runs it."""

import json
import pickle

import pytest

MESSAGE = (
    "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 8.00 GiB total capacity; "
    "7.00 GiB already allocated; 256.00 MiB free; 7.25 GiB reserved in total by PyTorch)"
)
LOG = f'Traceback (most recent call last):\n  File "[bold]né.py", line 3, in f\n    y = x[i]\n{MESSAGE}\n'


def test_the_answer_comes_first_on_one_screen_without_torch(oomdoc):
    done = oomdoc("explain", "-", input=LOG, env={"PYTHONPROFILEIMPORTTIME": "1"})
    lines = done.stdout.splitlines()
    assert done.returncode == 0
    assert lines[0].startswith("✗ The job needs more than the card's 8.0 GiB")
    assert "  At [bold]né.py:3: y = x[i]" in lines
    assert len(lines) <= 24 and max(map(len, lines)) <= 80
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "rich" in imported and "torch" not in imported


NOTEBOOK = {
    "cells": [
        {"source": ["print('CUDA out of memory. Tried to allocate 5.00 GiB')"], "outputs": []},
        {"outputs": [{"ename": "RuntimeError", "traceback": [f"\x1b[31m{line}" for line in LOG.splitlines()]}]},
    ]
}
SAVED = {
    "bom": LOG.encode("utf-8-sig"),
    "powershell": LOG.replace("\n", "\r\n").encode("utf-16"),
    "after a rotation that left zeros": bytes(5000) + b"\n" + LOG.encode(),
    "notebook": json.dumps(NOTEBOOK).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_logs_as_people_save_them(oomdoc, tmp_path, form):
    (tmp_path / "mon journal é").write_bytes(SAVED[form])
    failure = oomdoc("explain", "mon journal é", record=True).record["failure"]
    assert (failure["requested_bytes"], failure["file"], failure["line"]) == (2**30, "[bold]né.py", 3)


def test_a_saved_record_is_shown_again(oomdoc):
    first = oomdoc("explain", "-", "--json", "saved.json", input=LOG)
    assert oomdoc("explain", "saved.json").stdout == first.stdout != ""


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"step 1 loss 0.5\n", "no error"),
        (b"\x89PNG\r\n", "picture"),
        (bytes(range(256)), "binary"),
        (pickle.dumps({"weights": [1]}), "no list of segments"),
        (pickle.dumps({"segments": [{"blocks": []}]}), "no 'address'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(oomdoc, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    done = oomdoc("explain", "input")
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_the_input_is_never_overwritten(oomdoc, write):
    log = write("job.log", LOG)
    assert oomdoc("explain", "job.log", "--json", "job.log").returncode == 2
    assert log.read_text(encoding="utf-8") == LOG

"""Each command, given another's kind of file, names that other."""

import pickle

import pytest
from conftest import ROOT

from oomdoc.cli.wrong_file import hint_for_model, redirection

MODEL = "from torch import nn\nclass Net(nn.Module):\n    pass\n"
SCRIPT = f"{MODEL}try:\n    Net().cuda()(1).backward()\nexcept RuntimeError:\n    print('CUDA out of memory.')\n"
ERROR = "Traceback (most recent call last):\nRuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"
FILES = {
    "job.log": b"epoch 1: loss 0.3",
    "slurm-12": ERROR.encode("utf-16"),
    "pasted.py": ERROR.encode(),
    "dump.pt": pickle.dumps({"segments": [{"total_size": 1}]}),
    "best.pth": b"PK\x03\x04",
    "base.json": (ROOT / "tests/released/probe-1.json").read_bytes(),
    "my book.ipynb": b'{"cells": []}',
    "net.py": MODEL.encode(),
    "train.py": SCRIPT.encode(),
    "train": SCRIPT.encode(),
    "go.sh": b"python train.py",
    "llama/config.json": b'{"model_type": "llama"}',
    "llama/model.safetensors": b"",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)


@pytest.mark.parametrize(
    ("given", "takers", "advice"),
    [
        ("job.log", "explain", "oomdoc explain job.log"),
        ("slurm-12", "explain", "oomdoc explain slurm-12"),
        ("pasted.py", "explain", "oomdoc explain pasted.py"),
        ("dump.pt", "explain", "oomdoc explain dump.pt"),
        ("best.pth", "", "oomdoc probe model.py"),
        ("base.json", "explain check", "oomdoc check base.json"),
        ("my book.ipynb", "fit run explain", "oomdoc fit"),
        ("net.py", "probe fit run", "oomdoc probe"),
        ("net.py:Net", "probe", "oomdoc probe"),
        ("timm:resnet18", "probe", "oomdoc probe"),
        ("train.py", "probe fit run", "oomdoc fit"),
        ("train", "probe fit run explain check", ""),
        ("go.sh", "fit run", "oomdoc fit"),
        ("llama", "", "oomdoc probe hf:llama"),
        ("llama/model.safetensors", "", "oomdoc probe hf:llama"),
        ("missing.py", "probe fit run explain check", ""),
    ],
)
def test_who_takes_what(given, takers, advice):
    for command in ("probe", "fit", "run", "explain", "check"):
        message = redirection(command, given)
        assert message is None if command in takers.split() else advice in message


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("probe", "my book.ipynb"), "oomdoc fit 'my book.ipynb'"),
        (("fit", "job.log"), "oomdoc explain job.log"),
        (("run", "torchvision:resnet50"), "oomdoc probe torchvision:resnet50"),
        (("explain", "train.py"), "oomdoc fit train.py"),
        (("explain", "my book.ipynb"), "oomdoc fit 'my book.ipynb'"),
        (("check", "net.py"), "oomdoc probe --gpu T4 --json baseline.json net.py"),
        (("train.py",), "oomdoc run train.py"),
    ],
)
def test_the_commands_say_so(oomdoc, words, advice):
    done = oomdoc(*words)
    assert (done.returncode, advice in done.stderr) == (2, True), done.stderr


def test_only_a_file_without_a_loop_is_pointed_to_probe():
    assert "oomdoc probe net.py" in hint_for_model("net.py")
    assert hint_for_model("train.py") is None

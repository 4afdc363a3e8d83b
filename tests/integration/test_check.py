"""`oomdoc check` as a user runs it. Each probe takes seconds, so one test tells a whole story."""

import json
import shutil

import pytest
from conftest import ROOT
from forking import LIBRARIES

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Conv2d(3, 16, 3, padding=1)
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, images):
        x = self.body(images).relu()
        return self.head(x).mean((2, 3))
"""
REGRESSION = "x = x + x.repeat(1, 4, 1, 1).tanh().mean(1, keepdim=True)"
QUICK = ("--no-search", "--no-fixes")


@pytest.mark.virtual
def test_a_baseline_travels_fails_on_a_regression_and_is_updated(oomdoc, write, tmp_path):
    model = write("first/src/net.py", MODEL)
    (tmp_path / "first/baselines").mkdir()
    oomdoc("probe", model, *QUICK, "--json", "first/baselines/net.json")  # card, batch and size are all guessed
    project = shutil.move(tmp_path / "first", tmp_path / "mon modèle")
    model, baseline = project / "src/net.py", project / "baselines/net.json"
    recorded = baseline.read_bytes()
    assert tmp_path.name.encode() not in recorded

    done = oomdoc("check", "--update", "../baselines/net.json", cwd=model.parent)
    assert (done.returncode, "Already up to date" in done.stdout) == (0, True), done.stderr
    assert baseline.read_bytes() == recorded

    model.write_text(MODEL.replace("body", "stem").replace("        return", f"        {REGRESSION}\n        return"))
    summary = write("summary.md", "earlier\n")
    github = {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(project), "GITHUB_STEP_SUMMARY": str(summary)}
    done = oomdoc("check", baseline, env=github)
    assert done.returncode == 1, done.stderr
    report, annotation = done.stdout.split("\n::error ")
    assert "net.py:13" in report
    assert "stem" not in report
    assert max(map(len, report.splitlines())) <= 80
    assert "file=src/net.py,line=13::" in annotation
    assert summary.read_text(encoding="utf-8").startswith("earlier\n## GPU memory")
    assert baseline.read_bytes() == recorded

    assert oomdoc("check", "--update", baseline).returncode == 0
    oomdoc("probe", "src/net.py", *QUICK, "--json", "baselines/again.json", cwd=project)
    assert recorded != baseline.read_bytes() == (project / "baselines/again.json").read_bytes()

    updated = baseline.read_bytes()
    model.write_text("raise RuntimeError('broken')")
    done = oomdoc("check", "--update", baseline)
    assert (done.returncode, "broken" in done.stderr) == (3, True)
    assert baseline.read_bytes() == updated


@pytest.mark.virtual
def test_several_baselines_from_another_folder(oomdoc, write, tmp_path):
    project = write("project/nets/small.py", MODEL.replace("16", "WIDTH") + "WIDTH = int(open('width').read())").parent
    project = project.parent
    write("project/width", "16")
    done = oomdoc("probe", "nets.small:Net", "--gpu", "T4", "--size", "32", *QUICK, "--json", "-", cwd=project)
    record = json.loads(done.stdout)
    write("project/ci/module.json", done.stdout)
    # What `--json - > ci/file.json` gives for a file: its path starts from where the probe ran.
    write("project/ci/file.json", done.stdout.replace("nets.small:Net", "nets/small.py:Net"))
    write("real.json", json.dumps(record | {"engine": "cuda"}))
    write("damaged.json", done.stdout[:100])

    names = ("damaged.json", "project/ci/module.json", "real.json", "project/ci/file.json")
    done = oomdoc("check", *names, "--tolerance", "0", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 3
    assert done.stdout.count("unchanged") == 2, done.stderr
    assert "4 baselines: 2 could not be checked, 2 passed." in done.stdout
    assert "damaged.json is not valid JSON" in done.stderr
    assert "real.json: It was measured on a real T4, and torch sees no GPU here" in done.stderr


def test_wrong_flags_are_refused_before_measuring(oomdoc):
    done = oomdoc("check", "base.json", "--max-memory", "6")
    assert (done.returncode, "has no unit" in done.stderr) == (2, True)


CHANCY = """
import random
import numpy
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.seen = nn.Conv2d(3, 64, 3, padding=1), []

    def forward(self, images):
        x = self.body(images).repeat(1, 8, 1, 1).tanh()
        x = x[:, : 256 + int(random.random() * 128) + numpy.random.randint(128)].sin()
        # LEAK
        return x.mean((2, 3))[:, :10]
"""
TRAIN = """
import argparse
import torch
from torch import nn
from net import Net

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--teacher")
options = parser.parse_args()
net, teacher = Net().cuda(), nn.Conv2d(3, int(open(options.teacher).read()), 1).cuda()
optimizer = torch.optim.Adam(net.parameters())
for epoch in range(2):
    for images in torch.utils.data.DataLoader(torch.rand(80, 3, 64, 64), options.batch_size):
        with torch.no_grad():
            wanted = teacher(images.cuda())
        optimizer.zero_grad()
        (net(images.cuda()) - wanted.mean()).sum().backward()
        optimizer.step()
"""
LEAKS = {
    "a list": "self.seen.append(torch.ones(2**14, device=x.device))",
    "one tensor": "self.seen = [torch.cat([*self.seen, torch.ones(2**14, device=x.device)])]",
}


@pytest.mark.virtual
@pytest.mark.parametrize("leak", LEAKS.values(), ids=LEAKS)
def test_a_model_is_steady_until_it_leaks(oomdoc, write, leak):
    write("net.py", CHANCY)
    oomdoc("probe", "net.py", "--gpu", "T4", "--size", "64", *QUICK, "--json", "base.json")
    write(
        "net.py", CHANCY.replace("# LEAK", f"{leak}; self.seen = self.seen[-6:]; self.seen[0] = self.seen[0][:1] + 0")
    )
    assert oomdoc("check", "base.json").returncode == 0  # what is bounded is no leak

    write("net.py", CHANCY)
    assert "unchanged" in oomdoc("check", "base.json", "--tolerance", "0").stdout

    write("net.py", CHANCY.replace("# LEAK", leak))
    done = oomdoc("check", "base.json", "--tolerance", "50%")
    assert done.returncode == 1
    assert "A new leak keeps 64 KiB more after every step" in done.stdout
    assert "net.py:14" in done.stdout


@pytest.mark.virtual
def test_a_script_is_gated_with_its_arguments_from_any_folder(oomdoc, write, tmp_path):
    write("first/src/net.py", CHANCY)
    write("first/src/train.py", TRAIN)
    write("first/ci/width", "64")
    arguments = ("--gpu", "T4", *QUICK, "--json", "ci/job.json", "src/train.py", "--teacher", "ci/width")
    assert oomdoc("fit", *arguments, cwd=tmp_path / "first").returncode == 0
    project = shutil.move(tmp_path / "first", tmp_path / "mon modèle")
    baseline = project / "ci/job.json"
    recorded = baseline.read_bytes()
    assert tmp_path.name.encode() not in recorded

    done = oomdoc("check", "--update", "job.json", cwd=baseline.parent)
    assert "Already up to date" in done.stdout, done.stderr

    write("mon modèle/ci/width", "512")
    done = oomdoc("check", baseline)
    assert (done.returncode, "train.py:15" in done.stdout) == (1, True), done.stdout + done.stderr

    write("mon modèle/ci/width", "64")
    write("mon modèle/src/net.py", CHANCY.replace("# LEAK", LEAKS["a list"]))
    done = oomdoc("check", baseline, "--tolerance", "50%")
    assert (done.returncode, "A new leak keeps 64 KiB" in done.stdout) == (1, True), done.stdout + done.stderr
    assert oomdoc("check", "--update", baseline).returncode == 0
    assert oomdoc("check", baseline, "--tolerance", "0").returncode == 0


@pytest.mark.virtual
@pytest.mark.parametrize("command", [("-m", "job.train"), ("job/train.ipynb",)], ids=["module", "notebook"])
def test_a_module_and_a_notebook_are_gated(oomdoc, write, tmp_path, command):
    def save(width):
        code = (
            f"import torch\nnet = torch.nn.Linear(512, {width}).cuda()\nnet(torch.rand(9, 512).cuda()).sum().backward()"
        )
        write("project/job/train.py", code)
        write("project/job/train.ipynb", json.dumps({"cells": [{"cell_type": "code", "source": code}]}))

    save(512)
    oomdoc("fit", "--gpu", "T4", *QUICK, "--json", "job/base.json", *command, cwd=tmp_path / "project")
    save(1024)
    done = oomdoc("check", "project/job/base.json")
    assert (done.returncode, "Peak memory grew by 2.0 MiB" in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.parametrize(
    "name",
    [
        "probe-1",
        "fit-7335202",
        "fit-7335202-leak",
        "probe-7335202-leak",
        "probe-7335202-hf",
        "fit-0.2.0",
        "probe-0.2.0",
    ],
)
@pytest.mark.usefixtures("python_on_path")  # one was recorded as `python ...`
def test_the_baselines_of_a_release_still_pass(oomdoc, name):
    if name.endswith("hf"):
        pytest.importorskip("transformers")
    libraries = LIBRARIES if name.endswith("hf") else ()
    done = oomdoc("check", ROOT / f"tests/released/{name}.json", libraries=libraries)
    assert done.returncode == 0, done.stdout + done.stderr

"""`fit` on whole scripts, against the same scripts run to their end."""

import json
import re
import textwrap

import pytest
from devices import as_real_gpu
from forking import LIBRARIES

from oomdoc.system.units import MIB

pytestmark = pytest.mark.virtual

CARD = ("--memory", "1GiB")
QUICK = (*CARD, "--no-search", "--no-fixes")
SETUP = """
import argparse, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
def pictures(count, side):
    return TensorDataset(torch.zeros(1, 1, side, side).expand(count, -1, -1, -1))
net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 1, 1)).cuda()
optimizer = torch.optim.Adam(net.parameters())
def learn(images):
    optimizer.zero_grad()
    net(images.cuda()).mean().backward()
    optimizer.step()
"""
VALIDATES = """
    parser = argparse.ArgumentParser()
    parser.add_argument("-b", "--bs", type=int, default=64)
    parser.add_argument("--count", type=int, default=10**6)
    args = parser.parse_args()
    for epoch in range(2):
        for (images,) in DataLoader(pictures(args.count, 16), args.bs, shuffle=False):
            learn(images)
        net.eval()
        for (images,) in DataLoader(pictures(200, 96), args.bs):
            net(images.cuda())
        net.train()
        torch.save(net.state_dict(), "best.pt")
"""


@pytest.fixture
def script(write):
    return lambda body, name="train.py": write(name, SETUP + textwrap.dedent(body))


def test_validation_sets_the_ceiling_and_the_whole_script_agrees(oomdoc, script, write):
    script(VALIDATES)
    best = write("best.pt", "trained for a week")
    done = oomdoc("fit", *CARD, "train.py", record=True)
    record, ceilings = done.record, done.record["ceilings"]
    assert (done.returncode, record["command"], best.read_text()) == (1, "fit", "trained for a week")
    assert done.stdout.startswith("✗ train.py runs out at --bs 64, in validation")
    assert len(done.stdout.splitlines()) <= 24 and max(map(len, done.stdout.splitlines())) <= 80
    assert {"validation", "2 epochs"} <= set(record["coverage"]["tried"]) and not record["coverage"]["missed"]
    assert sum(each["bytes"] for each in record["categories"]) == record["peak"]["device_bytes"]
    batches = (ceilings["safe_batch"], ceilings["batch"], int(1.1 * ceilings["batch"]) + 1)
    whole = [oomdoc("run", *CARD, "train.py", "--count", 200, "-b", each, record=True).record for each in batches]
    assert [each["fits"] for each in whole] == [True, True, False]


def test_no_grad_is_tried_where_it_is_missing(oomdoc, script):
    lines = script("""
        net = nn.Sequential(nn.Conv2d(1, 64, 1), *[nn.Tanh() for _ in range(12)]).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for (images,) in DataLoader(pictures(999, 16), batch_size=32):
            learn(images)
        net.eval()
        for (images,) in DataLoader(pictures(999, 128), batch_size=32):
            net(images.cuda())
    """).read_text().splitlines()  # fmt: skip
    record = oomdoc("fit", *CARD, "--no-search", "train.py", record=True).record
    first, knob = record["fixes"][0], record["workload"]["batch_knob"]
    assert (first["title"], first["fits"], record["fits"]) == (f"no_grad around train.py:{len(lines)}", True, False)
    assert first["allocated_bytes"] == pytest.approx(2 * 32 * 64 * 128 * 128 * 4, rel=0.1)
    assert (knob["kind"], knob["line"], knob["other_lines"]) == ("literal", len(lines) - 4, [len(lines) - 1])


def test_the_largest_sample_is_named_and_run(oomdoc, script):
    script("""
        sides = [900 if index == 5999 else 30 + index % 7 for index in range(8000)]
        data = [torch.zeros(1, 1, 1).expand(1, side, side) for side in sides]
        for images in DataLoader(data, int("1"), shuffle=True, num_workers=2):
            learn(images)
    """)
    record = oomdoc("fit", *QUICK, "train.py", record=True).record
    (spike,) = [each for each in record["findings"] if each["kind"] == "input_spike"]
    assert "Sample 5999 of 8,000 has the shape 1×900×900" in spike["message"]
    assert (record["fits"], record["workload"]["batch_knob"]["kind"]) == (False, "literal")


def test_a_leak_is_counted_for_the_whole_job(oomdoc, script):
    script("""
        kept = []
        for (images,) in DataLoader(pictures(int(sys.argv[1]) * 4, 32), 4):
            learn(images)
            kept.append(net[0](images.cuda()).detach())
    """)
    short, long = (oomdoc("fit", *QUICK, "train.py", steps, record=True).record for steps in (100, 1000))
    assert (short["fits"], long["fits"], long["findings"][0]["holder"]) == (True, False, "kept")
    assert long["peak"]["allocated_bytes"] == pytest.approx(1000 * 4 * MIB, rel=0.01)


def test_a_queue_is_counted_as_full_in_a_loop_without_a_loader(oomdoc, script):
    script("""
        import collections
        kept = collections.deque(maxlen=int(sys.argv[1]))
        for _ in range(10_000):
            learn(torch.zeros(4, 1, 32, 32))
            kept.append(torch.empty(2**20, device="cuda"))
    """)
    short, long = (oomdoc("fit", *QUICK, "train.py", length, record=True).record for length in (100, 1000))
    assert (short["fits"], short["findings"], long["fits"], long["findings"][0]["holder"]) == (True, [], False, "kept")
    assert long["peak"]["allocated_bytes"] == pytest.approx(1000 * 4 * MIB, rel=0.01)


def test_placeholders_and_a_script_s_own_switches(oomdoc, script):
    script("""
        parser = argparse.ArgumentParser()
        parser.add_argument("--n", type=int)
        parser.add_argument("--side", type=int)
        parser.add_argument("--amp", action="store_true")
        args = parser.parse_args()
        for _ in range(5):
            with torch.autocast("cuda", enabled=args.amp):
                learn(torch.zeros(args.n, 1, args.side, args.side))
    """)
    command = ("train.py", "--n", "{batch}", "--side={size}")
    assert "--batch N" in oomdoc("fit", *command).stderr
    done = oomdoc("fit", *CARD, "--batch", 80, "--size", 64, *command, record=True)
    ceilings, first = done.record["ceilings"], done.record["fixes"][0]
    assert 80 * ceilings["size"][0] ** 2 == pytest.approx(ceilings["batch"] * 64**2, rel=0.3)
    assert "Largest --n" in done.stdout and "Largest --side" in done.stdout
    (mixed,) = [each for each in done.record["fixes"] if each["name"] == "mixed_precision"]
    assert mixed["arguments"] == ["--amp"] and first["fits"]
    again = oomdoc("run", *CARD, "train.py", "--n", 80, "--side", 64, "--amp", record=True).record
    assert again["peak"]["allocated_bytes"] == pytest.approx(mixed["allocated_bytes"], rel=0.01)


def test_a_product_is_a_constant_that_can_be_set(oomdoc, script):
    script("""
        batch_size = 96
        grad_accum_steps = 1 * 2
        for _ in range(5):
            for _ in range(grad_accum_steps):
                net(torch.zeros(batch_size, 1, 64, 64).cuda()).mean().backward()
            optimizer.step()
    """)
    fixes = oomdoc("fit", *CARD, "--no-search", "train.py", record=True).record["fixes"]
    (patch,) = [each["patch"] for each in fixes if each["name"] == "gradient_accumulation"]
    batch, steps = map(int, re.findall(r"^\+\w+ = (\d+)$", patch, re.MULTILINE))
    assert batch < 96 and batch * steps == 96 * 2


def test_a_knob_that_does_nothing_is_said_to_and_fixes_are_still_tried(oomdoc, script):
    script("""
        batch_size = 8
        net = nn.Linear(4096, 4096).cuda()
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(5):
            learn(torch.zeros(len("constant"), 4096))
    """)
    record = oomdoc("fit", *CARD, "train.py", record=True).record
    assert record["ceilings"] is None and "Turning batch_size changes nothing" in record["notes"][0]
    fixes = {each["name"]: each["allocated_bytes"] for each in record["fixes"]}
    assert record["peak"]["allocated_bytes"] - fixes["lighter_optimizer"] == pytest.approx(2 * 64 * MIB, rel=0.01)


def test_set_up_runs_twice_however_many_trials_there_are(oomdoc, write):
    write(
        "train.py", "import time\nprint('set up')\n" + SETUP + "for (x,) in DataLoader(pictures(999, 64), 8): learn(x)"
    )
    done = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True, env={"OOMDOC_DEBUG": "1"})
    assert done.record["ceilings"]["trials"] > 3 and done.stderr.splitlines().count("set up") == 2


def test_a_notebook(oomdoc, tmp_path):
    cells = ["%matplotlib inline", SETUP, "BS = 400\nfor (x,) in DataLoader(pictures(9999, 64), BS): learn(x)"]
    (tmp_path / "é a.ipynb").write_text(
        json.dumps({"cells": [{"cell_type": "code", "source": each} for each in cells]})
    )
    record = oomdoc("fit", *QUICK, "é a.ipynb", record=True).record
    knob = record["workload"]["batch_knob"]
    assert (record["fits"], knob["name"], knob["file"], knob["line"]) == (False, "BS", "é a.ipynb:cell 3", 1)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("print('its last words')\nlearn(torch.zeros(1, 5, 4, 4))", ["train.py:10", "channels", "its last words"]),
        (  # a `while True` would be cut, sooner or later than the timeout
            "all(net(torch.zeros(1, 1, 4, 4).cuda()) is not None for _ in iter(int, 1))",
            ["train.py:12", "calls of a model and 0 training steps"],
        ),
    ],
    ids=["fails", "never trains"],
)
def test_a_script_that_does_not_get_through(oomdoc, script, body, words):
    script(body)
    done = oomdoc("fit", *CARD, "--timeout", 4, "train.py")
    assert (done.returncode, done.stdout) == (3, "")
    assert all(each in done.stderr for each in words) and "Traceback" not in done.stderr, done.stderr


def test_a_real_card_confirms_in_at_most_four_trials(oomdoc, script):
    script(VALIDATES)
    record = oomdoc("fit", "train.py", env=as_real_gpu(1024), record=True).record
    ceilings = record["ceilings"]
    assert (record["engine"], ceilings["engine"], ceilings["confirmed"]) == ("cuda", "virtual", True)
    assert ceilings["trials"] <= 4 and record["fixes"][0]["confirmed"]


def test_lightning_is_validated_and_fixed_by_its_own_settings(oomdoc, script):
    pytest.importorskip("lightning")
    script("""
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net
            def training_step(self, batch, index):
                return self.net(batch[0]).mean()
            def validation_step(self, batch, index):
                self.log("loss", self.net(batch[0]).mean())
            def configure_optimizers(self):
                return optimizer
        loaders = [DataLoader(pictures(10**5, 64), batch_size=80) for _ in range(2)]
        lightning.Trainer(max_epochs=2, enable_progress_bar=False).fit(Module(), *loaders)
    """)
    record = oomdoc("fit", *CARD, "--no-search", "train.py", record=True, libraries=LIBRARIES).record
    coverage = record["coverage"]
    assert (coverage["saw_validation"], coverage["epochs"], coverage["total_steps"]) == (True, 2, 2 * 1250)
    assert coverage["reached_end"] and not coverage["unseen"]
    assert coverage["steps"] < 1000  # however fast the machine is: 20,000 allocations are about 850 of these steps
    assert "bar=False, accumulate_grad_batches=2).fit(" in record["fixes"][0]["patch"] and record["fixes"][0]["fits"]


def test_the_trainer_s_flags_are_the_fix(oomdoc, write):
    pytest.importorskip("accelerate")
    write("train.py", """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments
        (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
        data = [{"input_ids": torch.arange(128), "labels": torch.arange(128)}] * 4096
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=1))
        Trainer(model, args, train_dataset=data, eval_dataset=data[:4]).train()
    """)  # fmt: skip
    command = [
        "train.py",
        "--per_device_train_batch_size",
        "16",
        "--gradient_accumulation_steps",
        "3",
        "--eval_strategy",
        "steps",
        "--eval_steps",
        "2",
        "--max_steps",
        "3",
        "--per_device_eval_batch_size",
        "2",
    ]
    record = oomdoc("fit", *CARD, "--no-search", *command, record=True, libraries=LIBRARIES).record
    arguments = record["fixes"][0]["arguments"]
    assert (record["fits"], record["workload"]["batch"]) == (False, 16)
    assert "validation" in record["coverage"]["tried"]
    assert not any("oomdoc" in (each["cure"] or "") for each in record["findings"])
    assert arguments == ["--per_device_train_batch_size", "4", "--gradient_accumulation_steps", "12"]
    assert oomdoc("run", *CARD, "--steps", 2, *command, *arguments, record=True, libraries=LIBRARIES).record["fits"]

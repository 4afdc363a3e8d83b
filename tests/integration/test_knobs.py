"""`fit` turns a setting where it is written. Each ceiling is checked by editing that place and running to the end."""

import re
import textwrap

import pytest

pytestmark = pytest.mark.virtual

CARD = ("--memory", "1GiB")
SETUP = """\
import json, os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
def train(count, side=64, width=256, parts=1, check=lambda images: None):
    net = nn.Sequential(nn.Conv2d(1, width, 1), nn.ReLU(), nn.Conv2d(width, 1, 1)).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    data = TensorDataset(torch.zeros(1, 1, side, side).expand(8 * parts * count, -1, -1, -1))
    for index, (images,) in enumerate(DataLoader(data, count), 1):
        check(images)
        noise = torch.zeros(count, 1, side, side)  # which does not follow if only the loader is turned
        net(torch.cat([images, noise]).cuda()).mean().backward()
        if index % parts == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.fixture
def script(write):
    return lambda body: write("train.py", SETUP + textwrap.dedent(body))


@pytest.mark.parametrize(
    ("file", "text", "body", "name", "line"),
    [
        (
            "ré glages.json",
            '﻿{{\r\n"decoy": 64,\r\n"data": {{\r\n  "per_card": {}\r\n}}}}',
            "train(json.load(open('ré glages.json', encoding='utf-8-sig'))['data']['per_card'])",
            "data.per_card",
            4,
        ),
        ("sizes.py", "WIDTH = 64\nBATCH = {}", "import sizes\ntrain(sizes.BATCH)", "BATCH", 2),
        (
            "big.py",
            "batch_size = {}",
            "batch_size = 8\nexec(open('big.py').read())\ntrain(batch_size)",
            "batch_size",
            1,
        ),
    ],
    ids=["config", "imported", "exec"],
)
def test_the_batch_is_turned_in_its_own_file(oomdoc, script, tmp_path, file, text, body, name, line):
    script(body)
    path = tmp_path / file
    path.write_bytes(text.format(64).encode())
    env = {"PYTHONDONTWRITEBYTECODE": ""}
    record = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True, env=env).record
    knob, ceiling = record["workload"]["batch_knob"], record["ceilings"]["batch"]
    assert (record["fits"], knob["name"], knob["file"], knob["line"]) == (False, name, file, line)
    assert path.read_bytes() == text.format(64).encode() and not any(file in note for note in record["notes"])
    for batch, fits in ((ceiling, True), (int(1.1 * ceiling) + 1, False)):
        path.write_bytes(text.format(batch).encode())
        assert oomdoc("run", *CARD, "train.py", record=True).record["fits"] == fits


@pytest.mark.parametrize(("typed", "value"), [((), 64), (("PER_STEP=80",), 80)])
def test_a_variable_of_the_environment_is_a_knob(oomdoc, script, typed, value):
    script("train(int(os.environ.get('PER_STEP', '64')))")
    job = oomdoc("fit", *CARD, "--no-fixes", "--no-search", *typed, "train.py", record=True).record["workload"]
    assert (job["batch"], job["batch_knob"]["name"], job["batch_knob"]["kind"]) == (value, "PER_STEP", "variable")


def test_the_size_and_the_accumulation_are_set_in_the_config_too(oomdoc, script, write):
    config = '{{\n"batch_size": {},\n"side": {},\n"grad_accum": {}\n}}'
    write("job.json", config.format(64, 72, 1))
    script("job = json.load(open('job.json'))\ntrain(job['batch_size'], job['side'], parts=job['grad_accum'])")
    record = oomdoc("fit", *CARD, "train.py", record=True).record
    (fix,) = [fix for fix in record["fixes"] if fix["name"] == "gradient_accumulation"]
    assert re.findall(r"^\+(\".*)", fix["patch"], re.MULTILINE) == ['"batch_size": 16,', '"grad_accum": 4']
    assert record["workload"]["size_knob"]["line"] == 3
    for values in ((16, 72, 4), (64, record["ceilings"]["size"][0], 1)):
        write("job.json", config.format(*values))
        assert oomdoc("run", *CARD, "train.py", record=True).record["fits"]


def test_vary_takes_a_fraction(oomdoc, script, write):
    write("job.json", '{"multiplier": 1.5, "unused": 3}')
    script("train(64, width=int(256 * json.load(open('job.json'))['multiplier']))")
    done = oomdoc("fit", *CARD, "--no-fixes", "--vary", "multiplier", "train.py", record=True)
    largest = round(done.record["ceilings"]["batch"] * done.record["workload"]["batch_knob"]["step"], 2)
    assert "runs out at multiplier=1.5" in done.stdout and f"(job.json:1)  {largest:g} " in done.stdout
    assert "changes neither" in oomdoc("fit", *CARD, "--vary", "unused", "train.py").stderr
    for value, fits in ((largest, True), (1.1 * largest, False)):
        write("job.json", f'{{"multiplier": {value}}}')
        assert oomdoc("run", *CARD, "train.py", record=True).record["fits"] == fits


def test_a_refused_batch_is_shown_and_is_no_limit(oomdoc, script):
    script("""
        def check(images):
            assert len(images) % 6 == 0, "groups of 6"
        train(int(sys.argv[2]), check=check)
    """)
    done = oomdoc("fit", *CARD, "train.py", "--bs", 96, record=True)
    ceilings, first = done.record["ceilings"], done.record["fixes"][0]
    errors = {point["error"] for point in ceilings["tried"] if point["outcome"] == "model"}
    assert errors == {"train.py:17: AssertionError: groups of 6"} and "It refused --bs" in done.stdout
    assert (ceilings["batch_limit"], ceilings["safe_batch"] % 6, first["fits"]) == ("memory", 0, True)
    titles = {fix["name"]: fix["title"] for fix in done.record["fixes"]}
    assert titles["gradient_accumulation"] in ("4 micro-batches of 24", "8 micro-batches of 12")
    assert titles["smaller_batch"] == f"batch {ceilings['safe_batch']}"
    whole = [oomdoc("run", *CARD, "train.py", "--bs", ceilings["batch"] + more, record=True) for more in (0, 6)]
    assert [done.record["fits"] for done in whole] == [True, False]


def test_a_length_that_only_truncates_ends_at_the_longest_sample(oomdoc, script):
    script("""
        max_length = 100
        net = nn.Embedding(10, 64).cuda()
        for _ in range(4):
            net(torch.zeros(2, 300, dtype=torch.long)[:, :max_length].cuda()).sum().backward()
    """)
    ceilings = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True).record["ceilings"]
    assert (ceilings["size"], ceilings["size_limit"]) == ([300], "data")


def test_a_total_that_must_match_moves_with_the_batch(oomdoc, script, write):
    write("ds.json", '{\n"train_batch_size": 32,\n"train_micro_batch_size_per_gpu": 8\n}')
    script("""
        os.makedirs("out")
        job = json.load(open("ds.json"))
        open("out/log", "w").close()
        assert job["train_batch_size"] == 4 * job["train_micro_batch_size_per_gpu"]
        train(job["train_micro_batch_size_per_gpu"])
    """)
    record = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True).record
    assert (record["workload"]["batch_knob"]["line"], record["ceilings"]["batch_limit"]) == (3, "memory")
    assert record["ceilings"]["batch"] > 16 and "train_batch_size changed in proportion" in record["notes"][0]


def test_a_number_that_only_equals_the_batch_is_not_taken_nor_one_past_the_job_s_cap(oomdoc, script):
    script("""
        net = nn.Linear(8, 8).cuda()
        for (rows,) in DataLoader(TensorDataset(torch.zeros(999, 8)), min(64, int(sys.argv[1]))):
            net(rows.cuda()).sum().backward()
    """)
    record = oomdoc("fit", *CARD, "--no-fixes", "train.py", 8, record=True).record
    ceilings = record["ceilings"]
    assert (record["workload"]["batch_knob"]["name"], ceilings["batch"], ceilings["batch_limit"]) == ("$1", 64, "cap")


def test_a_script_may_change_folder_before_it_sets_its_batch(oomdoc, write):
    write("src/train.py", "import os\nos.chdir('src')\n" + SETUP + "train(count=64)")
    knob = oomdoc("fit", *CARD, "--no-fixes", "--no-search", "src/train.py", record=True).record["workload"][
        "batch_knob"
    ]
    assert (knob["name"], knob["file"], knob["line"]) == ("count", "src/train.py", 17)


def test_a_count_of_layers_is_not_taken_for_the_batch(oomdoc, write):
    write("train.py", """
        import torch
        net, state = torch.nn.GRU(1, 64, 2).cuda(), None
        for step in range(4):
            out, state = net(torch.zeros(*map(int, "35 20 1".split())).cuda(), state)
            out.mean().backward()
            state = state.detach()
    """)  # fmt: skip
    record = oomdoc("fit", *CARD, "--no-search", "--no-fixes", "train.py", record=True).record
    assert record["workload"]["batch_knob"] is None


ROLLOUTS = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--actors", type=int, default=96)
    parser.add_argument("--splits", type=int, default=5)
    flags = parser.parse_args()
    net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 1, 1)).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    buffer = torch.zeros(20, flags.actors, 1, 32, 32).cuda()
    for _ in range(2):
        with torch.no_grad():
            for observations in buffer:
                net(observations)
        for rows in buffer.flatten(0, 1).chunk(flags.splits):
            optimizer.zero_grad()
            net(rows).mean().backward()
            optimizer.step()
"""


def test_a_batch_that_is_worked_out_from_other_settings_is_turned_by_a_factor(oomdoc, script):
    script(ROLLOUTS)
    record = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True).record
    assert record["workload"]["batch_knob"]["name"] == "--actors"
    assert "input_spike" not in [finding["kind"] for finding in record["findings"]]
    assert oomdoc("run", *CARD, "train.py", "--actors", record["ceilings"]["safe_batch"]).returncode == 0


def test_a_setting_of_which_more_takes_less_gets_no_ceiling(oomdoc, script):
    script(ROLLOUTS)
    done = oomdoc("fit", *CARD, "--vary", "splits", "train.py")
    assert done.returncode == 2 and "more of it takes less memory" in done.stderr

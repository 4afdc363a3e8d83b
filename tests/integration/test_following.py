"""Following a job to its end, against the same job run uncut and against arithmetic."""

import shlex
import sys
import textwrap

import generated_jobs
import pytest
from forking import LIBRARIES

from oomdoc.system.units import MIB

pytestmark = pytest.mark.virtual

CARD = ("--memory", "1GiB")
QUICK = (*CARD, "--no-search", "--no-fixes")
# A row takes 1 MiB in each activation, so 64 rows fit the card and 1,024 do not. A step is as costly as a deep model's.
SETUP = """
import random, sys, time, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
net = nn.Sequential(nn.Linear(1, 2**18), nn.Tanh(), nn.Linear(2**18, 1)).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def rows(count):
    return TensorDataset(torch.zeros(1, 1).expand(count, -1))
def learn(x):
    [torch.empty(1, device="cuda") for _ in range(400)]
    optimizer.zero_grad()
    net(x.cuda()).mean().backward()
    optimizer.step()
@torch.no_grad()
def evaluate(count):
    return net(torch.zeros(count, 1).cuda()).mean().item()
"""


@pytest.fixture
def script(write):
    """Write train.py, and return the number of its line that ends in `# here`."""

    def write_script(body):
        lines = write("train.py", SETUP + textwrap.dedent(body)).read_text().splitlines()
        return next((number for number, line in enumerate(lines, 1) if line.endswith("# here")), None)

    return write_script


def headline(done):
    return " ".join(done.stdout.split())


# In 15 and 16 the inputs keep changing in size, so a fast machine runs those jobs whole.
@pytest.mark.parametrize("seed", [*range(15), 17, 18, 33])
def test_a_generated_job_has_the_peak_and_the_steps_of_its_uncut_run(oomdoc, write, seed):
    write("job.py", generated_jobs.job(seed))
    fitted = oomdoc("fit", *QUICK, "job.py", record=True).record
    truth = oomdoc("run", *CARD, "job.py", record=True).record
    coverage = fitted["coverage"]
    assert fitted["peak"]["allocated_bytes"] == pytest.approx(truth["peak"]["allocated_bytes"], rel=0.01)
    assert (coverage["total_steps"], coverage["reached_end"], coverage["unseen"]) == (truth["run"]["steps"], True, [])
    assert coverage["steps"] < coverage["total_steps"]


def test_a_late_epoch_is_named_and_its_safe_batch_holds(oomdoc, script):
    script("""
        batch_size = 64
        for epoch in range(12):
            for (x,) in DataLoader(rows(10**6), batch_size):
                learn(x.repeat({8: 8}.get(epoch, 1), 1))
    """)
    done = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True)
    assert headline(done).startswith("✗ train.py runs out at batch_size=64, in epoch 9 of 12")
    assert done.record["coverage"]["total_steps"] == 12 * 15625
    # Three tensors of 8 MiB for each sample are alive at once, in the 764 MiB that the context leaves.
    assert 20 <= done.record["ceilings"]["safe_batch"] <= done.record["ceilings"]["batch"] <= 764 // 24


def test_an_epoch_with_a_new_data_set_is_counted_from_its_first_step(oomdoc, script):
    script("""
        sets = [rows(10**4) for _ in range(4)]
        for epoch in range(4):
            for (x,) in DataLoader(sets[epoch], 64):
                learn(x.repeat([1, 1, 8, 1][epoch], 1))
    """)
    assert "in epoch 3 of 4" in headline(oomdoc("fit", *QUICK, "train.py"))


def test_a_test_of_a_fixed_size_is_met_once_the_batch_is_small(oomdoc, script):
    line = script("""
        for (x,) in DataLoader(rows(10**6), batch_size=int(sys.argv[1])):
            learn(x)
        evaluate(500)  # here
    """)
    assert f"after training, at train.py:{line}" in headline(oomdoc("fit", *QUICK, "train.py", 8))
    assert oomdoc("fit", *CARD, "--no-fixes", "train.py", 900, record=True).record["ceilings"]["batch"] == 0


@pytest.mark.parametrize(
    ("test", "fits", "is_unseen"),
    [
        ("step % 100_000 == 99_999", False, False),
        ("time.time() - started > 3600", True, True),
        ("random.random() < 1e-9", True, True),
        ("len(sys.argv) > 5 and step % 100 == 0", True, False),
        ("step == 2_000_000", True, False),
    ],
)
def test_a_rare_evaluation_is_reached_or_named(oomdoc, script, test, fits, is_unseen):
    line = script(f"""
        started = time.time()
        for step in range(1_000_000):
            learn(torch.zeros(4, 1))
            if {test}:
                evaluate(1024)  # here
            if time.time() - started > 60:
                print("still going")
    """)
    done = oomdoc("fit", *QUICK, "train.py", record=True)
    unseen = [(part["file"], part["line"]) for part in done.record["coverage"]["unseen"]]
    assert (done.record["fits"], unseen) == (fits, [("train.py", line)] if is_unseen else [])
    assert done.stdout[0] == ("?" if is_unseen else "✓" if fits else "✗")
    assert (f"train.py:{line})" in done.stdout) == is_unseen


@pytest.mark.parametrize(
    ("table", "lookup"),
    [
        ("[4] * 61_234 + [1024] + [4] * 38_765", "table[step]"),
        ("numpy.array([(4, 1)] * 61_234 + [(1024, 1)] + [(4, 1)] * 38_765)", "int(table[step - 1, 0])"),
        ("{30_000: 8, 61_234: 1024}", "table.get(step, 4)"),
    ],
    ids=["list", "array", "dict"],
)
def test_the_largest_entry_of_a_table_that_is_looked_up_by_the_step_is_met(oomdoc, script, table, lookup):
    script(f"""
        import numpy
        table, step = {table}, 0
        for epoch in range(4):
            for _ in DataLoader(rows(24_000)):
                learn(torch.zeros({lookup}, 1))
                step += 1
    """)
    assert "in epoch 3 of 4" in headline(oomdoc("fit", *QUICK, "train.py"))


def test_results_that_are_freed_after_the_peak_are_not_charged_to_a_graph(oomdoc, script):
    script("""
        for epoch in range(2):
            kept = []
            for step in range(300):
                out = net(torch.zeros(1, 1).cuda())
                learn(torch.zeros(1, 1))
                kept.append(net[0](torch.zeros(1, 1).cuda()).detach())
            evaluate(64 - 32 * epoch)
    """)
    holders = oomdoc("fit", *QUICK, "train.py", record=True).record["holders"]
    assert sum(holder["bytes"] for holder in holders if holder["variable"] == "out") <= 4 * MIB


def test_a_list_that_is_emptied_only_once_goes_on_growing(oomdoc, script):
    script("""
        kept = []
        for step in range(5000):
            kept.append(torch.empty(2**18, device="cuda"))
            if step == 200:
                kept.clear()
            learn(torch.zeros(4, 1))
    """)
    record = oomdoc("fit", *QUICK, "train.py", record=True).record
    assert record["fits"] is False
    assert record["peak"]["tensor_bytes"] == pytest.approx(4799 * MIB, rel=0.01)


def test_a_librarys_index_keeps_up_with_its_loader(oomdoc, script, write):
    write("site-packages/trainer.py", """
        from torch.utils.data import DataLoader
        def train(data, learn):
            loader = DataLoader(data, 4)
            for index, (x,) in enumerate(loader):
                learn(x.repeat(256 if index == 70_000 else 1, 1))
    """)  # fmt: skip
    script("""
        sys.path.append("site-packages")
        import trainer
        trainer.train(rows(400_000), learn)
    """)
    assert headline(oomdoc("fit", *QUICK, "train.py")).startswith("✗ train.py runs out, by step 70,001")


def test_batches_from_a_thread_are_counted_once(oomdoc, script):
    script("""
        import queue, threading
        def prefetched(loader):
            ready = queue.Queue(2)
            def load():
                for batch in loader:
                    ready.put(batch)
                ready.put(None)
            threading.Thread(target=load, daemon=True).start()
            while (batch := ready.get()) is not None:
                yield batch
        for epoch in range(3):
            for (x,) in prefetched(DataLoader(rows(4000), 4)):
                learn(x)
    """)
    coverage = oomdoc("fit", *QUICK, "train.py", record=True).record["coverage"]
    assert (coverage["total_steps"], coverage["reached_end"]) == (3000, True)


def test_a_safe_batch_that_is_not_seen_to_the_end_is_named(oomdoc, script):
    line = script("""
        batch_size = 512
        for step in range(3):
            learn(torch.zeros(batch_size, 1))
        while batch_size < 512:  # here
            learn(torch.zeros(batch_size, 1))
    """)
    notes = oomdoc("fit", *CARD, "--no-fixes", "train.py", record=True).record["notes"]
    assert any("not seen to its end" in note and f"train.py:{line}" in note for note in notes)


def test_a_loop_without_an_end_is_cut_and_named(oomdoc, script):
    line = script("""
        loader = DataLoader(rows(400), 4)
        while True:  # here
            batches = iter(loader)
            for _ in range(len(loader)):
                learn(*next(batches))
    """)
    done = oomdoc("fit", *QUICK, "train.py", record=True)
    assert (done.stdout[0], done.returncode, done.record["coverage"]["unseen"][0]["line"]) == ("?", 0, line)


def test_an_error_late_in_an_epoch_leaves_unseen_only_what_never_ran(oomdoc, script):
    line = script("""
        import copy
        average = copy.deepcopy(net).eval()
        for epoch in range(9):
            for step in range(5000):
                learn(torch.zeros(4, 1))
                assert (epoch, step) != (2, 4000)
            with torch.no_grad():
                average(torch.zeros(4, 1).cuda())
        evaluate(8)  # here
    """)
    coverage = oomdoc("fit", *QUICK, "train.py", record=True).record["coverage"]
    assert ([part["line"] for part in coverage["unseen"][1:]], coverage["saw_validation"]) == ([line], True)
    assert "of the first 14,001 training steps" in coverage["tried"][0]


def test_a_checkpoint_is_hollow_and_can_be_loaded_again(oomdoc, script, write):
    pytest.importorskip("safetensors")
    best = write("best.pt", "trained for a week")
    script("""
        import os
        from safetensors.torch import load_file, save_file
        big = {"weight": torch.ones(2**24, device="cuda"), "half": torch.ones(3, device="cuda").half()}
        for step in range(100_000):
            learn(torch.zeros(4, 1))
            if step % 40_000 == 39_999:
                torch.save({**big, "step": step}, "best.pt")
                save_file(big, "best.safetensors")
        assert all(os.stat(name).st_blocks * 512 < 2**20 for name in ("best.pt", "best.safetensors"))
        first, second = torch.load("best.pt"), load_file("best.safetensors", device="cuda")
        assert (first["step"], second["half"].dtype) == (79_999, torch.half)
    """)
    record = oomdoc("fit", *QUICK, "train.py", record=True).record
    assert (record["coverage"]["missed"], best.read_text()) == ([], "trained for a week")
    assert record["peak"]["tensor_bytes"] == pytest.approx(3 * 64 * MIB + 6 * MIB, rel=0.02)


def test_a_flag_that_ends_a_loop_is_never_jumped_over(oomdoc, script):
    pytest.importorskip("yaml")
    script("""
        import yaml
        step = 0
        for episode in range(6):
            done, length = False, 0
            while not done:
                learn(torch.zeros(4, 1))
                step, length = step + 1, length + 1
                done = length >= 200
            assert yaml.safe_dump({"step": step}) == f"step: {200 * episode + 200}\\n"
    """)
    coverage = oomdoc("fit", *QUICK, "train.py", record=True).record["coverage"]
    assert (coverage["total_steps"], coverage["missed"]) == (1200, []) and coverage["steps"] < 100


def test_an_error_at_the_end_of_a_long_job_leaves_its_answer(oomdoc, script):
    line = script("""
        for step in range(100_000):
            learn(torch.zeros(4, 1))
        raise ModuleNotFoundError("no \\x1b[1mexporter\\x1b[0m")  # here
    """)
    done = oomdoc("fit", *QUICK, "train.py", record=True)
    assert (done.stdout[0], done.record["coverage"]["reached_end"]) == ("?", False)
    assert f"train.py:{line}: ModuleNotFoundError: no exporter" in headline(done)


WORST_BATCHES = {  # each with the rows that the model then gets
    "tall beside wide": (2 * 12 * 11, """
        data = [torch.zeros(12, 2) if index == 390 else torch.zeros(3, 10 + index % 2) for index in range(4000)]
        def collate(items):
            return torch.zeros(len(items) * max(len(x) for x in items) * max(x.shape[1] for x in items), 1)
        loader = DataLoader(data, 2, shuffle=True, collate_fn=collate)
    """),
    "drawn in collating": (4 * 50, """
        def collate(items):
            return torch.zeros(len(items) * random.choice([1] * 49 + [50]), 1)
        loader = DataLoader(rows(4000), 4, collate_fn=collate)
    """),
    "a text without spaces": (2 * 90, """
        texts = ["深度" * (45 if index == 1234 else 2) for index in range(4000)]
        loader = DataLoader(texts, 2, collate_fn=lambda items: torch.zeros(len(items) * max(map(len, items)), 1))
    """),
    "a stream": (150, """
        loader = (torch.zeros(150 if index == 4321 else 4, 1) for index in range(9000))
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", WORST_BATCHES)
def test_the_worst_batch_is_run(oomdoc, script, name):
    count, data = WORST_BATCHES[name]
    script(textwrap.dedent(data) + "for x in loader:\n    learn(x)\n")
    record = oomdoc("fit", "--memory", "4GiB", "--no-search", "--no-fixes", "train.py", record=True).record
    assert record["peak"]["tensor_bytes"] == pytest.approx(3 * count * MIB, rel=0.02)
    assert record["coverage"]["steps"] < record["coverage"]["total_steps"] and not record["coverage"]["unseen"]


@pytest.mark.parametrize(
    "gathering",
    [
        "parts = [work(x) for (x,) in loader]",
        "parts = []\nfor (x,) in loader: parts.append(work(x))",
        "found = {}\nfor index, (x,) in enumerate(loader): found[index] = work(x).cpu()\nparts = [*found.values()]",
        "one = torch.zeros(0, 1)\nfor (x,) in loader: one = torch.cat([one, work(x).cpu()])\nparts = [one]",
    ],
    ids=["comprehension", "list", "dict on the host", "tensor on the host"],
)
def test_a_validation_that_gathers_is_as_large_as_it_really_is(oomdoc, script, gathering):
    start = """
        for _ in range(5):
            learn(torch.zeros(4, 1))
        loader = DataLoader(rows(8192), 64)
        @torch.no_grad()
        def work(x):
            [torch.empty(1, device="cuda") for _ in range(200)]
            return net(x.cuda())
    """
    script(f"{textwrap.dedent(start)}{gathering}\nresults = torch.cat(parts).cuda()\nresults @ results.T\n")
    record = oomdoc("fit", *QUICK, "train.py", record=True).record
    assert record["peak"]["tensor_bytes"] == pytest.approx(8192 * 8192 * 4 + 6 * MIB, rel=0.01)


def test_the_trainer_holds_all_its_micro_batches(oomdoc, write):
    pytest.importorskip("accelerate")
    write("train.py", """
        import torch
        from transformers import Trainer, TrainingArguments
        class Net(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).mean()}
        arguments = TrainingArguments("out", per_device_train_batch_size=2, gradient_accumulation_steps=24, max_steps=3)
        Trainer(Net(2**19, 1), arguments, train_dataset=[{"x": torch.zeros(2**19)}] * 480).train()
    """)  # fmt: skip
    fitted = oomdoc("fit", *QUICK, "train.py", record=True, libraries=LIBRARIES).record
    truth = oomdoc("run", *CARD, "train.py", record=True, libraries=LIBRARIES).record
    assert fitted["peak"]["tensor_bytes"] == pytest.approx(truth["peak"]["tensor_bytes"], rel=0.01)
    assert fitted["peak"]["tensor_bytes"] > 24 * 4 * MIB


@pytest.mark.parametrize("command", [("fit", *QUICK), ("run", *CARD)], ids=["fit", "run"])
def test_running_out_in_a_thread_is_not_caught(oomdoc, script, command):
    script("""
        import threading
        threading.Thread(target=lambda: [time.sleep(0.2), evaluate(4), evaluate(1024)]).start()
    """)
    record = oomdoc(*command, "train.py", record=True).record
    assert record["fits"] is False and "caught_oom" not in [finding["kind"] for finding in record["findings"]]


def test_steps_are_those_of_training_and_the_rest_is_named(oomdoc, script):
    line = script("""
        for step in range(100):
            for token in range(20):
                evaluate(2)
            learn(torch.zeros(4, 1))
        evaluate(1024)  # here
    """)
    done = oomdoc("run", *CARD, "--steps", 3, "train.py", record=True)
    assert (done.record["run"]["steps"], done.record["run"]["ended"]) == (3, "step_limit")
    assert "? No memory problem in 3 steps" in done.stdout + done.stderr
    assert line in [part["line"] for part in done.record["coverage"]["unseen"]]


def test_check_gates_the_end_and_refuses_a_job_that_does_not_train(oomdoc, script, write):
    script("""
        count, test_rows = map(int, open("data.txt").read().split())
        for (x,) in DataLoader(rows(count), 4):
            learn(x)
        evaluate(test_rows)
    """)
    write("data.txt", "400000 16")
    assert oomdoc("fit", *QUICK, "--json", "baseline.json", "train.py").returncode == 0
    write("data.txt", "400000 32")
    assert oomdoc("check", "baseline.json").returncode == 1
    write("data.txt", "0 1")
    done = oomdoc("check", "baseline.json")
    assert (done.returncode, "no training step" in " ".join(done.stderr.split())) == (3, True)


@pytest.mark.parametrize(("last_line", "mark"), [("echo done", "✓"), ("python train.py", "?")])
def test_only_a_later_step_that_uses_torch_costs_a_command_its_tick(oomdoc, script, write, last_line, mark):
    script("for _ in range(3): learn(torch.zeros(4, 1))")
    write("go.sh", f"python train.py\n{last_line}\n".replace("python", shlex.quote(sys.executable)))
    assert oomdoc("fit", *QUICK, "bash", "go.sh").stdout[0] == mark


def test_a_module_that_is_made_in_each_call_keeps_nothing_alive(oomdoc, script):
    """As transformers makes its loss. With the collector off, a cycle of oomdoc's would show as a leak."""
    script("""
        import gc
        gc.disable()
        def loss_of(x):
            hidden = torch.ones(64, 2**18, device="cuda")
            return nn.MSELoss()(net(x), x) + hidden.mean()
        for step in range(20):
            optimizer.zero_grad()
            loss_of(torch.zeros(4, 1).cuda()).backward()
            optimizer.step()
    """)
    record = oomdoc("fit", *QUICK, "train.py", record=True).record
    assert record["fits"] and record["peak"]["allocated_bytes"] < 2 * 64 * MIB


def test_samples_that_are_slices_of_one_tensor_are_copied_without_it(oomdoc, script):
    script("""
        store = torch.zeros(10**7, 1)
        def joined(samples):
            assert all(one.untyped_storage().data_ptr() == store.data_ptr() or one.untyped_storage().nbytes() < 99
                       for one in samples)
            return torch.cat(samples)
        for x in DataLoader([store[at : at + 1 + at % 3] for at in range(64)], 4, shuffle=True, collate_fn=joined):
            learn(x)
    """)
    assert headline(oomdoc("fit", *QUICK, "train.py")).startswith("✓")


def test_samples_that_are_joined_are_not_all_taken_to_be_the_largest(oomdoc, script):
    """The 64 largest would make 512 rows, which do not fit. An epoch's own batches have about 80."""
    script("""
        samples = [torch.zeros(8 if at % 30 == 0 else 1, 1) for at in range(1920)]
        for x in DataLoader(samples, 64, shuffle=True, collate_fn=torch.cat):
            learn(x)
    """)
    fitted = oomdoc("fit", *QUICK, "train.py", record=True).record["peak"]["allocated_bytes"]
    truth = oomdoc("run", *CARD, "train.py", record=True).record["peak"]["allocated_bytes"]
    assert truth <= fitted < 1.6 * truth

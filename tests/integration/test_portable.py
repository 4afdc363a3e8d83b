"""The portable engine, on whichever torch is installed."""

import dataclasses
import json
import statistics

import pytest

from benchmarks import portable_accuracy as accuracy
from oomdoc.jobs.kinds import Model
from oomdoc.record.cards import find_card
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import MEMORY, MODEL
from oomdoc.search.devices import Devices
from oomdoc.system.units import GIB, MIB
from oomdoc.trials.runner import Listener

# Each case is a batch size, so that one worker runs them all. `x` is 4 MiB of float32 that needs a gradient.
CASES = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def kept_mib(function):
    before = torch.cuda.memory_allocated()
    result = function()
    return round((torch.cuda.memory_allocated() - before) / 2**20)


def cuda_by_every_name(model, x):
    made = [torch.ones(2).cuda(), torch.ones(2, device="cuda"), torch.ones(2).to(0), torch.ones(2).type_as(x),
            torch.tensor([1.0, 1.0], device=x.device), x.new_tensor([1, 1]), torch.ones(2).type(x.type())]
    with torch.device("cuda"):
        made += [torch.ones(2), torch.tensor([1.0, 1.0])]
    assert all(each.is_cuda and each.device == x.device and each.tolist() == [1, 1] for each in made)
    assert kept_mib(lambda: torch.empty(2**20, device="cuda:0")) == 4


def meta_takes_no_memory(model, x):
    with torch.device("meta"):
        assert kept_mib(lambda: nn.Linear(2048, 2048)) == 0 and torch.ones(2).is_meta
    assert kept_mib(lambda: nn.Linear(2048, 2048, device="meta").to_empty(device="cuda")) == 16


def tied_weights_stay_tied(model, x):
    assert model.first.weight is model.second.weight and model.first.weight.is_cuda


def autocast_casts(model, x):
    with torch.autocast("cuda"):
        hidden = model.first(x)
        assert (hidden.dtype, hidden.softmax(-1).dtype, hidden.exp().dtype) == (torch.half, torch.float, torch.float)
        assert torch.addcmul(hidden, hidden, x).dtype == torch.float
        with torch.autocast(x.device.type, enabled=False):
            assert model.first(x).dtype == torch.float
    assert model.first(x).dtype == torch.float


def dropout_keeps_a_byte_each(model, x):
    assert kept_mib(lambda: F.dropout(x)) == 4 + 1


def attention_is_not_quadratic(model, x):
    heads = x.view(1, 4, 4096, 64)
    assert kept_mib(lambda: F.scaled_dot_product_attention(heads, heads, heads)) == 4
    with torch.inference_mode():
        assert kept_mib(lambda: F.scaled_dot_product_attention(heads, heads, heads)) == 4
    assert torch.cuda.max_memory_allocated() < 100 * 2**20
    assert kept_mib(lambda: F.scaled_dot_product_attention(*[heads.double()] * 3)) >= 512  # it has no fused kernel


def small_tensors_have_values(model, x):
    places = torch.arange(10, device="cuda")
    places[[0, 1]] = 7
    assert places[places > 6].tolist() == [7, 7, 7, 8, 9] and places.unique().numel() == 8
    assert x[places[:3]].shape == (3, 1024) and 0 < x.sum().item() < 1 and not x.isnan().any()


def checkpointing_keeps_only_the_output(model, x):
    with torch.autocast("cuda", cache_enabled=False):
        for reentrant in (False, True):
            checkpoint(lambda x: model.first(x.to(x.device)), x, use_reentrant=reentrant).sum().backward()
        assert kept_mib(lambda: checkpoint(lambda: model.first(x).exp().half(), use_reentrant=False)) == 2


def lazy_layers_take_their_shape(model, x):
    layer = nn.LazyLinear(1024).cuda()
    assert layer(x).is_cuda and layer.weight.shape == (1024, 1024)


def index_out_of_range(model, x):
    F.embedding(torch.arange(1025, device="cuda"), x)


def needs_cuda_itself(model, x):
    torch.cuda.CUDAGraph().capture_begin()


def shape_from_data(model, x):
    x[x > 0.5]


CASES = [cuda_by_every_name, meta_takes_no_memory, tied_weights_stay_tied, autocast_casts, dropout_keeps_a_byte_each,
         attention_is_not_quadratic, small_tensors_have_values, checkpointing_keeps_only_the_output,
         lazy_layers_take_their_shape, index_out_of_range, needs_cuda_itself, shape_from_data]


def build_model():
    model = nn.ModuleDict({"first": nn.Linear(1024, 1024), "second": nn.Linear(1024, 1024)})
    model.second.weight = model.first.weight
    return model


def build_batch(batch, size):
    return batch


def compute_loss(model, batch):
    x = torch.rand(1024, 1024, device="cuda", requires_grad=True)
    if batch >= 100:
        CASES[batch - 100](model, x)
    return model.first(x).sum()
"""
CASE_NAMES = CASES.partition("CASES = [")[2].partition("]")[0].replace(",", " ").split()

TAGGER = """
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.head = nn.Embedding(500, 64), nn.Embedding(384, 64), nn.Linear(64, 4096)

    def forward(self, tokens):
        hidden = self.words(tokens) + self.places(torch.arange(tokens.shape[1]).cuda())
        return self.head(hidden)
"""


@pytest.fixture(scope="module")
def run_case(tmp_path_factory):
    path = tmp_path_factory.mktemp("portable") / "cases.py"
    path.write_text(CASES)
    options = Options(str(path), size=(1,), engine="portable")
    with Devices(options, Listener(), Model()) as devices:
        devices.start()
        yield lambda name: devices.verdict_runner.run(dataclasses.replace(options, batch=100 + CASE_NAMES.index(name)))


@pytest.mark.parametrize("name", CASE_NAMES[:-3])
def test_code_written_for_cuda_sees_what_it_would_on_a_card(run_case, name):
    outcome = run_case(name)
    assert outcome.fits, outcome.message
    assert outcome.optimizer_uses_foreach and not outcome.notes


def test_an_index_out_of_range_is_the_models_fault(run_case):
    outcome = run_case("index_out_of_range")
    assert outcome.kind == MODEL and "index 1024 is out of range" in outcome.message
    assert "portable engine" not in outcome.message


def test_what_needs_cuda_itself_is_the_engines_fault(run_case):
    outcome = run_case("needs_cuda_itself")
    assert outcome.kind == MODEL and "cases.py:" in outcome.message
    assert "a limit of the portable engine" in outcome.message


def test_a_guessed_shape_is_admitted(run_case):
    assert "were guessed, at" in run_case("shape_from_data").notes[0]


def test_probe_gives_a_whole_report_labelled_as_an_estimate(oomdoc, write):
    write("tagger.py", TAGGER)
    flags = ["--size", 128, "--batch", 8, "--memory", "1GiB", "--engine", "portable", "--no-fixes"]
    done = oomdoc("probe", "tagger.py", *flags, record=True)
    record, text = done.record, " ".join(done.stdout.split())
    assert (done.returncode, record["engine"], record["ceilings"]["size"]) == (0, "portable", [384])
    assert "an estimate" in text and "virtual GPU" in text
    assert record["peak"]["host_bytes"] == 0
    assert sum(each["bytes"] for each in record["categories"]) == record["peak"]["device_bytes"]
    scores_bytes = 8 * 128 * 4096 * 4
    assert any(each["name"] == "head" and each["bytes"] >= scores_bytes for each in record["modules"])
    assert record["lines"][0]["line"] == 11
    scores = {"line": 11, "bytes": scores_bytes, "category": "activations"}
    assert any(scores.items() <= each.items() for each in record["tensors"])
    # The scores, their log-softmax and a gradient of each take 8 MiB a sequence.
    assert 0.7 < record["ceilings"]["batch"] * 8 * MIB / record["device"]["usable_bytes"] < 1


@pytest.mark.parametrize("flags", [["--compile"], ["--ddp", 2], ["--fsdp", 2]], ids=lambda flags: flags[0])
def test_a_flag_that_it_cannot_honour_is_refused(oomdoc, write, flags):
    done = oomdoc("probe", write("tagger.py", TAGGER), "--engine", "portable", *flags)
    assert done.returncode == 2 and f"cannot measure {flags[0]}" in done.stderr


@pytest.mark.virtual
def test_it_stays_close_to_the_virtual_engine():
    results = accuracy.on_both_engines(accuracy.own_cases(), find_card("A100 80GB"))
    assert [outcome.message for pair in results for outcome in pair if not outcome.fits] == []
    for figure in ("allocated", "tensors"):
        errors = [abs(accuracy.error(figure, *pair)) for pair in results]
        assert statistics.median(errors) <= 0.02 and max(errors) <= 0.10, (figure, errors)


def trials_without_fork(monkeypatch, path, trials, printed, engine="portable"):
    monkeypatch.setenv("OOMDOC_NO_FORK", "1")
    monkeypatch.setenv("OOMDOC_DEBUG", "1")  # which passes on what every trial prints
    options = Options(str(path), size=(1,), engine=engine)
    with Devices(options, Listener(on_output=printed.append), Model()) as devices:
        devices.start()
        return [devices.verdict_runner.run(dataclasses.replace(options, batch=batch), watched=True) for batch in trials]


LOGGING_MODEL = """
import os, sys, json, torch, helper

helper.imports += 1
print("imported", json.dumps([os.getpid(), helper.imports]), flush=True)

net = torch.nn.Linear(1024, 1024).cuda()

def build_batch(batch, size):
    return torch.empty(batch, 1024, device="cuda")
"""


def logged_imports(printed):
    return [json.loads(line.removeprefix("imported")) for line in printed if line.startswith("imported")]


def test_without_fork_one_process_serves_fresh_trials(monkeypatch, write):
    printed = []
    write("helper.py", "imports = 0")
    path = write("model.py", LOGGING_MODEL)
    first, too_large, again = trials_without_fork(monkeypatch, path, [1023, 8 * GIB // 1024, 1024], printed)
    assert too_large.kind == MEMORY and too_large.failure.requested_bytes == 32 * GIB
    assert first.fits and 0 <= again.allocated_bytes - first.allocated_bytes < MIB // 4
    imports = logged_imports(printed)
    assert len(imports) == 4 and all(each == [imports[0][0], 1] for each in imports)


@pytest.mark.parametrize(
    "misdeed",
    ["json.kept = net", "assert not hasattr(json, 'registered'); json.registered = True"],
    ids=["leaves a tensor", "cannot run twice"],
)
def test_without_fork_a_spoiled_process_is_replaced(monkeypatch, write, misdeed):
    printed = []
    write("helper.py", "imports = 0")
    (outcome,) = trials_without_fork(monkeypatch, write("model.py", LOGGING_MODEL + misdeed), [8], printed)
    assert outcome.fits, outcome.message
    assert len({pid for pid, _ in logged_imports(printed)}) == 2


@pytest.mark.virtual
def test_without_fork_the_virtual_engine_still_measures(monkeypatch, write):
    write("helper.py", "imports = 0")
    (outcome,) = trials_without_fork(monkeypatch, write("model.py", LOGGING_MODEL), [8], [], engine="virtual")
    assert outcome.fits and outcome.allocated_bytes > 4 * 4 * MIB

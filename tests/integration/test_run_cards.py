"""`run` on several cards and ranks, and the figures of scripts with several models. Expected sizes are arithmetic."""

import importlib.util

import pytest
from devices import as_real_gpu

from oomdoc.system.units import MIB

pytestmark = pytest.mark.virtual

LAYER = 2048 * 2048
START = """
import copy, io, os, torch, torch.distributed as dist
from torch import nn
def layers(count):
    return nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(count)])
def train(model, call=None, batch=8):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        (call or model)(torch.randn(batch, 2048, device="cuda")).sum().backward()
        optimizer.step()
"""
TWO_HALVES = """
halves = nn.ModuleList([layers(1).to("cuda:0"), layers(3).to("cuda:1")])
train(halves, lambda batch: halves[1](halves[0](batch).to("cuda:1")))
"""
RESUME = """
rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
model, saved = layers(2).cuda(), [io.BytesIO()]
torch.save(model.state_dict(), saved[0])
dist.broadcast_object_list(saved, device=torch.device("cpu"))
model.load_state_dict(torch.load(io.BytesIO(saved[0].getvalue()){}))
train(nn.parallel.DistributedDataParallel(model, device_ids=[rank]))
"""
LOADING_LINE = len((START + RESUME).lstrip().splitlines()) - 1


@pytest.fixture
def run(oomdoc, write):
    def run_script(body, *flags, **options):
        write("train.py", START + body)
        return oomdoc("run", *flags, "train.py", record=True, **options)

    return run_script


def mib(record, name, key="categories"):
    return next(each["bytes"] for each in record[key] if each["name"] == name) / MIB


@pytest.mark.parametrize("is_real", [False, True])
def test_each_card_has_a_report_and_the_fullest_leads(run, is_real):
    done = run(TWO_HALVES, env=as_real_gpu(OOMDOC_CARD_COUNT="2")) if is_real else run(TWO_HALVES, "--gpus", 2)
    first, (second,) = done.record, done.record["others"]
    assert (first["device"]["index"], second["device"]["index"]) == (1, 0)
    assert second["engine"] == ("cuda" if is_real else "virtual")
    assert [mib(first, name) for name in ("parameters", "gradients", "optimizer")] == [48, 48, 96]
    assert [mib(second, name) for name in ("parameters", "gradients", "optimizer")] == [16, 16, 32]
    for card in (first, second):
        assert sum(each["bytes"] for each in card["categories"]) == card["peak"]["device_bytes"]
    assert first["workload"]["parameters"] == 4 * LAYER
    assert "cuda:0" in done.stdout and "about cuda:1" in done.stdout


def test_the_card_that_ran_out_is_named(run, tmp_path):
    record = run(TWO_HALVES, "--gpus", 2, "--gpu", "T4", "--memory", "300MiB", "--html", "page.html").record
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "GPU 0" in page and "Healthy" not in page
    assert (record["fits"], record["device"]["index"], record["others"][0]["fits"]) == (False, 1, True)
    assert record["peak"]["at_failure"] and record["failure"]["requested_bytes"] == 16 * MIB
    assert "cuda:1 is full" in record["findings"][0]["message"]


def test_data_parallel_copies_the_model_to_the_other_cards(run):
    done = run("train(nn.DataParallel(layers(2).cuda()), batch=30000)", "--gpus", 3)
    assert done.returncode == 0, done.stderr
    assert [each["device"]["index"] for each in done.record["others"]] == [1, 2]
    # The peak is in backward, which needs no copy of the first layer's weights.
    assert [(mib(each, "parameters"), mib(each, "optimizer")) for each in done.record["others"]] == [(16, 0)] * 2
    assert done.record["workload"]["parameters"] == 2 * LAYER


@pytest.mark.parametrize(
    "sharding",
    [
        "model = layers(4); [fsdp.fully_shard(each) for each in [*model, model]]",
        "model = fsdp.FullyShardedDataParallel(layers(4), device_id=0)",
    ],
)
def test_one_rank_of_fsdp_has_its_share_of_the_state(run, sharding):
    body = f'from torch.distributed import fsdp\ndist.init_process_group("nccl")\n{sharding}\ntrain(model)'
    record = run(body, "--ranks", 4).record
    assert (record["run"]["ended"], record["workload"]["parameters"]) == ("finished", 4 * LAYER)
    assert mib(record, "optimizer") == 2 * 64 / 4
    assert not [note for note in record["notes"] if "failed" in note]


def test_a_script_that_spawns_its_ranks_runs_the_first(run):
    body = """
def main(rank, count):
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=count)
    print("rank", dist.get_rank(), "of", dist.get_world_size(dist.new_group(backend="gloo")))
    train(nn.parallel.DistributedDataParallel(layers(2).to(rank)))
torch.multiprocessing.spawn(main, (torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
"""
    done = run(body, "--ranks", 4)
    assert done.stdout.startswith("rank 0 of 4\n"), done.stderr
    assert mib(done.record, "gradients") == 2 * 32  # DDP's buckets are a second copy


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero_3_is_counted_whole_and_compiles_nothing(run):
    body = """
import deepspeed
config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"},
          "zero_optimization": {"stage": 3, "reduce_bucket_size": 2**22}}
model = layers(4)
engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
for _ in range(3):
    engine.backward(engine(torch.randn(4, 2048, device="cuda", dtype=torch.bfloat16)).sum())
    engine.step()
"""
    done = run(body, "--ranks", 4, timeout=100)
    assert done.returncode == 0, done.stderr
    assert done.record["workload"]["parameters"] == 4 * LAYER
    assert mib(done.record, "optimizer") == 12 * 4 * LAYER / 4 / MIB


@pytest.mark.parametrize(("argument", "lines"), [("", [LOADING_LINE]), (', map_location="cpu"', [])])
def test_one_rank_foresees_a_load_onto_the_first_card(run, argument, lines):
    findings = run(RESUME.format(argument), "--ranks", 4).record["findings"]
    assert [(each["kind"], each["line"], each["bytes"]) for each in findings] == [
        ("wrong_device", line, 3 * 32 * MIB) for line in lines
    ]


def test_a_rank_is_seen_on_the_first_card(run):
    body = """
torch.cuda.set_device(1)
model, file = layers(2).cuda(), io.BytesIO()
torch.save(layers(2).state_dict(), file)
model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cuda:0"))
train(model)
"""
    record = run(body, env={"LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}).record
    (finding,) = record["findings"]
    assert (finding["kind"], finding["line"]) == ("wrong_device", len((START + body).lstrip().splitlines()) - 1)
    assert finding["bytes"] == 32 * MIB + record["device"]["context_bytes"]
    assert record["device"]["index"] == 1 and not finding["caution"]


def test_a_rank_that_computes_on_two_cards_is_on_the_right_ones(run):
    assert not run(TWO_HALVES, env={"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "2"}).record["findings"]


def test_simulated_ranks_are_refused_on_a_real_card(oomdoc, write):
    """Nothing would keep the meaningless results of their collectives from the user's files."""
    write("train.py", START)
    done = oomdoc("run", "--ranks", 2, "train.py", env=as_real_gpu())
    assert done.returncode == 2 and "--gpu" in done.stderr


def test_the_trained_model_is_counted_and_frozen_ones_are_parameters(run):
    body = """
class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = layers(1), layers(2)
coder, model = Coder().cuda().requires_grad_(False), layers(1).cuda()
average = copy.deepcopy(model).requires_grad_(False)
def step(batch):
    average[0].weight.lerp_(model[0].weight.detach(), 0.01)
    return model(coder.encoder(batch))
train(model, step)
"""
    done = run(body)
    others = [{"name": "Coder", "parameters": 3 * LAYER}, {"name": "Sequential", "parameters": LAYER}]
    assert (done.record["workload"]["parameters"], done.record["workload"]["models"]) == (LAYER, others)
    assert mib(done.record, "parameters") == 5 * 16
    assert "Coder (12.6 M parameters)" in " ".join(done.stdout.split())


def test_a_start_up_peak_does_not_hide_that_of_the_steps(run, tmp_path):
    done = run('torch.empty(2**28, device="cuda")\ntrain(layers(2).cuda())', "--html", "page.html")
    record = done.record
    assert (record["peak"]["phase"], record["peak"]["allocated_bytes"]) == ("setup", 1024 * MIB)
    assert (record["steps_peak"]["phase"], mib(record, "optimizer", "steps_categories")) == ("optimizer", 64)
    assert sum(each["bytes"] for each in record["steps_categories"]) == record["steps_peak"]["device_bytes"]
    for report in (done.stdout, (tmp_path / "page.html").read_text("utf-8")):
        assert "before training" in report and "at the peak of the steps" in report


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_paged_optimizer_keeps_its_state_on_the_host(run):
    record = run(
        "import bitsandbytes\ntorch.optim.Adam = bitsandbytes.optim.PagedAdamW\ntrain(layers(2).cuda())"
    ).record
    assert (record["peak"]["host_bytes"], mib(record, "optimizer")) == (2 * 32 * MIB, 0)

"""On a real card `run` stops recording stacks while steps repeat. Its reports are compared with `--every-step`."""

import pytest
from devices import as_real_gpu

pytestmark = pytest.mark.virtual

LOOP = """
import torch
{start}
model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU(), torch.nn.Conv2d(16, 4, 3)).cuda()
optimizer, kept = torch.optim.Adam(model.parameters()), []
for step in range(60):
    optimizer.zero_grad()
    images = torch.randn(8, 3, {side}, 96, device="cuda")
    output = model(images)
    boxes = torch.rand({boxes}, 4, device="cuda")
    overlaps = boxes[:, None] * boxes[None]
    (output.mean() + overlaps.mean()).backward()
    optimizer.step()
    {end}
requests = [each for each in torch.cuda.memory._snapshot()["device_traces"][0] if each["action"] == "alloc"]
print("stacks", any(each.get("frames") for each in requests[-100:]))
"""
OVERLAPS_LINE = 10
MISSED = "--every-step"


@pytest.fixture
def run(oomdoc, write):
    def run_loop(*flags, start="", side=96, boxes=200, end="", total_mib=4096):
        write("train.py", LOOP.format(start=start, side=side, boxes=boxes, end=end))
        return oomdoc("run", *flags, "train.py", env=as_real_gpu(total_mib), record=True)

    return run_loop


def test_a_steady_job_coasts_and_gets_the_same_report(run):
    end = "kept.append(output.detach().sum())"  # so that the highest peak is the last step's
    coasted, whole = run(end=end), run("--every-step", end=end)
    assert "stacks False" in coasted.stdout and "stacks True" in whole.stdout
    for key in ("peak", "categories", "modules", "lines", "findings", "notes"):
        assert coasted.record[key] == whole.record[key], key


@pytest.mark.parametrize(
    "reason", [{"total_mib": 290}, {"start": "torch.cuda.memory._record_memory_history(stacks='python')"}]
)
def test_a_full_card_and_a_script_that_records_for_itself_keep_their_stacks(run, reason):
    done = run(**reason)
    assert "stacks True" in done.stdout and done.record["fits"]


def test_a_larger_input_is_seen_whole(run):
    done = run(side="960 if step == 40 else 96")
    assert done.record["peak"]["step"] == 41
    assert done.record["modules"][0]["bytes"] >= 8 * 16 * 958 * 94 * 4
    assert MISSED not in done.stdout


def test_a_leak_that_starts_late_gets_its_line(run):
    (finding,) = run(end="kept += [overlaps] if step > 30 else []").record["findings"]
    assert (finding["kind"], finding["holder"]) == ("leak", "kept")
    assert (
        f"train.py:{OVERLAPS_LINE}" in f"{finding['file']}:{finding['line']} {finding['message']} {finding['evidence']}"
    )


def test_a_failure_without_warning_is_still_explained(run):
    boxes = "20_000 if step == 40 else 200"
    coasted, whole = run(boxes=boxes).record, run("--every-step", boxes=boxes).record
    assert (coasted["failure"]["line"], coasted["failure"]["shape"]) == (OVERLAPS_LINE, [20_000, 20_000, 4])
    for key in ("failure", "categories", "modules", "findings"):
        assert coasted[key] == whole[key], key


def test_a_peak_without_warning_says_what_it_lacks(run):
    done = run(boxes="5_000 if step == 40 else 200")
    assert done.record["peak"]["allocated_bytes"] > 5_000**2 * 16
    assert MISSED in " ".join(done.record["notes"])

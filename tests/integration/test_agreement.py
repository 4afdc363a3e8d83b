"""One table of jobs, each run through `probe`, `fit` and `run`. All three must give the same answer.

A job is a model file. `fit` and `run` get it in a plain loop, which `run` follows to its end: that is the truth.
"""

import textwrap
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.virtual

# A job replaces some of these.
USUAL_PARTS = """
import collections, torch, torch.nn.functional as F
from torch import nn
def convolutions(count, first=3):
    layers = [nn.Conv2d(32 if index else first, 32, 3, padding=1) for index in range(count)]
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.Tanh())])
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = convolutions(3)
    def forward(self, images):
        return self.layers(images)
def build_model():
    return Net()
def build_batch(batch, size):
    return torch.zeros(batch, 3, 128, 128)
def compute_loss(model, batch):
    return model(batch).mean()
def build_optimizer(model):
    return torch.optim.Adam(model.parameters())
"""
PLAIN_LOOP = """
import sys
from torch.utils.data import DataLoader
from job import build_batch, build_model, build_optimizer, compute_loss
model = build_model().cuda()
optimizer = build_optimizer(model)
batch_size = int(sys.argv[1])
def step(batch):
    optimizer.zero_grad()
    compute_loss(model, batch).backward()
    optimizer.step()
for samples in DataLoader(range(int(sys.argv[2]) * batch_size), batch_size):
    step(build_batch(len(samples), None).cuda())
"""


class Job(NamedTuple):
    batch: int
    fits: bool
    findings: list[str]
    parts: str = ""
    steps: int = 6
    has_one_peak: bool = True  # a leak's depends on how long the job is, which a model does not say


def keeps_outputs(holder, keeping="self.kept.append(result.detach())"):
    return f"""
        class Net(Net):
            def __init__(self):
                super().__init__()
                self.kept = {holder}
            def forward(self, images):
                result = self.layers(images)
                {keeping}
                return result
    """


JOBS = {
    "healthy": Job(8, True, []),
    "a batch that is too large": Job(128, False, []),
    "the last 20 outputs in a deque": Job(4, True, [], keeps_outputs("collections.deque(maxlen=20)"), steps=2000),
    "the last 100 outputs in a deque": Job(1, True, [], keeps_outputs("collections.deque(maxlen=100)"), steps=2000),
    "a list that is trimmed": Job(
        4, True, [], keeps_outputs("[]", "self.kept.append(result.detach()); del self.kept[:-12]"), steps=2000
    ),
    "a list that only grows": Job(2, True, ["leak"], keeps_outputs("[]"), steps=40, has_one_peak=False),
    "a small leak": Job(
        8, True, ["leak"], keeps_outputs("[]", "self.kept.append(result.data[0, 0].clone())"), 40, has_one_peak=False
    ),
    "a backbone that was never frozen": Job(8, True, ["needless_graph"], """
        def build_model():
            return nn.Sequential(convolutions(8), convolutions(1, 32))
        def build_optimizer(model):
            return torch.optim.Adam(model[1].parameters())
    """),
    "a teacher with gradients on": Job(8, True, ["grad_in_eval"], """
        def build_model():
            return nn.ModuleDict({"student": convolutions(2), "teacher": convolutions(4)})
        def compute_loss(model, batch):
            target = model.teacher(batch).detach()
            return F.mse_loss(model.student(batch), target)
    """),
    "tensors that no step uses": Job(8, True, ["idle_tensors"], """
        def build_model():
            global spare
            spare = torch.ones(50_000_000, device="cuda")
            return Net()
    """),
    "an odd head size": Job(2, False, ["attention_fallback"], """
        class Net(nn.Linear):
            def forward(self, tokens):
                heads = super().forward(tokens).unflatten(2, (8, 30)).transpose(1, 2)
                return F.scaled_dot_product_attention(heads, heads, heads)
        def build_model():
            return Net(8, 240)
        def build_batch(batch, size):
            return torch.zeros(batch, 3000, 8)
    """),
    "the logits": Job(8, False, ["large_loss"], """
        def build_model():
            return nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 32000))
        def build_batch(batch, size):
            return torch.zeros(batch, 384, dtype=torch.long)
        def compute_loss(model, batch):
            return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
    """),
}  # fmt: skip


def findings_of(record):
    """`run` alone says that the card is full. The other two show what fits instead."""
    return [(each["kind"], each["holder"]) for each in record["findings"] if each["kind"] != "card_full"]


@pytest.mark.parametrize("name", JOBS)
def test_probe_fit_and_run_agree(oomdoc, write, name):
    job, card = JOBS[name], ("--memory", "1GiB")
    write("job.py", USUAL_PARTS + textwrap.dedent(job.parts))
    write("train.py", PLAIN_LOOP)
    quick = (*card, "--no-search", "--no-fixes")
    # Each of these jobs has settled by step 150, so `run` is spared the rest.
    truth = oomdoc("run", *card, "train.py", job.batch, min(job.steps, 150), record=True).record
    fitted = oomdoc("fit", *quick, "train.py", job.batch, job.steps, record=True).record
    probed = oomdoc("probe", "job.py", *quick, "--batch", job.batch, record=True).record

    assert (truth["fits"], [kind for kind, _ in findings_of(truth)]) == (job.fits, job.findings)
    for record in (fitted, probed):
        assert (record["fits"], findings_of(record)) == (truth["fits"], findings_of(truth)), record["command"]
    if not job.fits:  # the other two say what it needs, so it must run to its end
        assert fitted["failure"]["requested_bytes"] == probed["failure"]["requested_bytes"]
        truth = oomdoc("run", "--memory", "64GiB", "train.py", job.batch, job.steps, record=True).record
    for record in (fitted, probed) if job.has_one_peak else (fitted,):
        assert record["peak"]["tensor_bytes"] == pytest.approx(truth["peak"]["tensor_bytes"], rel=0.01)

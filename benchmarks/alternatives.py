"""oomdoc beside what a user would pick instead: python -m benchmarks.alternatives

The truth is the allocated peak that others measured on real cards (see real_gpus/). Each tool runs in a fresh process,
and its time includes importing torch. Lightning's batch-size finder runs on the virtual GPU.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from oomdoc.engines.virtual import build
from oomdoc.record.cards import find_card

# name, model, batch, autocast dtype, optimizer, card, allocated MiB on that card
CASES = [
    ("ampdemo-tf32", "torchvision:resnet50", 256, None, "sgd-momentum", "A100 80GB", 21399),
    ("ampdemo-fp16", "torchvision:resnet50", 256, "fp16", "sgd-momentum", "A100 80GB", 11210),
    ("preflight-resnet50-b32", "torchvision:resnet50", 32, "bf16", "adamw", "T4", 1755),
    ("memrun-timm_vit-b32-224-fp", "timm:vit_huge_patch14_clip_224", 32, None, "adam", "H100", 28316),
    ("memrun-timm_vit-b64-224-mp", "timm:vit_huge_patch14_clip_224", 64, "fp16", "adam", "H100", 32346),
]
FINDER_CASES = [("resnet50", "RTX 3090"), ("vit_b_16", "T4")]

PREAMBLE = """
import sys, json, torch, torch.nn.functional as F
target, batch, mixed, optimizer_name = json.loads(sys.argv[1])
library, name = target.split(":")
def build_model():
    if library == "timm":
        import timm
        return timm.create_model(name, num_classes=1000)
    import torchvision
    return torchvision.models.get_model(name)
"""
TORCHINFO = """
import torchinfo
with torch.device("meta"):
    model = build_model()
summary = torchinfo.summary(model, (batch, 3, 224, 224), device="meta", mode="train", verbose=0)
print(summary.total_input + summary.total_output_bytes + summary.total_param_bytes)
"""
MEMTRACKER = """
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools import MemTracker
with torch.device("meta"):  # timm's constructors call .item(), which fake tensors refuse
    model = build_model()
mode = FakeTensorMode(allow_non_fake_inputs=True)
with mode, torch.device("cuda"):
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(torch.empty(weight.shape)))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.empty(buffer.shape, dtype=buffer.dtype))
    make = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}.get(optimizer_name)
    settings = {"fused": True} if make else {"momentum": 0.9}  # plain Adam calls .item(), which fake tensors refuse
    optimizer = (make or torch.optim.SGD)(model.parameters(), **settings)
    tracker = MemTracker()
    tracker.track_external(model, optimizer)
    with tracker:
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16 if mixed == "fp16" else torch.bfloat16, enabled=bool(mixed)):
                loss = F.cross_entropy(model(torch.rand(batch, 3, 224, 224)), torch.zeros(batch, dtype=torch.long))
            loss.backward()
            optimizer.step()
            tracker.reset_mod_stats()
print(tracker.get_tracker_snapshot("peak")[torch.device("cuda", 0)]["Total"])
"""
FINDER = """
import lightning
from lightning.pytorch.tuner import Tuner
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batch_size, self.tried = build_model(), 2, set()
    def train_dataloader(self):
        self.tried.add(self.batch_size)
        return torch.utils.data.DataLoader(range(10**6), batch_size=self.batch_size)
    def training_step(self, indices, _):
        images = torch.rand(len(indices), 3, 224, 224, device="cuda")
        return F.cross_entropy(self.net(images), torch.zeros_like(indices))
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
module = Module()
trainer = lightning.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False)
found = Tuner(trainer).scale_batch_size(module, mode="binsearch", margin=0)
print(json.dumps([found, len(module.tried - {found}) + 1]))
"""


def on_card(name: str) -> dict[str, str]:
    card = find_card(name)
    settings = {"TOTAL_BYTES": card.total_bytes, "CONTEXT_BYTES": card.context_bytes,
                "MULTIPROCESSORS": card.multiprocessors, "CAPABILITY": card.compute_capability,
                "CODE_CAPABILITY": card.compute_capability}  # fmt: skip
    return build.environment() | {f"OOMDOC_CARD_{key}": str(value) for key, value in settings.items()}


def timed(arguments: list[str], environment: dict[str, str]) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], cwd=folder, env=os.environ | environment, capture_output=True, text=True
        )
    if not done.stdout:
        sys.exit(done.stderr)
    return done.stdout, time.perf_counter() - started


def probe(target: str, flags: list[str], environment: dict[str, str]) -> tuple[dict, float]:
    package = {"PYTHONPATH": str(Path(__file__).resolve().parent.parent)}
    output, seconds = timed(
        ["-m", "oomdoc", "probe", target, "--size", "224", "--no-fixes", "--json", "-", *flags], environment | package
    )
    return json.loads(output), seconds


def main() -> None:
    print("| Case | Real, MiB | oomdoc | MemTracker | torchinfo |\n|---|---|---|---|---|")
    for name, target, batch, mixed, optimizer, card, real_mib in CASES:
        flags = [
            "--batch",
            str(batch),
            "--gpu",
            card,
            "--optimizer",
            optimizer,
            "--no-search",
            "--arg",
            "num_classes=1000",
        ]
        record, seconds = probe(target, flags + ["--precision", f"amp-{mixed}"] * bool(mixed), {})
        results = [(record["peak"]["allocated_bytes"], seconds)]
        # Fake CUDA tensors still need a device for backward, so MemTracker gets the virtual one.
        for code, environment in ((MEMTRACKER, on_card(card)), (TORCHINFO, {})):
            output, seconds = timed(["-c", PREAMBLE + code, json.dumps([target, batch, mixed, optimizer])], environment)
            results.append((int(output.split()[-1]), seconds))
        cells = (f"{size / 2**20 / real_mib - 1:+.1%} in {seconds:.1f} s" for size, seconds in results)
        print(f"| {name} | {real_mib:,} | {' | '.join(cells)} |", flush=True)
    print("\n| Model, card | oomdoc, batch and size | Lightning, batch only |\n|---|---|---|")
    for model, card in FINDER_CASES:
        record, seconds = probe(f"torchvision:{model}", ["--engine", "cuda"], on_card(card))
        ours = f"{record['ceilings']['batch']} in {record['ceilings']['trials']} trials, {seconds:.1f} s"
        output, seconds = timed(
            ["-c", PREAMBLE + FINDER, json.dumps([f"torchvision:{model}", 0, None, None])], on_card(card)
        )
        found, trials = json.loads(output.splitlines()[-1])
        print(f"| {model}, {card} | {ours} | {found} in {trials} trials, {seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    main()

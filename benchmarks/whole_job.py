"""What it costs to follow a long job to its end: python -m benchmarks.whole_job

The job is ResNet-50, for 90 epochs of a million images, with validation and a checkpoint after each. It needs
torchvision, and Linux.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
import torch, torchvision
from torch.utils.data import DataLoader, Dataset

class Images(Dataset):
    def __init__(self, count):
        self.count = count
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        return torch.rand(3, 224, 224), index % 1000

model = torchvision.models.resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 30)
training = DataLoader(Images(1_000_000), batch_size=256, shuffle=True, num_workers=2)
held_out = DataLoader(Images(50_000), batch_size=256, num_workers=2)
for epoch in range(90):
    model.train()
    for step, (images, labels) in enumerate(training):
        loss = torch.nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0:
            print(epoch, step, loss.item())
    model.eval()
    with torch.no_grad():
        correct = 0
        for images, labels in held_out:
            correct += (model(images.cuda()).argmax(1) == labels.cuda()).sum().item()
    schedule.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"epoch-{epoch}.pt")
"""
RUN = ("run", "--steps", "3")
FIT = ("fit", "--no-search", "--no-fixes")
TARGET_RATIO = 3
TARGET_MB = 1000
ROUNDS = 3
POLL_SECONDS = 0.25


def disk_mb(folder: Path) -> float:
    """What its files really take, which for one with holes is less than its length."""
    printed = subprocess.run(["du", "-sk", folder], capture_output=True, text=True, check=False).stdout
    return int(printed.split()[0]) * 1024 / 10**6


def cost_of(words: tuple[str, ...], folder: Path) -> tuple[float, float]:
    """The command's seconds, and the most megabytes that its temporary files took."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "oomdoc", *words, "--gpu", "A100 40GB", "--json", "record.json", "train.py"]
        started = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, env=os.environ | {"TMPDIR": scratch}, stdout=subprocess.DEVNULL)
        most_mb = 0.0
        while child.poll() is None:
            most_mb = max(most_mb, disk_mb(Path(scratch)))
            time.sleep(POLL_SECONDS)
        if child.returncode:
            sys.exit(f"oomdoc {words[0]} ended with status {child.returncode}.")
        return time.perf_counter() - started, most_mb


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "train.py").write_text(JOB)
        # The commands take turns, so that a machine whose speed drifts slows both alike.
        rounds = [(cost_of(RUN, folder), cost_of(FIT, folder)) for _ in range(ROUNDS)]
        coverage = json.loads((folder / "record.json").read_text())["coverage"]
    run_seconds = statistics.median(run[0] for run, _ in rounds)
    fit_seconds = statistics.median(fit[0] for _, fit in rounds)
    print(f"run --steps 3: {run_seconds:.1f} s")
    print(f"fit: {fit_seconds:.1f} s, a ratio of {fit_seconds / run_seconds:.1f}; the target is {TARGET_RATIO}")
    print(f"Temporary files: {max(fit[1] for _, fit in rounds):.0f} MB; the target is under {TARGET_MB}")
    print(f"Seen: {', '.join(coverage['tried'])}. Unseen: {len(coverage['unseen'])}")


if __name__ == "__main__":
    main()

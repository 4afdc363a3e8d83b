"""Training scripts whose memory changes at a random step or epoch. Each is short enough to be run uncut."""

import random
import textwrap

_START = """
import collections, itertools, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
net = nn.Sequential(nn.Linear(16, 2048), nn.Tanh(), nn.Linear(2048, 2048), nn.Tanh(), nn.Linear(2048, 1)).cuda()
net[:3].requires_grad_(False)
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
loader = DataLoader(TensorDataset(torch.zeros(1, 16).expand({batches}, -1)), 1)
class State:
    step = at = last = 0
state, rows, kept, recent = State(), 256, [], collections.deque(maxlen={window})
def learn(x):
    [torch.empty(1, device="cuda") for _ in range(60)]  # which makes a step count as much as a larger model's
    out = net(x.cuda().expand(rows, -1))
    out.mean().backward()
    if state.step % {accumulate} == 0:
        optimizer.step()
        optimizer.zero_grad()
@torch.no_grad()
def sample(count):
    net(torch.zeros(count, 16, device="cuda"))
def block(kib):
    return torch.empty(kib * 256, device="cuda")
def cycle():
    while True:
        yield from loader
"""
# Each ends with the body of one step at this indent, in which `epoch` and `x` are set.
_LOOPS = (
    "for epoch in range({epochs}):\n    for (x,) in loader:",
    "for epoch in range({epochs}):\n    for index, (x,) in enumerate(loader):",
    "for epoch in range({epochs}):\n    for index in range({batches}):\n        x = torch.zeros(1, 16)",
    "batches = cycle()\nif True:\n    while state.step < {steps}:\n"
    "        (x,), epoch = next(batches), state.step // {batches}",
    "if True:\n    for index, (x,) in zip(range({steps}), cycle()):\n        epoch = index // {batches}",
    "for epoch in itertools.count():\n    if epoch == {epochs}: break\n    for (x,) in iter(loader):",
)
_CHANGES = (
    "if state.step == {step}: sample({rows})",
    "if state.step % {period} == 0: sample({rows})",
    "if state.step % 10 == 0 and state.step > {step}: sample({rows})",
    "if state.step in {{{step}, 10**9}}: rows = {rows}",
    "if state.step >= {step}: rows = {rows}",
    "rows = {rows} if {step} <= state.step < {step} + 5 else 256",
    "if epoch == {epoch}: net.requires_grad_(True)",
    "rows = {rows} if epoch == {epoch} else 256",
    "if state.step > {step}: kept.append(block(64))",
    "if state.step % {period} == 0: kept.append(block(2048))",
    "recent.append(block(128))",
    "kept.append(block(128))\nif len(kept) == {window}: kept.clear()",
    "kept.append(block(128))\nif len(kept) > {window}: kept.pop(0)",
    "kept.append(block(128))\nif state.step % {window} == 0: kept = []\nif state.step == {step}: sample({rows})",
    "kept.append(block(128))\nif state.step % {window} == 0: kept.clear()\nif epoch == {epoch}: rows = {rows}",
    "rows = 256 + state.step * {rows} // {steps}",
    "rows = 256 * (1 + min(epoch, {epoch}))",
    "state.now = block(128)\nrecent.append((state.last, state.now))\nstate.last = state.now",
    "if len(kept) < {window}: kept.append(None)\nkept[state.at] = block(128)\nstate.at = (state.at + 1) % {window}\n"
    "assert kept[-1] is not None",
)


def job(seed):
    """Successive seeds go through the kinds of change, and of loop."""
    draw = random.Random(seed)
    epochs, batches = draw.randint(5, 8), draw.randint(60, 100)
    steps = epochs * batches
    numbers = {
        "epochs": epochs,
        "batches": batches,
        "steps": steps,
        "step": draw.randint(steps // 2, steps - 20),
        "epoch": draw.randint(2, epochs - 1),
        "period": draw.randint(batches, steps // 2),
        "rows": draw.randint(2000, 8000),
        "window": draw.randint(20, 200),
        "accumulate": draw.choice([1, 1, 2, 4]),
    }
    body = f"state.step += 1\n{_CHANGES[seed % len(_CHANGES)]}\nlearn(x)\n"
    loop = _LOOPS[seed % len(_LOOPS)]
    return f"{_START}{loop}\n{textwrap.indent(body, ' ' * 8)}sample(300)\n".format(**numbers)

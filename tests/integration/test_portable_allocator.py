"""The model of the caching allocator, against PyTorch's own on the virtual device."""

import importlib.metadata
import json
import os
import random
import subprocess
import sys

import pytest

from oomdoc.engines.portable import trace
from oomdoc.engines.virtual import build
from oomdoc.system.units import GIB, MIB
from oomdoc.trace.allocator import Allocator
from oomdoc.trace.ledger import Ledger

CAPACITY_BYTES = GIB
TOTAL_BYTES = 8 * GIB  # so that one expandable segment does: the order of several is up to the driver
SEEDS = range(12)
TORCH_VERSION = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))

REPLAY_IN_TORCH = """
import json, sys, torch
from oomdoc.compat.cuda import configure_allocator
from oomdoc.record.cards import Card
from oomdoc.engines.virtual import runtime

capacity, total, programs = json.load(sys.stdin)
runtime.insert(Card("test", 86, 82, total, 0, total - capacity))
results = {}
for expandable in (False, True):
    if expandable:
        configure_allocator("expandable_segments:True")
    for seed, program in enumerate(programs):
        live, states = {}, []
        for name, size in program:
            if size:
                try:
                    live[name] = torch.empty(size, dtype=torch.uint8, device="cuda")
                except torch.cuda.OutOfMemoryError:
                    pass
            elif name is None:
                torch.cuda.empty_cache()
            else:
                live.pop(name, None)
            stats = torch._C._cuda_memoryStats(0)
            states.append([len(live), *(stats[key]["all"]["current"] for key in ("allocated_bytes", "reserved_bytes"))])
        results[f"{expandable} {seed}"] = states
        live.clear()
        torch.cuda.empty_cache()
json.dump(results, sys.stdout)
"""


def program(seed):
    """(name, bytes) allocates, (name, 0) frees, and (None, 0) empties the cache. It overfills the card at times."""
    chance, names, steps = random.Random(seed), [], []
    edges = [edge + offset for edge in (512, MIB, 10 * MIB, 19 * MIB, 20 * MIB) for offset in (-1, 0, 1)]
    for name in range(400):
        if chance.random() < 0.02:
            steps.append((None, 0))
        elif names and chance.random() < 0.42:
            steps.append((names.pop(chance.randrange(len(names))), 0))
        else:
            size = chance.choice(
                [chance.choice(edges), int(2 ** chance.uniform(4, 22)), int(2 ** chance.uniform(22, 29))]
            )
            steps.append((name, size))
            names.append(name)
    return steps


def replay(allocator, steps):
    live = {}
    for name, size in steps:
        if size and (span := allocator.allocate(size)):
            live[name] = span
        elif name is None:
            allocator.empty_cache()
        elif name in live:
            allocator.free(live.pop(name))
        yield [len(live), allocator.allocated_bytes, allocator.reserved_bytes]


@pytest.mark.virtual
@pytest.mark.skipif(TORCH_VERSION < (2, 14), reason="an older torch breaks ties between equal blocks another way")
def test_every_counter_and_refusal_matches_pytorch():
    settings = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    done = subprocess.run(
        [sys.executable, "-c", REPLAY_IN_TORCH],
        input=json.dumps([CAPACITY_BYTES, TOTAL_BYTES, [program(seed) for seed in SEEDS]]),
        env=settings | build.environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    in_torch, events = json.loads(done.stdout), set()
    for expandable in (False, True):
        for seed in SEEDS:
            allocator = Allocator(CAPACITY_BYTES, TOTAL_BYTES, lambda action, *_: events.add(action))
            allocator.is_expandable = expandable
            assert list(replay(allocator, program(seed))) == in_torch[f"{expandable} {seed}"], (expandable, seed)
            assert allocator.allocations < sum(bool(size) for _, size in program(seed)), "nothing was refused"
    assert {"segment_free", "segment_unmap"} <= events


@pytest.mark.parametrize("expandable", [False, True])
def test_the_ledger_rebuilds_the_counters_from_its_snapshot(expandable):
    for seed in SEEDS:
        history = trace.Trace(max_events=10**6)
        allocator = Allocator(CAPACITY_BYTES, CAPACITY_BYTES, history.record)
        allocator.is_expandable = expandable
        states = [(len(history.events) - 1, *state) for state in replay(allocator, program(seed))]
        snapshot = trace.snapshot(allocator, history)
        ledger = Ledger(snapshot["segments"], snapshot["device_traces"][0])
        for moment, count, _, reserved_bytes in states[::20]:
            assert (len(ledger.live_at(moment)), ledger.reserved_at(moment)) == (count, reserved_bytes)
        assert ledger.allocated_at(ledger.end - 1) == allocator.allocated_bytes
        assert ledger.peak_reserved_bytes == allocator.peak_reserved_bytes <= CAPACITY_BYTES

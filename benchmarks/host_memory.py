"""The host's memory and time for probing a 70B model: python -m benchmarks.host_memory"""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed.inputs import LLAMA_8B
from oomdoc.system.units import format_bytes

LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
COMMON = "--size 2048 --batch 1 --quantize nf4 --gpu H100 --no-search --no-fixes"
JOBS = ("--lora 16 --checkpoint auto --optimizer adamw-8bit", "--generate 64", "--generate 4096")
TARGET_BYTES = 2 * 10**9
_POLL_SECONDS = 0.25


def host_bytes_of(root: psutil.Process) -> int:
    """Of it and its descendants together, with each shared page counted once, and their page tables."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                total += process.memory_full_info().pss + 1024 * int(status.partition("VmPTE:")[2].split()[0])
    return total


def measure(flags: str, folder: Path) -> tuple[dict, int, float]:
    """The record, the most host memory, and the seconds."""
    output = folder / "record.json"
    command = [sys.executable, "-m", "oomdoc", "probe", f"hf:{folder}", *flags.split(), "--json", output]
    started, peak_bytes = time.perf_counter(), 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_bytes = max(peak_bytes, host_bytes_of(process))
        time.sleep(_POLL_SECONDS)
    if process.returncode:
        sys.exit(f"probe {flags} exited with {process.returncode}")
    return json.loads(output.read_text()), peak_bytes, time.perf_counter() - started


def main() -> None:
    print("| Job | On the card | On the host | Seconds |\n|---|---|---|---|")
    most_bytes = 0
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        for job in JOBS:
            record, peak_bytes, seconds = measure(f"{job} {COMMON}", Path(folder))
            on_card, most_bytes = format_bytes(record["peak"]["device_bytes"]), max(most_bytes, peak_bytes)
            print(f"| `{job}` | {on_card} | {format_bytes(peak_bytes)} | {seconds:.0f} |", flush=True)
    if most_bytes > TARGET_BYTES:
        sys.exit(f"That is over the target of {format_bytes(TARGET_BYTES)}.")


if __name__ == "__main__":
    main()

"""Try oomdoc on the real card in this machine, and compare the virtual GPU with it: `make gpu-check`.

Each part runs in a process of its own. gpu-check.json is saved after each, also under $OUT if that is set.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

from benchmarks.gpu_check_parts import PARTS, ROOT, Skip
from oomdoc.system.errors import OomdocError
from oomdoc.system.files import write_atomically
from oomdoc.system.processes import kill_tree

PART_SHARE = 0.25  # of the whole time, at most, so that one part that hangs leaves time for the rest
LEAST_SECONDS = 10  # in less, no part could finish
NOT_REAL = "NOT FROM A REAL GPU: the CUDA device here computes nothing, so these figures are no measurements."


def run_here(name: str) -> dict:
    try:
        result = PARTS[name]()
    except Skip as reason:
        return {"status": "skipped", "summary": str(reason)}
    except Exception as error:
        summary = str(error) if isinstance(error, OomdocError) else f"{type(error).__name__}: {error}"
        return {"status": "failed", "summary": summary, "traceback": traceback.format_exc()}
    return {"status": "ok" if result.is_good else "failed", **dataclasses.asdict(result)}


def run_apart(name: str, seconds: float) -> dict:
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", "benchmarks.gpu_check", "--into", str(result), name]
        process = subprocess.Popen(command, cwd=ROOT, env=os.environ | {"GPU_CHECK_SCRATCH": folder})
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return {"status": "failed", "summary": f"It was stopped after {seconds:.0f} s."}
        finally:
            kill_tree(process)
        if not result.exists():
            return {"status": "failed", "summary": f"Its process ended with status {status}."}
        return json.loads(result.read_text())


def save(report: dict) -> None:
    for folder in filter(None, (ROOT, os.environ.get("OUT"))):
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "gpu-check.json"), (json.dumps(report, indent=1) + "\n").encode())


def show(name: str, part: dict) -> None:
    lines = [each for line in part["summary"].splitlines() for each in textwrap.wrap(line, 76)]
    print(
        f"{part['status']:8}{name} ({part['seconds']:.0f} s)", *(f"    {line}" for line in lines), sep="\n", flush=True
    )


def check(names: list[str], seconds: float) -> int:
    started, report = time.monotonic(), {"from_real_gpu": None, "parts": {}}
    for name in dict.fromkeys(["card", *names]):
        now = time.monotonic()
        allowed_seconds = min(PART_SHARE * seconds, started + seconds - now)
        if allowed_seconds >= LEAST_SECONDS:
            part = run_apart(name, allowed_seconds)
        else:
            part = {"status": "no time", "summary": f"Run it alone: make gpu-check ARGS={name}"}
        report["parts"][name] = part = part | {"seconds": round(time.monotonic() - now, 1)}
        if name == "card":
            report["from_real_gpu"] = part.get("figures", {}).get("computes")
        save(report)
        show(name, part)
        if name == "card" and part["status"] != "ok":
            return 2
    print(f"Saved gpu-check.json after {time.monotonic() - started:.0f} s.")
    if not report["from_real_gpu"]:
        print(NOT_REAL)
    return 0 if all(part["status"] in ("ok", "skipped") for part in report["parts"].values()) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--seconds", type=float, default=465, help="for the whole check (default: %(default)s)")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if unknown := [name for name in flags.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from: {', '.join(PARTS)}")
    if flags.into:
        flags.into.write_text(json.dumps(run_here(flags.parts[0])))
        return 0
    return check(flags.parts or list(PARTS), flags.seconds)


if __name__ == "__main__":
    sys.exit(main())

"""What `make gpu-check` tries. To check another capability, add a function and its entry in `PARTS`."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from oomdoc.engines.virtual import build
from oomdoc.jobs.kinds import Model
from oomdoc.messages.reading import read_failure
from oomdoc.record.options import Options
from oomdoc.search.devices import Devices
from oomdoc.system.errors import MeasureError
from oomdoc.system.units import GIB, MIB
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Listener

ROOT = Path(__file__).resolve().parent.parent
MODELS, SCRIPT, RESNET = "benchmarks/gpu_check_models.py", "benchmarks/gpu_check_script.py", "sample_models/resnet50.py"
TOLERANCE = 0.05  # between the allocated peaks of the card and of its twin
FIGURES = ("allocated_bytes", "reserved_bytes", "context_bytes")
NEIGHBOUR = """
import sys, torch
held = torch.ones(2**28, device="cuda")
print("ready", flush=True)
sys.stdin.read()
(held + 1).sum().item()
"""
LLAMA = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 32000, "hidden_size": 512,
    "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2,
}  # fmt: skip


@dataclass(frozen=True)
class Result:
    is_good: bool
    summary: str
    figures: dict


class Skip(Exception):
    """The part cannot run here, which is no fault."""


def scratch() -> Path:
    return Path(os.environ["GPU_CHECK_SCRATCH"])


def first_part() -> dict:
    """What `card` found, which every check runs first."""
    return json.loads((ROOT / "gpu-check.json").read_text())["parts"]["card"]["figures"]


def oomdoc(command: str, *arguments: object) -> tuple[dict, str]:
    """The record and the standard error of a command on the real card."""
    output = scratch() / "record.json"
    line = [sys.executable, "-m", "oomdoc", command, "--engine", "cuda", "--json", output, *arguments]
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True)
    if not output.exists():
        raise MeasureError(f"`oomdoc {command}` ended with status {done.returncode}: {done.stderr[-1500:]}")
    return json.loads(output.read_text()), done.stderr


def some(record: dict, *keys: str) -> dict:
    return {key: record[key] for key in ("device", "peak", "notes", *keys)}


def library_calls(*arguments: str, **variables: str) -> dict:
    command = [sys.executable, "-m", "benchmarks.gpu_check_workspaces", *arguments]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        raise MeasureError(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout.splitlines()[-1])


def card() -> Result:
    found = library_calls("card")
    size = f"{found['card']['total_bytes'] / MIB:,.0f} MiB, context {found['card']['context_bytes'] / MIB:.0f} MiB"
    return Result(True, f"{found['card']['name']}, {size}; torch {found['torch']}, Python {found['python']}", found)


def compare(options: Options, precisions: tuple[str | None, ...] = ("fp32", "amp-fp16")) -> Result:
    """One job on the card and on its twin."""
    options, rows = dataclasses.replace(options, engine="cuda"), {}
    with Devices(options, Listener(), Model()) as devices:
        devices.start()
        if not devices.simulator:
            raise MeasureError(f"There is no twin to compare with. {' '.join(devices.notes)}")
        for precision in precisions:
            asked = dataclasses.replace(options, precision=precision)
            rows[precision or "own"] = devices.verdict_runner.run(asked), devices.simulator.run(asked)
    return Result(
        all(
            real.fits and abs(twin.allocated_bytes / real.allocated_bytes - 1) <= TOLERANCE
            for real, twin in rows.values()
        ),
        "\n".join(f"{precision}: {side_by_side(*pair)}" for precision, pair in rows.items()),
        {
            precision: {"cuda": figures_of(real), "virtual": figures_of(twin)}
            for precision, (real, twin) in rows.items()
        },
    )


def figures_of(outcome: Outcome) -> dict:
    return {name: getattr(outcome, name) for name in FIGURES} if outcome.fits else {outcome.kind: outcome.message}


def side_by_side(real: Outcome, twin: Outcome) -> str:
    if not (real.fits and twin.fits):
        return f"on the card, {real.message or real.kind}; on the twin, {twin.message or twin.kind}"
    pairs = {
        name: (getattr(real, f"{name}_bytes"), getattr(twin, f"{name}_bytes")) for name in ("allocated", "reserved")
    }
    return ", ".join(f"{name} {a / MIB:,.0f} MiB (twin {b / a - 1:+.1%})" for name, (a, b) in pairs.items())


def compare_language_model(*libraries: str, **settings: object) -> Result:
    if missing := [name for name in ("transformers", *libraries) if not importlib.util.find_spec(name)]:
        raise Skip(f"It needs {' and '.join(missing)}.")
    (scratch() / "config.json").write_text(json.dumps(LLAMA))
    return compare(Options(f"hf:{scratch()}", size=(512,), batch=4, **settings), precisions=(None,))


def ceilings() -> Result:
    record, _ = oomdoc("probe", RESNET, "--size", 224, "--batch", 16, "--no-fixes")
    found = record["ceilings"]
    return Result(
        found["batch_limit"] == found["size_limit"] == "memory" and not found["engine"],
        f"batch {found['batch']} ({found['batch_limit']}) and size {found['size']} ({found['size_limit']}), from "
        f"{found['engine'] or 'the card'}, after {found['trials']} real trials",
        some(record, "ceilings"),
    )


def out_of_memory() -> Result:
    batch = first_part()["card"]["total_bytes"] // (24 * MIB)  # each sample keeps about 48 MiB
    record, printed = oomdoc("run", SCRIPT, "--batch-size", batch)
    failure, read = record["failure"], read_failure(printed)
    if record["run"]["ended"] != "out_of_memory" or not read or not read.requested_bytes:
        return Result(False, f"The run ended as {record['run']['ended']}: {printed[-500:]}", some(record, "failure"))
    file = Path(failure["file"]).name
    return Result(
        abs(read.requested_bytes / failure["requested_bytes"] - 1) < 0.01 and file == Path(SCRIPT).name,
        f"{record['findings'][0]['kind']} at {file}:{failure['line']}; the history has a request for "
        f"{failure['requested_bytes'] / MIB:,.0f} MiB, and the message for {read.requested_bytes / MIB:,.0f}",
        some(record, "failure", "findings") | {"message": read.message},
    )


def leak() -> Result:
    record, _ = oomdoc("run", SCRIPT, "--leak")
    first = record["findings"][0] if record["findings"] else {"kind": None, "holder": None, "message": "No finding."}
    is_found = first["kind"] == "leak" and "history" in (first["holder"] or "")
    return Result(is_found, first["message"], some(record, "findings"))


def confirmed_fix(record: dict) -> Result:
    first = record["fixes"][0] if record["fixes"] else {"title": "No fix", "confirmed": None}
    return Result(
        record["fits"] is False and first["confirmed"] is True,
        f"Under a cap, fits: {record['fits']}. {first['title']}; fitted on the card: {first['confirmed']}",
        some(record, "failure", "fixes", "ceilings"),
    )


def cap() -> str:
    """2.5 GiB for tensors, whatever the card's context takes."""
    return f"{(first_part()['card']['context_bytes'] + 5 * GIB // 2) // MIB}MiB"


def fix() -> Result:
    return confirmed_fix(oomdoc("probe", RESNET, "--size", 256, "--batch", 32, "--memory", cap(), "--no-search")[0])


def fit() -> Result:
    record, _ = oomdoc("fit", "--memory", cap(), SCRIPT, "--batch-size", 64)
    fixed, found = confirmed_fix(record), record["ceilings"]
    summary = f"{fixed.summary}\nLargest batch {found['batch']}; fitted on the card: {found['confirmed']}"
    return Result(fixed.is_good and found["confirmed"] is True, summary, fixed.figures)


def neighbour() -> Result:
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        record, _ = oomdoc("probe", "sample_models/three_convs.py", "--size", 256, "--batch", 4, "--no-fixes")
    held_bytes, searched_on = record["device"]["other_processes_bytes"], record["ceilings"]["engine"] or "the card"
    return Result(
        held_bytes >= GIB and searched_on == "virtual" and other.returncode == 0,
        f"Beside a process with 1,024 MiB of tensors, others held {held_bytes / MIB:,.0f} MiB, and the search ran on "
        f"{searched_on}. That process ended with status {other.returncode}.",
        some(record, "ceilings"),
    )


def workspaces() -> Result:
    real = library_calls("workspaces")
    twin = library_calls("workspaces", json.dumps(first_part()["card"]), **build.environment())
    known = [call for call in real if real[call] is not None and twin.get(call) is not None]
    known.sort(key=lambda call: -abs(real[call] - twin[call]))
    worst = (f"{real[call] / MIB:.0f} MiB (twin {twin[call] / MIB:.0f}): {call}" for call in known[:5])
    return Result(
        bool(known),
        "\n".join([f"{len(known)} of {len(real)} calls ran on both. Those that differ most:", *worst]),
        {call: {"cuda_bytes": real[call], "virtual_bytes": twin.get(call)} for call in real},
    )


# The most telling first, since the last are left out if time runs short. Each comparison needs under 4 GiB.
PARTS: dict[str, Callable[[], Result]] = {
    "card": card,
    "resnet50": partial(compare, Options(RESNET, size=(224, 224), batch=24)),
    "gpt": partial(compare, Options("sample_models/gpt.py", size=(512,), batch=4)),
    "ceilings": ceilings,
    "out-of-memory": out_of_memory,
    "leak": leak,
    "fix": fix,
    "neighbour": neighbour,
    "fit": fit,
    "lora": partial(compare_language_model, "peft", lora=8),
    "generate": partial(compare_language_model, generate=32),
    "workspaces": workspaces,
    "vgg16": partial(compare, Options(f"{MODELS}:VGG", size=(224, 224), batch=8)),
    "lstm": partial(compare, Options(f"{MODELS}:Tagger", size=(256,), batch=32)),
    "cudnn-benchmark": partial(compare, Options(f"{MODELS}:TunedVGG", size=(224, 224), batch=8), ("amp-fp16",)),
    "qlora": partial(compare_language_model, "peft", "bitsandbytes", lora=8, quantize="nf4"),
    "fcn": partial(compare, Options("sample_models/fcn.py", size=(500, 500), batch=2)),
    "three-convs": partial(compare, Options("sample_models/three_convs.py", size=(512, 734), batch=4)),
    "vgg3d": partial(compare, Options("sample_models/vgg3d.py", size=(64, 64, 64), batch=2)),
}

"""How far the portable engine is from the virtual one, model by model.

    python -m benchmarks.portable_accuracy [--libraries] [--only REGEX] [--gpu NAME] [--python PATH]

It needs the virtual device. Exits 1 if the allocated peak is off by over 2% at the median or 10% at worst.
"""

import argparse
import dataclasses
import functools
import os
import pickle
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from oomdoc.engines.choose import BY_NAME
from oomdoc.engines.launch import Launch
from oomdoc.fixes.registry import every_fix
from oomdoc.jobs.kinds import Model
from oomdoc.record.cards import Card, find_card, unlimited
from oomdoc.record.options import Options
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.protocol import Leave, TrialRequest, WorkerSetup

ROOT = Path(__file__).resolve().parent.parent
MEDIAN_TARGET, WORST_TARGET = 0.02, 0.10
PRECISIONS = ("fp32", "amp-fp16")
MODELS = {  # size and batch
    "sample_models/resnet50.py": (224, 32),
    "sample_models/fcn.py": (512, 2),
    "sample_models/three_convs.py": (512, 16),
    "sample_models/vgg3d.py": (64, 2),
    "sample_models/gpt.py": (512, 8),
    "benchmarks/portable_models.py:UNet3D": (64, 2),
    "benchmarks/portable_models.py:Encoder": (500, 16),
    "benchmarks/portable_models.py:Recurrent": (400, 64),
    "benchmarks/portable_models.py:PatchTransformer": (224, 16),
}
LIBRARY_MODELS = {  # at the size and batch that oomdoc guesses
    "torchvision": "convnext_tiny efficientnet_b0 r3d_18 swin_t vit_b_16",
    "timm": "mobilevit_xs",
    "hf": "gpt2 llama mixtral wav2vec2",
}
FIGURES: dict[str, Callable[[Outcome], int]] = {
    "allocated": lambda outcome: outcome.allocated_bytes,
    "tensors": lambda outcome: outcome.breakdown.peak.tensor_bytes,
    "reserved": lambda outcome: outcome.reserved_bytes,
}


def own_cases() -> list[Options]:
    return [
        Options(str(ROOT / target), size=(side,), batch=batch, precision=precision)
        for target, (side, batch) in MODELS.items()
        for precision in PRECISIONS
    ]


def library_cases(folder: Path) -> list[Options]:
    from benchmarks.sweep import transformers_targets

    transformers_targets(folder)  # writes their configs
    names = [(library, name) for library, listed in LIBRARY_MODELS.items() for name in listed.split()]
    targets = [f"{library}:{folder / name if library == 'hf' else name}" for library, name in names]
    return [Options(target, precision=precision) for target in targets for precision in PRECISIONS]


def on_both_engines(cases: list[Options], card: Card, python: str = sys.executable) -> list[tuple[Outcome, Outcome]]:
    """Each case's outcome on the virtual engine and on the portable one, which `python` runs."""
    with ThreadPoolExecutor() as pool:
        virtual = pool.submit(_on_engine, "virtual", cases, card, sys.executable)
        portable = _on_engine("portable", cases, card, python)
        return list(zip(virtual.result(), portable, strict=True))


def error(figure: str, virtual: Outcome, portable: Outcome) -> float:
    return FIGURES[figure](portable) / FIGURES[figure](virtual) - 1


def _on_engine(engine: str, cases: list[Options], card: Card, python: str) -> list[Outcome]:
    """In one process for all the models, where `probe` would import torch for each."""
    with tempfile.TemporaryDirectory() as folder:
        launch, file = Launch(BY_NAME[engine], Path(folder), Options()), Path(folder, "exchange")
        file.write_bytes(pickle.dumps((engine, cases, card)))
        command = [python, "-c", "import sys, benchmarks.portable_accuracy as a; a.serve(sys.argv[1])", file]
        environment = launch.environment | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        try:
            subprocess.run(command, env=environment, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
        finally:
            launch.close(keep_output=False)
        return pickle.loads(file.read_bytes())


def serve(file: str) -> None:
    import torch
    import torch._dynamo

    from oomdoc.trials.trial import Trial

    name, cases, card = pickle.loads(Path(file).read_bytes())
    BY_NAME[name].prepare()
    torch.set_num_threads(1)

    def measure(options: Options, _: Leave) -> Outcome:
        setup = WorkerSetup(BY_NAME[name], Model(), options, scratch="", fixes=every_fix())
        job = setup.job.open(setup.engine, options, setup.fixes)
        job.preload()

        def run(request: TrialRequest) -> Outcome:
            return _forked(lambda leave: Trial(setup, job, request, leave).run())

        if not (plan := (outcome := run(TrialRequest(options, unlimited(card)))).plan):
            return outcome
        return run(
            TrialRequest(dataclasses.replace(options, batch=plan.batch, size=plan.size), card, plan=plan, watched=True)
        )

    for library in {each.target.partition(":")[0] for each in cases} & LIBRARY_MODELS.keys():
        __import__({"hf": "transformers.modeling_utils"}.get(library, library))
    Path(file).write_bytes(pickle.dumps([_forked(functools.partial(measure, options)) for options in cases]))


def _forked(function: Callable[[Leave], Outcome]) -> Outcome:
    """The function may return its outcome, or leave with it."""
    from oomdoc.trials.errors import outcome_of_error

    with tempfile.TemporaryFile() as file:

        def leave(outcome: Outcome) -> NoReturn:
            pickle.dump(outcome, file)
            file.flush()
            os._exit(0)

        if not (pid := os.fork()):
            try:
                leave(function(leave))
            except BaseException as failure:
                leave(outcome_of_error(failure))
        os.waitpid(pid, 0)
        file.seek(0)
        return pickle.load(file)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--libraries", action="store_true", help="models of torchvision, timm and transformers instead")
    parser.add_argument("--only", default="", help="the targets that match")
    parser.add_argument("--gpu", default="A100 80GB")
    parser.add_argument("--python", default=sys.executable, help="runs the portable engine, as with a CPU-only torch")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = library_cases(Path(folder)) if flags.libraries else own_cases()
        cases = [each for each in cases if re.search(flags.only, each.target)]
        results = on_both_engines(cases, find_card(flags.gpu), flags.python)
    errors: dict[str, list[float]] = {figure: [] for figure in FIGURES}
    print(f"{'':45}{'virtual':>12}", *(f"{figure:>9}" for figure in FIGURES))
    for options, (virtual, portable) in zip(cases, results, strict=True):
        print(f"{Path(options.target).name:36}{options.precision:9}", end="")
        if not (virtual.fits and portable.fits):
            print(f"virtual: {virtual.message or virtual.kind}; portable: {portable.message or portable.kind}")
            errors["allocated"] += [float("inf")] * virtual.fits
            continue
        for figure, found in errors.items():
            found.append(error(figure, virtual, portable))
        print(f"{virtual.allocated_bytes >> 20:8} MiB", *(f"{found[-1]:+9.1%}" for found in errors.values()))
    for name, summarise in (("median", statistics.median), ("worst", max)):
        print(f"{name:57}", *(f"{summarise(map(abs, found)):9.1%}" for found in errors.values()))
    sizes = list(map(abs, errors["allocated"]))
    return int(statistics.median(sizes) > MEDIAN_TARGET or max(sizes) > WORST_TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""The virtual GPU against figures that others measured on real cards. benchmarks/real_gpus credits each."""

import csv

import pytest
from conftest import ROOT
from forking import LIBRARIES

from oomdoc.system.units import MIB

FOLDER = ROOT / "benchmarks/real_gpus"
CASES = {row["id"]: row for row in csv.DictReader((FOLDER / "cases.csv").read_text().splitlines())}
TOLERANCES = {"allocated": 0.01, "reserved": 0.05, "device": 0.05}


@pytest.mark.virtual
@pytest.mark.parametrize(
    "name",
    [
        "preflight-resnet50-b32",
        "ampdemo-fp16",
        "milabench-h100-resnet50-b512",
        "carma-mobilenet-b64",
        "inference-resnet50-fp32",
    ],
)
def test_a_published_run(oomdoc, name):
    pytest.importorskip("torchvision")
    case = CASES[name]
    script = (FOLDER / "replay.py", FOLDER / "cases.csv", name)
    peak = oomdoc("run", "--gpu", case["gpu"] or "A100 80GB", *script, record=True, libraries=LIBRARIES).record["peak"]
    published = {
        figure: pytest.approx((int(case[f"{figure}_mib"]) - int(case["driver_mib"] or 0)) * MIB, rel=tolerance)
        for figure, tolerance in TOLERANCES.items()
        if case[f"{figure}_mib"]
    }
    assert published and {figure: peak[f"{figure}_bytes"] for figure in published} == published

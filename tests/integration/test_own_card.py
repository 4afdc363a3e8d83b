"""The virtual GPU against peaks that were measured on a real H100."""

import csv
from pathlib import Path

import pytest

pytestmark = pytest.mark.virtual

FOLDER = Path(__file__).parents[2] / "benchmarks" / "own_card"
MEASURED = {row["id"]: row for row in csv.DictReader((FOLDER / "h100.csv").read_text().splitlines())}


@pytest.mark.parametrize("name", ["fft-256", "fft-257", "lstm-fp32", "gru-fp32", "ctc", "upsampler-fp16"])
def test_the_allocated_peak_is_the_real_cards(oomdoc, name):
    record = oomdoc("run", "--gpu", "H100", FOLDER / "jobs.py", name, record=True).record
    assert record["peak"]["allocated_bytes"] == pytest.approx(int(MEASURED[name]["allocated_bytes"]), rel=0.01)

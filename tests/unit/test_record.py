"""The record's JSON form, which is a promise."""

import dataclasses
import json
import types
import typing

import pytest
from conftest import ROOT
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.record import record_json
from oomdoc.record.options import Options
from oomdoc.record.schema import FORMAT, LineUse, Record
from oomdoc.reports import terminal
from oomdoc.system.errors import UsageError

# Written by a release, and never edited: every later version must open them whole.
RELEASED = sorted((ROOT / "tests/released").glob("*.json"))


def values_of(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return st.none() | values_of(parts[0])
    if origin is tuple:
        return st.just(()) if parts[0] is Record else st.lists(values_of(parts[0]), max_size=2).map(tuple)
    if dataclasses.is_dataclass(kind):
        return st.builds(kind, **{name: values_of(hint) for name, hint in typing.get_type_hints(kind).items()})
    simple = {
        int: st.integers(0, 2**50),
        str: st.text(max_size=8) | st.just("[\n 1]"),
        bool: st.booleans(),
        float: st.floats(0, 1e6),
    }
    return simple.get(kind, st.just({"loop 1": 2} if kind == dict[str, int] else {"torch": "2"}))


@given(values_of(Record))
def test_any_record_reads_back_equal(record):
    record = dataclasses.replace(record, format=FORMAT)
    assert record_json.loads(record_json.dumps(record)) == record


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def test_released_records_open_whole():
    assert {path.stem.split("-")[0] for path in RELEASED} == {"probe", "fit", "run", "explain"}
    for path in RELEASED:
        record = record_json.load(path)
        written = json.loads(path.read_text())
        if written.get("growing_lines") == []:  # which the migration may fill in
            del written["growing_lines"]
        assert is_within(written, json.loads(record_json.dumps(record)))
        assert "iB" in terminal.as_text(record, verbose=True)


def released(name):
    return json.loads((ROOT / "tests/released" / name).read_text())


def test_an_earlier_fit_gains_its_leaking_line_and_what_it_covered():
    record = record_json.loads(json.dumps(released("fit-7335202-leak.json")))
    two_mib = pytest.approx(2 * 2**20, rel=0.01)
    assert [(use.file, use.line, use.bytes) for use in record.growing_lines] == [("jobs/train.py", 27, two_mib)]
    assert (record.coverage.saw_validation, record.coverage.reached_end) == (True, False)


def test_an_earlier_pretrained_model_keeps_the_precision_that_it_was_measured_in():
    written = released("probe-7335202-hf.json")
    assert record_json.loads(json.dumps(written)).options.precision is None
    del written["workload"]["follows_config"]
    options = record_json.loads(json.dumps(written)).options
    assert (options.precision, options.quantize) == ("fp32", "none")


def test_an_earlier_baseline_gains_the_flags_that_it_was_measured_with():
    record = record_json.loads(json.dumps(released("probe-1.json")))
    assert record.measured_with == ("size=[512, 734]", "batch=128", 'gpu="1650"', "free_bytes=3221225472")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_migrating_twice_changes_nothing(path):
    record = record_json.load(path)
    assert record_json.loads(record_json.dumps(record)) == record


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"format": 1, "peak": {"allocated_by', "not valid JSON"),
        ("[1]", "not an oomdoc record"),
        ('{"format": 99}', "Upgrade"),
        ('{"format": 1, "peak": {"allocated_bytes": 1}}', "record.peak.reserved_bytes is missing"),
        ('{"format": 1, "fits": "yes"}', "record.fits"),
    ],
)
def test_a_damaged_record_is_refused_with_the_reason(text, named):
    with pytest.raises(UsageError, match=named):
        record_json.loads(text)


def test_paths_move_with_the_record_and_library_names_stay(tmp_path, write):
    write("src/model.py", "")
    lines = (LineUse("src/model.py", 1, 1), LineUse("timm/models/vit.py", 1, 1))
    moved = record_json.rebased(Record(options=Options("src/model.py:Net"), lines=lines), tmp_path, tmp_path / "ci")
    assert moved.options.target == "../src/model.py:Net"
    assert [line.file for line in moved.lines] == ["../src/model.py", "timm/models/vit.py"]

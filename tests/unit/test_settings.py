"""Finding settings in files and editing them, against each format's own parser."""

import configparser
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.jobs.settings.in_python import constants_in
from oomdoc.jobs.settings.in_text import config_entries, shell_entries
from oomdoc.jobs.settings.overrides import FileChanges, edited
from oomdoc.jobs.settings.switches import CONFIG, FLAG, Switch
from oomdoc.system.errors import MeasureError
from oomdoc.system.files import decode

KEYS = st.from_regex(r"[a-z][a-z_]{2,8}x", fullmatch=True)
VALUES = st.integers(0, 10**6) | st.booleans() | st.sampled_from([0.5, 1.25])
SECTIONS = st.dictionaries(KEYS, st.dictionaries(KEYS, VALUES, min_size=1, max_size=3), min_size=1, max_size=3)


def as_toml(sections):
    lines = []
    for name, keys in sections.items():
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}  # was 7" for key, value in keys.items())]
    return "\n".join(lines)


def from_toml(text):
    parser = configparser.ConfigParser(inline_comment_prefixes="#")
    parser.read_string(text)
    return {name: {key: json.loads(value) for key, value in parser[name].items()} for name in parser.sections()}


def formats():
    yaml = pytest.importorskip("yaml")
    return [
        (yaml.safe_dump, yaml.safe_load),
        (lambda data: json.dumps(data, indent=2), json.loads),
        (as_toml, from_toml),
    ]


@given(SECTIONS, st.integers(0, 2), st.integers(1, 9999))
def test_every_key_is_found_and_an_edit_changes_it_alone(sections, which, new):
    dump, load = formats()[which]
    text = dump(sections)
    entries = list(config_entries(text, "file"))
    flat = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
    assert {key: value for key, value, _ in entries} == flat
    for dotted, value, spans in entries:
        name, key = dotted.split(".")
        value = not value if isinstance(value, bool) else new
        assert load(edited(text, dict.fromkeys(spans, value))) == {**sections, name: {**sections[name], key: value}}


@pytest.mark.parametrize(
    ("line", "after"),
    [
        ('{"a": {"batch": 64, "name": "x64"}}', '{"a": {"batch": 9, "name": "x64"}}'),
        ("batch: &shared 64  # or 64", "batch: &shared 9  # or 64"),
        ("batch: ${oc.env:BATCH,64}", "batch: ${oc.env:BATCH,9}"),
        ("size: [64, 64]", "size: [9, 9]"),
        ("- batch: '64'", "- batch: '9'"),
        ("size: [64, 32]", None),
        ("model: 64x4d", None),
        ("path: runs/64", None),
        ("# batch: 64", None),
    ],
)
def test_a_key_as_people_write_it(line, after):
    spans = [span for _, value, found in config_entries(line, "file") for span in found if value == 64]
    assert edited(line, dict.fromkeys(spans, 9)) == (after or line)


def test_numbers_in_a_shell_script():
    script = '#SBATCH -n 7\nA=1; export B="2"\nC=${1:-3}\npython a.py --d 4 --e=5 f.g=6 \\\n  8 2>&1 | tee 9.log'
    found = {key: value for key, value, _ in shell_entries(script, "file")}
    assert found == {"A": 1, "B": 2, "C": 3, "--d": 4, "--e": 5, "f.g": 6, "": 8}


SOURCE = """\
import os, types
a, b = 1, 2
é = "ü"; c: int = 3
made = types.SimpleNamespace(d=4, e=a)
table = {"f": 5}
def g(h=6, *, i=7): return h, i
j = 2**3
k = int(os.getenv("K", "9"))
m = table.get("m", 10)
n = (11, 11)
vast = lambda: 9**9**9
read = [a, b, c, made.d, table["f"], *g(), j, k, m, n[0] * n[1]]
"""


def test_constants_are_found_under_their_names_and_an_edit_runs():
    constants = [constant for constant in constants_in(SOURCE, "file") if not constant.call_lines]
    assert [constant.name for constant in constants] == list("abcdfihjKmn")
    assert [constant.name for constant in constants if constant.is_variables_default] == ["K"]
    namespace = {}
    exec(edited(SOURCE, {span: 10 * one.value for one in constants for span in one.spans}), namespace)
    assert namespace["read"] == [10, 20, 30, 40, 50, 60, 70, 80, 90, 100, 110 * 110]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
def test_an_edit_keeps_the_rest_of_a_file_to_the_byte(tmp_path, encoding):
    path = tmp_path / "ré glages.yaml"
    text = "batch: {}\r\n# café\r\nwidth: 64"
    path.write_bytes(text.format(64).encode(encoding))
    key, value, spans = next(config_entries(decode(path.read_bytes()), str(path)))
    assert FileChanges({Switch(CONFIG, key, value, spans=spans): 128}).files() == {
        str(path): text.format(128).encode(encoding)
    }
    assert path.read_bytes() == text.format(64).encode(encoding)


def test_a_file_that_has_changed_meanwhile_is_not_edited_blindly():
    (_, _, spans), *_ = config_entries("batch: 64", "a.yaml")
    with pytest.raises(MeasureError, match=r"a\.yaml has changed"):
        edited("lr: 0.1\nbatch: 64", {spans[0]: 8})


@given(st.integers(1, 10**4), st.integers(0, 4))
def test_a_fraction_is_searched_in_whole_steps(digits, decimals):
    switch = Switch(FLAG, "--scale", digits / 10**decimals)
    assert switch.value_at(switch.steps) == switch.value < switch.value_at(switch.steps + 1) <= switch.value + 0.0101

"""The pytest plug-in, in a project of its own. It is named with -p, so that it need not be installed."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from conftest import ROOT

PLUGIN = "oomdoc.integrations.pytest_plugin"

ON_THE_CARD = """
import os, pathlib, pytest

limit = pytest.mark.limit_gpu_memory
KEPT = []

def mebibytes(count):
    import torch
    return torch.empty(count, 2**20, dtype=torch.uint8, device="cuda")

@pytest.fixture(scope="module")
def shared():
    return mebibytes(60)

@pytest.fixture(scope="module")
def real_file():
    yield
    pathlib.Path("torn-down").write_text("yes")

def test_unmarked(real_file):
    assert "OOMDOC_SHADOW" not in os.environ
    pathlib.Path("weights.pt").write_text("precious")

@limit("100MiB")
def test_at_the_limit():
    import torch
    assert torch.cuda.get_device_name() == "RTX 3090"
    mebibytes(100)
    pathlib.Path("weights.pt").write_text("meaningless")
    print("said on the card")

@limit("100MiB")
def test_over():
    import torch
    model = torch.nn.Sequential(torch.nn.Conv2d(1, 64, 1), torch.nn.ReLU()).cuda()
    model(torch.ones(4, 1, 512, 512, device="cuda")).sum().backward()

@limit("1GiB")
def test_fails_by_itself():
    KEPT.append(mebibytes(300))
    held = mebibytes(300)
    assert held.numel() == 1

@limit("100MiB")
def test_fixture_fits(shared):
    mebibytes(40)

@limit("100MiB")
def test_fixture_counts_again(shared):
    mebibytes(42)

@limit("50MiB")
def test_what_others_left_does_not_count():
    mebibytes(50)

@limit("100GiB")
def test_runs_out():
    mebibytes(30_000)

@limit("1GiB")
@pytest.mark.skipif("not __import__('torch').cuda.is_available() or True", reason="not today")
def test_skipped():
    pass

@limit("1MiB")
@pytest.mark.xfail(strict=True)
def test_expected():
    mebibytes(2)

@limit(2048)
def test_no_unit():
    pass

@limit("1GiB")
def test_crashes():
    os._exit(7)
"""


def run_pytest(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-X", "utf8", "-m", "pytest", "-p", PLUGIN, "--strict-markers", "-ra", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, encoding="utf-8", timeout=600)


@pytest.mark.virtual
def test_marked_tests_run_guarded_on_the_card_and_the_rest_as_usual(write, tmp_path):
    write("test_a.py", ON_THE_CARD)
    write("test_b.py", "import sys\ndef test_later():\n    assert 'torch' not in sys.modules\n")
    done = run_pytest(tmp_path, "--oomdoc-gpu", "3090", "--junitxml", "report.xml", "-rP")
    cases = {
        each.get("name").removeprefix("test_"): each
        for each in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    }
    assert {name: [part.tag for part in case] for name, case in cases.items()} == {
        **{
            name: []
            for name in ("unmarked", "later", "at_the_limit", "fixture_fits", "what_others_left_does_not_count")
        },
        **{name: ["failure"] for name in ("over", "fails_by_itself", "fixture_counts_again", "runs_out", "crashes")},
        **{name: ["skipped"] for name in ("skipped", "expected")},
        "no_unit": ["error"],
    }, done.stdout
    assert done.returncode == 1
    line = (
        ON_THE_CARD.lstrip().splitlines().index('    model(torch.ones(4, 1, 512, 512, device="cuda")).sum().backward()')
        + 1
    )
    for name, words in {
        "over": rf"over the limit of 100 MiB.*test_a.py:{line} .*activations .*simulated on a virtual GPU",
        "fixture_counts_again": "peaked at 102 MiB, 2.0 MiB over",
        "fails_by_itself": "assert 314572800 == 1",
        "runs_out": "CUDA out of memory",
        "no_unit": r'such as limit_gpu_memory\("2GiB"\)',
        "crashes": "ended with status 7",
    }.items():
        assert re.search(words, cases[name][0].text, re.DOTALL), cases[name][0].text
    assert all(each in done.stdout for each in ("said on the card", "Your files are untouched", "Out of memory"))
    assert (tmp_path / "weights.pt").read_text() == "precious"
    assert (tmp_path / "torn-down").exists()


def test_with_no_gpu_and_no_flag_a_marked_test_is_skipped_with_the_reason(write, tmp_path):
    write("test_a.py", "import pytest\n@pytest.mark.limit_gpu_memory('1GiB')\ndef test_it():\n    assert False\n")
    done = run_pytest(tmp_path)
    assert done.returncode == 0
    assert re.search(r"SKIPPED \[1\] test_a.py.*needs a GPU.*--oomdoc-gpu", done.stdout), done.stdout


def test_other_runs_load_next_to_nothing(write, tmp_path):
    write(
        "test_a.py",
        """
        import sys
        def test_it():
            assert not {"torch", "rich", "typer", "oomdoc.record.schema"} & set(sys.modules)
        """,
    )
    done = run_pytest(tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(("name", "said"), [("RTX 9999", "oomdoc gpus"), ("cuda:0", "On a real GPU, drop it")])
def test_a_wrong_card_is_a_usage_error(tmp_path, name, said):
    done = run_pytest(tmp_path, "--oomdoc-gpu", name)
    assert (done.returncode, said in done.stderr, "Traceback" in done.stderr) == (4, True, False), done.stderr


def test_the_entry_point_loads_it_without_a_warning_where_oomdoc_is_already_imported(write, tmp_path):
    (entry,) = re.findall(r"pytest11\]\n(.*)", (ROOT / "pyproject.toml").read_text("utf-8"))
    write("oomdoc-0.dist-info/METADATA", "Name: oomdoc\nVersion: 0\n")
    write("oomdoc-0.dist-info/entry_points.txt", "[pytest11]\n" + entry.replace('"', ""))
    write("oomdoc-0.dist-info/RECORD", "oomdoc/__init__.py,,\n")
    start = "import oomdoc, pytest; pytest.main(['-W', 'error', '--markers'])"
    done = subprocess.run([sys.executable, "-c", start], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert "limit_gpu_memory" in done.stdout, done.stderr

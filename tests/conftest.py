import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import forking
import pytest
from hypothesis import settings

from oomdoc.engines.virtual import build

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download kernels, and no test needs the network

ROOT = Path(__file__).resolve().parent.parent


def pytest_configure(config):
    config.addinivalue_line("markers", "virtual: needs the virtual GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("virtual"):
        try:
            build.library_folder()
        except build.Unavailable as reason:
            if "could not compile" in str(reason):  # our fault, so no excuse
                raise
            pytest.skip(str(reason))


@pytest.fixture
def oomdoc(request, tmp_path):
    """Run the command in `tmp_path`, as a user would. `.record` is the JSON it wrote, if `record=True`.

    In a test that is marked `virtual`, it starts from a fork that has imported torch and `libraries`, unless `cold`.
    """

    def run(command, *arguments, record=False, env=None, cold=False, libraries=(), **options):
        output = tmp_path / "record.json"
        arguments = [command, *(["--json", str(output)] if record else []), *map(str, arguments)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        options = {"cwd": tmp_path, "timeout": 300, "env": {**environment, "COLUMNS": "80", **(env or {})}, **options}
        if request.node.get_closest_marker("virtual") and not cold:
            done = forking.run_oomdoc(arguments, libraries=libraries, **options)
        else:
            done = subprocess.run(
                [sys.executable, "-m", "oomdoc", *arguments], capture_output=True, encoding="utf-8", **options
            )
        if record:
            assert output.exists(), done.stderr
            done.record = json.loads(output.read_text())
            output.unlink()
        return done

    return run


@pytest.fixture
def python_on_path(monkeypatch):
    """Make the command `python` start the tests' own Python, as in an activated environment."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)


@pytest.fixture
def write(tmp_path):
    """Write a dedented text file under `tmp_path`."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(content).lstrip("\n"), encoding="utf-8")
        return path

    return write_file

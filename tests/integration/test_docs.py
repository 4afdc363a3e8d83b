"""Every oomdoc command and Python example in the docs runs, page by page and in order; every link leads somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import forking
import pytest
from conftest import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("benchmarks/*/README.md")])
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
MODEL = "from torch import nn\nnet = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 3))\n"
TRAIN = "import torch\nfrom model import net\nnet.cuda()(torch.rand(2, 3, 64, 64).cuda()).mean().backward()\n"
TWO_INPUTS = """
    from torch import nn
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.image, self.meta = nn.Conv2d(3, 64, 3), nn.Linear(9, 64)
        def forward(self, image, meta):
            return self.image(image).mean((2, 3)) + self.meta(meta)
"""
LANGUAGE_MODEL = """
    from torch import nn
    class LM(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Embedding(30000, 64), nn.Linear(64, 30000))
        def forward(self, tokens):
            return super().forward(tokens)
"""
LLAMA = '{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}'
FILES = {"model.py": MODEL, "train.py": TRAIN, "net.py": TWO_INPUTS, "lm.py": LANGUAGE_MODEL}
LIBRARIES = {"torchvision:": "torchvision", "timm:": "timm", "hf:": "transformers"}


TYPED = re.compile(r"^(?:\$ )?oomdoc ((?:fit|probe|run|check|explain|gpus)\b.*)\n([✓✗!]?)", re.MULTILINE)


def commands_in(page):
    """Each with the mark that the page shows its report to start with."""
    typed = (each for _, block in BLOCK.findall(page.read_text("utf-8")) for each in TYPED.findall(block))
    return [(shlex.split(words, comments=True), mark) for words, mark in typed]


def repeats_the_tutorial(page):
    tutorial = ROOT / "docs/tutorial.md"
    return page != tutorial and all(command in commands_in(tutorial) for command in commands_in(page))


@pytest.mark.virtual
@pytest.mark.parametrize("page", [page for page in PAGES if not repeats_the_tutorial(page)], ids=lambda page: page.name)
@pytest.mark.usefixtures("python_on_path")
def test_commands(page, oomdoc, write, tmp_path):
    shutil.copytree(ROOT / "sample_models", tmp_path, dirs_exist_ok=True)
    for name, content in (FILES | {"my-llama/config.json": LLAMA}).items():
        write(name, content)
    for command, mark in commands_in(page):
        for prefix, library in LIBRARIES.items():
            if any(word.startswith(prefix) for word in command):
                pytest.importorskip(library)
        if "snapshot.pickle" in command and not (tmp_path / "snapshot.pickle").exists():
            oomdoc("run", "--snapshot", "snapshot.pickle", "train.py")
        done = oomdoc(*command, libraries=forking.LIBRARIES)
        says_no = re.search("^✗", done.stdout, re.MULTILINE) and command[0] != "explain"
        assert done.stdout and done.stdout.startswith(mark), (command, done.stdout, done.stderr)
        assert str(ROOT / "oomdoc") not in done.stderr, (command, done.stderr)  # a job's own traceback may be there
        assert done.returncode == (1 if says_no else 0), (command, done.stdout, done.stderr)


def test_the_workflow_installs_the_wheel_that_its_page_builds():
    """oomdoc is not on PyPI, so no page may ask for it by name."""
    page = (ROOT / "docs/gate-ci.md").read_text("utf-8")
    folder = re.search(r"^pip wheel --no-deps --wheel-dir (\S+) ", page, re.MULTILINE)[1]
    assert re.search(rf"- run: pip install .*{folder}/oomdoc-\*\.whl$", page, re.MULTILINE)
    assert not [
        each.name for each in PAGES if re.search(r"pip install [^`\n]*(?<![/\w])oomdoc", each.read_text("utf-8"))
    ]


def test_the_python_example(tmp_path):
    (example,) = [
        code
        for language, code in BLOCK.findall((ROOT / "docs/reference/commands.md").read_text("utf-8"))
        if language == "python"
    ]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "-c", example], cwd=tmp_path, capture_output=True, encoding="utf-8"
    )
    assert done.stdout.startswith("✓ Batch 16"), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings], anchor

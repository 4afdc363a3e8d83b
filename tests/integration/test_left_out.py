"""`probe` says that it did not run a file's own loop. A line that must be named ends in `# KIND`."""

import ast
import re
import textwrap
import types

import pytest
from forking import probe

from oomdoc.jobs.model.left_out import find_left_out
from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.importing import Source

HEAD = """
import copy, torch, torch.nn.functional as F
from torch import nn
class Net(nn.Sequential):
    def __init__(self, *parts):
        super().__init__(*parts, nn.Linear(4, 4))
"""

SCRIPTS = {
    "a loop": """
        def main():
            model, critic = Net().to("cuda"), nn.Linear(4, 1).to("cuda")
            for z in loader:
                critic(model(z)).mean().backward()  # loop
                optimizer.step()
        """,
    "a library's trainer": """
        def main():
            model = Net()
            runner = Seq2SeqRunner(model=model)
            runner.fit(data)  # loop
        """,
    "a loop from another file": """
        def main():
            model = Net().train()
            for epoch in range(3):
                engine.train_one_epoch(model, optimizer, loader)  # loop
        """,
    "a model that is only tried out": """
        if __name__ == "__main__":
            model = Net().cuda().train(True)
            model(x).sum().backward()
        """,
    "a step that is the model's own": """
        class Module(Net):
            def training_step(self, batch):
                self(batch).sum().backward()
                self.optimizers().step()
        """,
}


def marked_lines(text):
    return {
        (found[1], number)
        for number, line in enumerate(text.splitlines(), 1)
        if (found := re.search(r"# (\w+)$", line))
    }


@pytest.mark.parametrize("name", SCRIPTS)
def test_just_the_marked_lines_are_named(name):
    text = HEAD + textwrap.dedent(SCRIPTS[name])
    module, tree = types.ModuleType("train"), ast.parse(text)
    module.__file__ = "train.py"
    exec(text, vars(module))
    source = Source(module, tree, scripts.training_functions(tree), is_script=True)
    found = find_left_out(source)
    assert {(each.kind, each.line) for each in found} == marked_lines(text)


@pytest.mark.virtual
def test_no_report_gives_a_plain_tick_and_each_gives_the_command(write, tmp_path):
    text = HEAD.lstrip() + textwrap.dedent(SCRIPTS["a loop"])
    write("my train.py", text)
    result = probe("my train.py", "--memory", "300MiB", "--html", "page.html", cwd=tmp_path)
    (item,) = result.record["workload"]["left_out"]
    assert ({(item["kind"], item["line"])}, item["file"].endswith("my train.py")) == (marked_lines(text), True)
    assert result.returncode == 0
    for report in (result.stdout, (tmp_path / "page.html").read_text("utf-8").replace("&#39;", "'")):
        assert "✓" not in report
        assert all(each in report for each in ("lower bound", "own training loop", "oomdoc fit 'my train.py'"))


@pytest.mark.virtual
@pytest.mark.parametrize(
    "script",
    [
        "data = torch.empty(2**29, device='cuda')\nmodel = Net()\nfor x in data:\n    model(x).sum().backward()\n",
        "def main():\n    data = torch.empty(2**29, device='cuda')\n    model = Net()\n    model.data = data\n"
        "    for x in data:\n        model(x).sum().backward()\n",
    ],
    ids=["at the top", "in a function"],
)
def test_a_line_that_runs_out_is_not_skipped(write, tmp_path, script):
    path = write("train.py", HEAD + script)
    record = probe("train.py", "--memory", "1GiB", "--no-search", "--no-fixes", cwd=tmp_path).record
    assert record["fits"] is False
    assert "2**29" in path.read_text().splitlines()[record["failure"]["line"] - 1]

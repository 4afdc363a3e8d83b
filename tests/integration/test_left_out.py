"""`probe` says what of a file's own loop it did not run. A line that must be named ends in `# KIND`."""

import ast
import re
import textwrap
import types

import pytest
from forking import probe

from oomdoc.jobs.model.left_out import find_left_out
from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.discovery import Found
from oomdoc.jobs.model.loading.importing import Source

HEAD = """
import copy, torch, torch.nn.functional as F
from torch import nn
class Net(nn.Sequential):
    def __init__(self, *parts):
        super().__init__(*parts, nn.Linear(4, 4))
"""

SCRIPTS = {
    "a usual loop with validation": """
        def evaluate(net, loader):
            net.eval()
            with torch.no_grad():
                for x, y in loader:
                    loss = torch.cdist(net(x), y)
        def train(net, loader, criterion, optimizer, scaler):
            for step, (x, y) in enumerate(loader):
                if scaler:
                    with torch.autocast("cuda"):
                        out = net(x)
                else:
                    out = net(x)
                loss = criterion(out.view(-1, out.size(-1)), y) / 4
                scaler.scale(loss).backward()
                accuracy = out.topk(5).indices.eq(y).sum()
                if step % 100 == 0:
                    evaluate(net, loader)
        def main():
            backbone = nn.Linear(4, 4).cuda()
            model = Net(backbone).cuda()
            model = nn.DataParallel(model)
            criterion = nn.CrossEntropyLoss().cuda()
            activation = nn.Sigmoid().cuda()
            scaler = StandardScaler().fit(rows)
            train(model, loader, criterion, torch.optim.SGD(model.parameters()), None)
            reloaded = Net().cuda()
        """,
    "a small loss of its own": """
        def error(out, y):
            return ((out - y) ** 2).mean()
        def main():
            model = Net()
            for x, y in loader:
                error(model(x), y).backward()
        """,
    "a model that returns its loss": """
        def main():
            model, optimizer = accelerator.prepare(Net(), optimizer)
            for batch in loader:
                loss = model(**batch).loss
                accelerator.backward(loss / 8)
        """,
    "a model that is only tried out": """
        if __name__ == "__main__":
            model, other = Net().cuda(), Net().cuda()
            print(model(x).shape)
            torch.cdist(model(x), other(x)).sum().backward()
        """,
    "a teacher and an average": """
        def main():
            teacher = torch.load("teacher.pt")  # model
            teacher.eval()
            model = Net().cuda()
            average = torch.optim.swa_utils.AveragedModel(model)  # copy
            shadow = {name: each.clone() for name, each in model.state_dict().items()}  # copy
            on_host = copy.deepcopy(model).cpu()
            for x in loader:
                F.mse_loss(model(x), teacher(x)).backward()
        """,
    "two views and a contrastive loss": """
        def main():
            model = Net()
            for first, second in loader:
                a = model(first)
                b = model(second)  # forward
                scores = a @ b.T  # loss
                F.cross_entropy(scores, labels).backward()
        """,
    "a loss class, in a trainer class": """
        class Dice(nn.Module):
            def forward(self, out, y):
                p = out.softmax(1)
                return 1 - (2 * p * y).sum() / (p * p + y).sum()
        class Solver:
            def __init__(self):
                self.model, self.criterion = Net().cuda(), Dice()
                self.slow = copy.deepcopy(self.model)  # copy
            def run(self):
                for x, y in self.loader:
                    self.one_step(x, y)
            def one_step(self, x, y):
                self.criterion(self.model(x), y).backward()  # loss
        """,
    "a loss from another file": """
        def main():
            model, criterion = Net(), losses.Perceptual()
            for x, y in loader:
                criterion(model(x), y).backward()  # loss
        """,
    "a model that is unrolled": """
        def main():
            model = Net()
            for x, y in loader:
                for _ in range(20):
                    x = model(x)  # forward
                F.mse_loss(x, y).backward()
        """,
    "a target from the same model, and a sample for the log": """
        def main():
            model = Net()
            for x, following in loader:
                out = model(x)
                with torch.no_grad():
                    target = model(following)  # forward
                F.smooth_l1_loss(out, target).backward()
                with torch.no_grad():
                    out = make_grid(model(fixed))
        """,
    "outputs that were stored": """
        def main():
            model = Net()
            for episode in range(9):
                torch.stack(agent.saved).sum().backward()  # loss
        """,
    "a critic": """
        def main():
            model = Net().to("cuda")
            critic = nn.Sequential(nn.Linear(4, 1)).to("cuda")  # model
            for z in loader:
                critic(model(z)).mean().backward()
        """,
    "a library's trainer": """
        def main():
            model = Net()
            runner = Seq2SeqRunner(model=model)
            runner.fit(data)  # loop
        """,
    "a loop from another file": """
        def main():
            model = Net()
            for epoch in range(3):
                engine.train_one_epoch(model, optimizer, loader)  # loop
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
    model = module.Net()
    source = Source(module, tree, scripts.training_functions(tree), is_script=True)
    found = find_left_out(source, Found("Net", module.Net), has_loss_hook=False, model=model)
    assert {(each.kind, each.line) for each in found} == marked_lines(text)


@pytest.mark.virtual
def test_no_report_gives_a_plain_tick_and_each_gives_the_command(write, tmp_path):
    text = HEAD.lstrip() + textwrap.dedent(SCRIPTS["a critic"])
    write("my train.py", text)
    result = probe("my train.py", "--memory", "300MiB", "--html", "page.html", cwd=tmp_path)
    (item,) = result.record["workload"]["left_out"]
    assert ({(item["kind"], item["line"])}, item["file"].endswith("my train.py")) == (marked_lines(text), True)
    assert result.returncode == 0
    for report in (result.stdout, (tmp_path / "page.html").read_text("utf-8").replace("&#39;", "'")):
        assert "✓" not in report
        assert all(each in report for each in ("lower bound", "a second model, critic", "oomdoc fit 'my train.py'"))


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

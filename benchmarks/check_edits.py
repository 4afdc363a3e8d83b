"""How often `oomdoc check` raises a false alarm, and how small a regression it catches and rightly blames.

    python -m benchmarks.check_edits [harmless|planted]

It edits copies of two sample models, on the virtual GPU, and exits with 1 if a target is missed.
"""

import ast
import re
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from oomdoc.check.check import Checked, check_baseline
from oomdoc.check.compare import Comparison, compare
from oomdoc.check.limits import Limits
from oomdoc.record import record_json
from oomdoc.record.options import Options
from oomdoc.search.commands import probe

SAMPLES = Path(__file__).resolve().parent.parent / "sample_models"
CARD = "RTX 3090"
JOBS = {"gpt": (8, (512,)), "resnet50": (32, (224, 224))}  # batch and size
TARGET_PERCENT = 3.0
AIMED_PERCENTS = (2.9, 2.1, 0.5)
TIGHT = Limits(tolerance_percent=0.25)
MARK = "# planted"

Edit = Callable[[str], str]


def replace(old: str, new: str) -> Edit:
    def edit(source: str) -> str:
        assert old in source, f"the sample no longer holds {old!r}"
        return source.replace(old, new)

    return edit


def rename(**names: str) -> Edit:
    return lambda source: re.sub(rf"\b({'|'.join(names)})\b", lambda match: names[match[0]], source)


def chain(*edits: Edit) -> Edit:
    def edit(source: str) -> str:
        for each in edits:
            source = each(source)
        return source

    return edit


def after_imports(code: str) -> Edit:
    return replace("from torch import nn\n", f"from torch import nn\n{code}\n")


def reverse_definitions(source: str) -> str:
    head, *definitions = source.split("\n\n\n")
    return "\n\n\n".join([head, *reversed(definitions)])


SHIFT_LINES = after_imports("# A comment.\n" * 17)
RENAME_GPT = rename(norm1="attention_norm", qkv="projection", words="embedding", attended="context", Block="Layer")
RENAME_RESNET = rename(conv1="reduce", conv3="expand", layer2="middle", out="hidden", Bottleneck="Residual")
SEED = after_imports("import torch\ntorch.manual_seed(1234)")
MLP_LINE = "        return x + self.mlp(self.norm2(x))"
STEM_LINE = "        x = self.stem(images)"
HEAD_LINE = "        return self.head(x.mean((2, 3)))"
GPT_HEAD = "        self.norm, self.head ="
RESNET_HEAD = "        self.head = nn.Linear(2048, classes)"

HARMLESS: list[tuple[str, str, Edit]] = [
    ("gpt", "rename layers, a class and a variable", RENAME_GPT),
    ("gpt", "rename the model's class", rename(GPT="LanguageModel")),
    ("gpt", "reverse the definitions", reverse_definitions),
    ("gpt", "a new seed", SEED),
    ("gpt", "reformat the file", lambda source: ast.unparse(ast.parse(source))),
    ("gpt", "split a line",
        replace(MLP_LINE, "        y = self.norm2(x)\n        y = self.mlp(y)\n        return x + y")),
    ("gpt", "extract a method",
        replace(MLP_LINE, f"        return self.feed(x)\n\n    def feed(self, x):\n{MLP_LINE}")),
    ("gpt", "another initialisation",
        replace(GPT_HEAD, f"        nn.init.normal_(self.words.weight, std=0.02)\n{GPT_HEAD}")),
    ("gpt", "a loop for a Sequential", replace("        scores = self.head(self.norm(self.blocks(x)))",
        "        for block in self.blocks:\n            x = block(x)\n        scores = self.head(self.norm(x))")),
    ("gpt", "a new learning rate",
        after_imports("def build_optimizer(model):\n    return torch.optim.AdamW(model.parameters(), lr=3e-5)")),
    ("resnet50", "rename layers, a class and a variable", RENAME_RESNET),
    ("resnet50", "shift every line", SHIFT_LINES),
    ("resnet50", "reverse the definitions", reverse_definitions),
    ("resnet50", "a new seed in the constructor",
        replace("        self.stem =", "        import torch\n        torch.manual_seed(7)\n        self.stem =")),
    ("resnet50", "build the head first",
        chain(replace(f"{RESNET_HEAD}\n", ""), replace("        self.stem =", f"{RESNET_HEAD}\n        self.stem ="))),
    ("resnet50", "renumber a Sequential",
        replace("convolution(3, 64, 7, 2),", "nn.Identity(), convolution(3, 64, 7, 2),")),
    ("resnet50", "a function for a method", replace("out.relu_()", "nn.functional.relu(out, inplace=True)")),
    ("resnet50", "log and assert a shape",
        replace(STEM_LINE, f"        assert images.ndim == 4\n{STEM_LINE}\n        self.last_shape = x.shape")),
    ("resnet50", "add an unused function", after_imports("def count(model):\n    return len(list(model.modules()))")),
    ("resnet50", "Windows line ends and a BOM", lambda source: "\ufeff" + source.replace("\n", "\r\n")),
]  # fmt: skip


@dataclass(frozen=True)
class Plant:
    """A regression whose size is `{n}`. The line to blame, if there is one, ends in MARK."""

    model: str
    name: str
    old: str
    new: str
    first_amount: int
    category: str
    module: str | None = None  # a pattern for the name of the layer to blame


PLANTS = [
    Plant("gpt", "a wider MLP in one block", GPT_HEAD,
          f"        self.blocks[2].mlp = nn.Sequential(nn.Linear(width, 1536 + {{n}}), nn.GELU(), "
          f"nn.Linear(1536 + {{n}}, width))\n{GPT_HEAD}", 4096, "activations", r"blocks\.2\.mlp\.\d"),
    Plant("gpt", "a gate in every block", MLP_LINE,
          f"        gate = x[..., :1].expand(-1, -1, {{n}}).sigmoid()  {MARK}\n"
          f"        x = x + gate.mean(-1, keepdim=True)\n{MLP_LINE}", 1800, "activations"),
    Plant("resnet50", "an extra activation", STEM_LINE,
          f"{STEM_LINE}\n        extra = x[:, :1].expand(-1, {{n}}, -1, -1).tanh()  {MARK}\n"
          "        x = x + extra.mean(1, keepdim=True)", 360, "activations"),
    Plant("resnet50", "a new buffer", RESNET_HEAD,
          f"{RESNET_HEAD}\n        self.head.register_buffer('queue', self.head.weight.new_zeros({{n}}, 2048))",
          18000, "buffers", "head"),
    Plant("resnet50", "a temporary that moves the peak", HEAD_LINE,
          f"        self.spread = x.detach()[:, :1].repeat(1, {{n}}, 1, 1).sum()  {MARK}\n{HEAD_LINE}",
          30000, "temporaries"),
]  # fmt: skip
# Every regression comes with renames and moved lines, as it would in a real change.
DISGUISES = {"gpt": chain(RENAME_GPT, SHIFT_LINES), "resnet50": chain(RENAME_RESNET, SHIFT_LINES)}


class Project:
    def __init__(self, folder: Path, model: str) -> None:
        self._original = (SAMPLES / f"{model}.py").read_text(encoding="utf-8")
        self._file, self._baseline = folder / f"{model}.py", folder / f"{model}.json"
        self._file.write_text(self._original, encoding="utf-8")
        batch, size = JOBS[model]
        record = probe(Options(str(self._file), size, batch, gpu=CARD, search=False, fixes=False))
        self._baseline.write_text(record_json.dumps(record_json.rebased(record, Path.cwd(), folder)))
        print(f"{model}: torch {record.versions['torch']}, {record.engine} {CARD}", flush=True)

    def check(self, edit: Edit) -> Comparison:
        edited = edit(self._original)
        assert edited != self._original
        self._file.write_bytes(edited.encode())
        result = check_baseline(self._baseline, Limits())
        assert isinstance(result, Checked), result.message
        return result.comparison


def percent(comparison: Comparison) -> float:
    return 100 * (comparison.after_bytes / comparison.before_bytes - 1)


def is_rightly_blamed(plant: Plant, comparison: Comparison) -> bool:
    """The category ranks first; and the planted line, or layer, ranks first with no other beside it."""
    blame = comparison.blame
    if comparison.passes or not blame.categories or blame.categories[0].name != plant.category:
        return False
    if plant.module:
        return bool(blame.modules) and all(re.fullmatch(plant.module, row.name) for row in blame.modules)
    return [(MARK in (row.detail or ""), row.before_bytes) for row in blame.lines] == [(True, 0)]


def count_false_alarms(projects: dict[str, Project]) -> int:
    alarms = 0
    for model, name, edit in HARMLESS:
        comparison = projects[model].check(edit)
        alarms += not comparison.passes
        outcome = "passes" if comparison.passes else "FALSE ALARM"
        print(f"{model:9} {name:40} {comparison.after_bytes - comparison.before_bytes:+12,} B  {outcome}", flush=True)
    print(f"False alarms: {alarms} of {len(HARMLESS)}")
    return alarms


def smallest_caught_percent(plant: Plant, project: Project) -> float:
    points, caught = [(0, 0.0)], []
    for aim in (None, *AIMED_PERCENTS):
        amount = plant.first_amount
        if aim:  # growth is about linear in the amount
            (first, first_percent), (last, last_percent) = points[-2:]
            amount = round(last + (aim - last_percent) * (last - first) / (last_percent - first_percent))
        comparison = project.check(chain(replace(plant.old, plant.new.format(n=amount)), DISGUISES[plant.model]))
        points.append((amount, percent(comparison)))
        tight = compare(comparison.before, comparison.after, TIGHT)
        caught += [percent(comparison)] * is_rightly_blamed(plant, comparison)
        default, strict = (
            "passes" if each.passes else "caught and blamed" if is_rightly_blamed(plant, each) else "WRONGLY BLAMED"
            for each in (comparison, tight)
        )
        row = f"{plant.model:9} {plant.name:32} {percent(comparison):+6.2f}%"
        print(f"{row}  at 2%: {default:18} at {TIGHT.tolerance_text}: {strict}", flush=True)
    return min(caught, default=float("inf"))


def main() -> int:
    parts = sys.argv[1:] or ["harmless", "planted"]
    if set(parts) - {"harmless", "planted"}:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        projects = {model: Project(Path(folder).resolve(), model) for model in JOBS}
        missed = "harmless" in parts and count_false_alarms(projects) > 0
        if "planted" in parts:
            smallest = max(smallest_caught_percent(plant, projects[plant.model]) for plant in PLANTS)
            print(f"Every kind is caught and rightly blamed at {smallest:.2f}%")
            missed |= smallest > TARGET_PERCENT
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

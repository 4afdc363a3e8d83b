"""`fit`'s fixes as they are printed: applied with git, run under `run`, and trained on the CPU beside the original."""

import contextlib
import json
import runpy
import subprocess
import textwrap

import pytest
import torch
from forking import LIBRARIES

pytestmark = pytest.mark.virtual

CARD = ("--memory", "1GiB")
# With no GPU each script runs small, in the test's own process.
SETUP = """\
import copy, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
device, side = ("cuda", 64) if torch.cuda.is_available() else ("cpu", 2)
torch.manual_seed(0)
"""
TRAINS = """
    layers = [layer for _ in range(8) for layer in (nn.Conv2d(64, 64, 1), nn.Tanh())]
    net = nn.Sequential(nn.Conv2d(1, 64, 1), *layers).to(device)
    teacher = copy.deepcopy(net).requires_grad_(False)
    optimizer = torch.optim.SGD(net.parameters(), 0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    loader = DataLoader(torch.randn(288, 1, side, side), batch_size=96)
    seen = []
    for images in loader:
        images = images.to(device)
        with torch.no_grad(): target = teacher(images)
        optimizer.zero_grad()
        loss = (net(images) - target - images).square().mean()  # which a live teacher would change
        loss.backward(); nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        seen.append(loss.item())
        schedule.step()
        for old, new in zip(teacher.parameters(), net.parameters()):
            old.lerp_(new.detach(), 0.1)
"""


@pytest.fixture
def script(write):
    return lambda body: write("train.py", SETUP + textwrap.dedent(body))


@pytest.fixture
def fixes_of(oomdoc):
    def fit(*arguments, **options):
        record = oomdoc("fit", "--no-search", *arguments, record=True, **options).record
        assert not record["fits"] and record["fixes"][0]["fits"]
        return {fix["name"]: fix for fix in record["fixes"]}

    return fit


@pytest.fixture
def patched(tmp_path):
    @contextlib.contextmanager
    def apply(fix):
        def git(*flags):
            if fix["patch"]:
                subprocess.run(["git", "apply", *flags], input=fix["patch"].encode(), cwd=tmp_path, check=True)

        git()
        yield
        git("--reverse")

    return apply


@pytest.fixture
def confirm(oomdoc, patched):
    def run(fix, card=CARD):
        with patched(fix):
            done = oomdoc("run", *card, *fix["command"], record=True)
        assert done.returncode == 0, done.stderr
        assert done.record["peak"]["allocated_bytes"] == pytest.approx(fix["allocated_bytes"], rel=0.02), fix["name"]

    return run


def weights_from(path, change=lambda source: source):
    """Train on the CPU."""
    copy = path.with_name("on_cpu.py")
    copy.write_text(change(path.read_text()))
    with torch.random.fork_rng():
        return torch.cat([weight.detach().flatten() for weight in runpy.run_path(str(copy))["net"].parameters()])


def test_each_patch_gives_its_figure_and_trains_as_it_says(script, fixes_of, patched, confirm):
    path = script(TRAINS)
    card = ("--gpu", "T4", "--memory", "1400MiB")  # on which each of them is enough
    fixes = fixes_of(*card, "train.py")
    same = {name for name, fix in fixes.items() if fix["same_results"]}
    assert same == {"gradient_accumulation", "checkpointing"} and next(iter(fixes)) == "gradient_accumulation"
    start, trained = weights_from(path, lambda source: source.partition("for images")[0]), weights_from(path)

    def on_cpu(source):
        return source.replace('autocast("cuda"', 'autocast("cpu"').replace("GradScaler()", 'GradScaler("cpu", 1024.0)')

    errors = {}
    for name, fix in fixes.items():
        assert "oomdoc" not in fix["patch"] and fix["reached_end"] == fix["fits"]
        with patched(fix):
            errors[name] = float((weights_from(path, on_cpu) - trained).norm() / (trained - start).norm())
        if fix["fits"]:
            confirm(fix, card)
    # Clipping scaled gradients would leave the steps a thousand times too short.
    assert max(errors[name] for name in same) < 1e-4 < errors["mixed_precision"] < 0.02 < errors["smaller_batch"]


def test_another_optimizer_keeps_the_groups_and_the_size_of_the_step(script, fixes_of, patched):
    path = script("""
        net = nn.Sequential(*[nn.Linear(side * 32, side * 32) for _ in range(12)]).to(device)
        groups = [{"params": net[:4].parameters(), "lr": 0.0}, {"params": net[4:].parameters()}]
        optimizer = torch.optim.AdamW(groups, lr=1e-4, betas=(0.9, 0.99))
        for _ in range(3):
            optimizer.zero_grad()
            net(torch.ones(2, side * 32, device=device)).square().mean().backward()
            optimizer.step()
    """)
    fixes = fixes_of(*CARD, "train.py")
    start = weights_from(path, lambda source: source.partition("for _ in range(3):\n")[0])
    usual = weights_from(path) - start
    assert fixes["no_foreach"]["same_results"]
    for name in fixes.keys() & {"no_foreach", "lighter_optimizer", "8bit_optimizer"}:
        with patched(fixes[name]):
            moved = weights_from(path) - start
        assert not moved[: len(moved) // 3].any() and 0.5 < moved.norm() / usual.norm() < 2, name
        assert torch.equal(moved, usual) == fixes[name]["same_results"]
    assert "lighter_optimizer" in fixes


OWN_SETTING = """
    batch, every = 96, 1
    standard = lambda values: (values - values.mean()) / values.std()
    last = torch.zeros(8, device=device)
    import numpy
    rewards = numpy.arange(384, dtype="float32") ** 2
    advantages = lambda index: standard(rewards[(index - 1) * batch : index * batch])
    net = nn.Sequential(nn.Conv2d(1, 256, 1), {norm}nn.ReLU(), nn.Conv2d(256, 8, 1)).to(device)
    optimizer = torch.optim.SGD(net.parameters(), {rate})
    for index, images in enumerate(DataLoader(torch.randn(384, 1, side, side), batch), 1):
        out = net(images.to(device)).mean((2, 3))
        ({loss}).backward()
        if index % every == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("change", "price"),
    [
        ({}, "logged loss"),
        ({"loss": "out.square().sum() / 96"}, "logged loss"),
        ({"loss": "out.square().mean() / every + net[0].weight.square().sum()"}, "scale changes"),
        ({"loss": "(out @ out.T).logsumexp(1).mean() / every"}, "samples interact"),
        ({"loss": "(out - out.mean(0)).square().mean() / every"}, "samples interact"),
        ({"loss": "(out.mean(1) * standard(images.mean((1, 2, 3))).to(device)).mean() / every"}, "samples interact"),
        ({"loss": "(out - out.mean().item()).square().mean() / every"}, "may depend on the batch"),
        ({"loss": "(out * out.new_tensor(standard(out.detach().cpu().numpy()))).mean() / every"}, "may depend"),
        ({"loss": "(out.mean(1) * torch.from_numpy(advantages(index)).to(device)).mean() / every"}, "may depend"),
        ({"loss": "(out.mean(1) * torch.tensor(advantages(index), device=device)).mean() / every"}, "may depend"),
        ({"loss": "(print(out.mean().item()) or out).square().mean() / every"}, "logged loss"),
        ({"loss": "(last := out + last.detach()).square().mean() / every"}, "`last` is carried"),
        ({"rate": "batch / 960"}, "learning rate"),
        ({"norm": "nn.BatchNorm2d(256), "}, "BatchNorm"),
    ],
    ids=[
        "mean",
        "sum",
        "undivided penalty",
        "pairs",
        "centred",
        "advantages",
        "by a number",
        "by NumPy",
        "from NumPy",
        "copied from NumPy",
        "logged",
        "carried",
        "scaled rate",
        "BatchNorm",
    ],
)
def test_a_job_s_own_accumulation_keeps_the_results_only_where_it_is_said_to(script, fixes_of, patched, change, price):
    path = script(OWN_SETTING.format(**{"norm": "", "rate": "0.1", "loss": "out.square().mean() / every", **change}))
    fix = fixes_of(*CARD, "train.py")["gradient_accumulation"]
    assert price in fix["price"] and fix["own_settings"]
    trained = weights_from(path)
    with patched(fix):
        assert torch.allclose(weights_from(path), trained, atol=1e-6) == fix["same_results"]


SMALL_NET = """
net = nn.Sequential(nn.Conv2d(1, 256, 1), *[nn.Tanh() for _ in range(4)]).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
def loss_of(count):
    return net(torch.ones(count, 1, side, side, device=device)).mean()
def learn():
    optimizer.zero_grad(); loss_of(int("1")).backward(); optimizer.step()
"""
CURES = {
    "+    with torch.no_grad():\n+        score": "for _ in range(3):\n    learn()\n    score = loss_of(50).item()",
    "+    total += loss_of(5).detach()": "total = 0\nfor _ in range(20):\n    learn()\n    total += loss_of(5)",
    "(step, out.cpu())": """
        kept = []
        for step in range(30):
            learn()
            out = torch.zeros(side**4 // 2, device=device)
            kept.append((step, out))
    """,
    "+    del big": "for _ in range(4):\n    learn()\n    big = torch.zeros(7 * side**4, device=device)",
}


@pytest.mark.parametrize("cure", CURES, ids=["no_grad", "detach", "cpu", "del"])
def test_a_one_line_bug_gets_its_one_line_patch(script, fixes_of, patched, confirm, cure):
    path = script(SMALL_NET + textwrap.dedent(CURES[cure]))
    first = next(iter(fixes_of(*CARD, "train.py").values()))
    assert cure in first["patch"] and first["same_results"]
    confirm(first)
    trained = weights_from(path)
    with patched(first):
        assert torch.equal(weights_from(path), trained)


def test_a_checkpoint_is_loaded_on_the_host(script, fixes_of, confirm, tmp_path):
    script("""
        net = nn.Linear(4096, 4096).cuda()
        optimizer = torch.optim.SGD(net.parameters(), 0.1, foreach=False)
        saved = torch.load("last.pt", map_location=device)
        net.load_state_dict(saved)
        for _ in range(4):
            optimizer.zero_grad(); net(torch.ones(4096).cuda()).sum().backward(); optimizer.step()
    """)
    torch.save(torch.nn.Linear(4096, 4096).state_dict(), tmp_path / "last.pt")
    card = ("--gpu", "T4", "--memory", "300MiB")
    fixes = fixes_of(*card, "train.py")
    assert '+saved = torch.load("last.pt", map_location="cpu")' in next(iter(fixes.values()))["patch"]
    assert "+del saved" in fixes["del"]["patch"]
    confirm(fixes["map_location"], card)


def test_a_module_that_all_trials_share_is_patched_as_it_was_saved(oomdoc, write, tmp_path):
    """The worker has imported it before any trial. Its name has a space, and it has a BOM and CRLF."""
    module = write("é code/parts.py", "")
    source = """\
        import torch
        from torch import nn
        def make():
        \tnet = nn.Sequential(*[layer for _ in range(25) for layer in (nn.Conv2d(64, 64, 1), nn.Tanh())])  # déjà
        \treturn net.cuda()
    """
    content = b"\xef\xbb\xbf" + textwrap.dedent(source).replace("\n", "\r\n").encode()
    module.write_bytes(content)
    write("é code/train.py", """
        import torch
        from parts import make
        net = make()
        for _ in range(3):
            net(torch.ones(*map(int, "32 64 64 64".split())).cuda()).mean().backward()
    """)  # fmt: skip
    done = oomdoc("fit", "--gpu", "T4", *CARD, "--patch", "fix.patch", "--html", "page.html", "é code/train.py")
    assert module.read_bytes() == content and "git apply fix.patch" in done.stderr
    assert "Do this: " in done.stdout and " 'é code/train.py'\n" in done.stdout
    assert "run to the end. The same results" in " ".join(done.stdout.split()) and len(done.stdout.splitlines()) <= 24
    assert "+++ b/é code/parts.py" in (tmp_path / "page.html").read_text("utf-8")
    subprocess.run(["git", "apply", "fix.patch"], cwd=tmp_path, check=True, capture_output=True)
    assert module.read_bytes().count(b"\n") == module.read_bytes().count(b"\r\n") > content.count(b"\n")
    assert oomdoc("run", "--gpu", "T4", *CARD, "é code/train.py").returncode == 0


def test_the_user_s_own_patch_is_not_overwritten(oomdoc, script, write):
    script("")
    mine = write("mine.patch", "--- a/x\n+++ b/x\n")
    done = oomdoc("fit", "--patch", "mine.patch", "train.py")
    assert (done.returncode, mine.read_text()) == (2, "--- a/x\n+++ b/x\n") and "would overwrite" in done.stderr


@pytest.mark.usefixtures("python_on_path")
def test_a_flag_that_a_shell_script_does_not_pass_on_goes_into_it(script, write, fixes_of, confirm):
    script("""
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--amp", action="store_true")
        net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU()).cuda()
        with torch.autocast("cuda", enabled=parser.parse_args().amp):
            for _ in range(3):
                net(torch.ones(*map(int, "80 1 64 64".split())).cuda()).mean().backward()
    """)
    write("run.sh", "python train.py > log\n")
    fix = fixes_of(*CARD, "run.sh")["mixed_precision"]
    assert fix["command"] == ["bash", "run.sh"] and "+python train.py --amp > log" in fix["patch"]
    confirm(fix)


def test_a_notebook_is_patched_and_in_inference_a_smaller_batch_is_free(tmp_path, fixes_of, patched, oomdoc):
    loop = "with torch.no_grad():\n  for _ in range(0, 1024, BATCH):\n    net(torch.ones(BATCH, 1, 64, 64).cuda())"
    cells = ["%matplotlib inline\n" + SETUP + "BATCH = 256", "net = nn.Conv2d(1, 256, 1).cuda()\n" + loop]
    notebook = {"cells": [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]}
    (tmp_path / "a.ipynb").write_text(json.dumps(notebook, indent=1))
    fixes = fixes_of(*CARD, "a.ipynb")
    assert next(iter(fixes)) == "smaller_batch" and fixes["smaller_batch"]["same_results"]
    for name in ("smaller_batch", "half_precision"):
        with patched(fixes[name]):
            peak = oomdoc("run", *CARD, "a.ipynb", record=True).record["peak"]
        assert peak["allocated_bytes"] == pytest.approx(fixes[name]["allocated_bytes"], rel=0.02)


def test_lora_trains_and_saves_a_new_head(script, fixes_of, patched, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4, "num_hidden_layers": 3}
    transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)).save_pretrained(tmp_path / "bert")
    path = script("""
        from transformers import AutoModelForSequenceClassification
        net = AutoModelForSequenceClassification.from_pretrained("bert").to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, foreach=False)
        for _ in range(3):
            optimizer.zero_grad()
            net(torch.ones(1, 4).long().to(device), labels=torch.ones(1).long().to(device)).loss.backward()
            optimizer.step()
    """)
    fix = fixes_of("--gpu", "T4", "--memory", "230MiB", "train.py", libraries=LIBRARIES)["lora"]
    monkeypatch.chdir(tmp_path)
    with patched(fix):
        net = runpy.run_path(str(path))["net"]
    from peft import get_peft_model_state_dict

    assert any("classifier" in name and weight.grad is not None for name, weight in net.named_parameters())
    assert any(name.endswith("classifier.weight") for name in get_peft_model_state_dict(net))


def test_a_trainer_s_logits_are_cut_down_to_what_its_metrics_use(script, fixes_of):
    pytest.importorskip("accelerate")
    script("""
        from transformers import Trainer, TrainingArguments
        class Wide(nn.Linear):
            def forward(self, x, labels):
                logits = super().forward(x)
                return {"loss": logits.mean(), "logits": logits}
        def metrics(result):
            logits, labels = result
            return {"right": (logits.argmax(-1) == labels).mean()}
        rows = [{"x": torch.ones(1), "labels": 0}] * 40
        settings = TrainingArguments("out", max_steps=2, eval_strategy="steps", eval_steps=2, save_strategy="no")
        Trainer(Wide(1, 2**19), settings, train_dataset=rows, eval_dataset=rows, compute_metrics=metrics).train()
    """)
    fixes = fixes_of("--gpu", "T4", "--memory", "256MiB", "train.py", libraries=LIBRARIES)
    first = next(iter(fixes.values()))
    assert '+    return {"right": (logits == labels).mean()}' in first["patch"]
    assert "preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)" in first["patch"]
    assert fixes["eval_accumulation"]["fits"]


def test_a_pipeline_is_offloaded_and_its_decoder_tiled(script, fixes_of):
    pytest.importorskip("diffusers")
    script("""
        from diffusers import AutoencoderKL, DiffusionPipeline, UNet2DModel
        class Painter(DiffusionPipeline):
            model_cpu_offload_seq = "unet->vae"
            def __init__(self, unet, vae):
                self.register_modules(unet=unet, vae=vae)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
        pipe = Painter(
            UNet2DModel(block_out_channels=[512], **blocks).half(),
            AutoencoderKL(sample_size=int("256"), mid_block_add_attention=False).half(),
        ).to("cuda")
        with torch.no_grad():
            pipe.unet(torch.ones(*map(int, "1388")).cuda().half(), 1)
            pipe.vae.decode(torch.ones(*map(int, "1 4 512 512".split())).cuda().half())
    """)
    first = next(iter(fixes_of("--gpu", "T4", "--memory", "280MiB", "train.py", libraries=LIBRARIES).values()))
    assert "+pipe.enable_model_cpu_offload()" in first["patch"] and ".enable_tiling()" in first["patch"]
    assert '-).to("cuda")' in first["patch"] and not first["same_results"]


def test_a_block_that_runs_every_so_many_steps_goes_with_their_count(script, fixes_of, confirm):
    script("""
        net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 8, 1)).to(device)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        steps = logged = total = 0
        for images in DataLoader(torch.randn(384, 1, side, side), 96):
            loss = net(images.to(device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            steps += 1
            logged += 1
            if steps % 2 == 0:
                average = total / logged
                total = logged = 0
    """)
    confirm(fixes_of(*CARD, "train.py")["gradient_accumulation"])


BRANCHING = """
net = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 8, 1)).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
scaler = torch.amp.GradScaler(device, 1024.0) if "scaled" == "plain" else None
for images in DataLoader(torch.randn(384, 1, side, side), 96):
    loss = net(images.to(device)).square().mean()
    optimizer.zero_grad()
"""
BRANCHES = {
    "with a scaler or not": """
        if scaler:
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
            optimizer.step()
        schedule.step()
    """,
    "past a skipped batch": """
        if len(images) == 1:
            pass
        else:
            loss.backward()
            optimizer.step()
        schedule.step()
    """,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_micro_batches_are_written_into_every_branch_of_a_loop(script, fixes_of, patched, name):
    path = script(BRANCHING + textwrap.indent(textwrap.dedent(BRANCHES[name]), "    "))
    fix = fixes_of(*CARD, "train.py")["gradient_accumulation"]
    assert fix["same_results"] == (name == "with a scaler or not"), fix["price"]
    for branch in (lambda source: source, lambda source: source.replace('"plain"', '"scaled"')):
        trained = weights_from(path, branch)
        with patched(fix):
            assert torch.allclose(weights_from(path, branch), trained, atol=1e-6)

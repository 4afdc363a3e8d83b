"""Causes are tested against the whole job, and a failure with no fault gets its largest holder."""

import json
import re
import socket
import textwrap

import pytest
from devices import as_real_gpu
from test_causes import SETUP

from oomdoc.system.units import GIB, MIB

pytestmark = pytest.mark.virtual

BEST_WEIGHTS = """
    model = wide(10)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        learn(model(zeros(8, 4096)).mean())
        if step == 3:
            best = copy.deepcopy(model.state_dict())
"""

CURED = {  # the kind, the script, and its cure as a replacement in it
    "a copy": ("model_copies", BEST_WEIGHTS, ("copy.deepcopy(model.state_dict())", "None")),
    "a leak": ("leak", """
        kept = []
        for _ in range(40):
            result = model(zeros(8, 3, 256, 256))
            learn(result.mean())
            kept.append(result.detach())
    """, ("kept.append(result.detach())", "del result")),
    "the optimizer's temporaries": ("optimizer_step", """
        model = nn.Sequential(*[nn.Linear(2048, 2048, device="cuda") for _ in range(24)])
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            learn(model(zeros(8, 2048)).mean())
    """, ("Adam(model.parameters())", "Adam(model.parameters(), foreach=False)")),
}  # fmt: skip

# Each runs out in a way that looks like a fault at that moment. The words are those of its real reason.
LOOK_ALIKES = {
    "a data set that is cached in the first epoch": ("`cache` holds 2.3 GiB: 100 tensors", """
        cache = {}
        for index in [*range(100)] * 2:
            if index not in cache:
                cache[index] = zeros(32, 3, 256, 256)
            learn(model(cache[index][:2]).mean())
    """),
    "a data set of which most samples have not had their turn": ("`data` holds 1.8 GiB", """
        data = [zeros(12, 3, 256, 256) for _ in range(200)]
        for step in range(5):
            learn(model(data[step]).mean())
    """),
    "training in eval mode": ("The batch is too large", """
        for _ in range(3):
            learn(model(zeros(2, 3, 64, 64)).mean())
        deep = nn.Sequential(model, convolutions(30, 32)).eval()
        optimizer = torch.optim.SGD(deep.parameters(), 0.1)
        learn(deep(zeros(64, 3, 128, 128)).mean())
    """),
    "a size that rises by a schedule": ("At first it was 8×3×128×128", """
        for side in [128] * 6 + [1024] * 6:
            learn(model(zeros(8, 3, side, side)).mean())
    """),
    "a pipeline whose first part is called again": ("The weights of `painter`, `text` take", """
        text, painter = wide(14), nn.Sequential(*[nn.Linear(4096, 4096, device="meta") for _ in range(16)])
        with torch.no_grad():
            for _ in range(2):
                words = text(zeros(1, 4096))
                painter.to_empty(device="cuda")(words)
    """),
    "a reference model that every step calls": ("weights 1.3 GiB, gradients 640 MiB", """
        model = wide(10)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        reference = copy.deepcopy(model)
        for _ in range(3):
            learn(model(zeros(8, 4096)).mean())
            with torch.no_grad():
                reference(zeros(8, 4096))
    """),
    "a frozen model whose turn has not come": ("at `batch_size=40`", """
        batch_size, backbone = 40, wide(6).requires_grad_(False)
        for _ in range(4):
            learn(backbone(model(zeros(batch_size, 3, 512, 512)).flatten(1)[:, :4096]).mean())
    """),
    "a wide hidden layer": ("`width=262144`", """
        width = 2**18
        model = nn.Sequential(nn.Embedding(9, 16), nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 10)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        learn(model(zeros(1024).long()).mean())
    """),
    "holes, in a job that is too large anyway": ("`tables` holds 2.4 GiB", """
        zeros(2**28)
        pin = zeros(2**24)
        tables = []
        for _ in range(4):
            tables.append(zeros(150 * 2**20))
    """),
    "an optimizer of the user's own": ("further tensors for each weight 1.5 GiB", """
        model = wide(8)
        moments = [torch.zeros_like(weight) for weight in [*model.parameters()] * 3]
        for _ in range(4):
            model(zeros(8, 4096)).mean().backward()
            torch._foreach_add_(moments, 1)
    """),
    "a tensor for every pair": ("`nodes=6000` squared", """
        nodes, layer = 6000, nn.Linear(8, 8).cuda()
        for _ in range(2):
            x = layer(zeros(nodes, 8))
            pairs = [x[:, :4].repeat(nodes, 1).tanh() for _ in range(4)]
            sum(pair.sum() for pair in pairs).backward()
    """),
    "a layer that is run on every pair": ("every pair of 3,000 items", """
        class Net(nn.Linear):
            def forward(self, points):
                return nn.Tanh()(super().forward(points[:, None] - points[None]))
        with torch.no_grad():
            Net(3, 32).cuda()(zeros(3000, 3))
    """),
    "a gradient penalty": ("create_graph=True", """
        critic, images = convolutions(8), zeros(12, 3, 256, 256).requires_grad_()
        optimizer = torch.optim.SGD(critic.parameters(), 0.1)
        learn(torch.autograd.grad(critic(images).sum(), images, create_graph=True)[0].norm())
    """),
}  # fmt: skip


@pytest.fixture
def run(oomdoc, write):
    def run_script(body, *flags, command="run", memory="2GiB", **options):
        write("train.py", SETUP + textwrap.dedent(body))
        card = ("--memory", memory) if memory else ()
        done = oomdoc(command, *card, *flags, "train.py", record=True, **options)
        done.words = " ".join(done.stdout.split())
        assert "diagnosis failed" not in done.words
        return done

    return run_script


@pytest.mark.parametrize("name", CURED)
def test_a_replay_saves_what_the_cure_does(run, name):
    kind, body, cure = CURED[name]
    done = run(body)
    first = done.record["findings"][0]
    assert (first["kind"], first["proof"], first["is_enough"], first["is_suspicion"]) == (kind, "replay", True, False)
    before, after = run(body, memory="64GiB").record, run(body.replace(*cure)).record
    saved_bytes = before["peak"]["tensor_bytes"] - after["peak"]["tensor_bytes"]
    assert after["fits"] and first["saved_bytes"] == pytest.approx(saved_bytes, rel=0.1)
    needs_gib = float(re.search(r"needs about ([\d.]+) GiB", done.words)[1])
    assert needs_gib * GIB == pytest.approx(before["peak"]["needs_bytes"], rel=0.05)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_with_no_fault_the_largest_holder_is_the_reason(run, name):
    words, body = LOOK_ALIKES[name]
    done = run(body)
    (finding,) = done.record["findings"]
    assert (finding["kind"], finding["proof"], finding["file"]) == ("card_full", "replay", "train.py")
    assert words in json.dumps(finding, ensure_ascii=False) and finding["cure"]
    assert "in evaluation" not in done.words and "Close call" not in done.words


def test_a_fault_that_is_not_enough_says_so_and_follows_the_larger_reason(run):
    done = run("""
        spare = zeros(2**27)
        for _ in range(5):
            learn(model(zeros(200, 3, 128, 256)).mean())
    """)
    ranked = [(each["kind"], each["is_enough"]) for each in done.record["findings"]]
    assert ranked == [("card_full", None), ("idle_tensors", False)] and "(not enough alone)" in done.words


def test_every_holder_that_the_test_takes_away_is_named(run):
    first = run("""
        results, targets = [], []
        with torch.no_grad():
            for _ in range(60):
                results.append(model(zeros(4, 3, 256, 256)))
                targets.append(zeros(4, 30, 256, 256))
    """).record["findings"][0]
    assert first["is_enough"] and "`results`" in first["message"] and "`targets` (line" in first["message"]


def test_a_missing_no_grad_counts_though_the_very_first_layers_ran_out(run):
    done = run("""
        for _ in range(3):
            learn(model(zeros(1, 3, 8, 8)).mean())
        convolutions(8).eval()(zeros(100, 3, 256, 256))
    """)
    first, second = done.record["findings"][:2]
    assert (first["kind"], first["is_enough"], second["caution"]) == ("grad_in_eval", False, False)
    assert "wait for backward" not in done.words


def test_an_endless_loop_is_not_said_to_have_ended(run):
    done = run("""
        kept = []
        while True:
            learn(model(zeros(1, 3, 8, 8)).mean())
            kept.append(zeros(2**25))
    """)
    assert done.record["findings"][0]["holder"] == "kept" and "needs at least" in done.words


def test_fit_proves_a_cause_by_the_trial_of_its_patch(run):
    record = run(BEST_WEIGHTS, "--no-search", command="fit").record
    first = record["findings"][0]
    assert (first["kind"], first["proof"], first["is_enough"]) == ("model_copies", "trial", True)
    assert first["saved_bytes"] == pytest.approx(10 * 64 * MIB, rel=0.01)


def test_on_a_real_card_a_cause_is_a_suspicion_and_the_job_runs_once(run, tmp_path):
    done = run('open("runs", "a").write("x")' + textwrap.dedent(BEST_WEIGHTS), memory=None, env=as_real_gpu(2048))
    first = done.record["findings"][0]
    assert (done.record["engine"], first["kind"]) == ("cuda", "model_copies")
    assert (first["proof"], first["is_enough"], first["is_suspicion"]) == (None, None, True)
    assert "(a suspicion)" in done.words and (tmp_path / "runs").read_text() == "x"


def test_what_the_user_allowed_one_run_to_send_is_not_sent_again(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sending = f"import socket\nsocket.create_connection({server.getsockname()}).close()"
        done = run(sending + textwrap.dedent(BEST_WEIGHTS), "--allow-uploads")
        server.setblocking(False)
        server.accept()[0].close()
        with pytest.raises(BlockingIOError):
            server.accept()
    assert done.record["findings"][0]["is_suspicion"] and "could not be followed past its failure" in done.words


def test_a_gan_s_graph_that_awaits_its_backward_is_not_from_earlier_steps(run):
    record = run("""
        critic, judge = convolutions(1, 32), convolutions(30, 32).requires_grad_(False)
        critics_optimizer = torch.optim.SGD(critic.parameters(), 0.1)
        fake = model(zeros(10, 3, 256, 256))
        critic(fake.detach()).mean().backward()
        critics_optimizer.step()
        learn(judge(fake).mean())
    """).record
    assert {each["name"]: each["bytes"] for each in record["categories"]}["kept"] < 20 * MIB


@pytest.mark.parametrize(
    ("first_line", "is_early"),
    [("torch.cuda.synchronize()", True), ("torch.ones(1).cuda()", True), ("torch.cuda.synchronize(rank)", False)],
)
def test_a_context_that_starts_before_set_device_is_found(oomdoc, write, first_line, is_early):
    write("train.py", f"""
        import os, torch
        rank = int(os.environ["LOCAL_RANK"])
        {first_line}
        torch.cuda.set_device(rank)
        torch.ones(1).cuda(), torch.cuda.synchronize()
    """)  # fmt: skip
    findings = oomdoc("run", "--gpu", 3090, "--ranks", 4, "train.py", record=True).record["findings"]
    assert [(each["kind"], each["line"]) for each in findings] == [("wrong_device", 3)] * is_early


def test_a_frozen_average_inside_the_model_is_not_counted_as_its_parameters(run):
    workload = run("""
        both = nn.ModuleDict({"net": model, "average": copy.deepcopy(model).requires_grad_(False)})
        learn(both.net(zeros(1, 3, 8, 8)).mean())
    """).record["workload"]
    parameters = (3 * 9 + 1) * 32 + (32 * 9 + 1) * 32
    assert (workload["parameters"], [each["parameters"] for each in workload["models"]]) == (parameters, [parameters])


@pytest.mark.parametrize("depth", [1, 60], ids=["shallow", "deep"])
def test_a_batch_s_figure_is_that_of_the_rows_which_it_names(oomdoc, write, depth):
    write("train.py", f"""
        import torch
        from torch import nn
        net = nn.Sequential(nn.Linear(1, 1024), *[nn.Tanh() for _ in range({depth})], nn.Linear(1024, 1)).cuda()
        for _ in range(3):
            net(torch.ones(2**17 // {min(depth, 16)}, 1, device="cuda")).mean().backward()
    """)  # fmt: skip
    done = oomdoc("fit", "--memory", "1GiB", "--no-search", "--no-fixes", "--verbose", "train.py", record=True)
    finding, rows = done.record["findings"][0], {row["name"]: row["bytes"] for row in done.record["categories"]}
    named_bytes = sum(rows[name] for name in ("activations", "temporaries") if name in finding["message"])
    assert finding["bytes"] == pytest.approx(named_bytes, rel=0.06), finding["message"]
    assert "train.py:5 asked for" in " ".join(done.stdout.split())

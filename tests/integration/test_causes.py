"""One-line causes with their cures, their healthy look-alikes, and the evidence that comes with any failure."""

import json
import textwrap

import pytest

from oomdoc.system.units import GIB, MIB

pytestmark = pytest.mark.virtual

SETUP = """
import copy, torch, torch.nn.functional as F
from torch import nn
def convolutions(count, first=3):
    layers = [nn.Conv2d(32 if index else first, 32, 3, padding=1) for index in range(count)]
    return nn.Sequential(*[each for layer in layers for each in (layer, nn.Tanh())]).cuda()
def wide(depth):
    return nn.Sequential(*[nn.Linear(4096, 4096, device="cuda") for _ in range(depth)])
def zeros(*shape):
    return torch.zeros(shape, device="cuda")
def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
model = convolutions(2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""

STATISTICS = """
    class Tracker(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("spread", zeros())
        def forward(self, x):
            {}
            return x
    net = nn.Sequential(model[0], Tracker(), model[2], Tracker(), convolutions(1, 32), Tracker())
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(12):
        learn(net(zeros(4, 3, 128, 128)).mean())  # here
"""

CAUSES = {  # the kind, words that the finding must have, and the script
    "a convolution's error is caught": ("caught_oom", "the script caught the error", """
        for batch in 2, 2, 2, 400, 2, 400:
            try:
                learn(model(zeros(batch, 3, 256, 256)).mean())  # here
            except torch.OutOfMemoryError:
                pass
    """),
    "a backbone that was never frozen": ("needless_graph", "`backbone`", """
        backbone = convolutions(8)
        for _ in range(4):
            features = backbone(zeros(8, 3, 128, 128))  # here
            learn(model(features[:, :3]).mean())
    """),
    "a backbone that was never frozen, and is clipped and averaged": ("needless_graph", "`backbone`", """
        backbone = convolutions(8)
        average = copy.deepcopy(backbone).requires_grad_(False)
        for _ in range(4):
            features = backbone(zeros(8, 3, 128, 128))  # here
            learn(model(features[:, :3]).mean())
            nn.utils.clip_grad_norm_(backbone.parameters(), 1)
            with torch.no_grad():
                torch._foreach_lerp_(list(average.parameters()), list(backbone.parameters()), 0.01)
    """),
    "a teacher that is an average, and was never frozen": ("needless_graph", "`teacher`", """
        teacher, model = convolutions(8), convolutions(8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            target = teacher(zeros(8, 3, 128, 128))  # here
            learn(F.mse_loss(model(zeros(8, 3, 128, 128)), target))
            with torch.no_grad():
                torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.01)
    """),
    "a backbone that was never frozen, before one that is stepped by hand": ("needless_graph", "of `backbone`, wh", """
        backbone, neck = convolutions(8), convolutions(2, 32)
        for _ in range(4):
            features = backbone(zeros(8, 3, 128, 128))  # here
            learn(model(neck(features)[:, :3]).mean())
            [each.data.sub_(each.grad) for each in neck.parameters()]
    """),
    "outputs that are collected with their graphs": ("card_full", "60 calls of `model` are kept for one backward", """
        outputs = []
        for _ in range(60):
            outputs.append(model(zeros(4, 3, 256, 256)))  # here
        learn(torch.cat(outputs).mean())
    """),
    "checkpointing in eval mode": ("checkpointing_off", "train()", """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.gradient_checkpointing = convolutions(8, 32), True
            def forward(self, x):
                if self.gradient_checkpointing and self.training:
                    return torch.utils.checkpoint.checkpoint_sequential(self.body, 4, x, use_reentrant=False)
                return self.body(x)  # here
        frozen = Net().requires_grad_(False).eval()
        for _ in range(4):
            learn(frozen(model(zeros(8, 3, 128, 128))).mean())
    """),
    "an odd head size": ("attention_fallback", "head size, 30,", """
        query = zeros(1, 8, 8192, 30).requires_grad_()
        F.scaled_dot_product_attention(query, query, query)  # here
    """),
    "attention weights that nobody reads": ("attention_fallback", "need_weights=False", """
        layer, tokens = nn.MultiheadAttention(64, 8, batch_first=True).cuda(), zeros(2, 4096, 64)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        learn(layer(tokens, tokens, tokens)[0].mean())  # here
    """),
    "the best weights, on the card": ("model_copies", "`best` (a copy of `net`)", """
        net = wide(10)
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        best = copy.deepcopy(net.state_dict())  # here
        learn(net(zeros(8, 4096)).mean())
    """),
    "an earlier model": ("model_copies", "`first` (an earlier model)", """
        first = nn.Linear(16384, 16384, device="cuda")  # here
        with torch.no_grad():
            first(zeros(1, 16384))
        second = nn.Linear(16384, 8192, device="cuda")
        optimizer = torch.optim.SGD(second.parameters(), 0.1)
        learn(second(zeros(8, 16384)).mean())
    """),
    "the last result": ("stale_result", "del volume", """
        def main():
            for _ in range(3):
                volume = zeros(1024, 512, 512)  # here
        main()
    """),
    "the logits": ("large_loss", "32,000 scores", """
        net = nn.Sequential(nn.Embedding(32000, 64), nn.Linear(64, 32000)).cuda()
        optimizer, tokens = torch.optim.SGD(net.parameters(), 0.1), zeros(8192).long()
        logits = net(tokens)
        learn(F.cross_entropy(logits, tokens))  # here
    """),
    "a loss that is a module": ("large_loss", "The loss needs", """
        class Overlap(nn.Module):
            def forward(self, x):
                for _ in range(40):
                    x = x.sigmoid()  # here
                return x.mean()
        learn(Overlap()(model(zeros(8, 3, 256, 256))))
    """),
    "a loss on an output that was enlarged": ("large_loss", "The loss needs", """
        x = nn.Sequential(model, nn.Upsample(scale_factor=8))(zeros(1, 3, 64, 64)).softmax(1)
        for _ in range(60):
            x = x.sigmoid()  # here
        learn(x.mean())
    """),
    "a crowded image": ("input_spike", "`targets[…]['boxes']` was 9000×4", """
        for count in 9, 30, 12, 20, 25, 9000:
            targets = [{"boxes": zeros(each, 4)} for each in (5, count)]
            points = model(zeros(1, 3, 128, 128))[0, :4].flatten(1).T
            learn((points[:, None] - targets[1]["boxes"]).abs().mean())  # here
    """),
    "a validation set as one batch": ("input_spike", "Evaluate in smaller batches", """
        for _ in range(6):
            images = zeros(8, 3, 128, 128)
            learn(model(images).mean())
        images = zeros(1000, 3, 128, 128)
        with torch.no_grad():
            model.eval()(images)  # here
    """),
    "losses that are summed for one backward": ("card_full", "call backward() on each part", """
        loss = 0
        for _ in range(100):
            loss += model(zeros(8, 3, 128, 128)).mean()  # here
        learn(loss)
    """),
    "one call with gradients on": ("grad_in_eval", "no_grad", """
        del optimizer
        convolutions(12).eval()(zeros(32, 3, 256, 256))  # here
    """),
    "parts of a model that are called in turn with gradients on": ("grad_in_eval", "no_grad", """
        del optimizer
        latents = model(zeros(8, 3, 256, 256))
        convolutions(32, 32)(latents)  # here
    """),
    "running statistics that are assigned": ("leak", "`self.spread = 0.9 * self.spread", STATISTICS.format(
        "self.spread = 0.9 * self.spread + 0.1 * x.var()"
    )),
    "running statistics that are changed in place": ("leak", "`self.spread.mul_(0.9)", STATISTICS.format(
        "self.spread.mul_(0.9).add_(0.1 * x.var())"
    )),
    "small views": ("leak", ".clone()", """
        bank = []
        with torch.no_grad():
            for _ in range(12):
                features = model(zeros(4, 3, 128, 128))  # here
                bank.append(features[:, :, 0, 0])
        torch.cat(bank)
    """),
    "a graph of the gradients": ("leak", "autograd.grad", """
        for _ in range(12):
            image = zeros(4, 3, 128, 128).requires_grad_()
            model(image).square().sum().backward(create_graph=True)  # here
            optimizer.step()
    """),
    "a result on ctx": ("cycle", "save_for_backward", """
        class Exp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.result = x.exp()  # here
                return ctx.result
        for _ in range(20):
            features = model(zeros(4, 3, 128, 128))
            Exp.apply(features)
            learn(features.mean())
    """),
    "folds that wait for the collector": ("cycle", "gc.collect()", """
        import gc
        gc.disable()
        class Learner:
            def __init__(self):
                self.net = nn.Linear(8192, 8192, device="cuda")  # here
                self.callbacks = [self]
        for _ in range(9):
            Learner().net(zeros(2, 8192)).sum().backward()
    """),
}  # fmt: skip

HEALTHY = {
    "a trained layer before frozen ones, an attack, and an average": """
        frozen, average = convolutions(8, 32).requires_grad_(False).eval(), copy.deepcopy(model)
        for _ in range(5):
            images = zeros(8, 3, 128, 128).requires_grad_()
            torch.autograd.grad(frozen(model(images)).mean(), images)
            learn(frozen(model(images.detach())).mean())
    """,
    "checkpointing that works, and fused attention": """
        from torch.utils.checkpoint import checkpoint_sequential
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.gradient_checkpointing = convolutions(8), True
            def forward(self, x):
                x = checkpoint_sequential(self.body, 2, x, use_reentrant=False).flatten(2).mT[:, None].contiguous()
                return F.scaled_dot_product_attention(x, x, x)
        net = Net()
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for _ in range(5):
            learn(net(zeros(8, 3, 128, 128)).mean())
    """,
    "features that are collected, and then used": """
        with torch.no_grad():
            bank = []
            for _ in range(20):
                bank.append(model(zeros(4, 3, 128, 128)))
        torch.cat(bank)
    """,
}


@pytest.fixture
def run(oomdoc, write):
    def run_script(body, setup=SETUP, command="run"):
        lines = write("train.py", setup + textwrap.dedent(body)).read_text("utf-8").splitlines()
        quickly = ("--no-search", "--no-fixes") if command == "fit" else ()
        done = oomdoc(command, *quickly, "--memory", "2GiB", "train.py", record=True)
        done.line = next((number for number, line in enumerate(lines, 1) if line.endswith("# here")), None)
        done.parts = {each["name"]: each["bytes"] for each in done.record["categories"]}
        done.words = " ".join(done.stdout.split())
        assert "diagnosis failed" not in done.words
        assert command == "fit" or done.record["run"]["ended"] != "error", done.stderr
        return done

    return run_script


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize("name", CAUSES)
def test_cause(run, name, command):
    kind, words, body = CAUSES[name]
    trains = "backward" in body or "learn" in body
    done = run(body, SETUP if trains else SETUP.replace("loss.backward()", "pass"), command)
    first = done.record["findings"][0]
    assert (first["kind"], first["line"], first["caution"]) == (kind, done.line, False)
    assert words in json.dumps(first, ensure_ascii=False) and first["bytes"] and first["cure"]


def test_each_error_that_is_caught_is_counted(run):
    assert "ran out 2 times" in run(CAUSES["a convolution's error is caught"][2]).words


@pytest.mark.parametrize("command", ["run", "fit"])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(run, name, command):
    done = run(HEALTHY[name], command=command)
    assert done.record["findings"] == [] and done.words.startswith("✓")


@pytest.mark.parametrize("call", ["Net().requires_grad_(False)(images)", "Net().encode(images).sum().backward()"])
def test_a_batch_that_is_too_large_has_no_other_cause(run, call):
    done = run(f"""
        del optimizer
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = convolutions(1)
            def encode(self, x):
                return self.deepen(self.first(x), 40)
            def deepen(self, x, depth):
                return x + self.deepen(x.tanh(), depth - 1) if depth else x
            forward = encode
        images = zeros(8, 3, 256, 256)
        {call}
    """, SETUP.replace("loss.backward()", "pass"))  # fmt: skip
    assert [each["kind"] for each in done.record["findings"]] == ["card_full"]


def test_parts_that_are_called_for_the_gradient_of_an_input_need_their_graph(run):
    done = run("""
        del optimizer
        latents = model(zeros(8, 3, 256, 256).requires_grad_())
        convolutions(32, 32)(latents)
    """, SETUP.replace("loss.backward()", "pass"))  # fmt: skip
    assert [each["kind"] for each in done.record["findings"]] == ["card_full"]


@pytest.mark.parametrize("update", [
    "weight -= 0.1 * weight.grad", "weight.data.add_(weight.grad, alpha=-0.1)", "weight.data = weight - weight.grad",
])  # fmt: skip
@pytest.mark.parametrize("steps", [1, 4])
def test_weights_that_are_stepped_by_hand_need_their_graph(run, update, steps):
    done = run(f"""
        backbone = convolutions(8)
        for _ in range({steps}):
            learn(model(backbone(zeros(8, 3, 128, 128))[:, :3]).mean())
            with torch.no_grad():
                for weight in backbone.parameters():
                    {update}
            backbone.zero_grad()
    """)
    assert done.record["findings"] == []


@pytest.mark.parametrize("is_stepped", [False, True])
def test_what_comes_after_a_failure_in_step_1_tells_whether_a_graph_is_needless(run, is_stepped):
    done = run(f"""
        backbone = convolutions(8)
        for _ in range(4):
            learn(model(backbone(zeros(400, 3, 128, 64))[:, :3]).mean())
            if {is_stepped}:
                [each.data.sub_(each.grad) for each in backbone.parameters()]
    """)
    first = done.record["findings"][0]
    assert (first["kind"], first["proof"]) == ("card_full" if is_stepped else "needless_graph", "replay")


@pytest.mark.parametrize("forward", ["Dense()(images)", "unrolled(cell, model(images))"])
def test_a_list_within_one_graph_is_no_leak(run, forward):
    done = run(f"""
        def unrolled(layer, state):
            states = [state]
            for _ in range(60):
                states.append(layer(states[-1]))
            return sum(states)
        class Dense(nn.Module):
            def __init__(self):
                super().__init__()
                self.first = model
            def forward(self, x):
                return unrolled(torch.tanh, self.first(x))
        cell, images = convolutions(1, 32), zeros(8, 3, 256, 256)
        optimizer.add_param_group(dict(params=cell.parameters()))
        learn({forward}.mean())
    """)
    assert [each["kind"] for each in done.record["findings"]] == ["card_full"]
    assert done.record["holders"][0]["variable"] == "states"


def test_a_small_leak_is_not_blamed_for_a_step_that_is_too_large(run):
    done = run("""
        kept = []
        for _ in range(12):
            learn(model(zeros(2, 3, 64, 64)).mean())
            kept.append(zeros(2**17))
        learn(nn.Sequential(model, convolutions(40, 32))(zeros(2, 3, 64, 64).repeat(1, 1, 8, 8)).mean())
    """)
    first, *rest = done.record["findings"]
    assert first["kind"] != "leak" and not first["caution"]
    assert [(each["kind"], each["holder"], each["caution"]) for each in rest] == [("leak", "kept", True)]


def test_a_small_leak_is_blamed_where_it_fills_the_last_of_the_card(run):
    done = run("""
        learn(model(zeros(2, 3, 64, 64)).mean())
        table, kept = zeros((torch.cuda.mem_get_info()[0] - 40 * 2**20) // 4), []
        for _ in range(400):
            learn(model(zeros(2, 3, 64, 64) + table[0]).mean())
            kept.append(zeros(2**17))
    """)
    first = done.record["findings"][0]
    assert (done.record["fits"], first["kind"], first["holder"], first["caution"]) == (False, "leak", "kept", False)


def test_the_allocator_s_padding_is_no_leak(run):
    done = run("""
        zeros(2**26)
        length = 11 * 2**18 + 128  # cut exactly from the cache, but padded to 12 MiB in a segment of its own
        tables, levels = [zeros(length) for _ in range(8)], []
        for step in range(8):
            with torch.cuda.stream(torch.cuda.Stream()):
                tables[step] = tables[step].clone()
            learn(model(zeros(2, 3, 64, 64)).mean())
            levels.append(torch.cuda.memory_allocated())
        print(levels[-1] - levels[1])
    """)
    assert int(done.stdout.split()[0]) == 6 * (MIB - 512)
    assert "leak" not in [each["kind"] for each in done.record["findings"]]


@pytest.mark.parametrize("batches", [(2, 2), (2, 2, 2, 2, 4000), (4000,)])
def test_a_model_that_is_moved_off_the_card_at_the_end_was_not_offloaded(run, batches):
    done = run(f"""
        try:
            for batch in {batches}:
                learn(model(zeros(batch, 3, 128, 128)).mean())
        finally:
            model.cpu()
    """)
    assert done.record["peak"]["host_bytes"] == 0


def test_a_leak_is_kept_and_has_a_holder_with_both_lines(run):
    done = run("""
        results = []
        for _ in range(400):
            result = model(zeros(16, 3, 128, 128))
            learn(result.mean())
            results.append(result.detach())  # here
    """)
    holder, steps = done.record["holders"][0], done.record["run"]["steps"]
    assert (holder["variable"], holder["shapes"], holder["tensors"]) == (
        "results",
        [[16, 32, 128, 128]],
        pytest.approx(steps, abs=1),
    )
    assert (holder["line"], holder["stored_by"]["line"]) == (done.line - 2, done.line)
    assert done.parts["kept"] == pytest.approx(steps * 16 * 32 * 128 * 128 * 4, abs=MIB)
    assert "Who holds it results" in done.words


def test_an_optimizer_holds_its_state_and_not_the_weights(run):
    done = run("""
        model = nn.Sequential(nn.Sequential(nn.Sequential(wide(2))))
        optimizer = torch.optim.Adam(model.parameters())
        for batch in 1, 1, 1, 10**6:
            learn(model(zeros(batch, 4096)).mean())
    """)
    held_bytes = sum(each["bytes"] for each in done.record["holders"] if each["variable"].startswith("optimizer"))
    assert held_bytes == pytest.approx(2 * 2 * 64 * MIB, rel=0.01)


def test_a_model_that_leaves_the_card_after_a_failure_is_still_named(run):
    done = run("""
        model = wide(2)
        optimizer = torch.optim.Adam(model.parameters())
        try:
            for batch in 1, 1, 1, 10**6:
                learn(model(zeros(batch, 4096)).mean())
        finally:  # as Lightning does
            model.cpu()
            optimizer.state.clear()
    """)
    assert "a model 256 MiB weights and gradients" in done.words
    assert "an optimizer 256 MiB optimizer state" in done.words


def test_a_late_failure_has_its_operation_and_shape(run):
    done = run("""
        for side in 64, 64, 64, 64, 64, 64, 3000:
            learn(model(zeros(2, 3, side, side + 8)).mean())
    """)
    failure = done.record["failure"]
    assert (failure["shape"], failure["dtype"]) == ([2, 32, 3000, 3008], "float32")
    assert "conv" in failure["operation"] and "for 2×32×3000×3008 float32" in done.words
    assert "`oomdoc fit train.py`" in done.record["findings"][0]["cure"]


def test_a_backward_that_fails_in_eval_mode_is_no_evaluation(run):
    done = run("""
        for _ in range(3):
            learn(model(zeros(2, 3, 64, 64)).mean())
        model.eval()
        learn(model(zeros(2, 3, 512, 512)).mean(1).expand(2000, -1, -1, -1)[0].sum())
    """)
    assert "grad_in_eval" not in [each["kind"] for each in done.record["findings"]]
    assert (done.record["failure"]["shape"], done.record["peak"]["phase"]) == ([2000, 2, 512, 512], "backward")


def test_what_is_made_under_no_grad_is_not_kept_for_backward(run):
    done = run("""
        for step in range(6):
            result = model(zeros(1, 3, 32, 32))
            with torch.no_grad():
                table = result.flatten()[:, None] * zeros(4096 + 4096 * (step == 5))
            learn(result.mean())
            del table
    """)
    assert done.parts["temporaries"] >= GIB > 100 * done.parts["activations"]


def test_catching_an_error_frees_the_tensors_of_its_frames_at_once(run):
    done = run("""
        import gc
        gc.disable()
        def attempt():
            first = zeros(2**28)
            zeros(2**40)
        before = torch.cuda.memory_allocated()
        try:
            attempt()
        except torch.OutOfMemoryError:
            pass
        print(torch.cuda.memory_allocated() - before)
    """)
    assert done.stdout.split()[0] == "0"


def test_no_steps_are_not_healthy_and_fft_plans_are_mentioned(run):
    done = run("for length in range(300, 420):\n    torch.fft.rfft(zeros(length))")
    assert done.stdout.startswith("! No step") and "cuFFT keeps 120 plans" in done.words


def test_each_watched_block_has_its_own_totals(run):
    done = run("""
        import oomdoc
        for batch, steps in (64, 5), (2, 3):
            with oomdoc.watch() as watched:
                for _ in range(steps):
                    learn(model(zeros(batch, 3, 128, 128)).mean())
            print("block", watched.record.run.steps, watched.record.peak.allocated_bytes)
    """)
    large, small = [list(map(int, line.split()[1:])) for line in done.stdout.splitlines() if line.startswith("block")]
    assert (large[0], small[0], done.record["run"]["steps"]) == (5, 3, 8)
    assert done.record["peak"]["allocated_bytes"] == large[1] > 10 * small[1]


def test_a_model_that_is_a_function_is_not_taken_for_the_loss(run):
    done = run("""
        weights = [nn.Parameter(zeros(32, 32, 3, 3)) for _ in range(24)]
        optimizer.add_param_group({"params": weights})
        x = model(zeros(16, 3, 256, 256))
        for weight in weights:
            x = F.conv2d(x, weight, padding=1).tanh()
        learn(x.mean())
    """)
    assert [each["kind"] for each in done.record["findings"]] == ["card_full"]


def test_probe_finds_the_loss_and_charges_a_shared_module_to_each_block(oomdoc, write):
    write("model.py", """
        from torch import nn
        shared = nn.Tanh()
        blocks = [nn.Sequential(nn.Linear(64, 64), shared) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(32000, 64), *blocks, nn.Linear(64, 32000))
    """)  # fmt: skip
    arguments = ["--memory", "2GiB", "--batch", 1, "--size", 8192, "--no-search", "--no-fixes"]
    record = oomdoc("probe", "model.py", *arguments, record=True).record
    (finding,) = record["findings"]
    assert finding["kind"] == "large_loss" and "a few positions at a time" in finding["cure"]
    assert "--chunked-loss" not in finding["cure"]  # which only a model of transformers takes
    assert finding["bytes"] == pytest.approx(4 * 8192 * 32000 * 4, rel=0.01)  # logits, log-softmax, two gradients
    sizes = {each["name"]: each["bytes"] for each in record["modules"]}
    assert [sizes[f"{block}.1"] for block in (1, 2, 3, 4)] == [8192 * 64 * 4] * 4

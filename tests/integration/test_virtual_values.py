"""Programs whose course depends on values, on a device that computes none."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch.utils.checkpoint import checkpoint
from virtual_process import on_card

from oomdoc.compat import intercept
from oomdoc.engines.virtual import contents, runtime
from oomdoc.record.cards import find_card
from oomdoc.system.units import MIB


def unknown(*shape):
    return torch.empty(shape, device="cuda", requires_grad=True)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.cumsum(0)[x < 25],
        lambda x: x.unique(return_counts=True)[1],
        lambda x: torch.bincount(x),
        lambda x: x.repeat_interleave(x % 3),
        lambda x: (x & 3) + (x | 1) + x.fmod(7) + x.clone().remainder_(5) + x.cummax(0).values,
        lambda x: x.argsort(stable=True),
        lambda x: torch.nonzero(x > 40, out=x.new_empty(0)),
        lambda x: torch.tensor([torch.equal(x, x + 1), torch.equal(x, x.clone())]),
        lambda x: (x[:, None] >= x).tril().sum(1),
        lambda x: torch.randperm(100, device=x.device).sort().values,
        lambda x: torch.full_like(x, 5).bool().long() + torch.full_like(x, 2.7, dtype=torch.float).long().float(),
        lambda x: torch.full_like(x, -1e9, dtype=torch.float).half(),
        lambda x: torch.arange(1 << 20, device=x.device) + x[0],
    ],
)
@on_card()
def test_integers_are_as_on_the_cpu(program):
    numbers = torch.randint(50, (1000,))
    assert torch.equal(program(numbers.cuda()).cpu(), program(numbers))
    assert not contents.STORE.guesses


@on_card()
def test_finiteness_checks_pass_so_the_optimizer_steps():
    model = nn.Linear(1000, 1000).cuda()
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        scores = model(unknown(30_000, 1000))
    assert scores.isfinite().all()
    assert not scores.isnan().any()
    scaler.scale(scores.sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
    scaler.step(optimizer)
    assert len(optimizer.state) == 2


@pytest.mark.parametrize(("tokens", "reentrant"), [(4096, None), (4096, True), (4096, False), (1 << 18, False)])
@on_card()
def test_every_expert_gets_its_share_and_the_report_says_it_was_guessed(tokens, reentrant):
    gate, experts, counts = nn.Linear(64, 8).cuda(), [nn.Linear(64, 64).cuda() for _ in range(8)], []

    def route(x):
        weights, chosen = gate(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows, ranks = torch.where(chosen == index)
            counts.append(len(rows))
            output.index_add_(0, rows, expert(x[rows]) * weights[rows, ranks, None])
        return output

    x = unknown(tokens, 64)
    (route(x) if reentrant is None else checkpoint(route, x, use_reentrant=reentrant)).sum().backward()
    assert sum(counts[:8]) == 2 * tokens
    assert counts[:8] == counts[-8:] == pytest.approx([tokens / 4] * 8, rel=0.15)
    assert "were guessed, at" in runtime.VirtualMeter(find_card("RTX 3090")).notes()[0]


@on_card()
def test_a_product_added_to_zeros_is_not_taken_for_zeros():
    with torch.no_grad():
        scores = torch.zeros(400, 8, device="cuda").addmm_(unknown(400, 64), unknown(64, 8))
    assert len(scores.argmax(-1).unique()) == 8


@on_card()
def test_masks_too_large_to_compute():
    ones = torch.ones(8, 1, 4096, 4096, dtype=torch.bool, device="cuda")
    assert (ones.all(), ones.any(), torch.zeros_like(ones).all()) == (True, True, False)
    assert not contents.STORE.guesses
    ones.tril().all()
    assert contents.STORE.guesses


@on_card()
def test_a_language_model_drops_a_mask_of_ones_and_generates_to_the_end():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, **sizes)).cuda().half().eval()
    tokens = torch.randint(1000, (8, 8192), device="cuda")

    def peak_mib(length):
        torch.cuda.reset_peak_memory_stats()
        model(tokens, attention_mask=(torch.arange(8192) < length).repeat(8, 1).cuda())
        return torch.cuda.max_memory_allocated() / MIB

    assert peak_mib(8192) < 8 * 8192 * 8192 / MIB < peak_mib(8000)
    steps = []
    model.register_forward_hook(lambda *_: steps.append(1))
    for options in ({}, {"do_sample": True, "top_p": 0.9}, {"num_beams": 3}):
        steps.clear()
        model.generate(tokens[:2, :16], max_new_tokens=12, **options)
        assert len(steps) == 12, options


@on_card()
def test_a_detector_gets_its_full_number_of_proposals():
    detection = pytest.importorskip("torchvision.models.detection")
    model = detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, rpn_score_thresh=0.0).cuda()
    proposals = []
    model.roi_heads.box_head.register_forward_hook(lambda layer, inputs, output: proposals.append(len(output)))
    target = {"boxes": torch.tensor([[10.0, 10, 200, 200]]).cuda(), "labels": torch.tensor([1]).cuda()}
    sum(model([torch.rand(3, 400, 400).cuda()] * 2, [target] * 2).values()).backward()
    assert proposals == [2 * 512]


@pytest.mark.parametrize(
    "use",
    [
        lambda indices: nn.Embedding(10, 4).cuda()(indices),
        lambda indices: F.cross_entropy(unknown(len(indices), 10), indices),
        lambda indices: F.cross_entropy(unknown(1, 10, len(indices), 1), indices.view(1, -1, 1)),
        lambda indices: unknown(10)[indices],
    ],
)
@on_card()
def test_an_index_out_of_range_stops_as_on_a_real_card(use):
    use(torch.arange(10).cuda())
    with pytest.raises(IndexError, match="index 10 is out of range"):
        use(torch.arange(11).cuda())


@on_card()
def test_made_up_values_print_download_and_pass_as_probabilities():
    assert "nan" not in str(unknown(5000, 5000))
    assert str(torch.arange(3, device="cuda")) == "tensor([0, 1, 2], device='cuda:0')"
    assert unknown(3000, 3000).cpu().isfinite().all()
    assert torch.distributions.Categorical(probs=unknown(8, 5).softmax(-1)).sample().max() < 5
    assert not contents.STORE.guesses


@on_card()
def test_pinned_memory_is_known_as_such():
    assert torch.ones(9).pin_memory().is_pinned()
    assert not torch.ones(9).is_pinned()


@on_card()
def test_compiled_code_is_really_fused():
    pytest.importorskip("triton")
    x = unknown(4096, 4096)
    compiled = torch.compile(lambda x: x.sin().cos().sin().cos(), options={"compile_threads": 1})
    _output = compiled(x)
    assert torch.cuda.memory_allocated() == 2 * x.nbytes  # run eagerly, it would keep three more


@on_card()
def test_an_older_torch_keeps_the_devices_apart_while_it_compiles():
    intercept.REPLACES_KERNELS = False  # as before torch 2.9, in this test's own process
    wrapped_devices = []

    def wrap(operation, native):
        def kernel(tensor):
            wrapped_devices.append(tensor.device.type)
            return native(tensor)

        return kernel

    intercept.Interception([intercept.aten("neg")], wrap, "CPU")
    with enable_python_dispatcher():  # which the compiler turns on, and first uses for tensors with no data
        torch.empty(3, device="meta").neg()
        negated = torch.ones(3).neg()
    assert (negated.tolist(), wrapped_devices) == ([-1, -1, -1], ["cpu"])


@on_card()
def test_a_count_that_no_kernel_wrote_is_reported():
    meter = runtime.VirtualMeter(find_card("RTX 3090"))
    with pytest.raises(RuntimeError) as raised:
        unknown(10, 3000).mode()
    assert "reads a result back" in meter.explain(raised.value)


@on_card()
def test_lbfgs_is_reported_since_its_history_cannot_grow():
    weight = unknown(100)
    torch.optim.LBFGS([weight]).step(lambda: (loss := weight.sum(), loss.backward())[0])
    assert "guessed" in runtime.VirtualMeter(find_card("RTX 3090")).notes()[0]

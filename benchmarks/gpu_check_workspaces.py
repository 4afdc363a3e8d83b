"""For gpu_check_parts.py, as JSON: the card, or what single library calls allocate on it beyond their results."""

import dataclasses
import functools
import json
import platform
import sys

import torch
import torch.nn.functional as F

from benchmarks.gpu_check_models import VGG
from oomdoc.engines.virtual import runtime
from oomdoc.record.cards import Card
from oomdoc.trials.survey import survey
from sample_models.resnet50 import ResNet50

BATCH = 16
PASSES = {"data": [True, False, False], "filter": [False, True, False]}


def scratch_bytes(call):
    """The peak of a call above what it leaves allocated, or None if it fails."""
    try:
        call()  # handles keep what they allocate on first use
        torch.cuda.reset_peak_memory_stats()
        _result = call()
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    except RuntimeError as error:
        print(str(error).splitlines()[0], file=sys.stderr)
        return None


def convolutions_of(model):
    """The input shape, weight shape, stride and padding of each."""
    found = []

    def note(layer, inputs):
        found.append(((BATCH, *inputs[0].shape[1:]), tuple(layer.weight.shape), layer.stride, layer.padding))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(note)
    model(torch.empty(2, 3, 224, 224))
    return found


def convolution_calls():
    with torch.device("meta"):
        convolutions = dict.fromkeys(convolutions_of(VGG()) + convolutions_of(ResNet50()))
    for input_shape, weight_shape, stride, padding in convolutions:
        for dtype in (torch.float32, torch.float16):
            x, weight = (torch.zeros(shape, dtype=dtype, device="cuda") for shape in (input_shape, weight_shape))
            name = f"conv2d {dtype} input {input_shape} weight {weight_shape} stride {stride[0]}"
            forward = functools.partial(F.conv2d, x, weight, None, stride, padding)
            yield f"{name} forward", forward
            operands = (forward(), x, weight, None, stride, padding, (1, 1), False, (0, 0), 1)
            for direction, wanted in PASSES.items():
                yield f"{name} {direction}", functools.partial(torch.ops.aten.convolution_backward, *operands, wanted)


def other_calls():
    sequences = torch.randn(200, 32, 256, device="cuda")
    for kind in (torch.nn.LSTM, torch.nn.GRU):
        yield kind.__name__, functools.partial(kind(256, 512, 2, bidirectional=True).cuda(), sequences)
    query = torch.randn(4, 16, 2048, 64, dtype=torch.float16, device="cuda", requires_grad=True)
    attended = F.scaled_dot_product_attention(query, query, query, is_causal=True)
    yield "attention backward", lambda: torch.autograd.grad(attended, query, attended, retain_graph=True)
    scores, labels = torch.randn(500, 32, 1000, device="cuda").log_softmax(2), torch.ones(3200, dtype=torch.int32)
    yield "ctc_loss", lambda: F.ctc_loss(scores, labels, [500] * 32, [100] * 32)
    for side in (256, 257):
        yield f"rfft2 {side}", functools.partial(torch.fft.rfft2, torch.randn(256, side, side, device="cuda"))
    matrix = torch.eye(1024, device="cuda")
    for name in ("inv", "cholesky", "qr", "eigh", "svd"):
        yield name, functools.partial(getattr(torch.linalg, name), matrix)


def card():
    found = survey(0)
    if not found.fits:
        sys.exit(found.message)
    ones = torch.ones(64, 64, device="cuda")
    return dataclasses.asdict(found.real_card) | {
        "computes": bool((ones @ ones).cpu().eq(64).all()),  # which no stand-in for a GPU does
        "torch": torch.__version__,
        "python": platform.python_version(),
        "cudnn": torch.backends.cudnn.version(),
    }


def workspaces(twin=None):
    if twin:
        runtime.prepare()
        runtime.insert(Card(**json.loads(twin)))
    return {name: scratch_bytes(call) for calls in (convolution_calls, other_calls) for name, call in calls()}


if __name__ == "__main__":
    print(json.dumps({"card": card, "workspaces": workspaces}[sys.argv[1]](*sys.argv[2:])))

"""The advice follows the traceback, and a log's real ending leads."""

import pytest
from test_explain_messages import explain, modern

from oomdoc.messages.reading import read_message
from oomdoc.reports.terminal import as_text
from oomdoc.system.units import GIB

LIB = "/env/lib/python3.11/site-packages/"
CALL = (LIB + "torch/nn/modules/module.py", "_call_impl", "return forward_call(*args, **kwargs)")
CONV = (LIB + "torch/nn/modules/conv.py", "_conv_forward", "return F.conv2d(")
TRAIN = ("train.py", "train", "out = model(x)")
VALIDATE = ("train.py", "validate", "out = model(x)")
GENERAL = "Lower the batch size or the input size, or use mixed precision"


def traceback(*frames, error=None):
    lines = [f'  File "{file}", line 7, in {name}\n    {code}\n' for file, name, code in frames]
    return f"Traceback (most recent call last):\n{''.join(lines)}{error or modern()}\n"


SITUATIONS = {
    "state_dict whose tensors": [TRAIN, ("/usr/lib/python3.11/copy.py", "deepcopy", "y = copier(memo)")],
    "map_location": [("a.py", "<module>", "torch.load(p)"), (LIB + "torch/serialization.py", "load", "return _load(")],
    "bf16 or quantised": [("a.py", "main", "m.cuda()"), (LIB + "torch/nn/modules/module.py", "_apply", "fn(param)")],
    "foreach=False": [TRAIN, (LIB + "torch/optim/adam.py", "_multi_tensor_adam", "torch._foreach_sqrt(x)")],
    "checkpointing": [TRAIN, (LIB + "torch/_tensor.py", "backward", "torch.autograd.backward(")],
    "Drop retain_graph": [
        ("a.py", "f", "loss.backward(retain_graph=True)"),
        (LIB + "torch/_tensor.py", "backward", ""),
    ],
    "never stores them": [TRAIN, CALL, ("vit.py", "forward", "attn = (q @ k.transpose(-2, -1)) * self.scale")],
    "need_weights=False": [
        TRAIN,
        (LIB + "torch/nn/functional.py", "multi_head_attention_forward", "w = softmax(w, dim=-1)"),
        (LIB + "torch/nn/functional.py", "softmax", "ret = input.softmax(dim)"),
    ],
    "in chunks of positions": [TRAIN, CALL, (LIB + "torch/nn/functional.py", "cross_entropy", "return loss(")],
    "torch.no_grad(): model.eval() alone": [("train.py", "train", "validate(model)"), VALIDATE, CALL, CONV],
    "off already": [(LIB + "torch/utils/_contextlib.py", "decorate_context", "return func()"), VALIDATE, CALL, CONV],
    "eval_accumulation_steps": [TRAIN, (LIB + "transformers/trainer_pt_utils.py", "nested_concat", "return cat(a)")],
    "max_new_tokens": [(LIB + "transformers/generation/utils.py", "_sample", "outputs = self(**inputs)"), CALL],
    "half the side": [("/data/eval/test.py", "<module>", "go()"), ("x.py", "train_and_eval", "model(x)"), CALL, CONV],
    "whole data set": [("a.py", "<module>", "x = torch.tensor(images).to(device)")],
    "chunk of rows": [("a.py", "nearest", "d = torch.cdist(a, b)")],
    "join them there": [("a.py", "collect", "features = torch.cat(all_features)")],
    GENERAL: [TRAIN, CALL, ("net.py", "forward", "x = torch.cat([x, skip], 1)")],
}


@pytest.mark.parametrize("advice", SITUATIONS)
def test_the_operation_and_the_phase_decide_the_advice(advice):
    cure = explain(traceback(*SITUATIONS[advice])).findings[0].cure
    assert [each for each in SITUATIONS if each in cure] == [advice]


def test_a_request_larger_than_the_card_gets_its_operations_advice_and_other_causes_keep_theirs():
    attention = SITUATIONS["never stores them"]
    assert "never stores them" in explain(traceback(*attention, error=modern(request=90))).findings[0].cure
    crowded = explain(traceback(*attention, error=modern(allocated=2))).findings[0]
    assert crowded.kind == "other_process" and "attention" not in crowded.cure


STEPS = "".join(f"step {number} loss 0.{number}\n" for number in range(3))
DISK = traceback(("save.py", "save", "file.write(data)"), error="OSError: [Errno 28] No space left on device")
RECOVERED = {
    "steps": traceback(TRAIN) + STEPS + DISK,
    "far": traceback(TRAIN) + STEPS * 20_000 + DISK,
    "warning": "CUDA out of memory, skipping batch 4\n" + DISK,
    "launcher": traceback(TRAIN) + STEPS + DISK + "torch.distributed.elastic.errors.ChildFailedError: \n",
    "bar": traceback(TRAIN) + " 5%| 5/99 [00:01, 3.1it/s]\r 6%| 6/99 [00:02, 3.1it/s]\n" + DISK,
}


@pytest.mark.parametrize("log", RECOVERED)
def test_what_a_recovered_job_died_of_comes_first(log):
    record = explain(RECOVERED[log])
    death, survived = record.findings
    assert (death.kind, death.file, survived.caution, record.fits) == ("not_memory", "save.py", True, None)
    assert "No space left" in " ".join(as_text(record).split())[:150]


def test_a_recovered_job_may_die_of_the_hosts_memory():
    record = explain(traceback(TRAIN) + STEPS + "slurmstepd: error: Detected 1 oom-kill event(s) in step 7.batch\n")
    assert [each.kind for each in record.findings] == ["host_memory", "card_full"]


FATAL = {
    "chained": "During handling of the above exception, another exception occurred:\n" + DISK,
    "closing bar": " 6%| 6/99 [00:02, 3.1it/s]\nwandb: loss 0.3\nwandb: epoch 1\n" + DISK,
    "other ranks": STEPS + "torch.distributed.DistBackendError: NCCL communicator was aborted\n",
    "again": STEPS + DISK + STEPS + traceback(TRAIN),
}


@pytest.mark.parametrize("ending", FATAL)
def test_the_consequences_of_running_out_are_no_recovery(ending):
    record = explain(traceback(TRAIN) + FATAL[ending])
    assert (record.findings[0].kind, record.fits) == ("card_full", False)
    assert "recovered" not in as_text(record)


def test_a_job_that_went_on_is_said_to_have():
    assert "recovered" in explain(traceback(TRAIN) + STEPS).notes[-1]


@pytest.mark.parametrize(
    ("text", "is_full_gpu"),
    [
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":995', True),
        ("Triton Error [CUDA]: out of memory", True),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUDA driver error: out of memory", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("GET was unable to find an engine to execute this computation", True),
        ("CUDA out of memory.", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8000000000000 bytes.", False),
        ("the replay buffer is out of memory", False),
        ("out of resource: shared memory, Required: 131072", False),
    ],
)
def test_which_wordings_mean_a_full_gpu_in_a_trial(text, is_full_gpu):
    assert read_message(text).format.is_full_gpu is is_full_gpu


@pytest.mark.parametrize(
    ("text", "kind", "requested_gib"),
    [
        ("Requested 18318x18318 (2.5GB) array exceeds maximum array size preference (2.0GB).", "host_memory", 2.5),
        ("Out of memory on device.\nRequested 512x512x1280 (2.5GB) array.", "unknown", 2.5),
        (
            "ValueError: Free memory on device cuda:0 (3.25/24.0 GiB) on startup is less than desired GPU memory "
            "utilization (0.75, 18.0 GiB).",
            "other_process",
            18,
        ),
    ],
)
def test_sizes_in_other_programs_words(text, kind, requested_gib):
    record = explain(text)
    assert (record.findings[0].kind, record.failure.requested_bytes) == (kind, requested_gib * GIB)

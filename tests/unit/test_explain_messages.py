import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.explain import logs
from oomdoc.explain.message_findings import explain_log
from oomdoc.messages.formats import CUES
from oomdoc.messages.log_lines import squeezed
from oomdoc.messages.reading import read_failure
from oomdoc.reports.terminal import as_text
from oomdoc.system.units import GIB, MIB


def explain(text):
    return explain_log(logs.read_log(io.BytesIO(text.encode())))


def modern(request=1, total=24, free=0.25, allocated=22, cache=0.5, middle="", gpu=0):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {request:.2f} GiB. GPU {gpu} has a total "
        f"capacity of {total:.2f} GiB of which {free:.2f} GiB is free. {middle}Of the allocated memory "
        f"{allocated:.2f} GiB is allocated by PyTorch, and {cache:.2f} GiB is reserved by PyTorch but unallocated. "
        "If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    )


def figures(failure):
    names = ("requested", "total", "free", "allocated", "reserved")
    return tuple(None if (size := getattr(failure, f"{name}_bytes")) is None else size / GIB for name in names)


OLD = "CUDA out of memory. Tried to allocate 1.50 GiB (GPU 0; 8.00 GiB total capacity; 7.00 GiB already allocated; "
WORDINGS = {
    modern(): (1, 24, 0.25, 22, 22.5),
    modern().replace("capacity", "capacty"): (1, 24, 0.25, 22, 22.5),
    modern().replace(".00 ", ",00 ").replace("0.25", "0,25").replace("0.50", "0,50"): (1, 24, 0.25, 22, 22.5),
    OLD + "256.00 MiB free; 512.00 MiB cached)": (1.5, 8, 0.25, 7, 7.5),
    OLD + "0 bytes free; 7.25 GiB reserved in total by PyTorch)": (1.5, 8, 0, 7, 7.25),
    OLD + "17179869184.00 GiB free; 7.25 GiB reserved in total by PyTorch)": (1.5, 8, None, 7, 7.25),
    "Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 7.00 GiB\n"
    "Requested  : 2.00 GiB\nDevice limit : 8.00 GiB\nFree (according to CUDA): 0 bytes": (2, 8, 0, 7, None),
    "MPS backend out of memory (MPS allocated: 8.00 GB, other allocations: 512.00 MB, max allowed: 9.00 GB). "
    "Tried to allocate 1,024.00 MB on private pool.": (1, 9, None, 8, None),
    "OOM when allocating tensor with shape[1024,1024,512] and type half on /device:GPU:0": (1, *[None] * 4),
    "OOM when allocating tensor with shape[1024,1024,512]": (None,) * 5,
    "Out of memory allocating 1,073,741,824 bytes (allocated so far: 2,147,483,648 bytes).": (1, None, None, None, 2),
    "RESOURCE_EXHAUSTED: Failed to allocate request for 2.00GiB (2147483648B) on device ordinal 0": (2, *[None] * 4),
}


@pytest.mark.parametrize("text", WORDINGS)
def test_figures(text):
    assert figures(read_failure(text)) == WORDINGS[text]


PREFIXES = ["", "[rank3]: ", "> ", "# ", "2024-03-01 10:22:33,123 ", "2024-03-01T10:22:33.1234567Z ", "E    ", "12: "]
PREFIXES += ["(Worker pid=77) ERROR 03-12 10:00:00 [core.py:12] ", "web_1  | ", "\x1b[31m[1,2]<stderr>:\x1b[0m"]
PREFIXES += ["03/04/2024 10:00:00 - ERROR - __main__ - ", "Jan 12 03:04:05 host python[12]: "]


@given(
    st.sampled_from(list(WORDINGS)), st.integers(25, 130), st.sampled_from(PREFIXES), st.sampled_from(["\n", "\r\n"])
)
def test_wrapping_and_prefixes_change_nothing(text, width, prefix, newline):
    lines = [line[start : start + width] for line in text.splitlines() for start in range(0, len(line), width)]
    assert figures(read_failure(newline.join(prefix + line for line in lines))) == WORDINGS[text]


@given(st.sampled_from(list(WORDINGS)), st.data())
def test_a_cut_message_loses_figures_and_changes_none(text, data):
    failure = read_failure(text[: data.draw(st.integers(0, len(text)))])
    for got, wanted in zip(figures(failure) if failure else (), WORDINGS[text], strict=False):
        assert got in (None, wanted)


AMOUNTS = st.integers(0, 8000).map(lambda hundredths: hundredths / 100)


@given(AMOUNTS, AMOUNTS, AMOUNTS, AMOUNTS, AMOUNTS)
def test_expandable_segments_are_advised_only_where_the_cache_could_serve(request, total, free, allocated, cache):
    if "expandable" in as_text(explain(modern(request, total, free, allocated, cache))):
        assert cache >= 0.049 * total
        assert allocated + request <= total + 0.001
        assert free > total or cache + free >= request - 0.001


@given(st.sampled_from(list(WORDINGS)), st.integers(0, 300), st.text(max_size=20))
def test_damaged_messages_never_crash(text, position, noise):
    log = logs.read_log(io.BytesIO((text[:position] + noise + text[position:]).encode(errors="replace")))
    if log.messages:
        assert "\x1b" not in as_text(explain_log(log), verbose=True)


def has(who, gib):
    return f"{who} has {gib:.2f} GiB memory in use. "


THIS = "Including non-PyTorch memory, this process"
KINDS = {
    modern(): "card_full",
    modern(request=30): "request_exceeds_card",
    modern(allocated=16, cache=7): "fragmentation",
    modern(allocated=16, cache=7, request=9): "card_full",
    modern(allocated=2, middle=has("Process 5", 20.5) + has(THIS, 3)): "other_process",
    modern(allocated=2, middle=has("Process 5", 20.5) + has("Process 6", 3)): "other_process",
    modern(allocated=2, middle=has("Process 5", 20.5)): "other_process",
    modern(middle=has("Process 5", 23.7)): "card_full",
    modern(allocated=2, middle=has("Process 5", 23.7)): "non_torch_memory",
    modern(middle=has(THIS, 17179869184)): "card_full",
    modern(total=8, free=0, allocated=12): "card_full",
    modern(free=19, allocated=4, middle="5.00 GiB allowed; "): "capped",
    modern(free=19, allocated=4): "unknown",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": "library_workspace",
    "NCCL WARN Cuda failure 2 'out of memory'": "library_workspace",
    "Expected canUse32BitIndexMath(input) to be true, but got false.": "index_limit",
    "blob.cpp:34] Check failed: shape[i] <= 0x7fffffff / count_ (9 vs. 3) blob size exceeds INT_MAX": "index_limit",
    "syncedmem.cpp:71] Check failed: error == cudaSuccess (2 vs. 0)  out of memory": "unknown",
    "run.sh: line 4: 3141 Killed                  python train.py": "host_memory",
    "Epoch 1:  12%|█▏ | 12/100 [00:10<01:10, 1.2it/s]Killed": "host_memory",
    "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.batch": "host_memory",
    "Unable to allocate 7.45 GiB for an array with shape (1000000000,) and data type float64": "host_memory",
    "OOM when allocating tensor with shape[2,2] and type int64 on /job:a/device:CPU:0 by allocator cpu": "host_memory",
    "RuntimeError: CUDA error: device-side assert triggered": "not_memory",
}


@pytest.mark.parametrize("text", KINDS)
def test_kinds(text):
    assert explain(text).findings[0].kind == KINDS[text]
    assert any(cue in squeezed(text) for cue in CUES)


def test_look_alikes_are_no_failure():
    assert read_failure("CUDA error: an illegal memory access was encountered") is None
    assert read_failure("ValueError: bad shape") is None
    assert not logs.read_log(io.BytesIO(b"the knight was killed\nstep 1 loss 0.5")).messages


def test_holders_add_up_to_the_card():
    record = explain(modern(allocated=2, middle=has("Process 5", 20.5) + has("Process 6", 3)))
    holders = {part.name: part.bytes / GIB for part in record.categories}
    assert holders == {"other processes": 20.75, "tensors": 2, "cache": 0.5, "non-PyTorch": 0.5, "free": 0.25}
    assert [process.pid for process in record.device.other_processes] == [5]


def test_advice_is_in_the_programs_own_terms():
    assert "MiniBatchSize" in explain("Out of memory on device. To view more detail").findings[0].cure
    assert "prototxt" in explain("Check failed: error == cudaSuccess (2 vs. 0) out of memory").findings[0].cure


LIBRARY = "/env/lib/python3.11/site-packages/torch/nn/modules/module.py"
TRACEBACKS = [
    'Traceback (most recent call last):\n  File "net.py", line 7, in go\n    y = f(x)\n'
    f'  File "{LIBRARY}", line 9, in f\n',
    f"File net.py:7, in Net.go(self)\n      6 x = 1\n----> 7 y = f(x)\n\nFile {LIBRARY}:9, in f()\n--> 9 return\n",
    f"net.py in go(self)\n----> 7 y = f(x)\n\n{LIBRARY} in f(self)\n--> 9 return\n",
    f"│ net.py:7 in go   │\n│ ❱ 7 │   y = f(x)   │\n│ {LIBRARY}:9 in f │\n╰───╯\n",
]


@pytest.mark.parametrize("traceback", TRACEBACKS)
def test_the_users_line(traceback):
    assert "At net.py:7: y = f(x)" in as_text(explain(traceback + modern()))


def test_another_errors_traceback_is_not_blamed():
    assert explain(TRACEBACKS[0] + "ValueError: no\n" + modern()).failure.file is None


def test_a_failure_while_loading_weights_is_not_blamed_on_the_batch():
    record = explain(TRACEBACKS[0].replace("in f\n", "in _apply\n") + modern())
    assert "smaller batch will not help" in record.findings[0].cure


def test_interleaved_ranks_are_grouped_and_the_first_leads():
    texts = {rank: modern(request=rank + 1, gpu=rank) for rank in (2, 0, 1, 3)}
    lines = [f"[rank{rank}]: {text[start : start + 90]}" for start in (0, 90, 180) for rank, text in texts.items()]
    record = explain("\n".join([*lines, "traceback : Signal 9 (SIGKILL) received by PID 5"]))
    assert (record.rank, figures(record.failure)) == (2, (3, 24, 0.25, 22, 22.5))
    assert [other.failure.requested_bytes for other in record.others] == [GIB, 2 * GIB, 4 * GIB]
    assert "ranks 0–1, 3  The same cause." in as_text(record)


def test_a_cut_message_borrows_nothing_from_the_next():
    record = explain("CUDA out of memory. Tried to allocate 20.00 MiB. GPU\n" + modern())
    assert (record.failure.requested_bytes, record.failure.total_bytes) == (20 * MIB, None)


def test_an_error_outranks_an_earlier_warning():
    warning = "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2GiB. The caller says this is not a failure\n"
    assert explain(warning).fits is None
    assert explain(warning + modern()).failure.requested_bytes == GIB


@pytest.mark.parametrize("shift", range(-500, 100, 120))
def test_a_message_across_two_chunks_of_a_long_log(shift):
    count = (2 * logs.CHUNK_BYTES + shift) // 20
    filler = "step 123 loss 0.456\n"
    record = explain(filler * count + TRACEBACKS[0] + modern().replace(". ", ".\n") + "\n" + filler * 15_000)
    assert (figures(record.failure), record.failure.line) == (WORDINGS[modern()], 7)
    assert "such messages" not in str(record.notes)
    assert f"line {count + 5:,} " in record.source


def test_a_json_log():
    record = explain(json.dumps({"level": "error", "message": TRACEBACKS[0] + modern()}))
    assert (figures(record.failure), record.failure.line) == (WORDINGS[modern()], 7)

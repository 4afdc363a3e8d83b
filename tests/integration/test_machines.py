"""The `cuda` engine on machines that differ from an idle Linux server, each played by the virtual device."""

import contextlib
import json
import os
import platform
import sys
import textwrap
import time

import psutil
import pytest
from devices import as_real_gpu

from oomdoc.engines.choose import CUDA, VIRTUAL
from oomdoc.system.units import GIB, MIB

pytestmark = pytest.mark.virtual
QUICK = ("--no-search", "--no-fixes")
NET = "from torch import nn\nnet = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 4, 3))\n"
TRAIN = """
    import torch
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = torch.nn.Linear(1024, 1024).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    held = [torch.empty(2**28, device=device) for _ in range({gib})]
    for _ in range(3):
        net(torch.ones(8, 1024, device=device)).sum().backward()
        optimizer.step()
    open("weights", "w").close()
"""
# A model can tell the card from its twin only by the variable that gives the card its quirks.
ON_CARD = "import os, time, torch\nON_CARD = bool(os.environ['OOMDOC_CARD_QUIRKS'])\n"


def machine(quirks="none", total_mib=4096, **more):
    return as_real_gpu(total_mib, OOMDOC_CARD_QUIRKS=quirks, **more)


def words(record):
    return " ".join([*record["notes"], *(each["message"] for each in record["findings"])])


@pytest.fixture
def probe(oomdoc, write):
    def run(env, *flags, source=NET):
        write("net.py", source)
        return oomdoc("probe", "net.py", *flags, env=env, record=True).record

    return run


@pytest.mark.parametrize(
    ("quirk", "cause"), [("old-driver", "driver is too old"), ("no-code", "no code for"), ("taken", "it is busy")]
)
def test_a_card_that_torch_cannot_use_is_answered_for_by_its_twin(probe, quirk, cause):
    record = probe(machine(quirk, 7000, OOMDOC_CARD_NAME="NVIDIA GeForce RTX 3070"), *QUICK)
    assert (record["engine"], record["fits"]) == ("virtual", True)
    assert (record["device"]["name"], record["device"]["total_bytes"]) == ("RTX 3070", 7000 * MIB)
    assert cause in record["notes"][0]


def test_whoever_insists_on_the_card_is_told_the_cause(oomdoc, write):
    write("net.py", NET)
    done = oomdoc("probe", "net.py", "--engine", "cuda", env=machine("old-driver"))
    assert done.returncode == 3 and "driver is too old" in " ".join(done.stderr.split())


def test_run_falls_back_before_the_script_can_settle_for_the_cpu(oomdoc, write, tmp_path):
    write("train.py", TRAIN.format(gib=0))
    record = oomdoc("run", "train.py", env=machine("old-driver"), record=True).record
    assert (record["engine"], record["run"]["steps"]) == ("virtual", 3)
    assert "driver is too old" in words(record)
    assert not (tmp_path / "weights").exists()


def test_memory_that_nobody_holds_and_a_daemon_leave_the_search_on_the_card(probe):
    record = probe(machine("withholds", other_mib=157), "--input", "3x256x256", "--no-fixes")
    assert (record["device"]["total_bytes"], record["device"]["other_processes_bytes"]) == (3 * GIB, 157 * MIB)
    assert (record["ceilings"]["engine"], record["ceilings"]["batch_limit"]) == (None, "memory")
    assert "No process holds" in words(record)


def test_unified_memory_is_never_filled(probe, oomdoc, write):
    record = probe(machine("unified"), "--input", "3x256x256", "--batch", 2, "--no-fixes")
    assert (record["engine"], record["ceilings"]["engine"]) == ("cuda", "virtual")
    assert record["device"]["total_bytes"] == 3 * GIB and "unified memory" in words(record)
    write("train.py", TRAIN.format(gib=3))
    assert oomdoc("run", "train.py", env=machine("unified"), record=True).record["run"]["ended"] == "out_of_memory"


def test_a_job_that_spills_into_ram_does_not_fit(probe, oomdoc, write):
    record = probe(machine("spills"), "--input", "3x256x256", "--batch", 120, *QUICK)
    assert record["fits"] is False and "spilled" in words(record)
    write("train.py", TRAIN.format(gib=5))
    done = oomdoc("run", "train.py", env=machine("spills"), record=True)
    assert (done.record["fits"], done.record["run"]["ended"]) == (False, "finished")
    assert "only by spilling into RAM" in " ".join(done.stdout.split())
    spilled_bytes = next(each["bytes"] for each in done.record["findings"] if each["kind"] == "card_full")
    assert spilled_bytes == done.record["peak"]["device_bytes"] - 4 * GIB


def test_a_library_that_starts_the_driver_on_import_is_imported_after_the_fork(probe):
    source = "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\n" + NET
    record = probe(machine("no-fork"), *QUICK, source=source)
    assert (record["engine"], record["fits"]) == ("cuda", True)


def test_so_is_one_that_a_script_imports(oomdoc, write, tmp_path):
    write("site-packages/geometric.py", "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\n")
    script = f"import sys\nsys.path.append('{tmp_path}/site-packages')\nimport geometric\n"
    write("train.py", script + textwrap.dedent(TRAIN.format(gib=0)))
    record = oomdoc("fit", *QUICK, "train.py", env=machine("no-fork"), record=True).record
    assert (record["engine"], record["fits"], record["peak"]["engine"]) == ("cuda", True, None)


def test_no_trial_on_the_card_is_forked_under_wsl(monkeypatch):
    monkeypatch.delenv("OOMDOC_NO_FORK", raising=False)
    for release, forks in (("6.8.0-45-generic", True), ("6.6.87.2-microsoft-standard-WSL2", False)):
        monkeypatch.setattr(platform, "release", lambda release=release: release)
        assert (CUDA.can_fork_trials(), VIRTUAL.can_fork_trials()) == (forks, True)


# The stand-in has one size for all of its cards, so this plays the driver: card 1 is smaller, and someone is on it.
SECOND_CARD = """
import os, sys
def on_setting(event, args):
    if event == "os.putenv" and args[0] == b"CUDA_VISIBLE_DEVICES" and os.environ["OOMDOC_CARD_QUIRKS"]:
        total_gib, other_gib = (3, 1) if args[1] == b"1" else (4, 0)
        os.environ.update(OOMDOC_CARD_TOTAL_BYTES=str(total_gib << 30), OOMDOC_CARD_OTHER_BYTES=str(other_gib << 30))
sys.addaudithook(on_setting)
os.environ["CUDA_VISIBLE_DEVICES"] = "1"
"""


def test_a_script_is_judged_against_the_card_that_it_picks(oomdoc, write):
    write("train.py", SECOND_CARD + textwrap.dedent(TRAIN.format(gib=2)))
    record = oomdoc("fit", *QUICK, "train.py", env=machine(), record=True).record
    assert (record["device"]["total_bytes"], record["device"]["other_processes_bytes"]) == (3 * GIB, GIB)
    assert record["fits"] is False and "cuda:0 of CUDA_VISIBLE_DEVICES=1" in words(record)


def test_also_by_its_number(oomdoc, write):
    write("train.py", TRAIN.format(gib=1).replace('"cuda"', '"cuda:1"'))
    cards = machine(OOMDOC_CARD_COUNT="2", CUDA_VISIBLE_DEVICES="0,1")
    record = oomdoc("fit", *QUICK, "train.py", env=cards, record=True).record
    assert (record["device"]["index"], record["fits"]) == (1, True) and record["peak"]["allocated_bytes"] > GIB


def test_a_model_runs_on_the_card_that_it_is_judged_against(probe):
    source = SECOND_CARD + "import torch\nnet = torch.nn.Linear(2**14, 2**13 + 2**10)"  # 2.25 GiB with Adam
    record = probe(machine(), *QUICK, "--no-foreach", source=source)
    assert (record["engine"], record["fits"], record["device"]["total_bytes"]) == ("cuda", True, 4 * GIB)


def test_a_build_that_is_killed_leaves_the_twins_answer(probe):
    record = probe(machine(), *QUICK, source=ON_CARD + "ON_CARD and os.kill(os.getpid(), 9)\n" + NET)
    assert (record["engine"], record["fits"]) == ("virtual", True) and "killed by SIGKILL" in words(record)


def test_a_librarys_model_is_not_built_whole_in_the_hosts_ram(write, tmp_path):
    pytest.importorskip("transformers")
    llama = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 16, "vocab_size": 1000}
    write("llama/config.json", json.dumps(llama | {"dtype": "bfloat16"}))
    command = ["-m", "oomdoc", "probe", "hf:llama", "--inference", "--size", "8", *QUICK, "--json", "out.json"]
    process, most_bytes = psutil.Popen([sys.executable, *command], cwd=tmp_path, env=os.environ | machine("", 9000)), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            most_bytes = max([most_bytes, *(each.memory_info().rss for each in process.children(recursive=True))])
        time.sleep(0.05)
    record = json.loads((tmp_path / "out.json").read_text())
    assert (record["engine"], record["peak"]["engine"]) == ("cuda", None) and record["peak"][
        "allocated_bytes"
    ] > 6 * GIB
    assert most_bytes < 2 * GIB


def test_such_a_model_still_has_ordinary_values():
    import torch

    from oomdoc.engines import skip_weight_init

    model = skip_weight_init.build_with_shared_values(
        lambda: torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in "ab"))
    )
    assert model[1].weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert torch.linalg.matrix_rank(model[1].weight) > 500
    assert torch.nn.Linear(512, 512).weight.std().item() == pytest.approx((3 * 512) ** -0.5, rel=0.05)  # as ever


def test_trials_are_spawned_where_python_itself_starts_the_driver(oomdoc, write, tmp_path):
    write("net.py", NET)
    write("site/sitecustomize.py", "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)\n")
    env = machine("no-fork") | {"PYTHONPATH": str(tmp_path / "site")}
    record = oomdoc("probe", "net.py", *QUICK, env=env, record=True, cold=True).record
    assert (record["engine"], record["fits"]) == ("cuda", True)


@pytest.mark.parametrize(
    ("text", "free_mib", "status"),
    [
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":995', 2000, 1),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", 100, 1),
        ("cuFFT error: CUFFT_INTERNAL_ERROR", 2000, 3),
    ],
)
def test_running_out_is_recognised_in_other_words(oomdoc, write, text, free_mib, status):
    write("net.py", f"""
        import torch
        class Net(torch.nn.Linear):
            def forward(self, x):
                if len(x) == 77:
                    self.filler = x.new_empty((torch.cuda.mem_get_info()[0] - {free_mib} * 2**20) // 4)
                    raise RuntimeError({text!r})
                return super().forward(x)
        net = Net(8, 8)
    """)  # fmt: skip

    assert oomdoc("probe", "net.py", "--batch", 77, *QUICK, env=machine()).returncode == status


def test_a_hopeless_model_is_never_built_for_the_card(probe):
    source = ON_CARD + "assert not ON_CARD\nnet = torch.nn.Linear(2**15, 2**15)\n"
    record = probe(machine(), "--no-fixes", source=source)
    assert (record["fits"], record["peak"]["engine"]) == (False, "virtual")
    assert (record["ceilings"]["batch"], record["ceilings"]["trials"], record["ceilings"]["engine"]) == (
        0,
        0,
        "virtual",
    )
    assert "not built for real" in words(record)


def test_a_slow_trial_on_the_card_leaves_the_twins_ceiling_standing(probe):
    source = ON_CARD + """class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(60 if ON_CARD and len(x) > 1000 else 0)
        return super().forward(x)
net = Net(4096, 4096)"""  # fmt: skip
    record = probe(machine(), "--no-fixes", "--timeout", 6, source=source)
    ceilings = record["ceilings"]
    assert (record["engine"], ceilings["engine"], ceilings["batch_limit"]) == ("cuda", "virtual", "memory")
    assert ceilings["batch"] > ceilings["safe_batch"] > 10_000
    assert "largest batch was not confirmed" in words(record)


def test_the_workspaces_of_cudnns_tuning_are_no_part_of_the_need(probe):
    source = """import torch
torch.backends.cudnn.benchmark = True
class Net(torch.nn.Linear):
    is_tuned = False
    def forward(self, x):
        x.new_empty(0 if self.is_tuned else 2**29)
        torch.cuda.empty_cache()  # as torch does after cuDNN's search
        self.is_tuned = True
        return super().forward(x)
net = Net(1024, 1024)"""
    record = probe(machine(), *QUICK, source=source)
    assert record["peak"]["step"] > 1 and record["peak"]["reserved_bytes"] < 100 * MIB
    assert sum(each["bytes"] for each in record["categories"]) == record["peak"]["device_bytes"]
    assert "those of the later steps" in words(record)


def test_a_scripts_need_leaves_out_cudnns_tuning_too(oomdoc, write):
    tuning = "torch.backends.cudnn.benchmark = True\ntorch.empty(2**29 * ON_CARD, device='cuda')\n"
    write("train.py", ON_CARD + tuning + "torch.cuda.empty_cache()\n" + textwrap.dedent(TRAIN.format(gib=0)))
    record = oomdoc("fit", *QUICK, "train.py", env=machine(), record=True).record
    assert (record["engine"], record["fits"], record["peak"]["engine"]) == ("cuda", True, "virtual")
    assert record["peak"]["reserved_bytes"] < 100 * MIB and "cudnn.benchmark" in words(record)

"""The `cuda` engine, on a virtual device that it takes for a real one."""

import pytest
from conftest import ROOT
from devices import as_real_gpu

from oomdoc.system.units import GIB, MIB

pytestmark = pytest.mark.virtual
RESNET = ("probe", ROOT / "sample_models/resnet50.py", "--size", 256)
QUICK = ("--no-search", "--no-fixes")


def test_both_ceilings_take_at_most_eight_real_trials(oomdoc):
    card = as_real_gpu(6063, context_mib=300)
    record = oomdoc(*RESNET, "--batch", 32, "--no-fixes", env=card, record=True).record
    assert (record["engine"], record["fits"], record["device"]["name"]) == ("cuda", True, "Test Card")
    assert record["device"]["context_bytes"] == 300 * MIB
    assert record["peak"]["device_bytes"] == record["peak"]["reserved_bytes"] + 300 * MIB
    ceilings = record["ceilings"]
    assert ceilings["trials"] == len(ceilings["tried"]) <= 8
    fitted = [(each["batch"], each["size"]) for each in ceilings["tried"] if each["outcome"] == "fits"]
    assert (ceilings["batch"], [256, 256]) in fitted and (32, ceilings["size"]) in fitted
    assert 40 <= ceilings["batch"] < 64


def test_without_the_virtual_gpu_it_bisects_on_the_card(oomdoc, tmp_path):
    no_compiler = as_real_gpu(6063) | {"CC": "no-such-cc", "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = oomdoc(*RESNET, "--batch", 64, "--no-fixes", env=no_compiler, record=True)
    assert (done.returncode, done.record["peak"]["at_failure"]) == (1, True)
    assert "needs more than" in done.stdout
    assert 40 <= done.record["ceilings"]["batch"] < 64


def test_a_cap_is_never_exceeded_and_the_recommended_fix_is_confirmed(oomdoc):
    done = oomdoc(*RESNET, "--batch", 32, "--memory", "3GiB", "--no-search", env=as_real_gpu(), record=True)
    record = done.record
    assert (record["fits"], record["device"]["total_bytes"], record["peak"]["engine"]) == (False, 3 * GIB, "virtual")
    assert record["failure"]["reserved_bytes"] + 260 * MIB <= 3.01 * GIB
    assert "measured on the GPU" not in done.stdout
    assert [fix["confirmed"] for fix in record["fixes"]] == [True] + [None] * (len(record["fixes"]) - 1)


def test_a_card_that_others_use_is_not_filled(oomdoc):
    done = oomdoc(*RESNET, "--batch", 64, "--no-fixes", env=as_real_gpu(12288, other_mib=8000), record=True)
    record = done.record
    assert record["device"]["other_processes_bytes"] == 8000 * MIB
    assert (record["ceilings"]["engine"], record["ceilings"]["trials"]) == ("virtual", 1)
    assert 0 < record["ceilings"]["safe_batch"] < record["ceilings"]["batch"] < 40
    assert [(each["kind"], each["caution"]) for each in record["findings"]] == [("other_process", False)]


def test_it_keeps_working_where_nvml_hides_processes(oomdoc):
    card = as_real_gpu(context_mib=400, other_mib=900, OOMDOC_CARD_HIDES_PROCESSES="1")
    device = oomdoc(*RESNET, "--batch", 2, *QUICK, env=card, record=True).record["device"]
    assert (device["context_bytes"], device["other_processes_bytes"]) == (400 * MIB, 900 * MIB)


def test_a_hidden_gpu_is_not_used_and_a_missing_one_is_named(oomdoc):
    hidden = oomdoc(*RESNET, "--batch", 2, *QUICK, env=as_real_gpu() | {"CUDA_VISIBLE_DEVICES": ""}, record=True)
    assert hidden.record["engine"] == "virtual"
    missing = oomdoc(*RESNET, "--gpu", "cuda:3", env=as_real_gpu())
    assert missing.returncode == 2 and "no cuda:3" in missing.stderr


def test_a_process_that_grows_during_the_search_ends_it(oomdoc, write):
    write("model.py", """
        import os, torch

        class Net(torch.nn.Linear):
            def forward(self, x):
                if len(x) > 100 and os.environ["OOMDOC_CARD_QUIRKS"]:  # on the card, not on its twin
                    os.environ["OOMDOC_CARD_OTHER_BYTES"] = str(2**31)
                return super().forward(x)

        net = Net(4096, 4096)
    """)  # fmt: skip
    record = oomdoc(
        "probe", "model.py", "--no-fixes", env=as_real_gpu(4096, OOMDOC_CARD_QUIRKS="none"), record=True
    ).record
    assert (record["ceilings"]["batch_limit"], record["ceilings"]["trials"]) == ("search", 2)
    assert "Another process took 2.0 GiB" in " ".join(record["notes"])

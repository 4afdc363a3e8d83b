"""The ranking by stage, the frontier's table, and how files are shown."""

import dataclasses

from html_records import PROBE

from oomdoc.record.options import Options
from oomdoc.record.schema import Finding, FrontierPoint, LineUse, ModuleUse, Record, Workload
from oomdoc.reports import terminal
from oomdoc.reports.paths import short_names, with_short_paths, within
from oomdoc.reports.stages import rankings
from oomdoc.search.frontier import sizes_around
from oomdoc.system.units import MIB


def sentences(mib_by_layer):
    modules = tuple(ModuleUse(name, mib * MIB) for name, mib in mib_by_layer.items())
    return [each.sentence(80) for each in rankings(Record(modules=modules))]


def test_stages_are_ranked_with_the_parts_of_their_blocks():
    layers = {"layer1.0.conv": 20, "layer1.0.bn": 10, "layer1.1.conv": 10, "layer1.1.bn": 10, "layer2.0.conv": 30}
    assert sentences({**layers, "fc": 20}) == [
        "By stage, of 100 MiB in layers: layer1 50%, layer2 30%, fc 20%",
        "In layer1.* (2 blocks): conv 60%, bn 40%",
    ]


def test_a_wrapper_is_looked_through_and_like_blocks_count_as_one():
    layers = {f"model.layers.{at}.{part}": mib for at in range(20) for part, mib in (("mlp.up", 3), ("attn.q", 1))}
    assert sentences({**layers, "model.embed": 5, "lm_head": 15}) == [
        "By stage, of 100 MiB in layers: model.layers.* 80%, lm_head 15%, model.embed 5%",
        "In model.layers.* (20 blocks): mlp 75%, attn 25%",
    ]


def test_the_block_that_is_running_counts_with_its_like():
    layers = {f"layers.{at}.mlp": 5 for at in range(12)} | {"layers.11.act": 30, "embed": 10}
    assert sentences(layers)[0].endswith("layers.* 90%, embed 10%")


def test_numbered_stages_of_unlike_size_stay_apart():
    layers = {"net.0.a": 40, "net.0.b": 20, "net.1.a": 30, "net.2.a": 10}
    assert sentences(layers)[0].endswith("net.0 60%, net.1 30%, net.2 10%")


def test_a_flat_model_has_no_stages():
    assert sentences({"0": 90, "1": 10}) == sentences({"only": 1}) == sentences({}) == []


def test_the_first_screen_has_the_stages_and_the_frontier():
    points = (FrontierPoint((128, 128), 200, "index"), FrontierPoint((256, 256), 51), FrontierPoint((512, 512), 0))
    record = dataclasses.replace(PROBE, ceilings=dataclasses.replace(PROBE.ceilings, frontier=points))
    lines = [" ".join(line.split()) for line in terminal.as_text(record).splitlines()]
    assert len(lines) <= 24
    assert lines[lines.index("At size 128×128 256×256 512×512") + 1] == "largest batch 200* 51 none"
    assert any(line.startswith("By stage, of 5.0 GiB in layers: layer1.0 60%") for line in lines)


def test_the_frontier_keeps_to_sizes_that_the_model_takes():
    assert sizes_around((128, 256), 8) == [(64, 128), (192, 384), (256, 512), (512, 1024)]
    assert sizes_around((97,), 32) == [(33,), (161,), (193,), (385,)]


def test_far_files_get_the_fewest_parts_that_tell_them_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inside, outside = str(tmp_path / "src/a.py"), str(tmp_path.parent / "far/b.py")
    short = short_names([inside, outside, "../far/b.py", "../../x/net.py", "../../y/net.py", "timm/models/vit.py"])
    assert list(short.values()) == ["src/a.py", "b.py", "b.py", "x/net.py", "y/net.py", "timm/models/vit.py"]
    assert within("transformers/models/llama/modeling_llama.py:12", 26) == "…/modeling_llama.py:12"


def test_sentences_show_files_as_tables_do_and_the_command_stays():
    far = "../../job/train.py"
    finding = Finding("leak", f"It is stored at {far}:9.", far, 3)
    record = Record(options=Options(far), workload=Workload(far), findings=(finding,), lines=(LineUse(far, 3, 1),))
    shown = with_short_paths(record)
    assert shown.findings == (Finding("leak", "It is stored at train.py:9.", "train.py", 3),)
    assert (shown.workload.target, shown.lines[0].file, shown.options.target) == ("train.py", "train.py", far)

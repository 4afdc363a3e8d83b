"""The HTML page's content and geometry, without a browser."""

import dataclasses
import html as markup
import json
import re
from dataclasses import replace

import pytest
from html_records import FIT, GIB, HOSTILE, MESSAGE, PROBE, RUN, SNAPSHOT, renamed
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.record import record_json
from oomdoc.record.schema import Device, LineUse, ModuleUse, Peak, Record, Series, TensorUse, Timeline
from oomdoc.reports import html, wording
from oomdoc.reports.html import curve, icicle, summary, timeline, trees

RECORDS = {"probe": PROBE, "fit": FIT, "run": RUN, "message": MESSAGE, "snapshot": SNAPSHOT}


def words(record):
    """What the page says, without its markup, style and script."""
    body = re.sub(r"(?s)<(style|script)>.*?</\1>", "", html.page(record))
    return " ".join(markup.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def parts(node):
    return {child.label: child for child in node.children.values()}


def sizes(node):
    return {label: child.bytes for label, child in parts(node).items()}


def test_a_probe_page_gives_the_answer_and_what_backs_it():
    said = words(PROBE)
    for expected in (
        "Batch 64 at 256×256 needs 7.0 to 8.0 GiB. The Card has 6.0 GiB.",
        "Largest batch at 256×256 51 44 leaves a safe margin",
        "activations kept for backward 5.0 GiB 62%",
        "card's limit: 6.0 GiB",
        "mixed precision try first different numerics 4.0 GiB ✓ fits largest batch 99",
        'with torch.autocast("cuda"):',
        "--precision amp-fp16",
        "Large layer a caution",
        "optimizer AdamW --optimizer",
        "A note.",
    ):
        assert expected in said


@pytest.mark.parametrize("engine", wording.ENGINES)
def test_the_page_names_its_engine_and_no_other(engine):
    said = words(replace(RUN, engine=engine))
    assert [name for name, label in wording.ENGINES.items() if label in said] == [engine]


def test_simulated_figures_in_a_real_gpus_record_are_labelled():
    said = words(replace(PROBE, engine="cuda", ceilings=replace(PROBE.ceilings, engine="virtual")))
    assert "This figure is simulated on a virtual GPU." in said
    assert "each one tried on a virtual GPU" in said


def emptied(value):
    """Copies of a record, each with one optional field at its default, at any depth."""
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        if field.default is not dataclasses.MISSING and item != field.default:
            yield replace(value, **{field.name: field.default})
        if dataclasses.is_dataclass(item):
            yield from (replace(value, **{field.name: each}) for each in emptied(item))
        elif isinstance(item, tuple) and item and dataclasses.is_dataclass(item[0]):
            yield from (replace(value, **{field.name: (each, *item[1:])}) for each in emptied(item[0]))


@pytest.mark.parametrize("name", RECORDS)
def test_any_key_may_be_null_or_empty(name):
    for record in (Record(command=RECORDS[name].command), *emptied(RECORDS[name])):
        said = words(record)
        assert wording.verdict(record) in said
        shared_sentences = [wording.verdict(record), wording.ceilings(record, True), *wording.run_remarks(record)]
        if "None" not in str(shared_sentences):
            assert "None" not in said


def test_names_stay_text():
    page = html.page(renamed(replace(PROBE, others=(RUN, MESSAGE)), HOSTILE + "\x1b\u202e\udc80"))
    assert page.count("</script>") == page.count("<script") == 1
    assert "<img" not in page
    assert not set("\x1b\u202e\udc80") & set(page)
    assert HOSTILE in markup.unescape(page)


def test_trials_stand_under_the_ceiling_they_varied():
    batch, size = summary.ceilings(PROBE)
    assert [(trial.value, trial.fits, trial.is_ceiling) for trial in batch.trials] == [
        ("44", True, False), ("51", True, True), ("52", False, False), ("64", False, False),
    ]  # fmt: skip
    assert [(trial.value, trial.result) for trial in size.trials] == [("224×224", "5.0 GiB"), ("256×256", "no room")]


def test_layers_nest_by_their_dots_and_the_rest_is_named():
    root = trees.by_layer(PROBE)
    assert sizes(root) == {"layer1": 4 * GIB, "head": GIB, "no layer": GIB + GIB // 2}
    assert sizes(parts(root)["layer1"]) == {"layer1.0": 3 * GIB, "(itself)": GIB}
    assert sizes(parts(parts(root)["layer1"])["layer1.0"]) == {"conv": 2 * GIB, "relu()": GIB}
    assert sizes(parts(root)["no layer"]) == {"softmax_backward": GIB, "the rest": GIB // 2}


def test_a_snapshots_lines_add_up_to_its_failure_not_its_peak():
    assert sizes(trees.by_line(SNAPSHOT)) == {"net.py": 2 * GIB, "no line": GIB}
    assert "What held it when memory ran out" in words(SNAPSHOT)


def test_a_snapshot_without_history_claims_no_peak():
    assert "peak" not in words(replace(SNAPSHOT, timeline=None, failure=None, fits=None))


def test_a_messages_line_is_not_drawn_as_holding_memory():
    assert "What held it" not in words(MESSAGE)
    assert "train.py:31 loss = model(x)" in words(MESSAGE)


def test_slivers_are_gathered_into_one_box():
    modules = (ModuleUse("big", 6 * GIB), *(ModuleUse(f"tiny{index}", 512) for index in range(50)))
    assert sizes(trees.by_layer(replace(PROBE, modules=modules)))["50 smaller"] == 50 * 512


_uses = st.lists(st.tuples(st.text("a0./", max_size=30), st.integers(0, 2**33)), max_size=30)


@given(_uses, st.integers(0, 2**36), st.integers(0, 2**33))
def test_every_box_is_tiled_exactly_by_its_parts(uses, allocated_bytes, stray_bytes):
    record = Record(
        peak=Peak(allocated_bytes, allocated_bytes, allocated_bytes),
        modules=tuple(ModuleUse(name, size) for name, size in uses),
        lines=tuple(LineUse(name, size % 3, size) for name, size in uses),
        tensors=(TensorUse(stray_bytes, "inputs", shape=(1,)),),
    )
    listed_bytes = sum(size for _, size in uses)
    drawn = icicle.icicles(record)
    assert len(drawn) == (2 if listed_bytes else 0)
    for each in drawn:
        assert each.cells[0].node.bytes == max(allocated_bytes, listed_bytes)
        edge = 0.0
        for cell in each.cells:
            assert cell.start == pytest.approx(edge)
            if cell.node.children:
                assert sum(child.bytes for child in cell.node.children.values()) == cell.node.bytes
            else:
                edge += cell.size
        assert edge == pytest.approx(1)


def test_the_stack_includes_context_and_cache_so_that_it_compares_with_the_limit():
    (chart,) = timeline.charts(PROBE)
    assert {band.name: band.readings[chart.resting_point] for band in chart.bands} == {
        "context": "512 MiB", "parameters": "1.5 GiB", "activations": "5.0 GiB", "cache": "1.0 GiB",
    }  # fmt: skip
    assert (chart.peak.x, chart.peak.y / chart.limit.y) == pytest.approx((0.5, 7 / 6))
    assert [(phase.name, phase.x, phase.width) for phase in chart.phases] == [
        ("forward", 0, 0.5), ("backward", 0.5, 0.5),
    ]  # fmt: skip


def test_the_limit_is_what_other_processes_leave():
    (chart,) = timeline.charts(replace(PROBE, device=replace(PROBE.device, other_processes_bytes=2 * GIB)))
    assert chart.limit.label == "free on the card: 4.0 GiB"


def test_a_distant_limit_is_told_not_drawn():
    (chart,) = timeline.charts(replace(PROBE, device=Device("Large", 80 * GIB)))
    assert chart.limit is None
    assert "80.0 GiB" in chart.caption


def test_a_run_is_drawn_over_its_steps_and_then_through_one():
    assert re.search("Memory from step to step.*Where the 8.0 GiB goes.*Memory through step 3", words(RUN))


def test_a_findings_quoted_names_are_set_as_code():
    finding = replace(RUN.findings[0], message="`<losses>` grows.")
    assert "<code>&lt;losses&gt;</code> grows." in html.page(replace(RUN, findings=(finding,)))


def test_a_long_timeline_is_thinned_and_keeps_its_spikes():
    values = [GIB] * 100_000
    values[12_345], values[67_891] = 3 * GIB, 2 * GIB
    record = Record(timeline=Timeline("event", tuple(range(len(values))), (Series("forward", tuple(values)),)))
    assert {"3.0 GiB", "2.0 GiB"} < set(timeline.charts(record)[0].bands[0].readings)
    assert len(html.page(record)) < 100_000


_sizes = st.lists(st.integers(-5, 2**45), max_size=5).map(tuple)


@given(_sizes, _sizes, _sizes, st.none() | st.integers(0, 5))
def test_a_ragged_timeline_stays_inside_its_chart(positions, values, reserved, peak_position):
    ragged = Timeline("event", positions, (Series("forward", values),), reserved, PROBE.timeline.phases, peak_position)
    for chart in timeline.charts(Record(timeline=ragged)):
        numbers = [int(number) for band in chart.bands for number in re.split("[ ,]", band.outline)]
        assert all(0 <= number <= 1000 for number in numbers)
        assert all(0 <= mark.x <= 1 and 0 <= mark.y <= 1 for mark in (chart.peak, *chart.x_ticks, *chart.y_ticks))


def test_every_rank_is_listed_and_the_first_ones_in_full():
    said = words(replace(MESSAGE, others=tuple(replace(MESSAGE, rank=rank) for rank in range(1, 41))))
    assert all(f"Rank {rank} The card is full." in said for rank in range(1, 41))
    assert said.count("Who held the card") == 1 + html.MAX_FULL_OTHERS


def test_explain_draws_a_saved_record(oomdoc, tmp_path):
    (tmp_path / "saved.json").write_text(record_json.dumps(PROBE))
    done = oomdoc("explain", "saved.json", "--html", "page.html", "--json", "-")
    assert json.loads(done.stdout)["fits"] is False
    assert (tmp_path / "page.html").read_text(encoding="utf-8") == html.page(PROBE)


def test_a_fit_page_says_what_was_run_and_how_to_apply_a_fix():
    said = words(FIT)
    for expected in (
        "train.py --lr 0.1",
        "Seen 3 training steps",
        "Not seen validation",
        "The batch was set through --bs",
        "The size was set through SIDE at train.py:4, 9: a constant",
        "Add to your command: --bs 32 --accum 2",
        "teacher (2.0 M parameters)",
    ):
        assert expected in said


def test_a_script_with_only_a_size_shows_the_trials_of_its_size():
    (ceiling,) = summary.ceilings(replace(FIT, workload=replace(FIT.workload, batch_knob=None)))
    assert [trial.value for trial in ceiling.trials] == ["224×224", "256×256"]


def test_the_frontier_is_straight_where_the_batch_falls_with_the_area():
    drawn = curve.curve(FIT)
    assert [dot.batch for dot in drawn.dots] == ["256", "64", "16", "refused"]
    assert [dot.y for dot in drawn.dots] == pytest.approx([0.9, 0.5, 0.1, 0])
    assert (drawn.job.x, drawn.job.y) == pytest.approx((drawn.dots[1].x, 0.5))
    assert "Largest batch at each size" in words(FIT)


def test_the_page_ranks_stages():
    assert "layer1.0 3.0 GiB 60%" in words(PROBE)


def test_the_cards_of_one_script_stand_side_by_side():
    first, second = (replace(RUN, run=None, device=Device("Card", 9 * GIB, index=index)) for index in (0, 1))
    said = words(replace(second, others=(replace(first, fits=False),)))
    assert "What follows is about GPU 1." in said
    assert "GPU 0 8.0 GiB ✗ no room GPU 1 8.0 GiB ✓ fits" in said

"""The verdict and the blame, on records built here."""

import dataclasses
import io
import json
from pathlib import Path

import pytest
from conftest import ROOT
from rich.console import Console, Group

from oomdoc.check.baseline import load_baseline
from oomdoc.check.check import Checked, Unchecked, check_baseline
from oomdoc.check.compare import compare
from oomdoc.check.edits import disagreement
from oomdoc.check.limits import Limits, parse_limits
from oomdoc.check.remeasure import pinned_options, require_same_card
from oomdoc.record import record_json
from oomdoc.record.options import Options, measuring_flags
from oomdoc.record.schema import (
    Category,
    Device,
    LeftOut,
    LineUse,
    ModuleUse,
    Peak,
    PhaseStart,
    Record,
    Series,
    Timeline,
    Workload,
)
from oomdoc.reports import check as reports
from oomdoc.reports import markdown
from oomdoc.system.errors import MeasureError, UsageError
from oomdoc.system.units import GIB, MIB


def job(mib=1000, phase="backward", at_failure=False, categories=None, **fields):
    size = round(mib * MIB)
    defaults = {
        "engine": "virtual",
        "versions": {"oomdoc": "1", "torch": "2.0"},
        "options": Options("model.py", gpu="t4"),
        "device": Device("T4", 15 * GIB, 14 * GIB),
        "workload": Workload("model.py", 8, (64, 64), model="Net"),
        "fits": not at_failure,
        "peak": Peak(size, size, size, tensor_bytes=size, phase=phase, at_failure=at_failure),
        "categories": tuple(Category(name, each * MIB) for name, each in (categories or {}).items()),
    }
    return Record(**defaults | fields)


def layer(name, mib, kind="Conv2d", channels=None):
    return ModuleUse(name, mib * MIB, kind, (8, channels or mib, 64, 64), "float32")


def line(number, mib, code, function="forward", file="model.py"):
    return LineUse(file, number, mib * MIB, code, function)


def timeline(peak_position, **series):
    """Points 0 to 1 are forward, 2 to 5 backward and 6 the optimizer's step."""
    phases = (PhaseStart("forward", 0), PhaseStart("backward", 2), PhaseStart("optimizer", 6))
    stacked = tuple(Series(name, tuple(each * MIB for each in sizes)) for name, sizes in series.items())
    return Timeline("event", tuple(range(7)), stacked, phases=phases, peak_position=peak_position)


def rows(growths):
    return [
        (reports.label(row), None if row.before_bytes is None else row.before_bytes // MIB, row.after_bytes // MIB)
        for row in growths
    ]


def checked(before, after, limits=None):
    return Checked(Path("base.json"), compare(before, after, limits or Limits()))


def shown(result):
    console = Console(file=io.StringIO(), width=80)
    console.print(Group(*reports.report(result)))
    return " ".join(console.file.getvalue().split())


@pytest.mark.parametrize(
    ("tolerance", "mib", "passes"),
    [("2%", 1020, True), ("2%", 1020.01, False), ("50MiB", 1050, True), ("50MiB", 1051, False),
     ("0", 1000, True), ("0", 1000.001, False), (" 0.5 % ", 1006, False), ("0MiB", 1001, False)],
)  # fmt: skip
def test_tolerance(tolerance, mib, passes):
    assert compare(job(), job(mib), parse_limits(tolerance, None)).passes is passes


@pytest.mark.parametrize("tolerance", ["2", "0.02", "-1%", "nan%", "", "2,5%", "lots"])
def test_unclear_tolerance_is_refused(tolerance):
    with pytest.raises(UsageError, match="like 2% or 50MiB"):
        parse_limits(tolerance, None)


def test_workspaces_and_cache_do_not_count():
    assert compare(job(), job(peak=Peak(3 * GIB, 5 * GIB, 6 * GIB, tensor_bytes=1000 * MIB)), Limits()).passes


def test_no_longer_fitting_fails_within_the_tolerance():
    result = checked(job(), job(1001, fits=False))
    assert result.exit_code == 1
    assert "It fitted the T4 before, and does not now" in shown(result)


def test_a_job_that_never_fitted_warns_until_it_grows():
    result = checked(job(fits=False), job(fits=False))
    assert result.exit_code == 0
    assert "does not fit the T4" in shown(result)
    assert markdown.annotation(result, Path.cwd()).startswith("::warning ")
    assert checked(job(fits=False), job(1100, fits=False)).exit_code == 1


def test_a_stand_in_for_the_script_passes_without_a_tick():
    partial = job(workload=Workload("model.py", 8, left_out=(LeftOut("model", "the teacher", "model.py", 9),)))
    result = checked(partial, partial)
    assert (result.exit_code, reports.mark(result)) == (0, "!")
    assert "not gated: the teacher" in shown(result) and "oomdoc fit model.py" in shown(result)


def test_a_close_call_passes_without_a_tick():
    result = checked(job(), job(close_call=True))
    assert (result.exit_code, reports.mark(result)) == (0, "!")
    assert "a real card may run out" in shown(result)


def test_a_run_cut_short_is_only_a_lower_bound():
    assert compare(job(500, at_failure=True), job(900), Limits()).passes
    cut = compare(job(fits=False), job(500, at_failure=True), Limits())
    assert not cut.has_improved
    assert "cannot be seen" in cut.warnings[-1]
    with pytest.raises(MeasureError, match="--max-memory"):
        compare(job(fits=False), job(500, at_failure=True), Limits(budget_bytes=GIB))


def test_budget_fails_a_job_that_has_not_grown():
    record = job(modules=(layer("stem", 600),))
    assert checked(record, record, parse_limits("2%", "1000MiB")).exit_code == 0
    result = checked(record, record, parse_limits("2%", "999MiB"))
    assert result.exit_code == 1
    assert "over the budget of 999 MiB" in shown(result)
    assert "Largest layers now stem 600 MiB" in shown(result)


def test_improvement_passes_and_suggests_an_update():
    result = checked(job(), job(900))
    assert result.exit_code == 0
    assert "oomdoc check --update base.json" in shown(result)
    assert "--update" not in shown(checked(job(), job(990)))


def test_other_versions_are_pointed_out():
    report = shown(checked(job(), job(1100, versions={"oomdoc": "3", "torch": "2.9"})))
    assert "torch 2.0, and this is 2.9" in report
    assert "oomdoc 1, and this is 3" in report


def test_moved_and_reworded_lines_are_not_blamed():
    before = [line(5, 400, "x = self.a(x)"), line(6, 300, "y = self.b(x)"), line(7, 200, "z = self.c(self.d(y))")]
    after = [
        line(5, 400, "hidden = self.first(images)"),
        line(6, 400, "y = self.b(x)  # wider", "encode", "parts.py"),
        line(8, 150, "z = self.d(y)"),
        line(9, 50, "z = self.c(z)"),
    ]
    assert rows(compare(job(lines=before), job(1100, lines=after), Limits()).blame.lines) == [("parts.py:6", 300, 400)]


def test_edited_line_keeps_its_earlier_size_and_a_new_one_has_none():
    before = [line(5, 400, "x = self.body(x)"), line(6, 300, "return x.mean()")]
    after = [line(5, 200, "kept = torch.cat(parts)"), line(6, 500, "x = self.body(x, 2)"), line(7, 300, "return m")]
    blame = compare(job(lines=before), job(1300, lines=after), Limits()).blame
    assert rows(blame.lines) == [("model.py:5", 0, 200), ("model.py:6", 400, 500)]


def test_renamed_and_renumbered_layers_are_not_blamed():
    before = [layer("stem", 400), layer("body.0", 300), layer("body.1", 100), layer("head", 50, "Linear")]
    after = [layer("entry", 400), layer("body.1", 300), layer("body.2", 100), layer("out", 150, "Linear")]
    assert rows(compare(job(modules=before), job(1100, modules=after), Limits()).blame.modules) == [("out", 50, 150)]


def test_repeated_layers_fold_and_padding_is_ignored():
    before = [layer(f"blocks.{i}.mlp.0", 100) for i in range(3)] + [layer("stem", 400, channels=3)]
    after = [layer(f"blocks.{i}.mlp.0", 150) for i in range(3)] + [layer("stem", 401, channels=3)]
    blame = compare(job(modules=before), job(1150, modules=after), Limits()).blame
    assert rows(blame.modules) == [("blocks.*.mlp.0", 300, 450)]


STEP = {
    "activations": (400, 800, 800, 500, 200, 0, 0),
    "gradients": (0, 0, 0, 100, 200, 300, 300),
    "temporaries": (0, 0, 0, 0, 0, 400, 400),
}


@pytest.mark.parametrize(("phase", "position"), [("optimizer", 6), ("backward", 5)])
def test_peak_moving_later_does_not_blame_gradients(phase, position):
    before = job(800, categories={"activations": 800}, timeline=timeline(2, **STEP), modules=[layer("fc", 10)])
    after = job(900, phase, categories={"gradients": 300, "temporaries": 600}, timeline=timeline(position, **STEP),
                modules=[layer("fc", 310)])  # fmt: skip
    result = checked(before, after)
    assert rows(result.comparison.blame.categories) == [("temporaries", 400, 600)]
    assert "The peak moved" in shown(result)
    assert "Layers that grew" not in shown(result)


def test_peak_moving_earlier_does_not_blame_every_line():
    before = job(850, "optimizer", categories={"gradients": 300, "temporaries": 550}, timeline=timeline(6, **STEP))
    after = job(900, categories={"activations": 900}, timeline=timeline(2, **STEP), lines=[line(5, 900, "x = f(x)")])
    result = checked(before, after)
    assert rows(result.comparison.blame.categories) == [("activations", 800, 900)]
    assert rows(result.comparison.blame.lines) == [("model.py:5", None, 900)]
    assert "from the optimizer's step to backward" in shown(result)


def test_a_spike_is_blamed_though_the_baseline_peaked_part_way_through_backward():
    before = job(categories={"activations": 500}, timeline=timeline(3, **STEP), lines=[line(5, 500, "x = f(x)")])
    after = job(1100, "forward", categories={"activations": 800, "temporaries": 200}, timeline=timeline(1, **STEP),
                lines=[line(5, 800, "x = f(x)"), line(6, 200, "log(x @ x.T)")])  # fmt: skip
    assert rows(compare(before, after, Limits()).blame.lines) == [("model.py:6", 0, 200)]


def test_a_tensor_that_only_changed_hands_is_not_blamed():
    after = [line(5, 260, "x = stem(x)"), line(6, 100, "gate = x.tanh()"), line(7, 40, "x = x + gate.mean()")]
    blame = compare(job(lines=[line(5, 300, "x = stem(x)")]), job(1100, lines=after), Limits()).blame
    assert rows(blame.lines) == [("model.py:6", 0, 100)]


def test_users_text_stays_text(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a,b.py", "")
    code = "[red]x[/] | <img src=y> `z` \x1b[2J\n::error::no"
    result = checked(job(), job(1100, lines=[line(3, 100, code, file="a,b.py")]))
    assert "[red]x[/]" in shown(result)
    assert "\x1b" not in shown(result)
    row = next(each for each in markdown.step_summary([result]).splitlines() if "a,b.py" in each)
    assert r"\[red\]x\[/\] \| \<img src=y\> \`z\`" in row
    assert row.endswith("no |")
    assert ",file=a%2Cb.py,line=3::" in markdown.annotation(result, tmp_path)
    assert markdown.annotation(Unchecked(Path("b"), "50%\n::x", 3), tmp_path).endswith("::b: 50%25%0A::x")


def test_what_the_probe_chose_for_itself_is_pinned():
    options = pinned_options(job(options=Options("model.py"), device=Device("RTX 4060", assumed=True)))
    assert options == Options("model.py", (64, 64), 8, gpu="RTX 4060", engine="virtual", search=False, fixes=False)
    assert pinned_options(job(options=Options("m.py", memory_bytes=GIB), device=Device("simulated card"))).gpu is None
    real = pinned_options(job(engine="cuda", options=Options("model.py")))
    assert (real.engine, real.gpu) == ("cuda", None)


def test_another_real_card_is_an_error():
    require_same_card(job(engine="cuda"), job(engine="cuda", device=Device("capped T4")))
    with pytest.raises(MeasureError, match="real T4, and the GPU here is a H100"):
        require_same_card(job(engine="cuda"), job(engine="cuda", device=Device("H100")))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (record_json.dumps(job(command="run")), "made by `oomdoc run`"),
        (record_json.dumps(Record(command="explain")), "made by `oomdoc explain`"),
        (record_json.dumps(job(format=99)), "Upgrade oomdoc"),
        (record_json.dumps(job())[:300], "not valid JSON"),
        (record_json.dumps(job(0)), "peak.tensor_bytes"),
        (record_json.dumps(job(engine="tpu")), "engine"),
        (record_json.dumps(job(options=Options("model.py", batch=-1))), "damaged"),
        (record_json.dumps(job(options=Options("gone.py"))), "gone.py, is not there"),
        (record_json.dumps(job(options=Options("a\0b.py"))), "is not there"),
        ('{"format": 1}', "options.target"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
@pytest.mark.parametrize("update", [False, True])
def test_what_is_no_baseline_is_refused(write, content, complaint, update):
    path = write("base.json", content)
    result = check_baseline(path, Limits(), update)
    assert result.exit_code == 2
    assert complaint in result.message
    assert path.read_text() == content


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_load_alike(write, tmp_path, encoding):
    write("modèle à/model.py", "")
    path = tmp_path / "modèle à/base.json"
    path.write_bytes(record_json.dumps(job()).replace("\n", "\r\n").encode(encoding))
    assert load_baseline(path).record == job()


def test_the_model_beside_the_baseline_beats_one_in_the_working_folder(write, tmp_path, monkeypatch):
    monkeypatch.chdir(write("elsewhere/model.py", "").parent)
    path = write("project/base.json", record_json.dumps(job()))
    assert "no model.py beside the baseline" in load_baseline(path).notes[0]
    write("project/model.py", "")
    assert (load_baseline(path).root, load_baseline(path).notes) == (tmp_path / "project", ())


def test_library_name_is_not_taken_for_a_file(write):
    record = dataclasses.replace(job(), options=Options("torchvision:resnet18"))
    assert load_baseline(write("base.json", record_json.dumps(record))).record == record


LEAK = (line(7, 1, "self.seen.append(x)"),)


@pytest.mark.parametrize(
    ("then", "now", "mib", "passes"),
    [
        ((), LEAK, 1000, False),
        (LEAK, LEAK, 1000, True),
        (LEAK, (line(9, 1, "self.kept.append(x)"),), 1000, True),
        (LEAK, (line(7, 2, "self.seen.append(x)"),), 1000, False),
        (LEAK, (), 1000, True),
        (None, LEAK, 1000, True),  # a released baseline, whose peak has the leak in it
        (None, LEAK, 1002, False),
    ],
)
def test_only_a_new_leak_fails(then, now, mib, passes):
    result = checked(job(growing_lines=then), job(mib, growing_lines=now))
    assert result.comparison.passes == passes
    assert ("A new leak keeps 1.0 MiB" in shown(result)) != passes


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ({"batch": 4}, "they say --batch 4, and its figures were measured with --batch 16"),
        ({"size": (64,)}, "--size 64"),
        ({"precision": "bf16"}, 'precision="bf16", and its figures were measured with precision="fp32"'),
        ({"optimizer": "sgd"}, 'optimizer="sgd"'),
        ({"inference": True}, "inference=true"),
        ({"gpu": "H100"}, 'gpu="H100"'),
        ({"engine": "portable"}, "--engine portable"),
    ],
)
def test_edited_options_of_a_released_baseline_are_refused(write, edit, said):
    written = json.loads((ROOT / "baselines/gpt.json").read_text())
    assert "measured_with" not in written
    written["options"] |= {"target": "torchvision:resnet18", **edit}
    result = check_baseline(write("base.json", json.dumps(written)), Limits())
    assert (result.exit_code, said in result.message, "check --update" in result.message) == (2, True, True)


def test_any_edit_that_bears_on_the_figures_is_seen():
    options = Options("model.py", checkpoint=("auto",), script_arguments=("--width", "8"))
    record = job(options=options, measured_with=measuring_flags(options))

    def after(**edit):
        return disagreement(dataclasses.replace(record, options=dataclasses.replace(options, **edit)))

    assert after(target="moved.py", timeout_seconds=900, search=False) is None
    assert 'the default, and its figures were measured with checkpoint=["auto"]' in after(checkpoint=())
    assert '"16"' in after(script_arguments=("--width", "16"))


@pytest.mark.parametrize("path", [*(ROOT / "baselines").glob("*.json"), *(ROOT / "tests/released").glob("[pf]*.json")])
def test_released_baselines_agree_with_themselves(path):
    assert disagreement(record_json.load(path)) is None

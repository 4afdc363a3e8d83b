"""Made-up records of each kind, shared by the tests of the HTML page."""

import dataclasses
from dataclasses import replace

from oomdoc.record import schema as r
from oomdoc.system.units import GIB

HOSTILE = "</script><img src=x onerror=alert(1)>\"' onfocus='alert(2)' {{7*7}} &amp;"
_HALF_GIB = GIB // 2
_KEYWORDS = ("command", "engine", "unit", "outcome", "ended")

PROBE = r.Record(
    engine="virtual",
    options=r.Options("model.py"),
    device=r.Device("Card", 6 * GIB),
    workload=r.Workload("model.py", 64, (256, 256), 10**6, "Net", "fp32", "AdamW",
                        guesses=(r.Guess("optimizer", "AdamW", "--optimizer"),)),
    fits=False,
    peak=r.Peak(13 * _HALF_GIB, 15 * _HALF_GIB, 8 * GIB, 9 * GIB, 7 * GIB, phase="backward", step=3,
                bytes_per_sample=GIB // 16, fixed_bytes=GIB),
    categories=(r.Category("activations", 5 * GIB), r.Category("parameters", 3 * _HALF_GIB), r.Category("cache", GIB),
                r.Category("context", _HALF_GIB)),
    modules=(r.ModuleUse("layer1.0.conv", 2 * GIB, "Conv2d", (64, 8, 8), "float32", "model.py", 12),
             r.ModuleUse("layer1.0.relu()", GIB), r.ModuleUse("layer1", GIB), r.ModuleUse("head", GIB)),
    lines=(r.LineUse("model.py", 12, 4 * GIB, "x = self.conv(x)", "forward"), r.LineUse("model.py", 20, GIB)),
    tensors=(r.TensorUse(GIB, "temporaries", (64, 8), "float32", "softmax_backward"),),
    ceilings=r.Ceilings(51, (224, 224), 5, 44, other_cards=(r.CardCeiling("T4", 16 * GIB, 130),), tried=(
        r.TrialPoint(64, (256, 256), "memory"), r.TrialPoint(51, (256, 256), "fits", 6 * GIB),
        r.TrialPoint(52, (256, 256), "memory"), r.TrialPoint(44, (256, 256), "fits", 5 * GIB),
        r.TrialPoint(64, (224, 224), "fits", 5 * GIB),
    )),
    findings=(r.Finding("large_layer", "One layer is large.", "model.py", 12, cure="Shrink it.", caution=True),),
    fixes=(r.TriedFix("amp", ("--precision", "amp-fp16"), 4 * GIB, 99, "mixed precision", fits=True, recommended=True,
                 price="different numerics", code='with torch.autocast("cuda"):\n    ...', engine="virtual"),
           r.TriedFix("segments", ("--expandable-segments",), 7 * GIB, code="setting = True")),
    failure=r.Failure(GIB, 6 * GIB, 0, 5 * GIB, 6 * GIB, "CUDA out of memory.", "model.py", 12),
    notes=("A note.",),
    timeline=r.Timeline(
        "event", (0, 50, 100),
        (r.Series("parameters", (3 * _HALF_GIB,) * 3), r.Series("activations", (0, 5 * GIB, GIB))),
        (15 * _HALF_GIB,) * 3, (r.PhaseStart("forward", 0), r.PhaseStart("backward", 50)), 50,
    ),
)  # fmt: skip

FIT = replace(
    PROBE, command="fit", options=r.Options("train.py", script_arguments=("--lr", "0.1")),
    workload=replace(PROBE.workload, target="train.py", guesses=(), models=(r.OtherModel("teacher", 2 * 10**6),),
                     batch_knob=r.Knob("--bs", "flag"), size_knob=r.Knob("SIDE", "literal", "train.py", 4, (9,))),
    ceilings=replace(PROBE.ceilings, frontier=(r.FrontierPoint((128, 128), 256), r.FrontierPoint((256, 256), 64),
                                               r.FrontierPoint((512, 512), 16),
                                               r.FrontierPoint((999, 999), 0, "model"))),
    coverage=r.Coverage(("3 training steps",), ("validation",)), growing_lines=PROBE.lines[:1],
    fixes=(r.TriedFix("accumulate", (), 4 * GIB, fits=True, arguments=("--bs", "32", "--accum", "2")),),
)  # fmt: skip

RUN = r.Record(
    command="run", engine="virtual", device=PROBE.device, workload=r.Workload("train.py"), fits=True, peak=PROBE.peak,
    categories=PROBE.categories, lines=PROBE.lines, timeline=PROBE.timeline,
    findings=(r.Finding("leak", "Memory grows.", "train.py", 31, "losses", "It grew in every step.", "Use .item()."),),
    run=r.Run(3, "finished", rank=1, output_folder="out", diverted_files=("model.pt",),
              timeline=r.Timeline("step", (1, 2, 3), (r.Series("allocated", (GIB, 2 * GIB, 3 * GIB)),))),
)  # fmt: skip

MESSAGE = r.Record(
    command="explain", source="PyTorch message", device=r.Device(total_bytes=8 * GIB, index=0), fits=False,
    categories=(r.Category("tensors", 7 * GIB), r.Category("free", _HALF_GIB)),
    lines=(r.LineUse("train.py", 31, GIB, "loss = model(x)"),),
    findings=(r.Finding("card_full", "The card is full.", "train.py", 31, cure="Use a smaller batch."),),
    failure=r.Failure(GIB, 8 * GIB, _HALF_GIB, 7 * GIB, message="CUDA out of memory."),
)  # fmt: skip

SNAPSHOT = r.Record(
    command="explain", source="PyTorch memory snapshot", fits=False, peak=r.Peak(4 * GIB, 5 * GIB, 5 * GIB),
    categories=(r.Category("forward", 4 * GIB), r.Category("cache", GIB)),
    lines=(r.LineUse("C:\\work\\net.py", 7, 2 * GIB, function="forward"),),
    failure=r.Failure(8 * GIB, allocated_bytes=3 * GIB),
    timeline=r.Timeline("event", (0, 5, 9), (r.Series("forward", (0, 4 * GIB, 3 * GIB)),)),
)  # fmt: skip


def renamed(value, name):
    """A record with `name` in place of every text that is not one of oomdoc's own keywords."""
    if dataclasses.is_dataclass(value):
        return replace(value, **{key: renamed(item, name) for key, item in vars(value).items() if key not in _KEYWORDS})
    if isinstance(value, tuple):
        return tuple(renamed(item, name) for item in value)
    return name if isinstance(value, str) else value

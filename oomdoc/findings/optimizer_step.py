"""An optimizer that updates all weights at once, with temporaries for every one of them."""

from collections import Counter

from oomdoc.findings.suspect import Suspect
from oomdoc.record.schema import Finding
from oomdoc.system.units import format_bytes
from oomdoc.trace import what_if
from oomdoc.trace.lives import Life, peak_of
from oomdoc.watcher.case import Case


def optimizer_step(case: Case) -> Suspect | None:
    trace = case.fullest.trace
    temporaries = list(filter(_is_temporary, trace.lives)) if trace and case.ran_out else []
    if not temporaries:
        return None
    size_bytes = peak_of(temporaries)
    place = Counter(life.origin.place for life in temporaries).most_common(1)[0][0]
    is_model = case.trials and case.trials.is_model
    finding = Finding(
        "optimizer_step",
        f"The optimizer's step makes working copies of every gradient or state at once: {format_bytes(size_bytes)}.",
        *place,
        evidence="That is torch's foreach update, its default on a GPU. A smaller batch does not help with it.",
        cure="Use --no-foreach." if is_model else "Give the optimizer fused=True if it takes that, or foreach=False.",
        bytes=size_bytes,
    )
    return Suspect(finding, lambda trace: what_if.not_saved(trace, _is_temporary), is_waste=False)


def _is_temporary(life: Life) -> bool:
    return life.category == "temporaries" and life.origin.function.startswith("_multi_tensor_")

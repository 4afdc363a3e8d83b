"""Sentences that every kind of report shares."""

import dataclasses
import math
import re
from collections.abc import Iterator

from oomdoc.record.schema import BUDGET, TRIAL, Ceilings, Finding, Knob, Record, Workload
from oomdoc.reports import close_call, fit_wording, left_out
from oomdoc.system.units import counted, first_few, format_bytes, format_count, format_range, format_shape

ENGINES = {
    "cuda": "measured on the GPU",
    "virtual": "simulated on a virtual GPU",
    "portable": "an estimate, made without CUDA",
}

CATEGORY_MEANINGS = {
    "parameters": "the model's weights",
    "buffers": "the model's other tensors",
    "gradients": "one for each trained weight",
    "optimizer": "its state, kept for each weight",
    "activations": "kept for backward",
    "kv_cache": "keys and values of every token",
    "inputs": "the batch itself",
    "temporaries": "short-lived results",
    "kept": "tensors from earlier steps",
    "workspace": "scratch for cuDNN and cuBLAS",
    "other": "any other tensors",
    "cache": "reserved for reuse; not a leak",
    "context": "CUDA itself; not a leak",
}


_LIMITS = {
    "model": "the model takes no more",
    "index": "a kernel's index limit, not memory",
    "data": "that is all the samples that there are",
    "cap": "the job uses no more, whatever is set",
    "search": "or more: the search stopped there",
}

_PHASES = {
    "setup": "before training",
    "input": "between steps",
    "forward": "in forward",
    "backward": "in backward",
    "optimizer": "in the optimizer's step",
}
_LONGER_BUDGET = 5  # times the one that ran out. A judgement: the slowest jobs get three trials in a usual one
_MOST_UNTRIED = 5  # that a short report names
_NOTABLE_SAMPLE_RATIO = 2  # of a sample's cost to its own size, from which the report gives it; a judgement
_USUAL_SIZE_MULTIPLE = 8  # sizes in steps no larger than this are mentioned only with --verbose; a judgement
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Replace the characters in users' text that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def place(file: str | None, line: int | None) -> str:
    if not file:
        return ""
    return f"{file}:{line}" if line else file


def is_good_news(record: Record) -> bool:
    if record.close_call:
        return False
    has_failed = record.fits is False or bool(record.run and record.run.ended == "error")
    if record.command == "run" and record.run and not record.run.steps:
        return False
    return not has_failed and not left_out.items(record) and all(finding.caution for finding in record.findings)


def mark(record: Record) -> str:
    """The headline's mark. A question mark stands for good news about a job of which some part was not seen."""
    if is_good_news(record):
        return "?" if left_out.unseen(record) else "✓"
    return "!" if record.fits or record.close_call else "✗"


def verdict(record: Record) -> str:
    """The answer, in a sentence or two."""
    return " ".join(filter(None, verdict_lines(record)))


def verdict_lines(record: Record) -> tuple[str, str]:
    """The verdict in two parts. The second is what a script that runs out needs, which is known later."""
    if record.command == "fit" and record.device and record.workload:
        need = _need(record) if record.peak else ""
        first, second = fit_wording.outcome(record, need, _is_too_large_to_index(record))
        if record.fits or _is_too_large_to_index(record):
            first = f"{first} {_card(record)}."
        else:
            second = f"{second} {_card(record)}.".lstrip()
    else:
        first, second = _outcome(record), ""
    return f"{close_call.warning(record)} {first}" if record.close_call else first, second


def untried(record: Record, verbose: bool = True) -> str:
    """Say what there was no time for, and how to get it."""
    if not record.untried:
        return ""
    is_long = len(record.untried) > _MOST_UNTRIED and not verbose
    shown = record.untried[: _MOST_UNTRIED - 1] if is_long else record.untried
    names = "; ".join(shown) + (f"; and {len(record.untried) - len(shown)} more" if is_long else "")
    if record.stopped_by == BUDGET and record.options:
        seconds = record.options.budget_seconds
        return f"Not tried within {seconds:g} s: {names}. For those, give --budget {_LONGER_BUDGET * seconds:g}."
    return f"Not tried, since it was stopped: {names}."


def _outcome(record: Record) -> str:
    if record.command == "probe" and record.peak and record.device and record.workload:
        return f"{_job(record)} {_need(record)}. {_card(record)}."
    if record.command == "run" and record.run:
        return _run_verdict(record)
    if record.findings:
        return record.findings[0].message
    if record.peak:
        peak = record.peak
        lead = "At the dump, tensors held" if is_dump(record) else "The peak was"
        return f"{lead} {format_bytes(peak.allocated_bytes)}, of {format_bytes(peak.reserved_bytes)} reserved."
    return "The record holds no measurement."


def subtitle(record: Record) -> str:
    """What was measured, and on which engine."""
    parts: list[str | None] = []
    if workload := record.workload:
        guessed = {guess.what for guess in workload.guesses}
        name = workload.model if record.command == "probe" and workload.model else workload.target
        parts.append(f"{name}, {format_count(workload.parameters)} parameters" if workload.parameters else name)
        parts.append(workload.precision)
        parts.append(f"{workload.quantization} weights" if workload.quantization else None)
        parts.append(
            f"{workload.optimizer} (guessed)" if workload.optimizer and "optimizer" in guessed else workload.optimizer
        )
    if options := record.options:
        parts.append(f"LoRA of rank {options.lora}" if options.lora else None)
        parts.append("inference" if options.inference and not options.generate else None)
        parts.append("static cache" if options.static_cache else None)
        parts.append("chunked loss" if options.chunked_loss else None)
        parts.append("compiled" if options.compile else None)
        parts.append("checkpointed" if options.checkpoint else None)
        parts.append(f"{options.accumulate} micro-batches" if options.accumulate > 1 else None)
        parts.append(f"one of {options.ddp} DDP ranks" if options.ddp else None)
        parts.append(f"one of {options.fsdp} FSDP ranks" if options.fsdp else None)
    parts.append(engine_label(record))
    return " · ".join(filter(None, parts))


def engine_label(record: Record) -> str:
    return ENGINES.get((record.peak and record.peak.engine) or record.engine or "", "")


def is_dump(record: Record) -> bool:
    """Whether this is a snapshot with no history. It shows the state at the dump, which need not be the peak."""
    return record.command == "explain" and not record.timeline


def moment(record: Record) -> str:
    if record.peak and record.peak.at_failure:
        return "when memory ran out"
    if record.steps_peak and record.peak == record.steps_peak:
        return "at the peak of the steps"
    return "at the dump" if is_dump(record) else "at the peak"


def categories_title(record: Record) -> str:
    assert record.peak
    peak = record.peak
    when = moment(record)
    phase = f" ({_PHASES.get(peak.phase, peak.phase)})" if peak.phase else ""
    return f"Where the {format_bytes(peak.device_bytes)} goes, {when}{phase}"


def in_the_steps(record: Record) -> Record | None:
    """Copy a record with the highest point of the steps as its peak. None unless its peak came before the steps."""
    if not record.steps_peak:
        return None
    return dataclasses.replace(record, peak=record.steps_peak, categories=record.steps_categories)


def other_models(record: Record) -> str:
    models = record.workload.models if record.workload else ()
    named = [f"{model.name} ({format_count(model.parameters)} parameters)" for model in models]
    return f"Other models on the card: {first_few(named)}." if named else ""


def ceilings(record: Record, verbose: bool) -> list[tuple[str, str, str]]:
    """A name, a value and a remark for the largest batch, then for the largest size."""
    found, workload = record.ceilings, record.workload
    if not found or not workload:
        return []
    if record.command == "fit":
        return _script_ceilings(found, workload, verbose)
    if len(workload.size or ()) > 1:
        side = "size"
    elif _new_tokens(record):
        side = "prompt"
    else:
        side = "length"
    rows = []
    if found.batch is not None:
        rows.append((f"Largest batch{_at_size(workload.size)}", f"{found.batch or 'none'}", _batch_remark(found)))
    if workload.size and (found.size or found.size_limit):
        name = f"Largest {side} at batch {workload.batch}"
        rows.append((name, format_shape(found.size) if found.size else "none", _size_remark(found, verbose)))
    if left_out.items(record):  # no margin is safe
        return [(name, value, remark if value == "none" else "at most") for name, value, remark in rows]
    return rows


def finding_title(finding: Finding) -> str:
    return finding.kind.replace("_", " ").capitalize().replace(" oom", " OOM")


def finding_remark(finding: Finding) -> str:
    """What its title needs beside it, so that the finding is not taken for more than it is."""
    if finding.caution:
        return "a caution"
    if finding.is_suspicion:
        return "a suspicion"
    return "not enough alone" if finding.is_enough is False else ""


def finding_test(finding: Finding) -> str:
    """Say how a cause was tested, and what that showed."""
    if finding.is_suspicion:
        return "Not tested, since what the job would have done next is unknown."
    if not finding.proof or finding.saved_bytes is None or finding.caution:
        return ""
    how = "With its cure" if finding.proof == TRIAL else "Replayed without that"
    if finding.kind == "fragmentation":
        how = f"{'Run' if finding.proof == TRIAL else 'Replayed'} with expandable segments"
    if finding.kind in ("fragmentation", "other_process"):
        return f"{how}, the job fits."
    less = (
        f"has {format_bytes(finding.saved_bytes)} less in tensors" if finding.saved_bytes > 0 else "has the same peak"
    )
    outcome = {True: ", and fits", False: ", and still does not fit", None: ""}[finding.is_enough]
    return f"{how}, the job {less}{outcome}."


def on_host(record: Record) -> str:
    if not record.peak or not record.peak.host_bytes:
        return ""
    return f"Another {format_bytes(record.peak.host_bytes)} of weights or state is offloaded or paged to the host."


def sample_cost(record: Record) -> str:
    peak, workload = record.peak, record.workload
    if not peak or not workload or peak.bytes_per_sample is None or peak.fixed_bytes is None:
        return ""
    micro_batches = max(1, record.options.accumulate) if record.options else 1
    samples_at_once = math.ceil((workload.batch or 1) / micro_batches)
    times = peak.bytes_per_sample * samples_at_once / (workload.input_bytes or 1)
    is_telling = workload.input_bytes and times >= _NOTABLE_SAMPLE_RATIO and workload.sample != "sequence"
    own = f", {times:,.0f}× its own size" if is_telling else ""
    cost = format_bytes(peak.bytes_per_sample)
    fixed = format_bytes(peak.fixed_bytes)
    return f"Each {workload.sample} costs {cost}{own}; {fixed} is fixed."


def assumed_card(record: Record) -> str:
    if record.device and record.device.assumed:
        return f"No NVIDIA GPU here, so an {record.device.name} was assumed: name yours with --gpu."
    return ""


def _script_ceilings(found: Ceilings, workload: Workload, verbose: bool) -> list[tuple[str, str, str]]:
    rows = []
    if workload.batch_knob and found.batch is not None:
        knob = workload.batch_knob
        remark = _batch_remark(found, knob) + ("; confirmed on the card" if found.confirmed else "")
        value = fit_wording.amount(knob, found.batch) if found.batch else "none"
        rows.append((fit_wording.ceiling_name(knob), value, remark))
    if workload.size_knob and (found.size or found.size_limit):
        held = f", at batch {workload.batch}" if found.size and workload.batch else ""
        side = f"{found.size[0] if found.size else 'none'}"
        rows.append((fit_wording.ceiling_name(workload.size_knob), side, _size_remark(found, verbose) + held))
    return rows


def _batch_remark(ceilings: Ceilings, knob: Knob | None = None) -> str:
    if not ceilings.batch and ceilings.batch_limit == "search":
        return "the search was cut short"
    if not ceilings.batch and any(point.error for point in ceilings.tried):
        return "none that the job takes fits"
    if not ceilings.batch:
        return "even the least does not fit" if knob and knob.is_other else "even batch 1 does not fit"
    if knob and ceilings.batch_limit == "model":
        return "the job refuses more"
    if ceilings.batch_limit in _LIMITS:
        return _LIMITS[ceilings.batch_limit]
    if ceilings.is_unfinished:
        return "a safe margin is not known"
    if 0 < (ceilings.safe_batch or 0) < ceilings.batch:
        return f"{fit_wording.amount(knob, ceilings.safe_batch)} leaves a safe margin"
    return "with no margin"


def _size_remark(ceilings: Ceilings, verbose: bool) -> str:
    if not ceilings.size:
        return "at this batch, no size that the model takes fits"
    if ceilings.size_limit == "data":
        return "no sample is longer"
    multiple = ceilings.size_multiple or 1
    steps = f", in steps of {multiple}" if multiple > (1 if verbose else _USUAL_SIZE_MULTIPLE) else ""
    return _LIMITS.get(ceilings.size_limit or "", "set by memory") + steps


def _job(record: Record) -> str:
    assert record.workload
    batch, size = record.workload.batch, record.workload.size
    new_tokens = _new_tokens(record)
    if new_tokens and size and len(size) == 1:
        return f"Batch {batch} of {size[0]}+{new_tokens} tokens"
    return f"Batch {batch}{_at_size(size)}"


def _new_tokens(record: Record) -> int | None:
    return record.options.generate if record.options else None


def _at_size(size: tuple[int, ...] | None) -> str:
    if not size:
        return ""
    return f" at length {size[0]}" if len(size) == 1 else f" at {format_shape(size)}"


def _is_too_large_to_index(record: Record) -> bool:
    return any(finding.kind == "index_limit" and not finding.caution for finding in record.findings[:1])


def _need(record: Record) -> str:
    """Say what the job takes or needs, as the rest of a sentence that starts with the job."""
    assert record.peak
    peak = record.peak
    if record.fits and left_out.items(record):
        return f"takes at least {format_bytes(peak.device_bytes)}"
    if record.fits:
        return f"{close_call.fits(record)}: it takes {format_bytes(peak.device_bytes)}"
    if _is_too_large_to_index(record):
        return "is more than a CUDA kernel can index"
    if peak.at_failure:
        requested_bytes = (record.failure and record.failure.requested_bytes) or 0
        context_bytes = peak.device_bytes - peak.reserved_bytes
        least_bytes = max(peak.allocated_bytes + context_bytes + requested_bytes, peak.device_bytes_at_least or 0)
        return f"needs more than {format_bytes(least_bytes)}"
    if record.coverage and not record.coverage.reached_end:
        return f"needs at least {format_bytes(peak.needs_bytes or peak.device_bytes_at_least or peak.device_bytes)}"
    if peak.needs_bytes:
        return f"needs {format_bytes(peak.needs_bytes)}"
    return f"needs {format_range(peak.device_bytes_at_least or peak.device_bytes, peak.device_bytes)}"


def _card(record: Record) -> str:
    assert record.device
    device = record.device
    total_bytes = device.total_bytes or 0
    if device.other_processes_bytes:
        free_bytes = total_bytes - device.other_processes_bytes
        return f"The {device.name} has {format_bytes(free_bytes)} free of {format_bytes(total_bytes)}"
    is_resized = record.options and record.options.memory_bytes and record.options.gpu
    return f"The {device.name} {'is set to' if is_resized else 'has'} {format_bytes(total_bytes)}"


def _run_verdict(record: Record) -> str:
    assert record.run
    run = record.run
    steps = counted(run.steps, "step")
    card = f" {_card(record)}." if record.device else ""
    if record.fits is False:
        if run.ended != "out_of_memory" and any(finding.kind == "card_full" for finding in record.findings):
            peak = format_bytes(record.peak.device_bytes if record.peak else 0)
            return f"It does not fit: it took {peak}, and ran only by spilling into RAM.{card}"
        if run.ended != "out_of_memory":
            return f"The script gave a CUDA kernel more than it can index, after {steps}."
        if run.ended_in_validation:
            return f"Out of memory in evaluation, after {steps} of training.{card}"
        step = record.failure and record.failure.step
        when = f" in step {step:,}" if step and run.steps else ""
        return f"Out of memory{when}.{card}"
    if not record.peak and run.ended == "error":
        return "The script failed, and no GPU memory was measured."
    if not record.peak:
        return "The script put nothing on the GPU, so there is nothing to report."
    peak = format_bytes(record.peak.device_bytes)
    faults = len([finding for finding in record.findings if not finding.caution])
    if faults:
        return f"{counted(faults, 'memory problem')} in {steps}; the peak was {peak}.{card}"
    if run.ended == "error":
        return f"The script failed after {steps}, but not for lack of GPU memory: the peak was {peak}.{card}"
    if not run.steps:
        return f"No step was seen, so leaks could not be looked for; the peak was {peak}.{card}"
    lead = "No" if record.close_call or left_out.unseen(record) else "Healthy: no"
    return f"{lead} memory problem in {steps}; the peak was {peak}.{card}"


def run_remarks(record: Record) -> Iterator[str]:
    """What a watched run did not show, and where its output went."""
    run = record.run
    if not run:
        return
    if models := other_models(record):
        yield models
    if run.ended in ("step_limit", "interrupted") and record.peak:
        unseen = "" if run.saw_validation else ", before any epoch end or validation: those were not seen"
        yield f"It was stopped after {counted(run.steps, 'step')}{unseen}."
    if record.peak and is_good_news(record):
        yield "nvidia-smi stays high between steps: that is cache and context, not a leak."
    if run.diverted_files:
        size = f"; {format_bytes(run.diverted_bytes)}" if run.diverted_bytes else ""
        names = first_few(run.diverted_files) + size
        yield f"Your files are untouched. What the script wrote or deleted ({names}) is meaningless, and went to"
        yield f"{run.output_folder}."
    if assumed := assumed_card(record):
        yield assumed

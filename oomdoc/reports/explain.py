"""The terminal report of `explain`: for a message, or for a snapshot."""

from collections.abc import Sequence
from dataclasses import replace

from rich.text import Text

from oomdoc.record.schema import Category, Record
from oomdoc.reports import sections, wording
from oomdoc.reports.sections import Section, columns, hanging, heading, indented, text
from oomdoc.system.frames import short_path
from oomdoc.system.units import GIB, first_few, format_bytes

MEANINGS = {
    # Who held the card, from a message
    "tensors": "this job's tensors",
    "cache": wording.CATEGORY_MEANINGS["cache"],
    "non-PyTorch": "this job's CUDA and libraries",
    "other processes": "and the driver",
    "outside PyTorch": "CUDA and other processes",
    "not stated": "free, or held by others",
    # Where a snapshot's tensors were made
    "forward": "made in a forward pass",
    "backward": "made in backward",
    "optimizer step": "its state and temporaries",
    "loading": "weights moved to the GPU",
    "elsewhere": "made outside the model",
    "untraced": "no line was recorded",
}
_PHASES = {"forward": " in forward", "backward": " in backward", "optimizer": " in the optimizer's step"}
_MEASURABLE_KINDS = ("leak", "large_allocation", "fragmentation", "card_full", "request_exceeds_card", "unknown")
# How much is shown. Judgements, which keep the report short unless --verbose is given.
_SHOWN_GROUPS = 3  # of further ranks or devices
_LINE_ROWS = 4
_VERBOSE_LINE_ROWS = 20
_VERBOSE_TENSOR_ROWS = 10
_MAX_CODE_CHARACTERS = 120
_LEAST_SHOWN_SHARE = 0.005  # less would print as 0%


def report(record: Record, verbose: bool) -> Section:
    """Give the answer and what to do first, and then the figures behind them."""
    yield from _headline(record)
    is_snapshot = bool(record.peak)
    line_rows = _VERBOSE_LINE_ROWS if verbose else _LINE_ROWS
    # A snapshot's last note is always the same, on what snapshots leave out.
    notes = record.notes[:-1] if is_snapshot and not verbose else record.notes
    parts = [
        _next_steps(record),
        _holders(record, verbose),
        sections.lines(_with_short_paths(record, verbose), line_rows) if is_snapshot else iter(()),
        sections.tensors(record, _VERBOSE_TENSOR_ROWS if verbose else 0),
        sections.sparkline("Tensors over time", record.timeline),
        *map(sections.finding, record.findings[1:]),
        _others(record, verbose),
        _quoted(record) if verbose else iter(()),
        sections.notes(replace(record, notes=notes)),
    ]
    for part in parts:
        if renderables := list(part):
            yield Text()
            yield from renderables


def _headline(record: Record) -> Section:
    faults = [finding for finding in record.findings if not finding.caution]
    if record.fits is False:
        mark, colour = "✗", "red"
    elif record.findings:
        mark, colour = "!", "yellow"
    else:
        mark, colour = "•", "cyan"
    yield hanging(Text(mark, style=f"bold {colour}"), text(_verdict(record), "bold"))
    first = record.findings[0] if record.findings else None
    if first and first.evidence:
        yield indented(text(first.evidence))
    if first and first.file:
        code = next((use.code for use in record.lines if (use.file, use.line) == (first.file, first.line)), None)
        where = wording.place(short_path(first.file), first.line)
        quoted = f": {code[:_MAX_CODE_CHARACTERS]}" if code else ""
        yield indented(text(f"At {where}{quoted}", "cyan" if faults else ""))
    if record.source:
        yield indented(text(record.source, "dim"))


def _verdict(record: Record) -> str:
    if record.findings or not record.peak:
        return wording.verdict(record)
    peak = record.peak
    tensors = format_bytes(peak.allocated_bytes)
    reserved = format_bytes(peak.reserved_bytes)
    if not record.timeline:
        return f"At the dump, tensors held {tensors} of the {reserved} that PyTorch had reserved."
    phase = _PHASES.get(peak.phase or "", "")
    return f"No failure was recorded. Tensors peaked at {tensors}{phase}, and PyTorch reserved up to {reserved}."


def _next_steps(record: Record) -> Section:
    if not record.findings:
        return
    first = record.findings[0]
    if first.cure:
        yield heading("What to do")
        yield indented(hanging(Text("→", style="green"), text(first.cure)))
    program = (record.source or "").split(" · ")[0]
    commands = []
    if program.startswith(("PyTorch me", "cuDNN", "CUDA library")):  # CUDA jobs that oomdoc can measure
        total_bytes = record.device and record.device.total_bytes
        card = f" --memory {total_bytes / GIB:.3g}GiB" if total_bytes else ""
        if first.kind in ("card_full", "request_exceeds_card", "library_workspace", "index_limit"):
            commands.append((f"oomdoc fit{card} train.py", "finds the batch that fits, and fixes"))
        if first.kind in (*_MEASURABLE_KINDS, "library_workspace"):
            commands.append((f"oomdoc run{card} train.py", "finds leaks and the largest lines"))
    if commands:
        yield indented(
            hanging(Text("→", style="green"), text("Measure it, with your own file's name; no GPU is needed:"))
        )
        yield indented(columns("lw", [(text(command, "cyan"), text(gain, "dim")) for command, gain in commands]))


def _holders(record: Record, verbose: bool) -> Section:
    if not record.categories:
        return
    parts: Sequence[Category] = record.categories
    total_bytes = sum(part.bytes for part in parts) or 1
    is_mac = bool(record.failure and "MPS" in (record.failure.message or ""))
    meanings = {**MEANINGS, "non-PyTorch": "Metal's own, for this job"} if is_mac else MEANINGS
    if record.peak:
        yield heading(f"Where the {format_bytes(total_bytes)} was, {wording.moment(record)}")
    else:
        total_bytes = (record.device and record.device.total_bytes) or total_bytes
        whole = "the Mac's limit of" if is_mac else "the card's"
        yield heading(f"Who held {whole} {format_bytes(total_bytes)}")
    rows = [
        (
            part.name,
            format_bytes(part.bytes),
            sections.bar(part.bytes / total_bytes),
            f"{part.bytes / total_bytes:.0%}",
            text(meanings.get(part.name, ""), "dim"),
        )
        for part in parts
        if verbose or part.bytes >= _LEAST_SHOWN_SHARE * total_bytes or part.name == "free"
    ]
    yield columns("lrlrw", rows)


def _with_short_paths(record: Record, verbose: bool) -> Record:
    """Drop the folders from the lines' paths. They are another computer's, and only crowd out the names."""
    if verbose:
        return record
    lines = (replace(use, file=use.file.replace("\\", "/").rpartition("/")[2]) for use in record.lines)
    return replace(record, lines=tuple(lines))


def _others(record: Record, verbose: bool) -> Section:
    """List further ranks and devices. Those that failed alike share a row."""
    groups: dict[object, list[Record]] = {}
    for index, other in enumerate(record.others):
        key = other.findings[0].kind if other.findings and not verbose else index
        groups.setdefault(key, []).append(other)
    rows = []
    for group in list(groups.values())[: None if verbose else _SHOWN_GROUPS]:
        first = group[0]
        if first.findings and record.findings and first.findings[0].kind == record.findings[0].kind and not verbose:
            summary = "The same cause."
        elif first.peak and not first.findings:
            summary = f"{format_bytes(first.peak.allocated_bytes)} of tensors at most"
        else:
            summary = _verdict(first)
        rows.append((_names(group), summary))
    if len(groups) > len(rows):
        rows.append(("…", f"and {len(groups) - len(rows)} more; --verbose lists them"))
    if rows:
        yield heading("Other devices" if record.peak else "Later in the log")
        yield columns("lw", rows)


def _names(records: list[Record]) -> str:
    """Name a group as `ranks 1–3, 6`, or the same for GPUs."""
    ranks = {record.rank for record in records if record.rank is not None}
    devices = {record.device.index for record in records if record.device and record.device.index is not None}
    noun = "rank" if ranks else "GPU"
    numbers = sorted(ranks or devices)
    firsts = [number for number in numbers if number - 1 not in numbers]
    lasts = [number for number in numbers if number + 1 not in numbers]
    runs = [str(first) if first == last else f"{first}–{last}" for first, last in zip(firsts, lasts, strict=True)]
    noun = f"{noun}s" if len(numbers) > 1 else noun
    return f"{noun} {first_few(runs, 4)}" if numbers else "then"


def _quoted(record: Record) -> Section:
    if record.failure and record.failure.message:
        yield heading("The message")
        yield indented(text(record.failure.message, "dim"))

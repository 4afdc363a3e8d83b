"""What a trial of a script did and did not cover."""

from collections.abc import Iterator, Sequence

from oomdoc.jobs.command.loaders import Loader, Loaders
from oomdoc.jobs.shortening.route import Route
from oomdoc.jobs.shortening.shortener import Shortener, unseen_at
from oomdoc.record.schema import Coverage, Moment, Unseen
from oomdoc.system.frames import Place
from oomdoc.system.units import counted


def coverage_of(
    shortener: Shortener,
    loaders: Loaders,
    route: Route,
    has_finished: bool,
    unreached: Sequence[Unseen],
    failed_at: Moment | None,
) -> Coverage:
    """List what the trial tried and what it missed. `has_finished` means that the script came to its own end."""
    progress = shortener.progress
    seen = progress.tracker.seen
    used = [loader for loader in loaders.made.values() if loader.training_steps or loader.evaluation_steps]
    unseen = [*shortener.unseen, *_unread_inputs(shortener, used), *unreached]
    tried = [*_stages_tried(shortener, has_finished), *(text for loader in used for text in _samples_tried(loader))]
    missed = [str(part) for part in unseen]
    if not seen.training_steps:
        missed.append("training, since the script took no step")
    missed += [text for loader in used if loader.batches.is_shortened for text in _samples_missed(loader)]
    return Coverage(
        tried=tuple(dict.fromkeys([*tried, *(["to the script's end"] if has_finished else [])])),
        missed=tuple(dict.fromkeys(missed)),
        in_validation=bool(failed_at and failed_at.in_validation),
        steps=progress.steps_run,
        saw_validation=_saw_validation(shortener),
        reached_end=has_finished,
        unseen=tuple(dict.fromkeys(unseen)),
        epochs=progress.epochs,
        total_steps=seen.training_steps,
        peak_at=progress.peak_at,
        failed_at=failed_at,
        route=route.value,
        limits=dict(shortener.effort.patience.limits),
    )


def _saw_validation(shortener: Shortener) -> bool:
    seen = shortener.progress.tracker.seen
    return seen.saw_validation or seen.is_validating


def _stages_tried(shortener: Shortener, has_finished: bool) -> Iterator[str]:
    progress = shortener.progress
    if not progress.steps:
        yield f"{counted(progress.tracker.model_calls, 'call')} of a model"
        return
    of = "of" if has_finished else "of the first"
    steps = counted(progress.steps, "training step")
    yield f"{progress.steps_run:,} {of} {steps}" if progress.left_out_steps else steps
    if progress.epochs > 1:
        epochs = counted(progress.epochs, "epoch")
        yield f"{progress.epochs - progress.left_out_epochs:,} {of} {epochs}" if progress.left_out_epochs else epochs
    if _saw_validation(shortener):
        yield "validation"


def _unread_inputs(shortener: Shortener, used: list[Loader]) -> Iterator[Unseen]:
    for history in shortener.histories.values():
        if history.has_unread_items and history.may_have_larger_input:
            yield unseen_at(history.place, "larger inputs in the rest of the loop")
    for loader in used:
        if loader.scan and loader.scan.may_have_larger and loader.batches.is_shortened:
            what = f"samples larger than any of the {loader.scan.scanned:,} that were read"
            yield unseen_at(loader.place or Place(), what)


def _samples_tried(loader: Loader) -> list[str]:
    if not loader.scan or not loader.batches.worst_count:
        return []
    return [f"the worst batch among {loader.scan.scanned:,} samples"]


def _samples_missed(loader: Loader) -> list[str]:
    if not loader.scan:
        return [str(unseen_at(loader.place or Place(), "the sizes of samples that cannot be scanned"))]
    unscanned = 0 if loader.scan.may_have_larger else loader.scan.total - loader.scan.scanned
    return [f"the sizes of {unscanned:,} of {loader.scan.total:,} samples, for lack of time"] if unscanned else []

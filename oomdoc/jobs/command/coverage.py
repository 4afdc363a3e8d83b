"""What a trial of a script did and did not cover."""

from oomdoc.jobs.command.loaders import Loaders
from oomdoc.jobs.command.passes import Loader, Pass, Passes
from oomdoc.jobs.stop_rule import StopRule
from oomdoc.record.schema import Coverage
from oomdoc.system.frames import Place
from oomdoc.system.units import counted, format_bytes
from oomdoc.watcher.steps.growth import growth_of


def coverage_of(passes: Passes, loaders: Loaders, has_finished: bool, excused_error: str | None) -> Coverage:
    """List what the trial tried and what it missed. `has_finished` means that the script came to its own end."""
    rule = passes.stop_rule
    is_whole = has_finished and not any(one_pass.is_cut for one_pass in passes.all)
    tried = _stages_tried(rule)
    missed = [] if rule.steps else ["training, since the script took no step"]
    if not has_finished and rule.steps:
        missed += _not_reached(rule, loaders)
    if excused_error:
        missed.append(f"what follows an error, which a shortened epoch may have caused: {excused_error}")
    used = [one_pass.loader for one_pass in passes.all if one_pass.trains or one_pass.evaluates]
    for loader in {loader.dataset_id: loader for loader in used}.values():
        tried += _samples_tried(loader)
        missed += [] if is_whole else _samples_missed(loader)
    loop = rule.tracker.training_loop
    leaking = max(passes.all, key=lambda one_pass: one_pass.projected_bytes, default=None)
    if leaking and leaking.projected_bytes:
        tried.append(_projection(leaking))
    elif loop and loop.projected_bytes:
        tried.append(f"growth projected until its queue is full (+{format_bytes(loop.projected_bytes)})")
    elif not has_finished and _still_grows(rule):
        missed.append("later steps, which need more: memory grew in each one")
    if is_whole:
        tried.append("to the script's end")
    return Coverage(
        tried=tuple(dict.fromkeys(tried)),
        missed=tuple(dict.fromkeys(missed)),
        in_validation=rule.tracker.seen.is_validating,
        steps=rule.steps,
        saw_validation=rule.validated_after is not None,
        reached_end=has_finished,
    )


def _stages_tried(rule: StopRule) -> list[str]:
    calls = counted(rule.tracker.model_calls, "call")
    stages = [counted(rule.steps, "training step") if rule.steps else f"{calls} of a model"]
    if rule.validated_after is not None:
        stages.append("validation")
    if rule.epoch_ended_after is not None and rule.steps > rule.epoch_ended_after:
        stages.append("the next epoch")
    return stages


def _not_reached(rule: StopRule, loaders: Loaders) -> list[str]:
    missed = [f"the loader{_at(loader.place)}, which was not reached" for loader in loaders.unused()]
    if rule.validated_after is None and not missed:
        missed.append("validation, since none followed the training steps")
    if rule.epoch_ended_after is None:
        missed.append("later batches, since they come from no DataLoader")
    return missed


def _still_grows(rule: StopRule) -> bool:
    loop = rule.tracker.training_loop
    growth = growth_of(loop.resting.points) if loop else None
    return bool(growth and growth.is_at_every_step)


def _samples_tried(loader: Loader) -> list[str]:
    if not loader.scan or not loader.scan.rankings:
        return []
    count = min(loader.batch or 1, loader.scan.scanned)
    largest = "the largest" if count == 1 else f"the {count:,} largest"
    return [f"{largest} of {loader.scan.scanned:,} samples"]


def _samples_missed(loader: Loader) -> list[str]:
    if not loader.scan:
        return [f"larger samples in the loader{_at(loader.place)}, which cannot be scanned"]
    unscanned = loader.scan.total - loader.scan.scanned
    return [f"the sizes of {unscanned:,} of {loader.scan.total:,} samples, for lack of time"] if unscanned else []


def _projection(leaking: Pass) -> str:
    return f"growth projected over {leaking.length:,} batches (+{format_bytes(leaking.projected_bytes)})"


def _at(place: Place | None) -> str:
    return f" at {place.file}:{place.line}" if place else ""

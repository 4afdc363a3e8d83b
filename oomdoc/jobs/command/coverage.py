"""What a trial did and did not cover, in words."""

from oomdoc.jobs.command.gauge import is_growing
from oomdoc.jobs.command.loaders import Loaders
from oomdoc.jobs.command.plan import Scan
from oomdoc.jobs.command.stop_rule import Pass, StopRule
from oomdoc.jobs.command.switches import Place
from oomdoc.record.schema import Coverage
from oomdoc.system.units import counted, format_bytes


def coverage_of(stop_rule: StopRule, loaders: Loaders, has_finished: bool, tolerated_error: str | None) -> Coverage:
    """`has_finished` if the script came to its own end."""
    is_whole = has_finished and not any(each.is_cut for each in stop_rule.passes)
    has_next_epoch = stop_rule.epoch_ended_after is not None and stop_rule.steps > stop_rule.epoch_ended_after
    tried = [
        counted(stop_rule.steps, "training step")
        if stop_rule.steps
        else counted(stop_rule.calls, "call") + " of a model"
    ]
    tried += ["validation"] if stop_rule.validated_after is not None else []
    tried += ["the next epoch"] if has_next_epoch else []
    missed = [] if stop_rule.steps else ["training, since the script took no step"]
    if not has_finished and stop_rule.steps:
        missed += _not_reached(stop_rule, loaders)
    if tolerated_error:
        missed.append(f"what follows an error, which a shortened epoch may have caused: {tolerated_error}")
    for each in {each.loader.dataset_id: each for each in stop_rule.passes if each.trains or each.evaluates}.values():
        said, unseen = _samples(each.loader.scan, each.loader.batch or 1, each.loader.place)
        tried += said
        missed += [] if is_whole else unseen
    if leaking := max(stop_rule.passes, key=lambda each: each.projected_bytes, default=None):
        tried += _projection(leaking)
    if not has_finished and is_growing(stop_rule.resting_bytes) and not (leaking and leaking.projected_bytes):
        missed.append("later steps, which need more: memory grew in each one")
    return Coverage(
        tried=tuple(dict.fromkeys([*tried, *(["to the script's end"] if is_whole else [])])),
        missed=tuple(dict.fromkeys(missed)),
        in_validation=stop_rule.is_validating,
        steps=stop_rule.steps,
    )


def _not_reached(stop_rule: StopRule, loaders: Loaders) -> list[str]:
    missed = [f"the loader{_at(each.place)}, which was not reached" for each in loaders.unused()]
    if stop_rule.validated_after is None and not missed:
        missed.append("validation, since none followed the training steps")
    if stop_rule.epoch_ended_after is None:
        missed.append("later batches, since they come from no DataLoader")
    return missed


def _samples(found: Scan | None, batch: int, place: Place | None) -> tuple[list[str], list[str]]:
    if not found:
        return [], [f"larger samples in the loader{_at(place)}, which cannot be scanned"]
    count = min(batch, found.scanned)
    largest = "the largest" if count == 1 else f"the {count:,} largest"
    tried = [f"{largest} of {found.scanned:,} samples"] if found.rankings else []
    unscanned = found.total - found.scanned
    return tried, [f"the sizes of {unscanned:,} of {found.total:,} samples, for lack of time"] if unscanned else []


def _projection(leaking: Pass) -> list[str]:
    if not leaking.projected_bytes:
        return []
    return [f"a leak projected over {leaking.length:,} batches (+{format_bytes(leaking.projected_bytes)})"]


def _at(place: Place | None) -> str:
    return f" at {place[0]}:{place[1]}" if place else ""

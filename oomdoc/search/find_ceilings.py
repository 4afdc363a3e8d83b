"""A job's ceilings: searched where trials are cheap, and then confirmed on the real card if there is one."""

import dataclasses
from concurrent.futures import Executor

from oomdoc.jobs.command.plan import ScriptPlan
from oomdoc.jobs.plan import Plan, Size
from oomdoc.record.cards import COMMON_CARDS, find_card
from oomdoc.record.nccl import with_nccl
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import FITS, MEMORY
from oomdoc.record.schema import CardCeiling, Ceilings
from oomdoc.search.bisection import SEARCH, Ceiling, Search
from oomdoc.search.ceilings import MAX_SIDES, SizeCeiling, largest_batch, largest_size, safe_batch, taken_batch
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.following import holds_to_end
from oomdoc.search.verdict import clear_batch
from oomdoc.trace.lives import Trace
from oomdoc.trials.runner import Runner

DATA = "data"  # a limit: one batch holds every sample, or no sample is any longer
CAP = "cap"  # a limit: the script uses no larger batch, whatever its knob says
_FOLLOWING_SHARE = 0.9  # of the knob. A batch that is only rounded down stays above it
# Of the batch. Each halving costs a trial: a script's are slow, and other cards are only there to compare.
_SCRIPT_TOLERANCE = 0.03
_OTHER_CARD_TOLERANCE = 0.04
_ROOMY_SHARE = 0.85  # of the card, at which a first batch is aimed. A judgement: it should fit at once, and clearly


def find_ceilings(
    devices: Devices, options: Options, plan: Plan, measurement: Measurement, pool: Executor
) -> Ceilings | None:
    """Search for the largest batch and size, side by side.

    None if no device may be filled, or the job has neither a batch nor a size that can be set. What there was no time
    for is left empty.
    """
    runner = devices.search_runner
    if not runner or not (options.batch or options.size):
        return None
    budget = devices.budget
    if options.size and not devices.is_costly:  # or else it comes last, and leaves a core to the fixes
        pool.submit(_size_ceiling, runner, options)
    has_cheap_trials = not plan.script and not options.compile
    names = COMMON_CARDS if devices.choice.assumed and has_cheap_trials else ()
    other_cards = [pool.submit(_ceiling_on, name, runner, options, measurement) for name in names]
    batch = None
    if options.batch:
        with budget.trying("the largest batch"):
            data_limit = _data_limit(plan.script) if plan.script else None
            trace = None if has_cheap_trials else measurement.trace  # whose replays take as long as such a trial
            batch = _as_used(runner, options, _steady_batch(runner, options, data_limit, trace))

    searched_on = runner
    confirmed = None
    real = devices.confirm_runner
    if real and batch:
        with budget.trying("the largest batch on the real card"):
            twins_batch = batch
            batch, confirmed = _batch_on_card(devices, real, options, measurement, twins_batch)
            if batch is not twins_batch and real.trials:  # with none, all were hopeless and the twin answered
                searched_on = real

    ceilings = Ceilings(engine=searched_on.engine.name if searched_on is not devices.verdict_runner else None)
    if options.batch:
        # Where the card is shared, the safe batch is all that runs on it.
        checker = searched_on if real or plan.script else devices.verdict_runner
        ceilings = _with_batch(ceilings, checker, searched_on, options, batch)
    if plan.script and ceilings.safe_batch:  # `examine` will ask, and it need not wait for the size
        pool.submit(holds_to_end, devices, dataclasses.replace(options, batch=ceilings.safe_batch))
    if options.size:
        with budget.trying("the largest size"):
            size = _size_ceiling(runner, options)
            if real and not plan.script:
                size = _size_on_card(devices, real, options, measurement, size)
            ceilings = dataclasses.replace(ceilings, size=size.size, size_limit=size.limit, size_multiple=size.multiple)
    with budget.trying("the largest batch on other cards"):
        ceilings = dataclasses.replace(ceilings, other_cards=tuple(search.result() for search in other_cards))
    return dataclasses.replace(ceilings, confirmed=confirmed, tried=searched_on.points_for(options))


def find_any_batch(devices: Devices, options: Options) -> None:
    """Halve the batch that the first trial predicts, until one fits. The runner remembers that for the fixes."""
    runner, first = devices.search_runner, devices.first_trial
    if not (runner and options.batch and first.passing_bytes > 0):
        return
    room_bytes = _ROOMY_SHARE * with_nccl(runner.card, options).usable_bytes - first.resting_bytes
    batch = max(1, min(options.batch // 2, int(options.batch * room_bytes / first.passing_bytes)))
    batch = 1 << (batch.bit_length() - 1)  # a job is least likely to refuse a power of two
    while batch and runner.run(dataclasses.replace(options, batch=batch)).kind == MEMORY:
        batch //= 2


def _with_batch(
    ceilings: Ceilings, checker: Runner, searched_on: Runner, options: Options, found: Ceiling | None
) -> Ceilings:
    """Add the largest batch and the safe one. If time ran out before any was `found`, add the largest that fitted."""
    if not found:
        points = searched_on.points_for(options)
        fitted = (point.batch for point in points if point.outcome == FITS and point.size == options.size)
        return dataclasses.replace(ceilings, batch=max(fitted, default=None), batch_limit=SEARCH, is_unfinished=True)
    ceilings = dataclasses.replace(ceilings, batch=found.value or 0, batch_limit=found.limit)
    with checker.budget.trying("a safe batch"):
        return dataclasses.replace(ceilings, safe_batch=_safe_batch(checker, searched_on, options, found))
    return dataclasses.replace(ceilings, is_unfinished=True)


def _size_ceiling(runner: Runner, options: Options) -> SizeCeiling:
    return _within_data(runner, options, largest_size(runner, options, *runner.on_card_and_whole(options)))


def _data_limit(script: ScriptPlan) -> int | None:
    """The knob's value at which one batch holds every sample. The knob may be the total of several ranks."""
    if not (script.largest_batch and script.batch_knob and script.turns_batch):
        return None
    return script.largest_batch * max(1, script.batch_knob.steps // (script.loader_batch or script.batch_knob.steps))


def _as_used(runner: Runner, options: Options, found: Ceiling) -> Ceiling:
    """Lower a ceiling that memory did not set, if the script has put a cap of its own on the loader's batch."""
    script = runner.plan and runner.plan.script
    if not (script and script.batch_knob and script.turns_batch and found.value and found.limit in (DATA, SEARCH)):
        return found
    used = runner.run(dataclasses.replace(options, batch=found.value)).loader_batch
    if not used or not script.loader_batch:
        return found
    in_knobs_terms = used * script.batch_knob.steps // script.loader_batch
    return Ceiling(in_knobs_terms, CAP) if in_knobs_terms < _FOLLOWING_SHARE * found.value else found


def _within_data(runner: Runner, options: Options, found: SizeCeiling) -> SizeCeiling:
    """Where a length only truncates, any value fits. The longest sample is then what there is to say."""
    if found.limit != SEARCH or not found.size or found.size[0] < MAX_SIDES[len(found.size)]:
        return found
    shapes = runner.run(dataclasses.replace(options, size=found.size)).input_shapes
    longest = max((side for shape in shapes for side in shape[1:]), default=found.size[0])
    return SizeCeiling((longest,) * len(found.size), DATA, found.multiple) if longest < found.size[0] else found


def _steady_batch(runner: Runner, options: Options, most: int | None, trace: Trace | None = None) -> Ceiling:
    """The largest batch, of at most `most`. It is lowered if a batch a tenth smaller runs out."""
    script = runner.plan and runner.plan.script
    tolerance = Search.tolerance
    if script:
        tolerance = Search.loose_tolerance if script.compiles else _SCRIPT_TOLERANCE
    found = largest_batch(
        runner, options, *runner.on_card_and_whole(options), tolerance=tolerance, most=most, trace=trace
    )
    if found.limit == SEARCH and most and (found.value or 0) >= taken_batch(found, most):
        return Ceiling(found.value, DATA)
    if not found.value or found.limit != MEMORY or runner.is_real:
        return found
    smaller = dataclasses.replace(options, batch=max(taken_batch(found, safe_batch(found.value)), options.accumulate))
    if runner.run(smaller).kind == MEMORY:  # the ceiling fitted only by the luck of the cache's layout
        return _steady_batch(runner, smaller, smaller.batch)
    return found


def _batch_on_card(
    devices: Devices, real: Runner, options: Options, measurement: Measurement, twins: Ceiling
) -> tuple[Ceiling, bool | None]:
    """The card's own ceiling, or else the twin's; and whether the card took that batch."""
    is_script = devices.job.is_script
    if is_script and not twins.value:
        return twins, None
    if is_script and real.run(dataclasses.replace(options, batch=twins.value)).fits:
        return twins, True  # a script's trials are too slow to look any higher
    found = largest_batch(real, options, measurement.on_card, measurement.need, seed=twins.value or 1)
    was_cut_short = found.limit == SEARCH and twins.limit != SEARCH
    if was_cut_short and _twins_ceiling_holds(real, options, batch=twins.value):
        devices.notes.append("A trial on the real card was too slow or died, so the largest batch was not confirmed.")
        return twins, None
    return found, True if found.value else None


def _size_on_card(
    devices: Devices, real: Runner, options: Options, measurement: Measurement, twins: SizeCeiling
) -> SizeCeiling:
    found = largest_size(real, options, measurement.on_card, measurement.need, seed=twins)
    was_cut_short = found.limit == SEARCH and twins.limit != SEARCH
    if was_cut_short and _twins_ceiling_holds(real, options, size=twins.size):
        devices.notes.append("A trial on the real card was too slow or died, so the largest size was not confirmed.")
        return twins
    return found


def _twins_ceiling_holds(real: Runner, options: Options, batch: int | None = None, size: Size | None = None) -> bool:
    """Whether the twin found a ceiling, and nothing that was seen on the real card speaks against it."""
    if real.disturbance or not (batch or size):
        return False
    batch = batch or options.batch
    size = size or options.size
    failed = (point for point in real.points_for(options) if point.outcome == MEMORY)
    return not any(point.batch <= (batch or 0) and (point.size or ()) <= (size or ()) for point in failed)


def _ceiling_on(name: str, runner: Runner, options: Options, measurement: Measurement) -> CardCeiling:
    card = find_card(name)
    ceiling = largest_batch(runner, options, None, measurement.need, card=card, tolerance=_OTHER_CARD_TOLERANCE)
    return CardCeiling(card.name, card.total_bytes, ceiling.value or 0)


def _safe_batch(checker: Runner, searched_on: Runner, options: Options, ceiling: Ceiling) -> int | None:
    if not ceiling.value or ceiling.limit != MEMORY:
        return ceiling.value
    if searched_on.is_real:
        return max(taken_batch(ceiling, safe_batch(ceiling.value)), options.accumulate)
    return clear_batch(checker, options, ceiling)

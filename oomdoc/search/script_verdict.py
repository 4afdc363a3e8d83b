"""A script's verdict, as early as it is sure, and then its measurement."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from concurrent.futures import Executor

from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import STEADY_STEPS, Plan
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.outcome_kinds import MEMORY
from oomdoc.record.schema import Coverage
from oomdoc.search.answer import Answer
from oomdoc.search.devices import Devices, Measurement
from oomdoc.search.find_ceilings import find_any_batch
from oomdoc.search.find_fixes import trying_fixes_meanwhile
from oomdoc.search.following import Following
from oomdoc.search.knobs import KnobChooser, with_knobs
from oomdoc.search.verdict import is_beyond_doubt
from oomdoc.trials.outcome import Outcome

# Both are judgements. A costly job that runs out is followed past its failure for only a share of the budget, to leave
# time for a fix. Unless that is long enough to get well beyond the first trial, it is not worth a core.
_SHARE_OF_TIME_LEFT = 0.3
_LEAST_FIRST_TRIALS = 2


def measure_script(
    devices: Devices,
    answer: Answer,
    snapshot: bool,
    earlier: Coverage | None,
    tell_verdict: Callable[[], None],
    pool: Executor,
) -> Measurement:
    """Follow the script to its end, and watch it. Its knobs are found meanwhile, unless one has to be set first."""
    options = _as_planned(devices, answer)
    chooser = KnobChooser(devices.search_runner, options, answer.plan, devices.is_costly)
    finding_knobs = pool.submit(with_knobs, chooser, options, answer.plan, pool)
    is_as_it_is = not (options.batch or options.size or options.vary)
    plan = chooser.open_plan if is_as_it_is else finding_knobs.result()
    following = Following(devices, options if is_as_it_is else _with_knobs(options, plan), plan, earlier)
    fails_at_once = is_as_it_is and _is_in_first_steps(following.on_card, devices.first_trial)
    wants_fix = following.on_card.kind == MEMORY and options.fixes and not devices.verdict_runner.is_real
    is_short_of_time = wants_fix and devices.is_costly
    most_seconds = _SHARE_OF_TIME_LEFT * devices.budget.seconds_left if is_short_of_time else math.inf
    is_sure = fails_at_once and is_beyond_doubt(devices, options, devices.first_trial.allocated_bytes)
    if is_sure and most_seconds < _LEAST_FIRST_TRIALS * devices.first_trial.seconds:
        following.settle_for_first_trial()
    else:
        following.start_past_failure(pool, max(most_seconds, devices.first_trial.seconds))

    answer.plan = finding_knobs.result()
    answer.options = _with_knobs(options, answer.plan)
    following.use_knobs(answer.options, answer.plan)

    def tell_if_sure(whole: Outcome) -> None:
        """Give the verdict before the job has been watched, if nothing that watching shows could change it."""
        has_run_out = following.on_card.kind == MEMORY and not devices.verdict_runner.is_real
        if has_run_out and is_beyond_doubt(devices, answer.options, whole.allocated_bytes):
            answer.failed, answer.coverage = following.on_card, following.coverage
            tell_verdict()

    if fails_at_once:
        tell_if_sure(devices.first_trial)
    with contextlib.ExitStack() as meanwhile:
        if wants_fix and answer.failed:
            # The route is a guess. If it is wrong, those trials have only used a core that was idle.
            validates = following.plan.script and following.plan.script.validates
            devices.use_route(Route.INTO_SECOND_EPOCH if validates else Route.FIRST_STEPS)
            if is_short_of_time:  # any batch that fits is something to advise
                pool.submit(find_any_batch, devices, answer.options)
            meanwhile.enter_context(
                trying_fixes_meanwhile(devices, answer.options, following.plan, following.on_card, pool)
            )
        following.follow_on()
        tell_if_sure(following.whole)
        is_hurried = is_short_of_time and answer.failed
        measurement = following.measure_in_haste(snapshot) if is_hurried else following.measure(snapshot, pool)
    answer.plan, answer.coverage = following.plan, following.coverage
    return measurement


def _as_planned(devices: Devices, answer: Answer) -> ScriptOptions:
    """The options, with what the first trial saw the job do."""
    options, script = answer.options, answer.plan.script
    assert isinstance(options, ScriptOptions) and script
    options = dataclasses.replace(options, has_adapters=script.has_adapters)
    if script.ranks > 1:  # as its launcher has them, which brings the allowance for NCCL
        options = dataclasses.replace(options, ranks=script.ranks)
        devices.use_options(options)
    return options


def _with_knobs(options: ScriptOptions, plan: Plan) -> ScriptOptions:
    """The options with the batch and the size that the script has."""
    assert plan.script
    return dataclasses.replace(options, batch=plan.batch if plan.script.batch_knob else None, size=plan.size)


def _is_in_first_steps(on_card: Outcome, first_trial: Outcome) -> bool:
    """Whether it failed so early that the headline need not know how long the job is."""
    failed_at = on_card.coverage and on_card.coverage.failed_at
    if not failed_at or failed_at.steps > STEADY_STEPS or failed_at.epoch > 1:
        return False
    has_more_steps = bool(first_trial.coverage and first_trial.coverage.steps > failed_at.steps)
    return has_more_steps or not failed_at.file  # or else it may have failed after its training

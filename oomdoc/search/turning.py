"""The experiment behind a knob: turn one switch in a trial, and see what follows it."""

import dataclasses
import enum
import math

from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings.switches import BATCH_NAMES, Switch, named
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.cards import unlimited
from oomdoc.record.outcome_kinds import FITS, INDEX, MEMORY
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

_LEAST_CHANGE = 0.2  # of an input's size. Chosen well under the half that halving a true knob takes away
_LEAST_PEAK_CHANGE = 0.01  # a judgement: a setting that moves the peak by less is not worth a search
_MOST_DISPROPORTION = 1.6  # between a knob's change and its loader's. Rounding 3 down to 1 gives 1.5


class Effect(enum.Enum):
    """What turning a switch was seen to change."""

    BATCH = enum.auto()
    INPUT = enum.auto()  # in another way than by its count of samples
    MEMORY = enum.auto()  # and not the input
    INVERSE = enum.auto()  # more of it takes less memory, as a count of minibatches does
    NOTHING = enum.auto()  # or nothing that it accounts for
    REFUSED = enum.auto()  # the job takes neither half of it nor twice
    UNKNOWN = enum.auto()  # no trial may be run, or it ran out too soon to tell


class Turner:
    """Turns a job's switches one at a time. The chooser of knobs makes one, and may call it from two threads."""

    def __init__(self, runner: Runner | None, options: ScriptOptions, plan: Plan, is_costly: bool) -> None:
        assert plan.script
        self._glances = is_costly and not options.vary
        self.refusals: dict[Switch, str] = {}  # the job's own messages
        self._runner = runner
        self._options = options
        self._plan = plan
        self._script = plan.script

    def effect_of(self, switch: Switch) -> Effect:
        """Halve the switch or, if it is 1 or the job refuses that, double it."""
        script = self._script
        if not self._runner:
            return Effect.UNKNOWN
        steps = switch.steps
        if script.largest_batch and switch.value not in script.input_shape[1:] and named([switch], BATCH_NAMES):
            steps = min(steps, script.largest_batch)  # a batch holds no more than all the data
        for changed in filter(None, (steps // 2, steps * 2)):
            outcome = self._run(((switch, switch.value_at(changed)),))
            if outcome.kind in (FITS, MEMORY, INDEX):
                return self._effect_in(outcome, switch, ratios=(changed / steps, changed / switch.steps))
        self.refusals[switch] = outcome.message.partition("\n")[0]
        return Effect.REFUSED

    def _effect_in(self, outcome: Outcome, switch: Switch, ratios: tuple[float, float]) -> Effect:
        script = self._script
        effect = _change_between(script, outcome, ratios)
        # The first trial ran further than later ones, and so may differ by itself. A number that is not
        # plainly the one that was seen is therefore compared with an unchanged trial.
        seen = {script.loader_batch, *(side for shape in script.input_shapes for side in shape)}
        is_loaders = effect is Effect.BATCH and switch.value == script.loader_batch
        is_plain = is_loaders if self._glances else effect is Effect.NOTHING or switch.value in seen
        if not is_plain:
            effect = _change_between(self._run(()), outcome, ratios)
        if effect is not Effect.NOTHING:
            return effect
        if not outcome.fits:
            return Effect.UNKNOWN
        if script.input_bytes and not self._options.vary:  # which saves the unchanged trial
            return Effect.NOTHING
        peak_bytes = self._run(()).allocated_bytes
        rise_bytes = outcome.allocated_bytes - peak_bytes
        if abs(rise_bytes) <= _LEAST_PEAK_CHANGE * peak_bytes:
            return Effect.NOTHING
        return Effect.MEMORY if (rise_bytes > 0) == (ratios[0] > 1) else Effect.INVERSE

    def _run(self, overridden: tuple[tuple[Switch, object], ...]) -> Outcome:
        runner = self._runner
        assert runner
        options = dataclasses.replace(self._options, overridden=overridden, is_glance=self._glances)
        route = Route.INTO_SECOND_EPOCH if options.vary else Route.FIRST_STEPS  # it may name a setting of validation
        return runner.run(options, None if runner.is_real else unlimited(runner.card), route=route, plan=self._plan)


def _change_between(before: ScriptPlan | Outcome, after: Outcome, ratios: tuple[float, float]) -> Effect:
    """Compare two trials' inputs. The switch was multiplied by the first ratio or, if the data is short, the second."""
    direction = 1 if ratios[0] > 1 else -1

    def has_followed(now: int | None, then: int | None) -> bool:
        return bool(now and then and direction * (now / then - 1) > _LEAST_CHANGE)

    if before.loader_batch and after.loader_batch and has_followed(after.loader_batch, before.loader_batch):
        ratio = after.loader_batch / before.loader_batch
        is_in_proportion = any(max(ratio / wanted, wanted / ratio) < _MOST_DISPROPORTION for wanted in ratios)
        return Effect.BATCH if is_in_proportion else Effect.NOTHING
    pairs = list(zip(after.input_shapes, before.input_shapes, strict=False))
    has_part_followed = any(has_followed(math.prod(now), math.prod(then)) for now, then in pairs)
    if not has_part_followed and not has_followed(after.input_bytes, before.input_bytes):
        return Effect.NOTHING
    # A later input may be a recurrent state, whose first side counts the layers.
    has_first_followed = any(has_followed(math.prod(now), math.prod(then)) for now, then in pairs[:1])
    has_other_count = has_first_followed and any(has_followed(now[0], then[0]) for now, then in pairs)
    # With a loader whose batch has stayed, fewer samples in the input mean that there is less data.
    return Effect.BATCH if has_other_count and not before.loader_batch else Effect.INPUT

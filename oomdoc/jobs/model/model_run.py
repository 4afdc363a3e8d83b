"""One trial of a model: the plain loop that makes it a job."""

from collections.abc import Callable
from typing import NoReturn

from torch import nn

from oomdoc.jobs.job import RunSummary, TrialContext
from oomdoc.jobs.model.loading.target import Target
from oomdoc.jobs.model.placing import PlacedModel
from oomdoc.jobs.model.planning import make_plan
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.jobs.model.random_paths import largest_paths
from oomdoc.jobs.model.steps import Step, step_for
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.stop_rule import StopRule
from oomdoc.record.options import Options
from oomdoc.system.errors import models_fault
from oomdoc.system.units import format_bytes
from oomdoc.watcher.steps.tracker import StepTracker

_STEPS_FOR_TWO_UPDATES = 8  # a LightningModule that steps its own optimizer may accumulate first


class ModelRun:
    """The `JobRun` of a model: it places the model on the card and takes steps with it.

    `LoadedModel.start` makes one for each trial. The trial calls `run`, and `summary` when it ends. Without a plan,
    `run` only works one out, which takes no step.
    """

    has_shown_enough = False  # it is the stop rule that ends a model's trial

    def __init__(self, context: TrialContext, load: Callable[[], tuple[Target, nn.Module]]) -> None:
        self._context = context
        self._load = load
        self._new_plan: Plan | None = None
        self._step: Step | None = None
        least_steps = context.plan.least_steps if context.plan else 0
        self._stop_rule = StopRule(context.tracker, context.figures, least_steps, context.is_watched, context.trial)
        context.tracker.listeners.append(self._stop_rule)

    @property
    def name(self) -> str:
        return self._context.options.target

    def run(self) -> None:
        context = self._context
        tracker = context.tracker
        watcher = context.open_card()
        target, model = self._load()
        seed_everything()
        if not context.plan:
            self._new_plan = make_plan(target, model, context.options, tracker.meter)
            return
        tracker.declare_loop(model)
        recorder = watcher.recorder if watcher else None
        self._step = step_for(
            PlacedModel(target, model, context.options, context.plan, tracker.meter, recorder, context.fixes)
        )
        optimizers = self._step.optimizers
        if watcher:
            watcher.variables = {"model": model, "optimizer": optimizers[0] if len(optimizers) == 1 else optimizers}
        tracker.optimizers.update(optimizers)
        tracker.start()
        plain_loop(self._step, context.options, tracker)

    def is_excused(self, error: BaseException) -> bool:
        return False

    def summary(self, has_finished: bool, error: BaseException | None) -> RunSummary:
        input_bytes = self._step.input_bytes if self._step else 0
        loop = self._context.tracker.last_loop
        grows = bool(loop and self._stop_rule.leak_in(loop))
        return RunSummary(self._new_plan, input_bytes=input_bytes, notes=() if grows else self._notes(), grows=grows)

    def _notes(self) -> tuple[str, ...]:
        """Warn of a peak that still rose when the trial ended, though nothing leaks."""
        figures = self._context.figures
        if not self._stop_rule.has_ended or not figures.has_peak_risen:
            return ()
        rise, step = format_bytes(figures.peak_rise_bytes), self._context.tracker.all_steps
        return (f"The peak still grew by {rise} in step {step}, so a long job may need more.",)


def plain_loop(step: Step, options: Options, tracker: StepTracker) -> NoReturn:
    """Take steps until the stopping rule ends the trial."""
    assert options.batch
    for _ in largest_paths(step.setup.model, step.setup.plan):
        step.run(options.batch, options.size, tracker.begin_forward)
        tracker.meter.end_step()
        if not step.optimizers:
            tracker.end_evaluation_step()
        if step.steps == 1 and tracker.meter.forget_tuning():
            tracker.drop_peaks()
        if step.optimizers and step.steps >= _STEPS_FOR_TWO_UPDATES and tracker.optimizer_steps < 2:
            break
    message = f"the optimizer did not step twice in {step.steps} steps, so its state cannot be measured"
    raise models_fault(RuntimeError(message))

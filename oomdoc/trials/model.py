"""A model's trials, inside a worker: train until the peak is steady, and say how it went."""

import contextlib
import dataclasses
import gc
import importlib
import os
import pickle
from collections.abc import Callable

import torch
from torch import nn

from oomdoc.engines import skip_weight_init
from oomdoc.engines.meter import STEPS_TO_SETTLE, Meter, with_real_card
from oomdoc.fixes.registry import every_fix, in_use
from oomdoc.jobs.model.libraries.quantizing import quantization_for
from oomdoc.jobs.model.loading.target import Target, load_target
from oomdoc.jobs.model.loading.targets import split_target
from oomdoc.jobs.model.optimizers import uses_foreach
from oomdoc.jobs.model.placing import Setup
from oomdoc.jobs.model.planning import make_plan
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.jobs.model.random_paths import take_largest_path
from oomdoc.jobs.model.steps import Step, step_for
from oomdoc.record.options import Options
from oomdoc.record.schema import LineUse
from oomdoc.system.errors import UsageError, models_fault
from oomdoc.system.host_memory import host_memory
from oomdoc.system.units import format_bytes
from oomdoc.trials.outcome import FITS, MEMORY, MODEL, OUR_FAULT, USAGE, Outcome
from oomdoc.trials.protocol import Job, Leave, Trial
from oomdoc.watcher.attribution.breakdown import breakdown, growing_bytes
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.failures import outcome_of_error
from oomdoc.watcher.leaks import FEWEST_STEPS, MOST_STEPS, growing_lines
from oomdoc.watcher.need import Need

MAX_STEPS = 8
MAX_EVENTS = 2_000_000
_CARD_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_LIBRARIES_OF_LARGE_MODELS = ("hf", "diffusers")


class ModelTrials:
    def __init__(self, job: Job, pickled: bytes | None) -> None:
        self._job, self._pickled = job, pickled
        self._target: Target | None = None
        self._model: nn.Module | None = None
        self._card_variables = {name: os.environ.get(name) for name in _CARD_VARIABLES}

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def preload(self) -> None:
        target, model = self._load()
        _import_for_techniques(self._job.options, target, model)
        weights = [each for each in model.state_dict().values() if _has_storage(each)]
        weight_bytes = sum(each.untyped_storage().nbytes() for each in weights)
        if not self._job.engine.is_real and weight_bytes > host_memory().total_bytes // 4:
            self._model = None  # untouched though its pages are, the kernel may refuse to fork so many

    def forget(self) -> None:
        self._target = self._model = None

    def prepare_for(self, trial: Trial) -> None:
        pass

    def run(self, trial: Trial, leave: Leave | None = None) -> Outcome:
        # A model runs on the card that it is judged against, whichever one its file has named.
        for name, value in self._card_variables.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        meter = self._job.engine.open(trial.card, trial.device_index, trial.cap_bytes)
        for technique in in_use(trial.options):
            technique.on_device(meter)
        return with_real_card(_run_trial(trial, meter, self._load), meter)

    def run_unwatched(self) -> None:
        """A model does not pick its card."""

    def _load(self) -> tuple[Target, nn.Module]:
        if self._target is None or self._model is None:
            seed_everything()
            with self._job.engine.building():
                self._target = self._target or load_target(self._job.options, self._pickled)
                self._check_quantization(self._target)
                self._model = self._make_model(self._target)
        return self._target, self._model

    def _make_model(self, target: Target) -> nn.Module:
        """A real card needs values. A library's model has only random ones, so its weights can all share them."""
        if self._job.engine.is_real and split_target(self._job.options.target)[0] in _LIBRARIES_OF_LARGE_MODELS:
            return skip_weight_init.build_with_shared_values(target.make_model)
        return target.make_model()

    def _check_quantization(self, target: Target) -> None:
        engine, options = self._job.engine, self._job.options
        if not engine.runs_cuda and quantization_for(options, target.quantization_config):
            raise UsageError(
                f"{options.target} is quantised, which the {engine.name} engine cannot measure. "
                "Use another engine, or --quantize none for the unquantised model."
            )


def _import_for_techniques(options: Options, target: Target, model: nn.Module) -> None:
    """Once, and not in every trial."""
    may_try_any = options.fixes and hasattr(model, "from_pretrained")
    libraries = {each.library for each in (every_fix() if may_try_any else in_use(options))}
    if "peft" in libraries or target.quantization_config:  # peft imports it as it adds adapters
        libraries.add("bitsandbytes")
    for library in sorted(filter(None, libraries)):
        with contextlib.suppress(Exception):  # a trial that needs it will say why
            importlib.import_module(library)


def _has_storage(value: object) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided


def _run_trial(trial: Trial, meter: Meter, load: Callable[[], tuple[Target, nn.Module]]) -> Outcome:
    recorder = Recorder(meter, MAX_EVENTS) if trial.detailed else None
    step, model, notes = None, None, []
    try:
        target, model = load()
        seed_everything()
        if not trial.plan:
            return Outcome(FITS, plan=make_plan(target, model, trial.options, meter))
        step = step_for(Setup(target, model, trial.options, trial.plan, meter, recorder, in_use(trial.options)))
        notes = _train_until_steady(step, trial, meter)
        outcome = Outcome(FITS)
    except (Exception, SystemExit) as error:
        outcome = outcome_of_error(error, meter)
        if outcome.kind in (MODEL, USAGE, OUR_FAULT) or model is None:
            return outcome
    allocated_bytes, reserved_bytes = meter.peaks()
    optimizers = step.optimizers if step else []
    outcome = dataclasses.replace(
        outcome,
        allocated_bytes=allocated_bytes,
        reserved_bytes=reserved_bytes,
        context_bytes=meter.context_bytes(),
        optimizer=step.optimizer_name if step else None,
        optimizer_uses_foreach=any(map(uses_foreach, optimizers)),
        input_bytes=step.input_bytes if step else 0,
        resting_bytes=step.resting_bytes if step else 0,
        lasting_bytes=meter.allocated_bytes(),
        training_bytes=step.training_bytes if step else 0,
        notes=(*notes, *meter.notes()),
    )
    if not recorder:
        return outcome
    recorder.label_state([model], optimizers)
    recorder.note_host_bytes([model], optimizers)
    history = History(recorder)
    outcome = _with_breakdown(outcome, history, model, trial, meter)
    if not step or not outcome.fits:
        return outcome
    return dataclasses.replace(outcome, growing_lines=_lasting_growth(history, recorder, step, trial))


def _lasting_growth(history: History, recorder: Recorder, step: Step, trial: Trial) -> tuple[LineUse, ...] | None:
    """Further steps, which are in no other figure, tell a leak from garbage and from a queue that is still filling."""
    assert trial.options.batch
    suspects = growing_lines(history, FEWEST_STEPS)
    if not suspects:
        return suspects
    try:
        for _ in range(MOST_STEPS):
            gc.collect()
            step.run(trial.options.batch, trial.options.size)
    except Exception:  # the leak may have filled the card
        return suspects
    return growing_lines(History(recorder))


def _train_until_steady(step: Step, trial: Trial, meter: Meter) -> list[str]:
    """The optimizer's state only exists after its first step, so the peak cannot be steady before its second."""
    assert trial.options.batch
    take_largest_path(step, trial.options.batch, trial.options.size)
    peaks = [0]
    for _ in range(MAX_STEPS):
        earlier_churn = meter.churn()
        step.run(trial.options.batch, trial.options.size)
        peaks.append(meter.peaks()[0])
        has_stepped = step.optimizer_steps >= 2 or not step.optimizers
        if has_stepped and step.steps >= step.least_steps and peaks[-1] - peaks[-2] <= peaks[-1] // 1000:
            _train_until_settled(step, trial, meter, earlier_churn)
            return []
    if not has_stepped:
        raise models_fault(
            RuntimeError(f"the optimizer did not step twice in {MAX_STEPS} steps, so its state cannot be measured")
        )
    return [
        f"The peak still grew by {format_bytes(peaks[-1] - peaks[-2])} in step {MAX_STEPS}, so a long job needs more. "
        "`oomdoc run` finds what is kept."
    ]


def _train_until_settled(step: Step, trial: Trial, meter: Meter, earlier_churn: int) -> None:
    assert trial.options.batch
    while (churn := meter.churn()) > earlier_churn and step.steps < STEPS_TO_SETTLE:
        earlier_churn = churn
        step.run(trial.options.batch, trial.options.size)


def _with_breakdown(outcome: Outcome, history: History, model: nn.Module, trial: Trial, meter: Meter) -> Outcome:
    ledger = history.ledger
    failed_at = ledger.failures()[-1:] if outcome.kind == MEMORY else []
    if failed_at:
        parts = breakdown(history, failed_at[0], 0, at_failure=True)
        reserved_bytes = ledger.reserved_at(failed_at[0])
    else:
        parts = breakdown(history, ledger.peak(), outcome.allocated_bytes, at_failure=not outcome.fits)
        reserved_bytes = outcome.reserved_bytes
    parts = parts.with_overheads(reserved_bytes, outcome.context_bytes)
    need = Need(history, meter, trial.card.usable_bytes if trial.card else reserved_bytes, *failed_at)
    weight_shapes = {tuple(each.shape) for each in model.parameters() if not nn.parameter.is_lazy(each)}
    return dataclasses.replace(
        outcome,
        breakdown=dataclasses.replace(parts, peak=need.added_to(parts.peak)),
        close_call=bool(trial.card) and need.is_close_call(parts.peak),
        growing_bytes=growing_bytes(history, weight_shapes),
        snapshot=pickle.dumps(history.snapshot) if trial.snapshot else None,
    )

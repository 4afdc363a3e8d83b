"""How much of a script one trial runs: a few steps, validation, and the start of the next epoch."""

import time
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat.modules import BatchNorm
from oomdoc.compat.tensors import tree_leaves
from oomdoc.engines.meter import STEPS_TO_SETTLE
from oomdoc.jobs.command.gauge import STEPS_TO_PROVE_GROWTH, Gauge, is_growing
from oomdoc.jobs.command.live import LiveScript, core_of
from oomdoc.jobs.command.plan import StopPoint
from oomdoc.jobs.command.switches import Place
from oomdoc.jobs.model.blocks import pick_blocks
from oomdoc.jobs.model.libraries.traits import predicts_next_token
from oomdoc.jobs.model.optimizers import optimizer_name, uses_foreach
from oomdoc.jobs.plan import Plan
from oomdoc.system import frames
from oomdoc.watcher.failures import out_of_memory_in
from oomdoc.watcher.weights import precision_of, weights_in

if TYPE_CHECKING:
    from oomdoc.jobs.command.loaders import Loader

STEPS_A_PASS = 3
_STEPS_FOR_EVERY_OPTIMIZER = 12  # a GAN's generator may step once in five
_MANY_MICRO_BATCHES = 8
_MAX_BATCHES_A_STEP = 1024
_IDLE_PASS_SECONDS = 2  # for one that no model takes part in
# Of CPU time: how long the first run goes on looking for validation, without and with a loader that waits for it.
_EXPLORING_SECONDS, _HOPEFUL_SECONDS = 1.5, 8
_NEW_PEAK = 1.05


class OptimizerUse(NamedTuple):
    name: str
    uses_foreach: bool
    gradient_bytes: int
    place: Place | None


class Pass:
    """One time through a loader."""

    def __init__(self, stop_rule: "StopRule", loader: "Loader", length: int | None) -> None:
        self._stop_rule, self.loader, self.length = stop_rule, loader, length
        self.batches = 0
        self.is_open, self.is_cut, self.trains = True, False, False
        self.follows_training = stop_rule.steps > 0
        self.resting_bytes: list[int] = []  # after each step or, where it does not train, each batch
        self.projected_bytes = 0
        self._calls, self._backwards = stop_rule.calls, stop_rule.backwards
        self._started, self._start_bytes = time.monotonic(), stop_rule.allocated_bytes()

    @property
    def evaluates(self) -> bool:
        return not self.trains and (bool(self.resting_bytes) or self._stop_rule.calls > self._calls)

    def wants_more(self) -> bool:
        stop_rule = self._stop_rule
        stop_rule.check_for_caught_error()
        if not self.is_open:
            return False
        if not self.trains and stop_rule.backwards > self._backwards:
            self.trains, self.resting_bytes = True, self.resting_bytes[-1:] if stop_rule.steps else []
        elif not self.trains and stop_rule.calls > self._calls and stop_rule.gauge:
            self._calls = stop_rule.calls
            self.resting_bytes.append(stop_rule.gauge.end_step())
        if self._has_enough() and self.batches != self.length:
            self.close(is_cut=True)
            return False
        self.batches += 1
        stop_rule.latest_pass = self
        return True

    def after_step(self, resting_bytes: int) -> None:
        if not self.trains:
            self.trains, self.resting_bytes = True, []
        self.resting_bytes.append(resting_bytes)

    def close(self, is_cut: bool) -> None:
        self.is_open, self.is_cut = False, is_cut
        if is_cut and self.length and self._stop_rule.gauge and is_growing(self.resting_bytes):
            steps_left = (self.length - self.batches) * len(self.resting_bytes) // self.batches
            self.projected_bytes = self._stop_rule.gauge.project(self.resting_bytes, steps_left)
        self._stop_rule.on_pass_end(self)

    def _has_enough(self) -> bool:
        if not self.trains and not self.resting_bytes:
            is_filling = self._stop_rule.allocated_bytes() > self._start_bytes
            return self.batches > 1 and not is_filling and time.monotonic() - self._started > _IDLE_PASS_SECONDS
        if self.trains and self.batches > _MAX_BATCHES_A_STEP * (1 + len(self.resting_bytes)):
            return True
        parts = len(self.loader.scan.rankings) if self.loader.scan else 0
        wanted = STEPS_TO_PROVE_GROWTH if is_growing(self.resting_bytes) else max(STEPS_A_PASS, 1 + parts)
        if self.trains and self._stop_rule.is_unsettled:
            return False
        return len(self.resting_bytes) >= wanted and (not self.trains or self._stop_rule.have_all_stepped())


class StopRule:
    """With a stop_point it goes as far as that says. Without one it explores, and works the stop_point out."""

    def __init__(
        self, script: LiveScript, stop_point: StopPoint | None, end: Callable[[Exception | None], NoReturn]
    ) -> None:
        self._script, self._stop_point, self._end = script, stop_point, end
        self.gauge: Gauge | None = None  # once CUDA has started
        self.has_unused_loader: Callable[[], bool] = lambda: False
        self.calls = self.backwards = self.steps = self.least_steps = 0
        self.passes: list[Pass] = []
        self.latest_pass: Pass | None = None
        self.validated_after: int | None = None  # a count of steps
        self.epoch_ended_after: int | None = None
        self.is_validating = self.is_adapted = self.is_quantized = False
        self.traits = Plan()  # of the largest model that is trained; only the first run needs them
        self.optimizers: dict[int, OptimizerUse] = {}  # they may be gone when the script ends
        self._model, self._most_weights = weakref.WeakSet[nn.Module](), -1
        self._tracked_in_eval_mode = weakref.WeakSet[nn.Module]()  # at their last call
        self._trained_in_eval_mode = weakref.WeakSet[nn.Module]()
        self.model_place: Place | None = None
        self.input_shape: tuple[int, ...] = ()
        self.input_bytes = self.samples_per_step = self._samples = 0
        self.resting_bytes: list[int] = []
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._round: set[int] = set()  # the optimizers that have stepped in this step
        self._ran_out: Exception | None = None
        self._peak_bytes, self._first_step_at, self._deadline = 0, 0.0, 0.0

    @property
    def has_long_steps(self) -> bool:
        return self.backwards > _MANY_MICRO_BATCHES * max(1, self.steps)

    @property
    def is_unsettled(self) -> bool:
        return bool(self.gauge and self.gauge.is_churning) and self.steps < STEPS_TO_SETTLE

    def allocated_bytes(self) -> int:
        return self.gauge.read() if self.gauge else 0

    def open_pass(self, loader: "Loader", length: int | None) -> Pass:
        self.passes = [each for each in self.passes if each.batches > 1 or each is self.latest_pass][-100:]
        self.passes.append(Pass(self, loader, length))
        return self.passes[-1]

    def on_pass_end(self, ended: Pass) -> None:
        if ended.trains and self.epoch_ended_after is None:
            self.epoch_ended_after = self.steps
        elif ended.evaluates and ended.follows_training:
            self._note_validation()

    def have_all_stepped(self) -> bool:
        return len(self._stepped) >= len(self._script.optimizers) or self.steps >= _STEPS_FOR_EVERY_OPTIMIZER

    def check_for_caught_error(self) -> None:
        """A script that catches running out, and skips the batch, does not fit."""
        if self._ran_out:
            self._end(self._ran_out)

    def on_error(self, error: Exception) -> None:
        if out_of_memory_in(error):
            self._ran_out = error

    def on_call(self, model: nn.Module, is_trained: bool, inputs: Any) -> None:
        self.check_for_caught_error()
        self.calls += 1
        if not is_trained:
            return
        learns = torch.is_grad_enabled() and model.training
        in_new_pass = bool(self.latest_pass and not self.latest_pass.trains and self.latest_pass.follows_training)
        is_tracked_in_eval_mode = torch.is_grad_enabled() and not model.training
        if is_tracked_in_eval_mode:
            self._tracked_in_eval_mode.add(model)
        else:
            self._tracked_in_eval_mode.discard(model)
        is_as_in_training = model.training or (is_tracked_in_eval_mode and model in self._trained_in_eval_mode)
        self.is_validating = self.steps > 0 and not learns and (in_new_pass or not is_as_in_training)
        if self.is_validating and not model.training and not torch.is_grad_enabled():
            self._note_validation()
        if model not in self._model and (weights := _weights(model)) > self._most_weights:
            self._model, self._most_weights, self.input_bytes = weakref.WeakSet([model]), weights, 0
            self.traits = self.traits if self._stop_point else _traits(core_of(model))
            self.is_adapted = hasattr(core_of(model), "peft_config") or hasattr(model, "peft_config")
            self.is_quantized = getattr(core_of(model), "is_quantized", False)
        if model in self._model and not self.is_validating and (torch.is_grad_enabled() or not self._script.optimizers):
            self._note_input(inputs)

    def on_backward(self) -> None:
        self.check_for_caught_error()
        self.backwards += 1
        self._trained_in_eval_mode |= self._tracked_in_eval_mode
        self.is_validating = False

    def before_step(self) -> None:
        if self.gauge:
            self.gauge.read()
            self.gauge.in_optimizer = self._samples > 0 and self.backwards > 0  # unless a closure is yet to run

    def after_step(self, optimizer: Optimizer | None) -> None:
        """With several optimizers, a step ends when the first of them steps."""
        if not self.gauge:
            return
        is_new_step = not self._round or id(optimizer) in self._round
        self._round = {id(optimizer)} if is_new_step else self._round | {id(optimizer)}
        if optimizer:
            self._stepped.add(optimizer)
            self.optimizers.setdefault(id(optimizer), _use_of(optimizer, self._script.optimizers.get(optimizer)))
        resting_bytes = self.gauge.end_step() if is_new_step else self.gauge.read()
        self.gauge.in_optimizer = False
        if is_new_step:
            self._count_step(resting_bytes)
            if self._is_over():
                self._end(None)

    def _count_step(self, resting_bytes: int) -> None:
        assert self.gauge
        self.steps += 1
        self._first_step_at = self._first_step_at or time.process_time()
        self.samples_per_step, self._samples = max(self.samples_per_step, self._samples), 0
        self.resting_bytes.append(resting_bytes)
        for each in self.passes:
            if each.is_open and each.batches and (each.trains or each is self.latest_pass or each.batches <= 2):
                each.after_step(resting_bytes)
        if self.gauge.allocated_bytes > _NEW_PEAK * self._peak_bytes and self.validated_after is None:
            self.least_steps = 0 if is_growing(self.resting_bytes) else self.steps
        self._peak_bytes = self.gauge.allocated_bytes

    def _is_over(self) -> bool:
        is_in_epoch = any(each.is_open and each.trains and each.batches > 1 for each in self.passes)
        if self.epoch_ended_after is None and is_in_epoch:
            return False
        is_unproven = self.epoch_ended_after is None and is_growing(self.resting_bytes)
        least_steps = STEPS_TO_PROVE_GROWTH if is_unproven else 2 if self.has_long_steps else STEPS_A_PASS + 1
        if self.steps < least_steps or not self.have_all_stepped() or self.is_unsettled:
            return False
        if self._stop_point:
            is_waiting = self._stop_point.reaches_validation and self.validated_after is None
            return not is_waiting and self.steps >= self._stop_point.least_steps
        if not self._deadline:
            seconds = _HOPEFUL_SECONDS if self.has_unused_loader() else _EXPLORING_SECONDS
            self._deadline = time.process_time() + max(
                seconds, min(time.process_time() - self._first_step_at, _HOPEFUL_SECONDS)
            )
        return self.validated_after is not None or self.has_long_steps or time.process_time() > self._deadline

    def _note_validation(self) -> None:
        if self.validated_after is None:
            self.validated_after = self.steps

    def _note_input(self, inputs: Any) -> None:
        self.model_place = self.model_place or frames.users_place()
        leaves = tree_leaves(inputs)
        leaves += tree_leaves([each.to_dict() for each in leaves if hasattr(each, "to_dict") and hasattr(each, "to")])
        tensors = [each for each in leaves if isinstance(each, torch.Tensor) and not each.is_nested and each.dim()]
        size_bytes = sum(each.numel() * each.element_size() for each in tensors)
        self._samples += len(tensors[0]) if tensors else 1
        if size_bytes > self.input_bytes:
            self.input_bytes, self.input_shape = size_bytes, tuple(max(tensors, key=torch.numel).shape)


def _weights(model: nn.Module) -> int:
    return sum(each.numel() for each in model.parameters() if not nn.parameter.is_lazy(each))


def _traits(model: Any) -> Plan:
    return Plan(
        model=type(model).__name__,
        precision=precision_of(model),
        blocks=pick_blocks(model),
        predicts_next_token=predicts_next_token(model),
        has_batch_norm=any(isinstance(each, BatchNorm) for each in model.modules()),
    )


def _use_of(optimizer: Optimizer, place: Place | None) -> OptimizerUse:
    trained = [each for each in weights_in(optimizer) if each.requires_grad]
    gradient_bytes = sum(each.numel() * each.element_size() for each in trained)
    return OptimizerUse(optimizer_name(optimizer), uses_foreach(optimizer), gradient_bytes, place)

"""Finds a script's steps and phases without its help.

A training step ends when an optimizer steps or, in a script with no optimizer, when backward does. An evaluation step
ends when the model is called again with no backward in between.
"""

import functools
import gc
import sys
import types
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomdoc.compat import patches
from oomdoc.compat.autograd import next_node_number
from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.tensors import tree_leaves
from oomdoc.system import frames
from oomdoc.system.frames import location
from oomdoc.watcher.attribution.recorder import BACKWARD, FORWARD, INFERENCE, INPUT, OPTIMIZER, Recorder
from oomdoc.watcher.evidence import Place
from oomdoc.watcher.observations import Loop, Observations, StepInput
from oomdoc.watcher.steps.decoding import is_decoding
from oomdoc.watcher.steps.models import ModelList
from oomdoc.watcher.steps.passes import MAX_SITES, MEASURED_CALLS, ForwardPasses
from oomdoc.watcher.steps.train_or_eval import Purpose, TrainOrEval
from oomdoc.watcher.weights import weights_in

_MAX_BACKWARDS_PER_STEP = 256
_SANITY_CHECK_STEPS = 10
_DISUSED_STEPS = 3


class Listener(Protocol):
    def on_first_call(self, device: torch.device) -> None: ...
    def before_backward(self, losses: list[torch.Tensor], allocated_bytes: int) -> None: ...
    def after_backward(self) -> None: ...
    def read_peaks(self) -> int: ...
    def on_step(self, loop: Loop, resting_bytes: int) -> None: ...


class StepTracker:
    def __init__(self, listener: Listener, recorder: Recorder, seen: Observations) -> None:
        self._listener, self._recorder, self._seen = listener, recorder, seen
        self.models: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()  # has it weights?
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_used: weakref.WeakKeyDictionary[nn.Module | Optimizer, int] = weakref.WeakKeyDictionary()
        self._call_clocks: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self.calls: deque[tuple[int, Place]] = deque(maxlen=256)  # the latest, with the number of their first node
        self.passes = ForwardPasses(recorder, seen)
        self._new_peak_bytes = self._newest_model_clock = 0
        self.ticks = 0  # steps of either kind
        self.model_list = ModelList()
        self.has_called = self.is_decoding = False
        self._parameters: list[weakref.ref[torch.Tensor]] = []
        self._calls: Counter[int] = Counter()  # in this step and since its last backward, by model
        self._train_or_eval = TrainOrEval(self.passes)
        self._is_learning = False  # a call has been made for the next backward
        self._most_calls_in_training = self._backwards = self._evaluation_steps = self._high_bytes = 0
        self._lead_optimizer, self._others_stepped = 0, set[int]()
        self._in_optimizer = self._in_backward = self.has_trained = False
        self._evaluation_site: object = None
        self._last_training_loop: Loop | None = None
        self._handles = [
            register_optimizer_step_pre_hook(self._before_optimizer),
            register_optimizer_step_post_hook(self._after_optimizer),
        ]
        self._backward = patches.BACKWARD.get()
        self._patch = patches.BACKWARD.set(self._run_backward)

    def stop(self) -> None:
        self._patch.close()
        for handle in self._handles:
            handle.remove()

    @property
    def current_step(self) -> int:
        """The training step under way or, during validation, the last one."""
        return self._seen.steps + (not self._seen.is_validating)

    def outermost_models(self) -> list[nn.Module]:
        return self.model_list.whole_models(self._weighty_models())

    def _weighty_models(self) -> list[nn.Module]:
        return [model for model, has_weights in list(self.models.items()) if has_weights]

    def last_call_clocks(self) -> dict[int, int]:
        """By each model's id: a reading from before its last call, and after the first call of every earlier model."""
        return {id(model): clock for model, clock in list(self._call_clocks.items())}

    def disused_tensors(self) -> list[torch.Tensor]:
        """The state of models and optimizers that are no longer in use, such as those of an earlier fold."""
        disused = [each for each, tick in list(self._last_used.items()) if tick < self.ticks - _DISUSED_STEPS]
        weights = [each for model in disused if isinstance(model, nn.Module) for each in model.parameters()]
        states = tree_leaves([list(each.state.values()) for each in disused if isinstance(each, Optimizer)])
        return [
            each for each in [*weights, *(each.grad for each in weights), *states] if isinstance(each, torch.Tensor)
        ]

    def call_model(self, model: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Around every outermost call of a module."""
        if self._in_backward or not self._has_weights(model):
            return call(model, args, kwargs)
        wants_gradients = torch.is_grad_enabled()
        place, stack = _caller()
        self._last_used[model] = self.ticks
        self._place_in_step(model, stack, wants_gradients)
        self._recorder.mark(FORWARD if wants_gradients else INFERENCE, self.ticks + 1)
        self._call_clocks[model] = max(self._newest_model_clock, self._recorder.marks[-1].clock)
        self.calls.append((next_node_number(), place))
        self.is_decoding = is_decoding(args, kwargs)
        if not self.is_decoding:  # beside one token, any prompt would look like a spike
            self._note_input(args, kwargs, place)
        if stack_sampling := self._recorder.stack_sampling:
            stack_sampling.on_call((stack, wants_gradients, self._seen.open_input and self._seen.open_input[1].shape))
        if not wants_gradients:
            return call(model, args, kwargs)
        return self.passes.follow(model, call, args, kwargs, place, stack)

    def _place_in_step(self, model: nn.Module, stack: object, wants_gradients: bool) -> None:
        seen, purpose = self._seen, self._train_or_eval.purpose_of(model, stack, wants_gradients)
        learns = purpose is Purpose.LEARNING
        self._calls[id(model)] += 1
        # One line may serve both phases, and an evaluation may have forgotten both eval() and no_grad.
        learns_again = learns and not (stack == self._evaluation_site and self._is_learning)
        if self._evaluation_site and (learns_again or purpose is Purpose.RESUMING):
            self._end_step(self._evaluation_site, is_training=False)
            seen.is_validating = False
        elif self._calls[id(model)] > 1 and self._is_evaluating(model, learns):
            self._end_step(stack, is_training=False)
            self._evaluation_site = stack
        self._calls[id(model)] = self._calls[id(model)] or 1
        self._train_or_eval.note(model, stack, wants_gradients, purpose)
        self._is_learning |= learns
        if seen.training_steps and purpose in (Purpose.LEARNING, Purpose.EVALUATING):
            seen.is_validating = bool(self._evaluation_site) or not self._is_learning
            seen.saw_validation |= (
                seen.is_validating and not wants_gradients and self._train_or_eval.is_validated(model)
            )

    def _has_weights(self, model: nn.Module) -> bool:
        try:
            known = self.models.get(model)
        except TypeError:  # a module that cannot be hashed
            return False
        if known is None:
            weight = next(model.parameters(), None)
            if weight is not None and not weight.is_cuda and not hasattr(model, "_hf_hook"):  # accelerate moves it
                return False  # not yet, at least
            known = self.models[model] = weight is not None
            if weight is not None and not self.has_called:
                self.has_called = True
                self._listener.on_first_call(weight.device if weight.is_cuda else self._recorder.meter.device)
                self.find_optimizers()
            if known:
                self._newest_model_clock = self._recorder.meter.clock()
                is_early = self.model_list.search()
                self._list_parameters()
                if is_early:  # by the time of the next look it may be gone
                    self._recorder.label_state(self.outermost_models(), list(self.optimizers))
                    self._recorder.note_spare_models(self.model_list.spare_models(self._weighty_models()))
        return known

    def find_optimizers(self) -> bool:
        """Whether any was new."""
        known = len(self.optimizers)
        self.optimizers.update(each for each in gc.get_objects() if issubclass(type(each), Optimizer))
        return len(self.optimizers) > known

    def _list_parameters(self) -> None:
        parameters = [each for model in list(self.models) for each in model.parameters()]
        parameters += [each for optimizer in self.optimizers for each in weights_in(optimizer)]
        distinct = {id(each): each for each in parameters if not nn.parameter.is_lazy(each)}.values()
        self._parameters = [weakref.ref(each) for each in distinct]
        self.model_list.count(self._weighty_models(), self.optimizers)

    def _is_evaluating(self, model: nn.Module, learns: bool) -> bool:
        """A model may well be called several times in one training step: a recurrent cell, or twin inputs."""
        calls = self._calls[id(model)]
        if self.has_trained:
            return calls > self._most_calls_in_training * (2 if learns else 1)
        return not learns or not self.optimizers

    def _note_input(self, args: Any, kwargs: Any, place: Place) -> None:
        given = [*args, *kwargs.values()]
        given += [each for value in given if type(value) in (list, tuple) for each in value[:64]]
        given += [each for value in given if isinstance(value, dict) for each in value.values()]
        tensors = [
            each for each in given if isinstance(each, torch.Tensor) and not each.requires_grad and not each.is_nested
        ]
        largest = max(tensors, key=torch.Tensor.numel, default=None)
        earlier = self._seen.open_input[1] if self._seen.open_input else None  # of another micro-batch, say
        if largest is not None and (not earlier or (place == earlier.place and largest.numel() > earlier.elements)):
            self._recorder.label_inputs(tensors)
            if loop := self._seen.loops.get((self._evaluation_site, False)):
                loop.forget_peak_before(largest.numel())
            step = StepInput(self.current_step, tuple(largest.shape), largest.numel(), place)
            self._seen.open_input = (self._last_training_loop if self._recorder.phase == FORWARD else None, step)

    def _run_backward(self, *args: Any, **kwargs: Any) -> None:
        if self._in_backward or torch.compiler.is_dynamo_compiling():
            return self._backward(*args, **kwargs)
        if not self.has_trained:
            self.find_optimizers()
        self._most_calls_in_training = max(self._most_calls_in_training, *self._calls.values(), 1)
        self._calls.clear()
        self._seen.is_validating = self._is_learning = False
        self._in_backward, self.has_trained, self._evaluation_site = True, True, None
        self._before_backward(args, kwargs)
        self._recorder.mark(BACKWARD, self.ticks + 1)
        try:
            self._backward(*args, **kwargs)
        finally:
            self._in_backward = False
        self._listener.after_backward()
        self._label_gradients_of_peak()
        self._recorder.mark(OPTIMIZER if self._in_optimizer else INPUT, self.ticks + 1)
        self._backwards += 1
        if not self._in_optimizer and (not self.optimizers or self._backwards > _MAX_BACKWARDS_PER_STEP):
            self._end_step(_caller()[1], is_training=True)
        return None

    def _before_backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        given = dict(zip(("tensors", "grad_tensors", "retain_graph", "create_graph"), args, strict=False)) | kwargs
        for option in ("retain_graph", "create_graph"):
            if given.get(option) and option not in self._seen.backward_options:
                self._seen.backward_options[option] = _caller()[0]
        allocated_bytes = self._recorder.meter.allocated_bytes()
        self._high_bytes = max(self._high_bytes, allocated_bytes)
        self._listener.before_backward(tensors_in(given.get("tensors")), allocated_bytes)

    def _label_gradients_of_peak(self) -> None:
        """Only a step that sets a new peak is ever broken down, so the others need not pay for this."""
        peak_bytes = self._listener.read_peaks()
        self._new_peak_bytes = peak_bytes or self._new_peak_bytes
        if peak_bytes or self.ticks <= MEASURED_CALLS:
            self._recorder.label_gradients(each for reference in self._parameters if (each := reference()) is not None)

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        self._in_optimizer = True
        self._recorder.mark(OPTIMIZER, self.ticks + 1)
        return tuple(map(self._marking_closure, args)), {key: self._marking_closure(x) for key, x in kwargs.items()}

    def _marking_closure(self, argument: Any) -> Any:
        """A closure, such as Lightning's `training_step`, runs inside the optimizer's step but is no part of it."""
        if not isinstance(argument, types.FunctionType | types.MethodType | functools.partial):
            return argument

        @functools.wraps(argument)
        def closure(*args: Any, **kwargs: Any) -> Any:
            self._recorder.mark(INPUT, self.ticks + 1)
            loss = argument(*args, **kwargs)
            self._recorder.mark(OPTIMIZER, self.ticks + 1)
            return loss

        return closure

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """With several optimizers, as in a GAN, the one that steps most often sets the pace."""
        if torch.compiler.is_dynamo_compiling() or not self._in_optimizer:  # a wrapper around one that has stepped
            return
        self._in_optimizer, key = False, id(optimizer)
        self.optimizers.add(optimizer)
        self._last_used[optimizer] = self.ticks
        if key in self._others_stepped or not self._lead_optimizer:
            self._lead_optimizer = key
            self._list_parameters()
        if key == self._lead_optimizer:
            self._others_stepped.clear()
            self._end_step(_caller()[1], is_training=True)
        else:
            self._others_stepped.add(key)
            self._recorder.mark(INPUT, self.ticks + 1)

    def _end_step(self, site: object, is_training: bool) -> None:
        seen = self._seen
        self._label_gradients_of_peak()
        self.ticks += 1
        self.passes.end_step()
        self._calls.clear()
        self._train_or_eval.end_step(is_training)
        self._backwards, self._evaluation_site, self._is_learning = 0, None, False
        seen.training_steps += is_training
        self._evaluation_steps += not is_training
        seen.is_validating = not is_training and seen.training_steps > 0
        seen.saw_validation |= seen.is_validating
        is_only_evaluating = not self.optimizers or self._evaluation_steps > _SANITY_CHECK_STEPS
        seen.steps = seen.training_steps or (self._evaluation_steps if is_only_evaluating else 0)
        loop = seen.loops.get((site, is_training)) or Loop(is_training)
        if len(seen.loops) < MAX_SITES:
            seen.loops[site, is_training] = loop
        resting_bytes, unpadded_bytes = self._recorder.meter.allocated_bytes(), self._recorder.meter.unpadded_bytes()
        loop.steps += 1
        loop.resting.add(loop.steps, unpadded_bytes, unpadded_bytes)
        if is_training:
            self._last_training_loop = loop
        self._close_input(loop, resting_bytes)
        seen.over_steps.add(self.ticks, resting_bytes, max(resting_bytes, self._high_bytes))
        seen.last_resting_bytes, self._high_bytes, self._new_peak_bytes = unpadded_bytes, 0, 0
        self._recorder.mark(INPUT, self.ticks + 1)
        self._listener.on_step(loop, unpadded_bytes)

    def _close_input(self, loop: Loop, resting_bytes: int) -> None:
        if self._seen.open_input:
            given = self._seen.open_input[1]
            if self._new_peak_bytes:
                loop.record_inputs.append((given, self._new_peak_bytes, resting_bytes))
            loop.recent_inputs.append(given)
            loop.first_input = loop.first_input or given
            if not loop.largest_input or given.elements > loop.largest_input.elements:
                loop.largest_input = given
            self._seen.open_input = None


def _caller() -> tuple[Place, object]:
    """The innermost line of the user's (or else a library's) code, and a key for the whole way there."""
    frame: Any = sys._getframe(1)
    lines: list[tuple[int, str, int]] = []
    while frame:
        filename = frame.f_code.co_filename
        if (origin := frames.origin_of(filename)) <= frames.LIBRARY:
            lines.append((origin, filename, frame.f_lineno))
        frame = frame.f_back
    best = min(lines, key=lambda each: each[0], default=None)
    return location(best and {"filename": best[1], "line": best[2]}), tuple(lines)

"""Finds a job's steps and phases without the job's help, and tells its listeners.

A training step ends when an optimizer steps or, in a job with no optimizer, when backward does. An evaluation step
ends when the model is called again with no backward in between.
"""

import contextlib
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomdoc.compat import patches
from oomdoc.compat.autograd import in_backward
from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.modules import call_directly
from oomdoc.compat.tracing import is_tracing
from oomdoc.engines.meter import Meter
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.system.heap import instances_of
from oomdoc.watcher.observations import MAX_SITES, Loop, Observations
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.passes import ForwardPasses
from oomdoc.watcher.steps.phases import BACKWARD, FORWARD, INFERENCE, INPUT, OPTIMIZER
from oomdoc.watcher.steps.train_or_eval import TrainOrEval

Invoke = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Any]  # runs a module on its arguments

STEPS_TO_SETTLE = 12  # for a full card's cache, and for a GAN whose generator steps once in five
# A job may have an optimizer that it never steps. Few accumulate gradients for longer than this.
_MAX_BACKWARDS_PER_STEP = 256
# Lightning validates on 2 batches before it trains. A job that evaluates for longer is taken not to train at all.
_SANITY_CHECK_STEPS = 10


class StepTracker:
    """Follows the calls of models, the backward passes and the optimizers' steps in this process.

    A trial or a `Session` makes one, and adds its listeners. Once CUDA has started it sets `meter` and calls
    `start`, which patches torch. From then on the job itself drives it: each event goes to the listeners in their
    order, and what has happened so far is in `seen`. `stop` undoes the patches.

    oomdoc's own loop for a model also says what cannot be seen from outside: see `declare_loop`.
    """

    def __init__(self) -> None:
        self.meter: Meter  # its maker sets it when CUDA starts
        self.is_started = False
        self.seen = Observations()
        self.listeners: list[StepListener] = []
        self.invoker_for: Callable[[nn.Module], Invoke] = lambda _: call_directly
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.declared_model: nn.Module | None = None
        self._stats: dict[str, Any] = {}  # the allocator's counters, as the latest event began
        self._may_have_new_optimizers = True
        self.last_loop: Loop | None = None  # of the latest step
        self.training_loop: Loop | None = None  # of the latest training step
        self.all_steps = 0  # of training and of evaluation
        self.model_calls = 0
        self.backwards = 0
        self.optimizer_steps = 0  # of the optimizer that ends the steps
        self.uses_autocast = False
        self.uses_checkpointing = False
        self.passes = ForwardPasses(self.seen)
        self._train_or_eval = TrainOrEval(self.seen, self.passes)
        self._followed_models: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._undo = contextlib.ExitStack()
        self._has_called = False
        self._is_in_call = False
        self._is_in_backward = False
        self._is_in_optimizer = False
        self.backwards_in_step = 0
        self._evaluation_steps = 0
        self._lead_optimizer_id = 0
        self._other_optimizer_ids: set[int] = set()  # of those that have stepped since the lead did
        self._after_forward_bytes = 0

    def start(self) -> None:
        self.is_started = True
        self._undo.enter_context(patches.MODULE_CALL.set(self._module_call()))
        self._undo.enter_context(patches.BACKWARD.wrap(self._run_backward))
        self._undo.callback(register_optimizer_step_pre_hook(self._before_optimizer).remove)
        self._undo.callback(register_optimizer_step_post_hook(self._after_optimizer).remove)
        self._undo.enter_context(patches.OPTIMIZER_READY.wrap(self._note_new_optimizer))
        if self.meter.runs_cuda:
            self._undo.enter_context(patches.RESET_PEAKS.wrap(self._reset_peaks_for_job))

    def stop(self) -> None:
        self._undo.close()

    @property
    def current_step(self) -> int:
        """The training step under way or, during validation, the last one."""
        return self.seen.steps if self.seen.is_validating else self.seen.steps + 1

    @property
    def evaluation_loop(self) -> Loop | None:
        """The loop whose step is under way, if that is known to be evaluation."""
        return self.seen.loops.get((self._train_or_eval.evaluation_site, False))

    @property
    def have_all_stepped(self) -> bool:
        """Whether each optimizer has made its state, and a whole step has run beside that."""
        has_second_step = self.optimizer_steps >= 2 or not self.optimizers
        # A framework's wrapper has the groups of the optimizer inside it, which is the one that is seen to step.
        stepped = {id(getattr(optimizer, "param_groups", optimizer)) for optimizer in self._stepped_optimizers}
        groups = (getattr(optimizer, "param_groups", optimizer) for optimizer in self.optimizers)
        have_all = has_second_step and stepped.issuperset(map(id, groups))
        return have_all or self.seen.training_steps >= STEPS_TO_SETTLE

    def find_optimizers(self) -> bool:
        """Search the heap for those that have not stepped yet. Returns whether any was new."""
        if not self._may_have_new_optimizers:  # a search takes as long as many steps
            return False
        self._may_have_new_optimizers = not self.is_started  # until then, nothing notes that one is made
        known_count = len(self.optimizers)
        self.optimizers.update(instances_of(Optimizer))
        return len(self.optimizers) > known_count

    def _note_new_optimizer(self, make_ready: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        self._may_have_new_optimizers = True
        make_ready(optimizer)

    # The allocator's counters

    @property
    def clock(self) -> int:
        """`Meter.clock` at the latest phase, backward or reading of the peaks. It spares a listener a reading."""
        return self._stats["allocation"]["all"]["allocated"]

    @property
    def allocated_bytes(self) -> int:
        """From the same reading as `clock`."""
        return self._stats["allocated_bytes"]["all"]["current"]

    def read_peaks(self) -> None:
        """Give the listeners the peaks as they stand."""
        self._stats = self.meter.stats()
        allocated_bytes = self._stats["allocated_bytes"]["all"]["peak"]
        reserved_bytes = self._stats["reserved_bytes"]["all"]["peak"]
        clock = self.clock
        for listener in self.listeners:
            listener.on_peaks(allocated_bytes, reserved_bytes, clock)

    def restart_peaks(self) -> None:
        """Read the peaks, and count again from now. The job's own `max_memory_allocated` is reset too."""
        self.read_peaks()
        self.meter.reset_peaks()

    def drop_peaks(self) -> None:
        """Forget the peaks so far, and count again from now."""
        self.meter.reset_peaks()
        for listener in self.listeners:
            listener.on_peaks_dropped()

    def _reset_peaks_for_job(self, reset: Callable[[int], None], device: int) -> None:
        self.read_peaks()
        reset(device)

    # What oomdoc's own loop declares

    def declare_loop(self, model: nn.Module) -> None:
        """Name the model. The loop then calls `begin_forward` and `end_evaluation_step`, so neither is guessed."""
        self.declared_model = model

    def begin_forward(self, wants_gradients: bool) -> None:
        """Enter the forward phase, since a loss function may compute before it calls a module, or call none."""
        assert self.declared_model is not None
        self._meet(self.declared_model, self.meter.device)
        self._enter_phase(FORWARD if wants_gradients else INFERENCE)

    def end_evaluation_step(self) -> None:
        self._end_step(site=None, is_training=False)

    # Calls of models

    def _module_call(self) -> Callable[..., Any]:
        """What replaces `Module.__call__`. It runs for every layer, so it does as little as it can."""
        original = patches.MODULE_CALL.get()

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The compiler and the tracer would each record the listeners' work as the model's.
            if is_dynamo_compiling():
                return original(module, *args, **kwargs)
            invoke = self.invoker_for(module)
            if self._is_in_call:
                self.uses_autocast = self.uses_autocast or torch.is_autocast_enabled()
                return invoke(module, args, kwargs)
            if is_tracing():
                return original(module, *args, **kwargs)
            if self._is_in_backward or in_backward():
                self.uses_checkpointing = True
                return invoke(module, args, kwargs)
            return self._call_outermost(module, invoke, args, kwargs)

        return call

    def _call_outermost(self, module: nn.Module, invoke: Invoke, args: Any, kwargs: Any) -> Any:
        if not self._is_followed(module, args):
            return invoke(module, args, kwargs)
        self.uses_autocast = self.uses_autocast or torch.is_autocast_enabled()
        self._is_in_call = True
        try:
            return self._follow_call(module, invoke, args, kwargs)
        except Exception as error:
            self._report_error(error)
            raise
        finally:
            self._is_in_call = False

    def _is_followed(self, module: nn.Module, args: Any) -> bool:
        """Whether it is a model that works on the card. A loss has no weights, and so is none."""
        if type(module).__hash__ is None:
            return False
        is_followed = self._followed_models.get(module)
        if is_followed is not None:
            return is_followed
        weight = next(module.parameters(), None)
        if weight is None:
            self._followed_models[module] = False
            return False
        # A model may keep its first weight on the host, and accelerate or FSDP may move them all for each call.
        on_card = [tensor for tensor in (weight, *tensors_in(args)) if tensor.is_cuda]
        if not on_card and not hasattr(module, "_hf_hook"):
            return False  # not yet, at least
        self._meet(module, on_card[0].device if on_card else self.meter.device)
        return True

    def _meet(self, model: nn.Module, device: torch.device) -> None:
        """Tell the listeners if this is the job's first call, or this model's."""
        if not self._has_called:
            self._has_called = True
            for listener in self.listeners:
                listener.on_first_call(device)
            self.find_optimizers()
        if type(model).__hash__ is not None and model not in self._followed_models:
            self._followed_models[model] = True
            for listener in self.listeners:
                listener.on_new_model(model)

    def _follow_call(self, model: nn.Module, invoke: Invoke, args: Any, kwargs: Any) -> Any:
        place, stack = _caller()
        call = ModelCall(model, args, kwargs, torch.is_grad_enabled(), place, stack)
        self.model_calls += 1
        if self.declared_model is None:
            self._train_or_eval.on_call(call, bool(self.optimizers), self._end_evaluation_at)
        self._enter_phase(FORWARD if call.wants_gradients else INFERENCE)
        for listener in self.listeners:
            listener.on_call(call)
        if not call.wants_gradients:
            return invoke(model, args, kwargs)
        return self.passes.follow(call, invoke, self.meter)

    def _end_evaluation_at(self, site: object) -> None:
        self._end_step(site, is_training=False)

    # Backward

    def _run_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if self._is_in_backward or is_dynamo_compiling():  # a reentrant checkpoint runs one inside another
            backward(*args, **kwargs)
            return
        self._begin_backward(args, kwargs)
        was_in_call = self._is_in_call
        self._is_in_backward = True
        self._is_in_call = False
        try:
            backward(*args, **kwargs)
        except Exception as error:
            self._report_error(error)
            raise
        finally:
            self._is_in_backward = False
            self._is_in_call = was_in_call
        self.read_peaks()
        for listener in self.listeners:
            listener.after_backward()
        self._announce_phase(OPTIMIZER if self._is_in_optimizer else INPUT)
        self.backwards_in_step += 1
        is_never_stepped = not self.optimizers or self.backwards_in_step > _MAX_BACKWARDS_PER_STEP
        if is_never_stepped and not self._is_in_optimizer:
            self._end_step(_caller()[1], is_training=True)

    def _begin_backward(self, args: Any, kwargs: dict[str, Any]) -> None:
        if not self.backwards:
            self.find_optimizers()
        self.backwards += 1
        self._train_or_eval.on_backward()
        self.passes.on_backward()
        names = ("tensors", "grad_tensors", "retain_graph", "create_graph")
        given = dict(zip(names, args, strict=False)) | kwargs
        for option in ("retain_graph", "create_graph"):
            if given.get(option) and option not in self.seen.backward_options:
                self.seen.backward_options[option] = _caller()[0]
        self._stats = self.meter.stats()
        self._after_forward_bytes = max(self._after_forward_bytes, self.allocated_bytes)
        for listener in self.listeners:
            listener.before_backward(tensors_in(given.get("tensors")))
        self._announce_phase(BACKWARD)

    # Optimizers

    def _before_optimizer(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return None
        self._is_in_optimizer = True
        self._enter_phase(OPTIMIZER)
        args = tuple(self._with_own_phase(argument) for argument in args)
        return args, {name: self._with_own_phase(argument) for name, argument in kwargs.items()}

    def _with_own_phase(self, argument: Any) -> Any:
        """Wrap a closure, such as Lightning's `training_step`, so that it is not counted as the optimizer's work."""
        if not isinstance(argument, types.FunctionType | types.MethodType | functools.partial):
            return argument

        @functools.wraps(argument)
        def closure(*args: Any, **kwargs: Any) -> Any:
            self._enter_phase(INPUT)
            loss = argument(*args, **kwargs)
            self._enter_phase(OPTIMIZER)
            return loss

        return closure

    def _after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        """End the step. With several optimizers, as in a GAN, only the one that steps most often ends it."""
        if is_dynamo_compiling():
            return
        self._stepped_optimizers.add(optimizer)
        if not self._is_in_optimizer:  # it only wraps another, which has stepped
            return
        self._is_in_optimizer = False
        self.optimizers.add(optimizer)
        for listener in self.listeners:
            listener.after_optimizer(optimizer)
        if id(optimizer) in self._other_optimizer_ids or not self._lead_optimizer_id:
            self._lead_optimizer_id = id(optimizer)
        if id(optimizer) == self._lead_optimizer_id:
            self._other_optimizer_ids.clear()
            self.optimizer_steps += 1
            self._end_step(_caller()[1], is_training=True)
        else:
            self._other_optimizer_ids.add(id(optimizer))
            self._enter_phase(INPUT)

    # Steps

    def _end_step(self, site: object, is_training: bool) -> None:
        """Count a step, read the memory and tell the listeners. `site` tells the job's loops apart."""
        self.read_peaks()
        for listener in self.listeners:
            listener.before_step_ends()
        self._count_step(is_training)
        loop = self._read_memory(site, is_training)
        self._announce_phase(INPUT)
        for listener in self.listeners:
            listener.on_step(loop)

    def _count_step(self, is_training: bool) -> None:
        seen = self.seen
        self.all_steps += 1
        self.backwards_in_step = 0
        self.passes.end_step()
        if is_training:
            seen.training_steps += 1
        else:
            self._evaluation_steps += 1
        self._train_or_eval.on_step(is_training)
        is_only_evaluating = not self.optimizers or self._evaluation_steps > _SANITY_CHECK_STEPS
        seen.steps = seen.training_steps or (self._evaluation_steps if is_only_evaluating else 0)

    def _read_memory(self, site: object, is_training: bool) -> Loop:
        """Add what is allocated between steps to the readings of this step's loop."""
        seen = self.seen
        loop = seen.loops.get((site, is_training)) or Loop(is_training)
        if len(seen.loops) < MAX_SITES:
            seen.loops[site, is_training] = loop
        resting_bytes = self.allocated_bytes
        seen.last_resting_bytes = self.meter.unpadded_bytes(self._stats) - seen.stand_in_bytes
        loop.steps += 1
        loop.resting.add(loop.steps, seen.last_resting_bytes, seen.last_resting_bytes)
        seen.over_steps.add(self.all_steps, resting_bytes, max(resting_bytes, self._after_forward_bytes))
        self._after_forward_bytes = 0
        self.last_loop = loop
        if is_training:
            self.training_loop = loop
        return loop

    def _enter_phase(self, phase: str) -> None:
        self._stats = self.meter.stats()
        self._announce_phase(phase)

    def _announce_phase(self, phase: str) -> None:
        """Enter a phase for which the counters have just been read."""
        for listener in self.listeners:
            listener.on_phase(phase, self.all_steps + 1)

    def _report_error(self, error: Exception) -> None:
        for listener in self.listeners:
            listener.on_error(error)


def _caller() -> tuple[Place, tuple[tuple[int, str, int], ...]]:
    """The innermost line of the user's (or else a library's) code, and a key for the whole way there."""
    frame: Any = sys._getframe(1)
    lines: list[tuple[int, str, int]] = []
    while frame:
        filename = frame.f_code.co_filename
        origin = frames.origin_of(filename)
        if origin <= frames.LIBRARY:
            lines.append((origin, filename, frame.f_lineno))
        frame = frame.f_back
    if not lines:
        return Place(), ()
    _, filename, line = min(lines, key=lambda found: found[0])
    return Place(frames.shown_path(filename), line), tuple(lines)

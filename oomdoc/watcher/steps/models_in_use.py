"""The models and optimizers that a job has used, and when it last used each."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat.autograd import next_node_number
from oomdoc.compat.tensors import tree_leaves
from oomdoc.system.frames import Place
from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.observations import Loop, ModelCalls
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.models import ModelList, live_modules, outermost, sized_weights
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import weights_in

_DISUSED_STEPS = 3  # a model that has sat out more steps than this is taken to be from an earlier fold or stage
_MAX_RECENT_CALLS = 256  # only those of one step are looked up


class ModelsInUse(StepListener):
    """Follows the models and optimizers in use, and tells the recorder which tensors are their state.

    `Watcher` makes one and adds it to the tracker's listeners. It calls `label_state` before each snapshot, and
    `label_gradients` in the steps that may be broken down. This holds nothing alive.
    """

    def __init__(self, tracker: StepTracker, recorder: Recorder) -> None:
        self._tracker = tracker
        self._recorder = recorder
        self.model_list = ModelList()
        self.recent_calls: deque[tuple[int, Place]] = deque(maxlen=_MAX_RECENT_CALLS)  # by their first autograd node
        self._called: weakref.WeakKeyDictionary[nn.Module, None] = weakref.WeakKeyDictionary()  # in order
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._last_steps: weakref.WeakKeyDictionary[nn.Module | Optimizer, int] = weakref.WeakKeyDictionary()
        self._call_clocks: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._newest_model_clock = 0
        self._calls: weakref.WeakKeyDictionary[nn.Module, ModelCalls] = weakref.WeakKeyDictionary()
        self._all_calls: deque[ModelCalls] = deque(maxlen=_MAX_RECENT_CALLS)  # with those of models that are gone
        self._training_steps_run = 0
        self._arrival_clocks: dict[int, int] = {}  # by a weight's id: a reading at which it was on the card already
        self._weights: list[weakref.ref[torch.Tensor]] = []

    def on_new_model(self, model: nn.Module) -> None:
        if self._is_in_declared_model(model):
            return
        self._called[model] = None
        self._newest_model_clock = self._recorder.meter.clock()
        has_searched = self.model_list.search()
        self._note_arrivals(model)
        self._list_weights()
        if has_searched:  # by the time of the next look, the model may be gone
            self.label_state()
            self._recorder.note_spare_models(self.model_list.spare_models(list(self._called)))

    def on_call(self, call: ModelCall) -> None:
        if call.model in self._called and call.model is not self._tracker.declared_model:
            self._last_steps[call.model] = self._tracker.all_steps
        self._call_clocks[call.model] = max(self._newest_model_clock, self._recorder.marks[-1].clock)
        self.recent_calls.append((next_node_number(), call.place))
        if calls := self._calls.get(call.model):
            calls.last_clock = self._call_clocks[call.model]
            calls.steps += calls.last_step != self._training_steps_run
            calls.last_step = self._training_steps_run

    def on_step(self, loop: Loop) -> None:
        self._training_steps_run += loop.is_training

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._last_steps[optimizer] = self._tracker.all_steps
        if optimizer not in self._stepped:
            self._stepped.add(optimizer)
            self._list_weights()
        self._recorder.has_several_optimizers = len(self._tracker.optimizers) > 1

    def whole_models(self) -> list[nn.Module]:
        """The models that were called, in whole or in part. One that oomdoc's own loop declared comes first."""
        models = self.model_list.whole_models(list(self._called))
        declared = self._tracker.declared_model
        if declared is None:
            return models
        others = [model for model in models if not self._is_in_declared_model(model) and model is not declared]
        return [declared, *others]

    def label_state(self) -> None:
        models = self.whole_models()
        if not models and not self._recorder.names:  # the job never got as far as calling one
            models = outermost(live_modules())
        self._recorder.label_state(models, list(self._tracker.optimizers))

    def label_gradients(self) -> None:
        self._recorder.label_gradients(self._live_weights())

    def note_host_bytes(self) -> None:
        if self._tracker.meter.runs_cuda:  # the portable engine offloads nothing, and its tensors only pass for CUDA's
            self._recorder.note_host_bytes(self.whole_models(), list(self._tracker.optimizers))

    def last_call_clocks(self) -> dict[int, int]:
        """By each model's id: a reading from before its last call, and after the first call of every earlier model."""
        return {id(model): clock for model, clock in list(self._call_clocks.items()) if model in self._called}

    def calls(self) -> list[ModelCalls]:
        return [replace(one, is_usual=2 * one.steps >= self._training_steps_run) for one in self._all_calls]

    def was_on_card(self, weight_id: int | None, clock: int) -> bool:
        """Whether a weight is known to have been there by then, though it may have been cast since."""
        return self._arrival_clocks.get(weight_id or 0, clock + 1) <= clock

    def _note_arrivals(self, model: nn.Module) -> None:
        meter, clock = self._recorder.meter, self._newest_model_clock
        weights = [weight for found in self.model_list.found for weight in found.parameters() if weight.is_cuda]
        self._arrival_clocks = {id(weight): self._arrival_clocks.get(id(weight), clock) for weight in weights}
        sized = sized_weights(model)
        addresses = meter.addresses_of(max(sized, key=torch.Tensor.numel)) if sized else []
        if addresses:
            self._calls[model] = ModelCalls(addresses[0], clock, clock)
            self._all_calls.append(self._calls[model])

    def disused_tensors(self) -> list[torch.Tensor]:
        """The state of models and optimizers that are no longer in use, such as those of an earlier fold."""
        long_ago = self._tracker.all_steps - _DISUSED_STEPS
        values = []
        for owner, last_step in list(self._last_steps.items()):
            if last_step >= long_ago:
                continue
            if isinstance(owner, nn.Module):
                values += [tensor for weight in owner.parameters() for tensor in (weight, weight.grad)]
            else:
                values += tree_leaves(list(owner.state.values()))
        return [value for value in values if isinstance(value, torch.Tensor)]

    def _is_in_declared_model(self, model: nn.Module) -> bool:
        """Whether it is only a part of the model that oomdoc's own loop trains, or a wrapper such as DDP round it."""
        declared = self._tracker.declared_model
        if declared is None or model is declared:
            return False
        return not set(map(id, model.modules())).isdisjoint(map(id, declared.modules()))

    def _list_weights(self) -> None:
        optimizers = self._tracker.optimizers
        weights = [weight for model in list(self._called) for weight in model.parameters()]
        weights += [weight for optimizer in optimizers for weight in weights_in(optimizer)]
        distinct = {id(weight): weight for weight in weights if not nn.parameter.is_lazy(weight)}
        self._weights = [weakref.ref(weight) for weight in distinct.values()]
        self.model_list.count(list(self._called), optimizers)

    def _live_weights(self) -> Iterator[torch.Tensor]:
        for reference in self._weights:
            weight = reference()
            if weight is not None:
                yield weight

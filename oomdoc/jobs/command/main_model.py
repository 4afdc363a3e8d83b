"""The largest model that a script trains: what kind it is, where it is called, and what it is given."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat.modules import BatchNorm
from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.command.fix_points import FixPoints, core_of
from oomdoc.jobs.model.blocks import pick_blocks
from oomdoc.jobs.model.libraries.traits import predicts_next_token
from oomdoc.jobs.plan import Plan
from oomdoc.system.frames import Place
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import precision_of

_MAX_INPUTS = 16  # whose shapes are kept. A judgement: a detector may be given a list of hundreds


class MainModel(StepListener):
    """Finds the largest model that a script trains, and notes its traits and its inputs.

    `ScriptRun` makes one, adds it to the tracker's listeners after the `FixPoints`, and reads its fields when the trial
    ends. It keeps no model or tensor alive.
    """

    def __init__(self, tracker: StepTracker, points: FixPoints, is_planning: bool) -> None:
        self.traits = Plan()  # only while planning
        self.has_adapters = False
        self.place: Place | None = None
        self.optimizer_place: Place | None = None
        self.input_shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors in its largest call
        self.input_bytes = 0
        self.samples_per_step = 0
        self._tracker = tracker
        self._points = points
        self._is_planning = is_planning
        self._model: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._rank = (False, -1)  # whether it was called once an optimizer was there, and its parameters
        self._samples = 0  # in the step under way

    def on_call(self, call: ModelCall) -> None:
        if not self._points.is_trained(call.model):
            return
        if call.model not in self._model or self._rank[0] != bool(self._tracker.optimizers):
            self._consider(call.model)
        is_training = call.wants_gradients or not self._tracker.optimizers  # or all that the script does
        if call.model in self._model and is_training and not self._tracker.seen.is_validating:
            self._note_input(call)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self.optimizer_place = self.optimizer_place or self._points.optimizer_places.get(optimizer)

    def on_step(self, loop: Loop) -> None:
        if loop.is_training:
            self.samples_per_step = max(self.samples_per_step, self._samples)
            self._samples = 0

    def _consider(self, model: nn.Module) -> None:
        """Make this the main model, if it is the largest so far. What runs before any optimizer is only set-up."""
        parameters = sum(weight.numel() for weight in model.parameters() if not nn.parameter.is_lazy(weight))
        rank = (bool(self._tracker.optimizers), parameters)
        if rank <= self._rank:
            return
        self._model = weakref.WeakSet([model])
        self._rank = rank
        self.input_bytes = 0
        core = core_of(model)
        self.has_adapters = hasattr(core, "peft_config") or hasattr(model, "peft_config")
        if self._is_planning:
            self.traits = Plan(
                model=type(core).__name__,
                precision=precision_of(core),
                blocks=pick_blocks(core),
                quantization="nf4" if getattr(core, "is_quantized", False) else None,
                predicts_next_token=predicts_next_token(core),
                has_batch_norm=any(isinstance(layer, BatchNorm) for layer in core.modules()),
            )

    def _note_input(self, call: ModelCall) -> None:
        if not self.place and call.place.file:
            self.place = call.place
        tensors = _tensors_in((call.args, call.kwargs))
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        self._samples += len(tensors[0]) if tensors else 1
        if size_bytes > self.input_bytes:
            self.input_bytes = size_bytes
            self.input_shapes = tuple(tuple(tensor.shape) for tensor in tensors[:_MAX_INPUTS])


def _tensors_in(inputs: Any) -> list[torch.Tensor]:
    """The tensors that have a length among these inputs, also inside containers and a graph's `Data`."""
    leaves = tree_leaves(inputs)
    leaves += tree_leaves([leaf.to_dict() for leaf in leaves if hasattr(leaf, "to_dict") and hasattr(leaf, "to")])
    leaves += [leaf.tensors for leaf in leaves if hasattr(leaf, "tensors")]  # a detector's list of padded images
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_nested and leaf.dim()]

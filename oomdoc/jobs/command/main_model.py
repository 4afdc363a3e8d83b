"""The largest model that a script trains: what kind it is, where it is made, and what it is given."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat import patches
from oomdoc.compat.modules import BatchNorm, uncompiled
from oomdoc.compat.tensors import tree_leaves
from oomdoc.jobs.command.plan import Made
from oomdoc.jobs.command.site_finder import SiteFinder
from oomdoc.jobs.model.blocks import pick_blocks
from oomdoc.jobs.model.libraries.traits import new_heads_of, predicts_next_token
from oomdoc.jobs.plan import Plan
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import optimized_weights, precision_of

_MAX_INPUTS = 16  # whose shapes are kept. A judgement: a detector may be given a list of hundreds


class MainModel(StepListener):
    """Finds the largest model that a script trains, and notes its traits and its inputs.

    `ScriptRun` makes one before the script starts, adds it to the tracker's listeners, and reads its fields when the
    trial ends. It keeps no model or tensor alive.
    """

    def __init__(self, tracker: StepTracker, site_finder: SiteFinder | None) -> None:
        """Only the first trial has a `site_finder`, and learns `traits` and `made`."""
        self.traits = Plan()
        self.made: Made | None = None
        self.has_adapters = False
        self.input_shapes: tuple[tuple[int, ...], ...] = ()  # of the tensors in its largest call
        self.input_bytes = 0
        self.input_rows = 0  # these two of the first tensor, summed over all its calls
        self.input_elements = 0
        self._tracker = tracker
        self._site_finder = site_finder
        self._model: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._rank = (False, -1)  # whether it was called once an optimizer was there, and its parameters
        patches.OPTIMIZER_INIT.wrap(self._make_optimizer)

    def on_call(self, call: ModelCall) -> None:
        if not self._is_trained(call.model):
            return
        if call.model not in self._model or self._rank[0] != bool(self._tracker.optimizers):
            self._consider(call.model)
        is_training = call.wants_gradients or not self._tracker.optimizers  # or all that the script does
        if call.model in self._model and is_training and not self._tracker.seen.is_validating:
            self._note_input(call)

    def is_it(self, model: nn.Module) -> bool:
        return model in self._model

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._tracker.optimizers.add(optimizer)

    def _is_trained(self, model: nn.Module) -> bool:
        """Whether it has a weight that learns, or could in a script with no optimizer."""
        if model not in self._trained:
            optimized = optimized_weights(self._tracker.optimizers)
            learning = (weight for weight in model.parameters() if weight.requires_grad)
            if any(id(weight) in optimized or not optimized for weight in learning):
                self._trained.add(model)
        return model in self._trained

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
        if self._site_finder:
            self.made = self._site_finder.made(core, is_replicated=isinstance(model, nn.DataParallel))
            self.traits = Plan(
                model=type(core).__name__,
                precision=precision_of(core),
                blocks=pick_blocks(core),
                quantization="nf4" if getattr(core, "is_quantized", False) else None,
                new_heads=new_heads_of(core),
                predicts_next_token=predicts_next_token(core),
                has_batch_norm=any(isinstance(layer, BatchNorm) for layer in core.modules()),
            )

    def _note_input(self, call: ModelCall) -> None:
        tensors = _tensors_in((call.args, call.kwargs))
        size_bytes = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        self.input_rows += len(tensors[0]) if tensors else 0
        self.input_elements += tensors[0].numel() if tensors else 0
        if size_bytes > self.input_bytes:
            self.input_bytes = size_bytes
            self.input_shapes = tuple(tuple(tensor.shape) for tensor in tensors[:_MAX_INPUTS])


def _tensors_in(inputs: Any) -> list[torch.Tensor]:
    """The tensors that have a length among these inputs, also inside containers and a graph's `Data`."""
    leaves = tree_leaves(inputs)
    leaves += tree_leaves([leaf.to_dict() for leaf in leaves if hasattr(leaf, "to_dict") and hasattr(leaf, "to")])
    leaves += [leaf.tensors for leaf in leaves if hasattr(leaf, "tensors")]  # a detector's list of padded images
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and not leaf.is_nested and leaf.dim()]


def core_of(model: Any) -> Any:
    """The model without the wrappers that compile it, spread it over cards or add adapters."""
    model = uncompiled(model)
    if (inner := _wrapped_by(model)) is not None:
        return core_of(inner)
    return core_of(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def _wrapped_by(model: nn.Module) -> nn.Module | None:
    """The model in a wrapper such as DDP, FSDP, Fabric's or DeepSpeed's engine, which all call it `module`."""
    inner = getattr(model, "module", None)
    if not isinstance(inner, nn.Module) or inner is model:
        return None
    # A model of the user's may have a part with that name, beside others.
    inner_weights = set(map(id, inner.parameters()))
    return inner if inner_weights.issuperset(map(id, model.parameters())) else None

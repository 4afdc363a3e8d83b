"""The places at which a fix can change a script while it runs."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from oomdoc.compat import patches
from oomdoc.compat.modules import uncompiled
from oomdoc.system import frames
from oomdoc.system.frames import Place
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.weights import optimized_weights


class Load(NamedTuple):
    """A call of `from_pretrained`."""

    source: str
    place: Place | None


class FixPoints(StepListener):
    """Applies the fixes' changes as a script makes its optimizers, loads and calls its models, and runs backward.

    `ScriptRun` makes one before the script starts, which patches torch and transformers, and adds it to the tracker's
    listeners. Each fix in use then adds its changes to the lists here, in its `on_script`.
    """

    def __init__(self, tracker: StepTracker, main_class: str = "") -> None:
        """`main_class` is the trained model's, where an earlier run has shown it."""
        self.on_model: list[Callable[[nn.Module], None]] = []  # before the trained model's first call
        self.on_optimizer: list[Callable[[Optimizer], None]] = []  # when it has been made
        self.around_call = tracker.call_wrappers  # each outermost call of a model
        self.on_backward: list[Callable[[], None]] = []  # just before it
        self.on_built: list[Callable[[Any], None]] = []  # a transformers model, before it has its weights
        self.loading: dict[str, Any] = {}  # further arguments for the trained model's `from_pretrained`
        self.on_loaded: list[Callable[[Any], Any]] = []  # each returns the model that the script is to get
        # What it has seen the script do:
        self.optimizer_places: weakref.WeakKeyDictionary[Optimizer, Place | None] = weakref.WeakKeyDictionary()
        self.loads: dict[str, Load] = {}  # by the model's class
        self.has_built = False
        self._tracker = tracker
        self._main_class = main_class
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._is_making_replacement = False
        patches.OPTIMIZER_INIT.wrap(self._make_optimizer)
        patches.PRETRAINED_BUILT.wrap_on_import(self._finish_building)
        patches.LOAD_PRETRAINED.wrap_on_import(self._load)

    def is_trained(self, model: nn.Module) -> bool:
        """Whether it has a weight that learns. Known from its first call."""
        return model in self._trained

    def replace_optimizers(self, make: Callable[[list[torch.Tensor]], Optimizer]) -> None:
        """Step with another optimizer. The script keeps its own, for its schedules and checkpoints."""
        self.on_optimizer.append(lambda own: self._replace(own, make))

    def on_call(self, call: ModelCall) -> None:
        """Note a model that has a weight to train. The main model gets the `on_model` changes, once."""
        if call.model in self._trained:
            return
        optimized = optimized_weights(self._tracker.optimizers)
        learning = [weight for weight in call.model.parameters() if weight.requires_grad]
        if not any(id(weight) in optimized or not optimized for weight in learning):
            return
        self._trained.add(call.model)
        core = core_of(call.model)
        if type(core).__name__ == self._main_class:
            for change in self.on_model:
                change(core)

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        for action in self.on_backward:
            action()

    def _replace(self, own: Optimizer, make: Callable[[list[torch.Tensor]], Optimizer]) -> None:
        """Make each step of `own` step a replacement. Meanwhile `own` has no weights, so it makes no state."""
        replacement: Optimizer | None = None
        weight_groups: list[list[torch.Tensor]] = []

        def step_instead(_: Optimizer, args: Any, kwargs: Any) -> Any:
            nonlocal replacement, weight_groups
            closure = kwargs.get("closure") or next(iter(args[1:]), None)
            with torch.enable_grad():
                loss = closure() if closure else None
            weight_groups = [group["params"] for group in own.param_groups]
            if replacement is None:
                self._is_making_replacement = True
                replacement = make([weight for group in weight_groups for weight in group])
                self._is_making_replacement = False
            self._tracker.stepped_optimizers.add(own)
            replacement.step()
            for group in own.param_groups:
                group["params"] = []
            return args[:1], {"closure": lambda: loss} if closure else {}

        def give_back(*_: Any) -> None:
            for group, weights in zip(own.param_groups, weight_groups, strict=True):
                group["params"] = weights

        own.register_step_pre_hook(step_instead)
        own.register_step_post_hook(give_back)

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        if self._is_making_replacement:
            return
        self._tracker.optimizers.add(optimizer)
        self.optimizer_places[optimizer] = frames.users_place()
        for change in self.on_optimizer:
            change(optimizer)

    def _finish_building(self, finish: Callable[[Any], None], model: Any) -> None:
        finish(model)
        self.has_built = True
        if type(model).__name__ == self._main_class:
            for change in self.on_built:
                change(model)

    def _load(self, load: Callable[..., Any], kind: type, source: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_first = kind.__name__ not in self.loads  # a second is a reference model, or a teacher
        self.loads.setdefault(kind.__name__, Load(str(source), frames.users_place()))
        if not is_first or kind.__name__ != self._main_class:
            return load(kind, source, *args, **kwargs)
        if "dtype" in self.loading:
            kwargs.pop("torch_dtype", None)
        model = load(kind, source, *args, **(kwargs | self.loading))
        for change in self.on_loaded:
            model = change(model)
        return model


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

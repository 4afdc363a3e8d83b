"""A script while it runs: its models and optimizers as they appear, and the places at which techniques change it."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from oomdoc.compat import patches
from oomdoc.compat.autograd import in_backward
from oomdoc.compat.modules import uncompiled
from oomdoc.jobs.command.switches import Place
from oomdoc.system import frames
from oomdoc.watcher.weights import optimized_weights

Around = Callable[[nn.Module, Callable[[], Any]], Any]  # takes the model, and its call


class Load(NamedTuple):
    source: str
    place: Place | None


class Follower(Protocol):
    def on_call(self, model: nn.Module, is_trained: bool, inputs: Any) -> None: ...
    def on_backward(self) -> None: ...
    def before_step(self) -> None: ...
    def after_step(self, optimizer: Optimizer | None) -> None: ...
    def on_error(self, error: Exception) -> None: ...


class LiveScript:
    def __init__(self, main_class: str = "") -> None:
        """`main_class` is the trained model's, where an earlier run has shown it."""
        self.follower: Follower
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, Place | None] = weakref.WeakKeyDictionary()
        self.uses_autocast = self.uses_checkpointing = False
        # For techniques to add to:
        self.on_model: list[Callable[[nn.Module], None]] = []  # before the trained model's first call
        self.on_optimizer: list[Callable[[Optimizer], None]] = []  # when it has been made
        self.around_call: list[Around] = []  # each outermost call of a model
        self.before_backward: list[Callable[[], None]] = []
        self.on_built: list[Callable[[Any], None]] = []  # a transformers model, before it has its weights
        self.loading: dict[str, Any] = {}  # further arguments for the trained model's `from_pretrained`
        self.on_loaded: list[Callable[[Any], Any]] = []  # each returns the model that the script is to get
        self.loads: dict[str, Load] = {}  # by the model's class
        self.has_built = False
        self._main_class = main_class
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._in_call = self._is_replacing = False
        patches.OPTIMIZER_INIT.wrap(self._make_optimizer)
        patches.PRETRAINED_BUILT.wrap_on_import(self._finish_building)
        patches.LOAD_PRETRAINED.wrap_on_import(self._load)

    def follow(self) -> None:
        """After a Watcher, if there is one, so that it sees what techniques have done."""
        call = patches.MODULE_CALL.get()

        def call_model(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return call(model, *args, **kwargs)
            self.uses_checkpointing |= in_backward()
            if self._in_call or in_backward() or not _has_weights(model):
                self.uses_autocast |= self._in_call and not self.uses_autocast and torch.is_autocast_enabled()
                return call(model, *args, **kwargs)
            return self._call_outermost(model, lambda: call(model, *args, **kwargs), (args, kwargs))

        patches.MODULE_CALL.set(call_model)
        patches.BACKWARD.wrap(self._run_backward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def replace_optimizers(self, make: Callable[[list[torch.Tensor]], Optimizer]) -> None:
        """The script keeps its own, for its schedules and checkpoints, but they step no weights."""

        def replace(own: Optimizer) -> None:
            made: list[Optimizer] = []
            weights: list[list[torch.Tensor]] = []

            def step_instead(_: Optimizer, args: Any, kwargs: Any) -> Any:
                closure = kwargs.get("closure") or next(iter(args[1:]), None)
                with torch.enable_grad():
                    loss = closure() if closure else None
                weights[:] = [group["params"] for group in own.param_groups]
                with self._replacing():
                    made[:] = made or [make([each for group in weights for each in group])]
                    made[0].step()
                for group in own.param_groups:
                    group["params"] = []
                return args[:1], {"closure": lambda: loss} if closure else {}

            def give_back(*_: Any) -> None:
                for group, kept in zip(own.param_groups, weights, strict=True):
                    group["params"] = kept

            own.register_step_pre_hook(step_instead)
            own.register_step_post_hook(give_back)

        self.on_optimizer.append(replace)

    @contextlib.contextmanager
    def _replacing(self) -> Any:
        self._is_replacing = True
        try:
            yield
        finally:
            self._is_replacing = False

    def _finish_building(self, finish: Callable[[Any], None], model: Any) -> None:
        finish(model)
        self.has_built = True
        for change in self.on_built if type(model).__name__ == self._main_class else ():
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

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        if not self._is_replacing:
            self.optimizers[optimizer] = frames.users_place()
            for change in self.on_optimizer:
                change(optimizer)

    def _call_outermost(self, model: nn.Module, call: Callable[[], Any], inputs: Any) -> Any:
        self.uses_autocast |= torch.is_autocast_enabled()
        self.follower.on_call(model, self._is_trained(model), inputs)
        for around in self.around_call:
            call = _wrapped(around, model, call)
        self._in_call = True
        try:
            return call()
        except Exception as error:
            self.follower.on_error(error)
            raise
        finally:
            self._in_call = False

    def _is_trained(self, model: nn.Module) -> bool:
        if type(model).__hash__ is None:
            return False
        if model not in self._trained:
            owned = optimized_weights(self.optimizers)
            if not any(each.requires_grad and (id(each) in owned or not owned) for each in model.parameters()):
                return False
            self._trained.add(model)
            for change in self.on_model if type(core_of(model)).__name__ == self._main_class else ():
                change(core_of(model))
        return True

    def _run_backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if in_backward():  # of a reentrant checkpoint
            return backward(*args, **kwargs)
        for action in self.before_backward:
            action()
        self.follower.on_backward()
        try:
            backward(*args, **kwargs)
        except Exception as error:
            self.follower.on_error(error)
            raise
        if not self.optimizers:
            self.follower.after_step(None)
        return None

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_replacing:
            self.follower.before_step()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._is_replacing:
            self.follower.after_step(optimizer)


def core_of(model: Any) -> Any:
    """Without the wrappers that compile it, spread it over cards or add adapters."""
    model = uncompiled(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return core_of(model.module)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def _has_weights(model: nn.Module) -> bool:
    return next(model.parameters(), None) is not None


def _wrapped(around: Around, model: nn.Module, call: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: around(model, call)

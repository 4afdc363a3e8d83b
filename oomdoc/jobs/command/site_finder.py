"""Notes where the user's code makes its models and optimizers, and where it calls them. Fixes rewrite those lines."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from oomdoc.compat import patches
from oomdoc.editing.sites import Stack, users_stack
from oomdoc.jobs.command.plan import PRETRAINED, REPLICATED, Made, Sites
from oomdoc.system import frames
from oomdoc.watcher.observations import MAX_SITES
from oomdoc.watcher.steps.events import ModelCall, StepListener
from oomdoc.watcher.steps.tracker import StepTracker

# The methods of transformers', diffusers' and timm's models that a fix may call.
_METHODS = ("gradient_checkpointing_enable", "enable_gradient_checkpointing", "set_grad_checkpointing")


class SiteFinder(StepListener):
    """`ScriptRun` makes one in the first trial, and in those that first follow the job to its end.

    Making it patches torch, transformers and diffusers. `ScriptRun` adds it to the listeners, and takes its `result`.
    """

    def __init__(self, tracker: StepTracker) -> None:
        self._tracker = tracker
        self._modules: weakref.WeakKeyDictionary[nn.Module, Made] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, Stack] = weakref.WeakKeyDictionary()
        self._found: dict[str, dict[Any, None]] = {}  # by the field of `Sites`, each in the order met
        patches.MODULE_INIT.wrap(self._make_module)
        patches.OPTIMIZER_INIT.wrap(self._make_optimizer)
        patches.ATTENTION_CALL.wrap(self._call_attention)
        patches.TRAINER_INIT.wrap_on_import(self._make_trainer)
        patches.PIPELINE_PARTS.wrap_on_import(self._make_pipeline)
        patches.PIPELINE_MOVE.wrap_on_import(self._move_pipeline)

    def made(self, model: nn.Module, is_replicated: bool) -> Made:
        made = self._modules.get(model) or Made(type(model).__name__, ())
        methods = (name for name in _METHODS if hasattr(type(model), name))
        can_use_own = getattr(model, "supports_gradient_checkpointing", True)
        abilities = {*made.abilities, *(methods if can_use_own else ()), *([REPLICATED] if is_replicated else [])}
        return made._replace(abilities=frozenset(abilities))

    def result(self, model: Made | None) -> Sites:
        return Sites(model, **{name: tuple(found) for name, found in self._found.items()})

    def on_call(self, call: ModelCall) -> None:
        if call.wants_gradients or not self._tracker.optimizers:
            self._note("forwards", users_stack())

    def before_backward(self, losses: list[torch.Tensor]) -> None:
        self._note("backwards", users_stack())

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._note("steps", users_stack())
        self._note("optimizers", Made(type(optimizer).__name__, self._optimizers.get(optimizer, ())))

    def _note(self, field: str, value: Any) -> None:
        found = self._found.setdefault(field, {})
        if len(found) < MAX_SITES:
            found[value] = None

    def _make_module(self, make: Callable[..., None], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        make(module, *args, **kwargs)
        if is_dynamo_compiling() or type(module).__hash__ is not object.__hash__:  # its own may need its fields
            return
        kind = type(module)
        is_pretrained = hasattr(kind, "base_model_prefix") and frames.nearest_caller(
            lambda frame: frame["name"] == "from_pretrained"
        )
        self._modules[module] = Made(kind.__name__, users_stack(), frozenset([PRETRAINED] if is_pretrained else []))
        if hasattr(kind, "enable_tiling"):
            self._note("autoencoders", self._modules[module])

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        make(optimizer, *args, **kwargs)
        self._optimizers[optimizer] = users_stack()

    def _call_attention(self, call: Callable[..., Any], layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if "need_weights" not in kwargs and not is_dynamo_compiling():
            self._note("attention_calls", users_stack()[:1])
        return call(layer, *args, **kwargs)

    def _make_trainer(self, make: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        keywords = frozenset(inspect.signature(type(trainer).__init__).parameters)
        self._note("trainers", Made(type(trainer).__name__, users_stack(), keywords))
        make(trainer, *args, **kwargs)

    def _make_pipeline(self, register: Callable[..., None], pipeline: Any, /, **parts: Any) -> None:
        self._note("pipelines", Made(type(pipeline).__name__, users_stack(), frozenset(parts)))
        register(pipeline, **parts)

    def _move_pipeline(self, move: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._note("pipeline_moves", users_stack())
        return move(pipeline, *args, **kwargs)

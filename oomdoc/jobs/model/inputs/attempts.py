"""Try one plan on a small batch, and note how far it got and which inputs are to blame."""

import contextlib
import dataclasses
import math
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.modules import ConvNd
from oomdoc.compat.tensors import base_of
from oomdoc.jobs.model.inputs.copies import throwaway_copy
from oomdoc.jobs.model.inputs.hosting import Hosting
from oomdoc.jobs.model.losses import shape_of
from oomdoc.jobs.plan import Plan
from oomdoc.system.errors import UsageError, models_fault
from oomdoc.watcher.failures import is_our_fault

Run = Callable[[nn.Module, Plan, Any], object]  # a forward pass and its loss; returns the output
Build = Callable[[Plan, int], Any]  # makes a batch


@dataclass
class Attempt:
    """Inputs go by their position in the plan. What concerns a layer is of the one that was running last."""

    plan: Plan
    error: Exception | None = None
    layers_done: set[str] = field(default_factory=set)
    layer: nn.Module | None = None
    layer_name: str = ""
    widths: tuple[int, int] | None = None  # features or channels: what it got, and what it takes
    raw_inputs: frozenset[int] = frozenset()  # those that reached it through no other layer with weights
    suspects: frozenset[int] = frozenset()  # those that the last operation depended on
    table_sizes: dict[int, int] = field(default_factory=dict)  # by input: the smallest embedding that read it
    elements: int = 0  # of all that layers were given
    elements_made: int = 0  # by all operations, or by those that backward will go through if there are any
    layer_calls: int = 0
    output_shape: tuple[int, ...] = ()
    output_has_batch: bool = False
    runs_along_batch: bool = False  # attention or recurrence took the batch for the sequence
    folded_rows: int = 0  # as `x.view(-1, 320)` makes of too large an image
    reshaped_to: tuple[int, ...] = ()  # the 28×28 of `x.view(-1, 28, 28)`, where `x` is the first input itself

    @property
    def progress(self) -> int:
        return len(self.layers_done)


class Trier:
    def __init__(
        self, model: nn.Module, build: Build, run: Run, batches: tuple[int, ...], left_on_host: frozenset[str]
    ) -> None:
        """A plan has to work at each of `batches`, since one number may match another dimension by chance."""
        self.model, self.batches, self._build, self._run = model, batches, build, run
        self._left_on_host = left_on_host
        self.calls_differ = False  # a plan that worked went through more layers in one call than in another

    def attempt(self, plan: Plan) -> Attempt:
        keeps_batch, layer_calls = True, set()
        for batch in self.batches:
            attempt = self.attempt_at(plan, batch)
            while attempt.error and attempt.plan != plan:  # an embedding turned out to be smaller
                plan = attempt.plan
                attempt = self.attempt_at(plan, batch)
            if attempt.error:
                return attempt
            plan, keeps_batch = attempt.plan, keeps_batch and attempt.output_shape[:1] == (batch,)
            layer_calls.add(attempt.layer_calls)
        self.calls_differ |= len(layer_calls) > 1
        attempt.plan = dataclasses.replace(plan, keeps_batch=keeps_batch)
        return attempt

    def attempt_at(self, plan: Plan, batch: int) -> Attempt:
        attempt = Attempt(plan)
        hosting = Hosting(self.model, self._left_on_host)
        trained = [(each, each.requires_grad) for each in self.model.parameters()]
        try:
            data = self._build(plan, batch)
            with (
                throwaway_copy(self.model) as model,
                hosting.temporarily(),
                _Follower(attempt, data, batch, hosting).following(model),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                warnings.filterwarnings("error" if plan.inputs else "ignore", "Using a target size")  # it broadcasts
                shape = attempt.output_shape = shape_of(self._run(model, plan, data))
            attempt.output_has_batch = batch in shape[:2]
            if shape[:1] != (attempt.folded_rows,):
                attempt.folded_rows = 0
        except torch.cuda.OutOfMemoryError:
            if not attempt.layers_done and not attempt.layer:
                raise
        except UsageError:
            raise
        except Exception as error:
            if is_our_fault(error):
                raise
            attempt.error = error
            traceback.clear_frames(error.__traceback__)  # which hold tensors
        for weight, was_trained in trained:  # a GAN's step freezes each half in turn
            weight.requires_grad = was_trained
        specs = [
            dataclasses.replace(spec, limit=min(spec.limit, attempt.table_sizes.get(at, spec.limit)))
            if spec.limit and spec.fill == "random"
            else spec
            for at, spec in enumerate(plan.inputs)
        ]
        on_host = plan.on_host if attempt.error else hosting.names
        attempt.plan = dataclasses.replace(plan, inputs=tuple(specs), on_host=on_host)
        return attempt


class _Follower(TorchFunctionMode):
    """Follows each input through the operations and layers of one call."""

    def __init__(self, attempt: Attempt, data: Any, batch: int, hosting: Hosting) -> None:
        super().__init__()
        self._attempt, self._batch, self._hosting = attempt, batch, hosting
        self._elements_made = {True: 0, False: 0}  # by whether they need a gradient
        values = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
        self._positions = {id(value): at for at, value in enumerate(values) if isinstance(value, torch.Tensor)}
        # By id of a tensor: the inputs that it comes from, and those of them that have passed no weights.
        self._sources = {key: frozenset({at}) for key, at in self._positions.items()}
        self._raw = dict(self._sources)
        self._read_directly: set[int] = set()

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        self._names = {module: name for name, module in model.named_modules()}
        layers = [each for each in self._names if not any(each.children()) or isinstance(each, nn.MultiheadAttention)]
        layers = [each for each in layers if not isinstance(each, torch.jit.ScriptModule)]
        handles = [each.register_forward_pre_hook(self._before, with_kwargs=True) for each in layers]
        handles += [each.register_forward_hook(self._after) for each in layers]
        try:
            with self:
                yield
        finally:
            for handle in handles:
                handle.remove()
            self._attempt.elements_made = self._elements_made[True] or self._elements_made[False]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = tensors_in([args, list((kwargs or {}).values())])
        self._hosting.before(function, tensors)
        keys = list(map(id, tensors))
        sources, raw = (
            frozenset().union(*(known.get(key, ()) for key in keys)) for known in (self._sources, self._raw)
        )
        self._attempt.suspects = sources or self._attempt.suspects
        if not self._attempt.layer:
            self._attempt.widths = None
            if sources and getattr(function, "__name__", "") in ("view", "reshape"):
                self._note_flattening(args[0], args[1] if len(args) == 2 else args[1:])
        result = function(*args, **(kwargs or {}))
        for each in tensors_in(result):
            self._sources[id(each)], self._raw[id(each)] = sources, raw
            if type(each) is torch.Tensor and id(each) not in keys and base_of(each) is None:
                self._elements_made[each.requires_grad] += each.numel()
        return result

    def _note_flattening(self, tensor: torch.Tensor, shape: Any) -> None:
        if not isinstance(shape, tuple | list) or tensor.dim() < 2 or len(tensor) != self._batch:
            return
        states_input = len(shape) > 2 and shape[0] == -1 and self._positions.get(id(tensor)) == 0
        if states_input and (rows := tensor.numel() // max(1, math.prod(shape[1:]))) != self._batch:
            self._attempt.folded_rows, self._attempt.reshaped_to = rows, tuple(shape[1:])
        if len(shape) != 2 or tensor.dim() < 3:
            return
        got, wanted = math.prod(tensor.shape[1:]), shape[1]
        if isinstance(wanted, int) and wanted > tensor.shape[-1] and got != wanted:
            self._attempt.widths = (got, wanted)
            self._attempt.folded_rows = tensor.numel() // wanted

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        attempt = self._attempt
        attempt.layer, attempt.layer_name, attempt.widths = layer, self._names[layer], None
        attempt.layer_calls += 1
        tensor = next(iter(tensors_in([args, list(kwargs.values())])), None)
        if tensor is None or tensor.is_nested:
            return
        attempt.raw_inputs = self._raw.get(id(tensor), frozenset())
        attempt.widths = _widths(layer, tensor)
        attempt.elements += tensor.numel()
        _refuse_unbatched(layer, tensor, self._batch)
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention) and tensor.dim() == 3:
            rows, steps = tensor.shape[:2] if layer.batch_first else tensor.shape[1::-1]
            attempt.runs_along_batch |= steps == self._batch != rows
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            self._note_table(tensor, layer.num_embeddings)

    def _note_table(self, ids: torch.Tensor, size: int) -> None:
        tables = self._attempt.table_sizes
        position = self._positions.get(id(ids), self._positions.get(id(base_of(ids))))
        if position is not None:
            self._read_directly.add(position)
            tables[position] = min(size, tables.get(position, size))
        for each in self._attempt.raw_inputs - self._read_directly:
            tables[each] = min(size, 2)  # the model computes ids from it, by adding offsets perhaps

    def _after(self, layer: nn.Module, _: Any, output: Any) -> None:
        attempt = self._attempt
        if any(each.dim() > 1 for each in layer.parameters()):  # a norm's weights change no width
            attempt.layers_done.add(self._names[layer])
            self._raw.update(dict.fromkeys(map(id, tensors_in(output)), frozenset()))
        attempt.layer, attempt.layer_name, attempt.widths, attempt.raw_inputs = None, "", None, frozenset()


def _widths(layer: nn.Module, tensor: torch.Tensor) -> tuple[int, int] | None:
    axes = {"in_features": -1, "input_size": -1, "embed_dim": -1, "in_channels": 1, "num_features": 1}
    for name, axis in axes.items():
        wanted = getattr(layer, name, None)
        if isinstance(wanted, int) and tensor.dim() > 1 and 0 < wanted != tensor.shape[axis]:
            return tensor.shape[axis], wanted
    return None


def _refuse_unbatched(layer: nn.Module, tensor: torch.Tensor, batch: int) -> None:
    """A layer that takes a batch for one unbatched sample would run, and give a wrong figure."""
    is_sequence_layer = isinstance(layer, nn.RNNBase | nn.MultiheadAttention)
    if (isinstance(layer, ConvNd) and tensor.dim() == len(layer.kernel_size) + 1) or (
        is_sequence_layer and tensor.dim() == 2 and len(tensor) == batch
    ):
        raise models_fault(
            RuntimeError(f"{type(layer).__name__} got an input with no batch dimension: {tuple(tensor.shape)}")
        )

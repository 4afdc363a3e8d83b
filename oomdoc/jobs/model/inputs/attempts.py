"""Try one plan on a small batch, and note how far it got and which inputs are to blame."""

import contextlib
import dataclasses
import math
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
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
from oomdoc.jobs.plan import InputSpec, Plan
from oomdoc.system.errors import UsageError, models_fault
from oomdoc.watcher.failures import is_our_fault

Run = Callable[[nn.Module, Plan, Any], object]  # a forward pass and its loss; returns the output
Build = Callable[[Plan, int], Any]  # makes a batch


@dataclass
class Attempt:
    """What one call of the model with a plan's inputs showed.

    `Trier.attempt_at` makes one, and a `_Follower` fills it in during the call. Inputs go by their position in the
    plan. The fields about a layer are of the one that was running last.
    """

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
    """Calls a copy of the model with a plan's inputs, and returns an `Attempt` that says what happened.

    Planning makes one, and hands it to whatever finds the inputs: a feed, `plan_for_batch_hook` or a `Guesser`. Those
    call `attempt` for each plan. The search for the largest random path then calls `attempt_at`.
    """

    def __init__(
        self, model: nn.Module, build: Build, run: Run, batches: tuple[int, ...], left_on_host: frozenset[str]
    ) -> None:
        """A plan has to work at each of `batches`, since one number may match another dimension by chance."""
        self.model = model
        self.batches = batches
        self._build = build
        self._run = run
        self._left_on_host = left_on_host
        self.calls_differ = False  # a plan that worked went through more layers in one call than in another

    def attempt(self, plan: Plan) -> Attempt:
        """Try the plan at each batch size. Returns the first attempt that fails, or else the last."""
        keeps_batch = True
        layer_calls = set()
        for batch in self.batches:
            attempt = self.attempt_at(plan, batch)
            while attempt.error and attempt.plan != plan:  # an embedding turned out to be smaller
                plan = attempt.plan
                attempt = self.attempt_at(plan, batch)
            if attempt.error:
                return attempt
            plan = attempt.plan
            keeps_batch = keeps_batch and attempt.output_shape[:1] == (batch,)
            layer_calls.add(attempt.layer_calls)
        self.calls_differ |= len(layer_calls) > 1
        attempt.plan = dataclasses.replace(plan, keeps_batch=keeps_batch)
        return attempt

    def attempt_at(self, plan: Plan, batch: int) -> Attempt:
        """Call the model once. The attempt's plan has what was learned: limits for ids, and weights for the CPU."""
        attempt = Attempt(plan)
        hosting = Hosting(self.model, self._left_on_host)
        trained = [(weight, weight.requires_grad) for weight in self.model.parameters()]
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
        specs = tuple(_within_table(spec, attempt.table_sizes.get(index)) for index, spec in enumerate(plan.inputs))
        on_host = plan.on_host if attempt.error else hosting.names
        attempt.plan = dataclasses.replace(plan, inputs=specs, on_host=on_host)
        return attempt


def _within_table(spec: InputSpec, table_size: int | None) -> InputSpec:
    """Lower the limit of random ids to the size of the embedding that read them."""
    if table_size is None or not spec.limit or spec.fill != "random":
        return spec
    return dataclasses.replace(spec, limit=min(spec.limit, table_size))


class _Follower(TorchFunctionMode):
    """Follows each input through the operations and layers of one call, and fills in the `Attempt`.

    `Trier.attempt_at` makes one, and calls the model inside `following`. torch then calls `__torch_function__` for each
    operation, and `_before` and `_after` round each innermost layer.
    """

    def __init__(self, attempt: Attempt, data: Any, batch: int, hosting: Hosting) -> None:
        super().__init__()
        self._attempt = attempt
        self._batch = batch
        self._hosting = hosting
        self._elements_made = {True: 0, False: 0}  # by whether they need a gradient
        values: Iterable[Any] = [data]
        if isinstance(data, dict):
            values = data.values()
        elif isinstance(data, tuple):
            values = data
        self._positions = {
            id(value): position for position, value in enumerate(values) if isinstance(value, torch.Tensor)
        }
        # By id of a tensor: the inputs that it comes from, and those of them that have passed no weights.
        self._sources = {key: frozenset({position}) for key, position in self._positions.items()}
        self._raw = dict(self._sources)
        self._read_directly: set[int] = set()

    @contextlib.contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        self._names = {module: name for name, module in model.named_modules()}
        layers = [
            layer for layer in self._names if not any(layer.children()) or isinstance(layer, nn.MultiheadAttention)
        ]
        layers = [layer for layer in layers if not isinstance(layer, torch.jit.ScriptModule)]
        handles = [layer.register_forward_pre_hook(self._before, with_kwargs=True) for layer in layers]
        handles += [layer.register_forward_hook(self._after) for layer in layers]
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
        sources: frozenset[int] = frozenset().union(*(self._sources.get(key, ()) for key in keys))
        raw: frozenset[int] = frozenset().union(*(self._raw.get(key, ()) for key in keys))
        self._attempt.suspects = sources or self._attempt.suspects
        if not self._attempt.layer:
            self._attempt.widths = None
            if sources and getattr(function, "__name__", "") in ("view", "reshape"):
                self._note_flattening(args[0], args[1] if len(args) == 2 else args[1:])
        result = function(*args, **(kwargs or {}))
        for made in tensors_in(result):
            self._sources[id(made)] = sources
            self._raw[id(made)] = raw
            if type(made) is torch.Tensor and id(made) not in keys and base_of(made) is None:
                self._elements_made[made.requires_grad] += made.numel()
        return result

    def _note_flattening(self, tensor: torch.Tensor, shape: Any) -> None:
        """Note a reshape that expects samples of another size, and so would change the number of rows."""
        if not isinstance(shape, tuple | list) or tensor.dim() < 2 or len(tensor) != self._batch:
            return
        states_input = len(shape) > 2 and shape[0] == -1 and self._positions.get(id(tensor)) == 0
        if states_input:
            rows = tensor.numel() // max(1, math.prod(shape[1:]))
            if rows != self._batch:
                self._attempt.folded_rows = rows
                self._attempt.reshaped_to = tuple(shape[1:])
        if len(shape) != 2 or tensor.dim() < 3:
            return
        got = math.prod(tensor.shape[1:])
        wanted = shape[1]
        if isinstance(wanted, int) and wanted > tensor.shape[-1] and got != wanted:
            self._attempt.widths = (got, wanted)
            self._attempt.folded_rows = tensor.numel() // wanted

    def _before(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        attempt = self._attempt
        attempt.layer = layer
        attempt.layer_name = self._names[layer]
        attempt.widths = None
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
            attempt.runs_along_batch |= steps == self._batch and rows != self._batch
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            self._note_table(tensor, layer.num_embeddings)

    def _note_table(self, ids: torch.Tensor, size: int) -> None:
        tables = self._attempt.table_sizes
        position = self._positions.get(id(ids), self._positions.get(id(base_of(ids))))
        if position is not None:
            self._read_directly.add(position)
            tables[position] = min(size, tables.get(position, size))
        for raw_input in self._attempt.raw_inputs - self._read_directly:
            tables[raw_input] = min(size, 2)  # the model computes ids from it, by adding offsets perhaps

    def _after(self, layer: nn.Module, _: Any, output: Any) -> None:
        attempt = self._attempt
        if any(weight.dim() > 1 for weight in layer.parameters()):  # a norm's weights change no width
            attempt.layers_done.add(self._names[layer])
            self._raw.update(dict.fromkeys(map(id, tensors_in(output)), frozenset()))
        attempt.layer = None
        attempt.layer_name = ""
        attempt.widths = None
        attempt.raw_inputs = frozenset()


def _widths(layer: nn.Module, tensor: torch.Tensor) -> tuple[int, int] | None:
    """The features or channels that the layer got, and those that it takes, if they differ."""
    axes = {"in_features": -1, "input_size": -1, "embed_dim": -1, "in_channels": 1, "num_features": 1}
    for name, axis in axes.items():
        wanted = getattr(layer, name, None)
        if isinstance(wanted, int) and tensor.dim() > 1 and wanted > 0 and wanted != tensor.shape[axis]:
            return tensor.shape[axis], wanted
    return None


def _refuse_unbatched(layer: nn.Module, tensor: torch.Tensor, batch: int) -> None:
    """Fail if the layer would take the batch for one unbatched sample. It would run, and give a wrong figure."""
    is_sequence_layer = isinstance(layer, nn.RNNBase | nn.MultiheadAttention)
    is_one_image = isinstance(layer, ConvNd) and tensor.dim() == len(layer.kernel_size) + 1
    is_one_sequence = is_sequence_layer and tensor.dim() == 2 and len(tensor) == batch
    if is_one_image or is_one_sequence:
        raise models_fault(
            RuntimeError(f"{type(layer).__name__} got an input with no batch dimension: {tuple(tensor.shape)}")
        )

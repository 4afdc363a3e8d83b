"""Keeps what the allocator's history lacks: the phases of each step, and which tensor is what."""

import inspect
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import nn

from oomdoc.compat.modules import COMPILED_PREFIX, has_children
from oomdoc.compat.tensors import tree_leaves
from oomdoc.engines.meter import Meter
from oomdoc.watcher.attribution.attention_log import FallbackLog
from oomdoc.watcher.attribution.host import host_bytes
from oomdoc.watcher.attribution.markers import ModuleMarkers
from oomdoc.watcher.attribution.precedents import Precedents
from oomdoc.watcher.attribution.sharding import master_weights
from oomdoc.watcher.stack_sampling import StackSampling
from oomdoc.watcher.steps.phases import SETUP
from oomdoc.watcher.weights import scales_of, weights_in

# These are judgements that bound the recorder's own memory in a long job.
MAX_MARKS = 20_000  # and as many labels of inputs and gradients
_MAX_NAMES = 200_000  # past this, those of earlier models are forgotten
_MAX_STATE_LABELS = 24  # `label_state` adds three, so these are its last eight calls
# transformers' and diffusers', timm's, and MONAI's
_CHECKPOINTING_SWITCHES = ("gradient_checkpointing", "grad_checkpointing", "use_checkpoint")

Owned = Sequence[tuple[torch.Tensor, torch.Tensor | None]]  # each with the parameter or buffer that it belongs to


class Mark(NamedTuple):
    """The start of a phase, at one reading of the allocator's clock."""

    clock: int
    phase: str
    step: int


class Label(NamedTuple):
    """Says what the blocks at some addresses were, at one reading of the clock."""

    clock: int
    category: str
    tensors: list[tuple[int, int | None, torch.Size, torch.dtype]]  # address, id of its parameter, shape, dtype

    @staticmethod
    def of(meter: Meter, category: str, tensors: Owned) -> "Label":
        found = [
            (address, None if owner is None else id(owner), tensor.shape, tensor.dtype)
            for tensor, owner in tensors
            if not tensor.is_nested
            for address in meter.addresses_of(tensor)
        ]
        return Label(meter.clock(), category, found)


class Follower(Protocol):
    """Hears of each mark and label, so as to keep them for other cards. See `OtherCards`."""

    def mark(self, phase: str, step: int) -> None: ...
    def label(self, category: str, tensors: Owned) -> None: ...


class ModuleName(NamedTuple):
    name: str
    type: str
    has_children: bool
    other_names: tuple[str, ...] = ()  # of a module that several others share


class Recorder:
    """Turns on the allocator's history, and keeps the marks, labels and names that explain it.

    `Watcher` makes one, which starts recording, and calls `mark` at each phase. `ModelsInUse` and `StepInputs` label
    the tensors that they know. A `History` may be made from it at any time until `stop`.
    """

    def __init__(self, meter: Meter, max_events: int, stack_sampling: StackSampling | None) -> None:
        self.meter = meter
        self.stack_sampling = stack_sampling
        self.marks: deque[Mark] = deque([Mark(0, SETUP, 0)], maxlen=MAX_MARKS)
        self.labels: deque[Label] = deque()
        self.state_labels: deque[Label] = deque(maxlen=_MAX_STATE_LABELS)
        self.names: dict[int, ModuleName] = {}  # by the id of a module, or of one of its tensors
        self.markers = ModuleMarkers()
        self.library_blocks: set[tuple[int, int]] = set()  # address and bytes of the workspaces that stay
        self.host_bytes = 0
        self.has_several_optimizers = False  # which take turns, as in a GAN
        self.setup_blocks: set[tuple[int, int]] | None = None  # address and bytes of those from before step 1
        self.checkpointed_modules: dict[int, tuple[str, bool]] = {}  # by id: its type, and whether it was training
        self.precedents = Precedents()
        self.fallbacks = FallbackLog()
        self.spare_weights: set[int] = set()  # the addresses of those of models that are never called
        self.stand_ins: Mapping[int, int] = {}  # as in the `Observations`
        self.follower: Follower | None = None
        self.model_methods: set[tuple[str, str]] = set()  # the file and name of each, for modules with weights
        self._max_events = max_events
        meter.start_history(max_events)
        meter.start_logging_operations()

    def stop(self) -> None:
        self.meter.stop_logging_operations()
        self.meter.stop_history()
        self.fallbacks.stop()

    @property
    def phase(self) -> str:
        return self.marks[-1].phase

    def mark(self, phase: str, step: int, clock: int) -> None:
        if self.marks[-1][1:] != (phase, step):
            self.marks.append(Mark(clock, phase, step))
            if self.follower:
                self.follower.mark(phase, step)

    def note_checkpointing(self, model: nn.Module) -> None:
        """Note which modules have checkpointing switched on, as the model is about to run with gradients."""
        for module in model.modules():
            if any(vars(module).get(name) is True for name in _CHECKPOINTING_SWITCHES):
                self.checkpointed_modules[id(module)] = (type(model).__name__, module.training)
            else:
                self.checkpointed_modules.pop(id(module), None)

    def label_inputs(self, batch: object) -> None:
        tensors = ((leaf, None) for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor))
        self._add(self._label("inputs", tensors))

    def label_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        gradients = ((weight.grad, weight) for weight in parameters if weight.is_leaf and weight.grad is not None)
        self._add(self._label("gradients", gradients))

    def label_bucket(self, bucket: torch.Tensor) -> None:
        """Label one of DDP's buckets, which holds a copy of some gradients."""
        self._add(self._label("gradients", [(bucket, None)]))

    def note_spare_models(self, models: Iterable[nn.Module]) -> None:
        """Note the weights of models that are never called, such as a moving average.

        They get no label, since a finding may yet call them a leak or idle.
        """
        for model in models:
            for weight in model.parameters():
                self.spare_weights.update(self.meter.addresses_of(weight))

    def label_state(self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Label what lasts, and learn the modules' names. Both stay known after the model is gone."""
        self._learn_names(models)
        if not self.checkpointed_modules:
            for model in models:
                self.note_checkpointing(model)
        modules = [module for model in models for module in model.modules()]
        parameters = [weight for module in modules for weight in module.parameters(recurse=False)]
        states = []
        for optimizer in optimizers:
            parameters += weights_in(optimizer)
            states += [(leaf, key) for key, state in optimizer.state.items() for leaf in tree_leaves(state)]
        masters = {id(master): master for master in master_weights(modules, optimizers)}
        states += [(master, master) for master in masters.values()]
        parameters = [weight for weight in parameters if not nn.parameter.is_lazy(weight) and id(weight) not in masters]
        scales = [pair for module in modules for pair in scales_of(module)]
        self.label_gradients(parameters)
        self.state_labels += [
            self._label("buffers", ((buffer, buffer) for module in modules for buffer in other_tensors(module))),
            self._label("optimizer", ((leaf, key) for leaf, key in states if isinstance(leaf, torch.Tensor))),
            self._label("parameters", [*((weight, weight) for weight in parameters), *scales]),
        ]

    def note_host_bytes(self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Note what is kept off the card, once the job is at work. Before and after, it may be for other reasons."""
        if self.phase != SETUP:
            modules = [module for model in models for module in model.modules()]
            self.host_bytes = max(self.host_bytes, host_bytes(modules, optimizers))

    def _label(self, category: str, tensors: Iterable[tuple[torch.Tensor, torch.Tensor | None]]) -> Label:
        """Make a label for tensors that are alive now, each with the parameter or buffer that it belongs to."""
        tensors = list(tensors)
        if self.follower:
            self.follower.label(category, tensors)
        return Label.of(self.meter, category, tensors)

    def _add(self, label: Label) -> None:
        self.labels.append(label)
        while label.clock - self.labels[0].clock > self._max_events // 2 or len(self.labels) > MAX_MARKS:
            self.labels.popleft()  # its blocks have left the history

    def _learn_names(self, models: Sequence[nn.Module]) -> None:
        names: dict[int, ModuleName] = {}
        other_names: dict[int, list[str]] = defaultdict(list)
        with_weights = [model for model in models if next(model.parameters(), None) is not None]
        for model in with_weights or models:
            root = type(model).__name__
            for path, module in model.named_modules(remove_duplicate=False):
                path = path.removeprefix(COMPILED_PREFIX).lstrip(".")
                if not path:
                    name = root
                elif len(with_weights) > 1:
                    name = f"{root}.{path}"
                else:
                    name = path
                entry = names.setdefault(id(module), ModuleName(name, type(module).__name__, has_children(module)))
                if name != entry.name:
                    other_names[id(module)].append(name)
                for tensor in [*module.parameters(recurse=False), *other_tensors(module)]:
                    names.setdefault(id(tensor), entry)
        kinds = {type(module) for model in with_weights for module in model.modules()}
        self.model_methods |= {method for kind in kinds for method in _methods_of(kind)}
        names |= {key: names[key]._replace(other_names=tuple(others)) for key, others in other_names.items()}
        earlier_names = self.names if len(self.names) < _MAX_NAMES else {}
        self.names = earlier_names | names


def _methods_of(kind: type) -> Iterator[tuple[str, str]]:
    """The file and name of each method of a class, with those that it inherits."""
    for base in kind.__mro__:
        for value in filter(inspect.isfunction, vars(base).values()):
            method = inspect.unwrap(value)
            if inspect.isfunction(method):
                yield method.__code__.co_filename, method.__code__.co_name


def other_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    """A module's own buffers, and the constants that it keeps as plain attributes."""
    for value in [*module.buffers(recurse=False), *vars(module).values()]:
        if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and not value.requires_grad:
            yield value

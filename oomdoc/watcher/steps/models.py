"""A script's models: which there are, how large, and which one is trained."""

import weakref
from collections.abc import Collection, Iterable

import torch
from torch import nn

from oomdoc.compat.distributed import flat_parameter_elements
from oomdoc.compat.modules import is_initialised, uncompiled
from oomdoc.record.schema import OtherModel
from oomdoc.system.heap import instances_of
from oomdoc.watcher.weights import count_parameters, optimized_weights

_MAX_SEARCHES = 8  # each walks the whole heap
_MAX_OTHERS = 20  # models besides the trained one. A judgement that bounds the record
_WRAPPERS = ("DataParallel", "DeepSpeedEngine")


class ModelList:
    """Finds a script's whole models, and counts their parameters. It holds none of them alive.

    `ModelsInUse` makes one. It calls `search` for each new model, and `count` for each new model or optimizer.
    `conclude` reads `parameters` and `others`.
    """

    def __init__(self) -> None:
        self.parameters = 0  # of the largest model that was trained or, if none was, called
        self.others: tuple[OtherModel, ...] = ()
        self._has_trained = False
        self._searches = 0
        self._found: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def search(self) -> bool:
        """Search the heap for whole models, since a script may call only their parts, as `vae.encode` does.

        Returns False, without searching, once it has searched too often.
        """
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            return False
        self._found.update({id(model): model for model in outermost(live_modules()) if _is_on_a_card(model)})
        return True

    @property
    def found(self) -> list[nn.Module]:
        return list(self._found.values())

    def whole_models(self, called: Collection[nn.Module]) -> list[nn.Module]:
        """The models that were called, in whole or in part."""
        keys = set(map(id, called))
        owners = [model for model in list(self._found.values()) if not keys.isdisjoint(map(id, model.modules()))]
        return outermost([*called, *owners])

    def spare_models(self, called: Collection[nn.Module]) -> list[nn.Module]:
        """The models on a card of which no part was called."""
        in_use = set(map(id, self.whole_models(called)))
        return [model for key, model in list(self._found.items()) if key not in in_use]

    def count(self, called: Collection[nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Update `parameters` and `others`. Modules that one optimizer trains together count as one model."""
        models = outermost([*called, *self._found.values()])
        weights = {id(model): set(map(id, model.parameters())) for model in models}
        candidates = []
        all_averages: list[nn.Module] = []
        for optimizer in optimizers:
            trained = optimized_weights([optimizer])
            if parts := [model for model in models if not weights[id(model)].isdisjoint(trained)]:
                in_parts = set().union(*(weights[id(part)] for part in parts))
                loose = [weight for key, weight in trained.items() if key not in in_parts]
                averages = [average for part in parts for average in _averages_in(part, trained)]
                candidates.append((_parameters_of(parts) - _parameters_of(averages) + count_parameters(loose), parts))
                all_averages += averages
        is_trained = bool(candidates)
        if not is_trained:
            candidates = [(_parameters_of([model]), [model]) for model in self.whole_models(called)]
        parameters, parts = max(candidates, key=lambda candidate: candidate[0], default=(0, []))
        if (is_trained, parameters) >= (self._has_trained, self.parameters):
            own = set().union(*(weights.get(id(part), ()) for part in parts))
            others = [OtherModel(_name(model), _parameters_of([model])) for model in models if weights[id(model)] - own]
            others += [OtherModel(_name(average), _parameters_of([average])) for average in outermost(all_averages)]
            others.sort(key=lambda other: -other.parameters)
            self._has_trained = is_trained
            self.parameters = parameters
            self.others = tuple(others[:_MAX_OTHERS])


def live_modules() -> list[nn.Module]:
    """Find every module in the process. This is costly, since it walks the whole heap."""
    return [value for value in instances_of(nn.Module) if is_initialised(value)]


def outermost(modules: Collection[nn.Module]) -> list[nn.Module]:
    """Those of these modules that lie in none of the others, each once."""
    inner = {id(child) for module in _with_parts(modules) for child in module.children()}
    distinct = {id(module): module for module in modules}
    return [module for key, module in distinct.items() if key not in inner]


def _with_parts(modules: Iterable[nn.Module]) -> Iterable[nn.Module]:
    """These modules and all those inside them, each once."""
    found: dict[int, nn.Module] = {}
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if id(module) not in found:
            found[id(module)] = module
            waiting += module.children()
    return found.values()


def _averages_in(model: nn.Module, trained: Collection[int]) -> list[nn.Module]:
    """The model's attributes that are untrained copies of a trained one, as a moving average or a target network is.

    A row of equal layers, of which the first are frozen, has numbers for names.
    """
    parts = [part for name, part in model.named_children() if not name.isdigit()]
    shapes = {id(part): [weight.shape for weight in sized_weights(part)] for part in parts}
    is_trained = {id(part): any(id(weight) in trained for weight in part.parameters()) for part in parts}
    frozen = [part for part in parts if not any(weight.requires_grad for weight in part.parameters())]
    originals = [shapes[id(part)] for part in parts if is_trained[id(part)] and list(part.children())]
    return [part for part in frozen if shapes[id(part)] in originals]


def sized_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if not nn.parameter.is_lazy(weight)]


def _is_on_a_card(model: nn.Module) -> bool:
    return any(weight.is_cuda for weight in model.parameters())


def _parameters_of(models: list[nn.Module]) -> int:
    flat_elements, rest = flat_parameter_elements(models)
    return flat_elements + count_parameters(rest)


def _name(model: nn.Module) -> str:
    model = uncompiled(model)
    inner = getattr(model, "module", None) if type(model).__name__.endswith(_WRAPPERS) else None
    return _name(inner) if isinstance(inner, nn.Module) else type(model).__name__

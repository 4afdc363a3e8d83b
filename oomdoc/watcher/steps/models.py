"""A script's models: which there are, how large, and which one is trained."""

import gc
import weakref
from collections.abc import Collection, Iterable

import torch
from torch import nn

from oomdoc.compat.distributed import flat_parameter_elements
from oomdoc.compat.modules import is_initialised, uncompiled
from oomdoc.record.schema import OtherModel
from oomdoc.watcher.weights import count_parameters, optimized_weights

_MAX_SEARCHES = 8  # each walks the whole heap
_MAX_OTHERS = 20
_WRAPPERS = ("DataParallel", "DeepSpeedEngine")


class ModelList:
    def __init__(self) -> None:
        self.parameters = 0  # of the largest model that was trained or, if none was, called
        self.others: tuple[OtherModel, ...] = ()
        self._has_trained, self._searches = False, 0
        self._found: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def search(self) -> bool:
        """For whole models, since a script may call only their parts, as `vae.encode` does. False if it did not."""
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            return False
        self._found.update({id(each): each for each in outermost(live_modules()) if _is_on_a_card(each)})
        return True

    def whole_models(self, called: Collection[nn.Module]) -> list[nn.Module]:
        """Those that were called, in whole or in part."""
        keys = set(map(id, called))
        owners = [each for each in list(self._found.values()) if not keys.isdisjoint(map(id, each.modules()))]
        return outermost([*called, *owners])

    def spare_models(self, called: Collection[nn.Module]) -> list[nn.Module]:
        in_use = set(map(id, self.whole_models(called)))
        return [model for key, model in list(self._found.items()) if key not in in_use]

    def count(self, called: Collection[nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Modules that one optimizer trains together are one model."""
        models = outermost([*called, *self._found.values()])
        weights = {id(model): set(map(id, model.parameters())) for model in models}
        candidates = []
        for optimizer in optimizers:
            trained = optimized_weights([optimizer])
            if parts := [model for model in models if not weights[id(model)].isdisjoint(trained)]:
                loose = [each for key, each in trained.items() if not any(key in weights[id(one)] for one in parts)]
                candidates.append((_parameters_of(parts) + count_parameters(loose), parts))
        is_trained = bool(candidates)
        candidates = candidates or [(_parameters_of([each]), [each]) for each in self.whole_models(called)]
        parameters, parts = max(candidates, key=lambda candidate: candidate[0], default=(0, []))
        if (is_trained, parameters) >= (self._has_trained, self.parameters):
            own = set().union(*(weights.get(id(each), ()) for each in parts))
            others = [OtherModel(_name(each), _parameters_of([each])) for each in models if weights[id(each)] - own]
            others.sort(key=lambda each: -each.parameters)
            self._has_trained, self.parameters, self.others = is_trained, parameters, tuple(others[:_MAX_OTHERS])


def live_modules() -> list[nn.Module]:
    """It walks the whole heap."""
    return [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and is_initialised(each)]


def outermost(modules: Collection[nn.Module]) -> list[nn.Module]:
    inner = {id(child) for module in _with_parts(modules) for child in module.children()}
    return [module for key, module in {id(each): each for each in modules}.items() if key not in inner]


def _with_parts(modules: Iterable[nn.Module]) -> Iterable[nn.Module]:
    """Each once, however many of them it lies in."""
    found: dict[int, nn.Module] = {}
    waiting = list(modules)
    while waiting:
        if id(module := waiting.pop()) not in found:
            found[id(module)] = module
            waiting += module.children()
    return found.values()


def _is_on_a_card(model: nn.Module) -> bool:
    return any(each.is_cuda for each in model.parameters())


def _parameters_of(models: list[nn.Module]) -> int:
    flat_elements, rest = flat_parameter_elements(models)
    return flat_elements + count_parameters(rest)


def _name(model: nn.Module) -> str:
    model = uncompiled(model)
    inner = getattr(model, "module", None) if type(model).__name__.endswith(_WRAPPERS) else None
    return _name(inner) if isinstance(inner, nn.Module) else type(model).__name__

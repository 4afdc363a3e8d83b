"""A model's repeated blocks, for checkpointing and for sharding."""

import itertools
from collections import defaultdict

from torch import nn

from oomdoc.watcher.weights import count_parameters

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_ENOUGH_BLOCKS = 6


def pick_blocks(model: nn.Module) -> tuple[str, ...]:
    """The repeated blocks that make up most of the model or, failing those, stretches of its longest Sequential."""
    total = max(1, _weights(model))
    by_class: dict[str, list[nn.Module]] = defaultdict(list)
    for module in itertools.islice(model.modules(), 1, None):
        is_block = _weights(module) and any(module.children()) and type(module) not in (nn.Sequential, *_NEVER_CALLED)
        if is_block and not isinstance(module, _NEVER_CALLED):
            by_class[type(module).__name__].append(module)
    shares = {name: sum(map(_weights, _outermost(each))) / total for name, each in by_class.items() if len(each) > 1}
    if shares and (best := max(shares.values())) > 0.1:
        major = [name for name in shares if shares[name] >= 0.6 * best]
        many = [name for name in major if len(by_class[name]) >= _ENOUGH_BLOCKS]
        chosen = (
            min(many, key=lambda name: (len(by_class[name]), -shares[name]))
            if many
            else max(major, key=lambda name: (len(by_class[name]), shares[name]))
        )
        return (chosen,)
    sequences = [(name, each) for name, each in model.named_modules() if _is_plain_sequence(each)]
    name, layers = max(sequences, key=lambda item: len(item[1]), default=("", []))  # type: ignore[arg-type]
    starts = [index for index, layer in enumerate(layers) if _weights(layer)]  # never at an in-place activation
    if len(starts) < 3:
        return ()
    return (f"{name}@{','.join(map(str, sorted({0, *starts[:: max(1, round(len(starts) ** 0.5) - 1)]})))}",)


def pick_shards(model: nn.Module, blocks: tuple[str, ...]) -> tuple[str, ...]:
    """The class of the repeated blocks or, failing those, the classes of the layers that are stacked."""
    if blocks and "@" not in blocks[0]:
        return blocks
    stacks = [each for each in model.modules() if isinstance(each, nn.Sequential | nn.ModuleList)]
    layers = [each for stack in stacks for each in stack if not isinstance(each, nn.ModuleList | nn.ModuleDict)]
    return tuple(sorted({type(each).__name__ for each in layers if any(part.dim() > 1 for part in each.parameters())}))


def _is_plain_sequence(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _weights(module: nn.Module) -> int:
    return count_parameters(module.parameters())


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if id(module) not in inner]

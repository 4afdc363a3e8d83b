"""A model's repeated blocks, for checkpointing and for sharding."""

import itertools
from collections import defaultdict

from torch import nn

from oomdoc.watcher.weights import count_parameters

_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
# These four are judgements. Checkpointing saves little unless the blocks are many and hold much of the model.
_ENOUGH_BLOCKS = 6
_LEAST_BLOCK_SHARE = 0.1  # of the model's parameters, in the class of block that has the most
_MAJOR_BLOCK_SHARE = 0.6  # of what that class has. Any class with as much may be chosen
_LEAST_LAYERS = 3  # with weights, for a Sequential to be cut into stretches


def pick_blocks(model: nn.Module) -> tuple[str, ...]:
    """The repeated blocks that make up most of the model or, failing those, stretches of its longest Sequential."""
    return _repeated_blocks(model) or _stretches_of_sequential(model)


def _repeated_blocks(model: nn.Module) -> tuple[str, ...]:
    """The name of one class: the rarest that has enough instances or, failing that, the commonest."""
    total = max(1, _weights(model))
    by_class: dict[str, list[nn.Module]] = defaultdict(list)
    for module in itertools.islice(model.modules(), 1, None):
        is_block = _weights(module) and any(module.children()) and type(module) is not nn.Sequential
        if is_block and not isinstance(module, _NEVER_CALLED):
            by_class[type(module).__name__].append(module)
    shares = {
        name: sum(map(_weights, _outermost(blocks))) / total for name, blocks in by_class.items() if len(blocks) > 1
    }
    best_share = max(shares.values(), default=0)
    if best_share <= _LEAST_BLOCK_SHARE:
        return ()
    major = [name for name in shares if shares[name] >= _MAJOR_BLOCK_SHARE * best_share]
    numerous = [name for name in major if len(by_class[name]) >= _ENOUGH_BLOCKS]
    if numerous:
        return (min(numerous, key=lambda name: (len(by_class[name]), -shares[name])),)
    return (max(major, key=lambda name: (len(by_class[name]), shares[name])),)


def _stretches_of_sequential(model: nn.Module) -> tuple[str, ...]:
    """The longest Sequential's name and a count of stretches for `checkpoint_sequential`, as in `features/4`."""
    sequences = [(name, module) for name, module in model.named_modules() if _is_plain_sequence(module)]
    name, layers = max(sequences, key=lambda item: len(item[1]), default=("", []))  # type: ignore[arg-type]
    with_weights = sum(1 for layer in layers if _weights(layer))
    if with_weights < _LEAST_LAYERS:
        return ()

    def can_cut(count: int) -> bool:
        """Whether no stretch starts by changing its input, which the checkpoint has to keep."""
        length = len(layers) // count
        starts = (list(layers)[index * length] for index in range(1, count - 1))
        firsts = (next(part for part in start.modules() if not any(part.children())) for start in starts)
        # The last stretch takes all that is left over, and is not checkpointed.
        is_even = len(layers) - (count - 1) * length <= max(2 * length, len(layers) / 3)
        return is_even and not any(getattr(first, "inplace", False) for first in firsts)

    best = with_weights / max(1, round(with_weights**0.5) - 1)  # memory is least near the square root
    return (f"{name}/{min(filter(can_cut, range(2, len(layers) + 1)), key=lambda count: abs(count - best))}",)


def pick_shards(model: nn.Module, blocks: tuple[str, ...]) -> tuple[str, ...]:
    """The class of the repeated blocks or, failing those, the classes of the layers that are stacked."""
    if blocks and "/" not in blocks[0]:
        return blocks
    stacks = [module for module in model.modules() if isinstance(module, nn.Sequential | nn.ModuleList)]
    layers = [layer for stack in stacks for layer in stack if not isinstance(layer, nn.ModuleList | nn.ModuleDict)]
    with_matrices = [layer for layer in layers if any(weight.dim() > 1 for weight in layer.parameters())]
    return tuple(sorted({type(layer).__name__ for layer in with_matrices}))


def _is_plain_sequence(module: nn.Module) -> bool:
    """`checkpoint_sequential` would run a layer only once, however often it stands in the sequence."""
    is_plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return is_plain and len(list(module.children())) == len(module)  # type: ignore[arg-type]


def _weights(module: nn.Module) -> int:
    return count_parameters(module.parameters())


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {id(part) for module in modules for part in module.modules() if part is not module}
    return [module for module in modules if id(module) not in inner]

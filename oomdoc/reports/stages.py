"""The layers' memory by stage, such as `layer1`, and by part of a repeated block, such as `mlp`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Record
from oomdoc.system.units import format_bytes

Layer = tuple[tuple[str, ...], int]  # the parts of its name, and its own bytes

_DOMINANT_SHARE = 0.7  # a part that holds this much says little, so its own parts are ranked instead
_LEAST_BLOCKS, _MANY_BLOCKS = 3, 8
_LEAST_LIKENESS = 0.7  # of the smallest block's bytes to the largest's; else they are stages, and are ranked apart


@dataclass(frozen=True)
class Part:
    name: str
    bytes: int
    share: float


@dataclass(frozen=True)
class Ranking:
    title: str
    parts: tuple[Part, ...]

    def sentence(self, width: int) -> str:
        """With as many parts as there is room for."""
        said = [f"{each.name} {each.share:.0%}" for each in self.parts if each.share >= 0.005]
        forms = (f"{self.title}: {', '.join(said[:count])}" for count in range(len(said), 0, -1))
        return next((each for each in forms if len(each) <= width), f"{self.title}: {', '.join(said[:1])}")


def rankings(record: Record) -> list[Ranking]:
    """The stages; then, if some are repeated blocks, the parts of the largest of those."""
    layers = [(tuple(each.name.split(".")), each.bytes) for each in record.modules if each.bytes > 0]
    stages = _stages(layers)
    if not any(len(each) > 1 for each in stages.values()):  # so the list of layers says it all
        return []
    title = f"By stage, of {format_bytes(_bytes_of(layers))} in layers"
    found = [Ranking(title, _ranked(stages))] if len(stages) > 1 else []
    largest = sorted(stages, key=lambda each: -_bytes_of(stages[each]))[:3]
    return found + [ranking for each in largest for ranking in _inside_blocks(each, stages[each])][:1]


def _stages(layers: Sequence[Layer]) -> dict[tuple[str, ...], list[Layer]]:
    name: tuple[str, ...] = ()
    stages = {name: list(layers)}
    while layers and name[-1:] != ("*",) and any(len(parts) > len(name) for parts, _ in stages[name]):
        stages |= _children(name, stages.pop(name))
        name = max(stages, key=lambda each: _bytes_of(stages[each]))
        if _bytes_of(stages[name]) < _DOMINANT_SHARE * _bytes_of(layers):
            break
    return stages


def _children(name: tuple[str, ...], layers: Sequence[Layer]) -> dict[tuple[str, ...], list[Layer]]:
    """One level down. Blocks that are alike count as one child, `*`."""
    children: dict[tuple[str, ...], list[Layer]] = defaultdict(list)
    for layer in layers:
        children[layer[0][: len(name) + 1]].append(layer)
    blocks = _blocks(children)
    sizes = sorted(_bytes_of(children[each]) for each in blocks)
    # Part way through backward, some blocks have let go already, so the smaller half is not looked at.
    if len(blocks) >= _MANY_BLOCKS:
        sizes.pop()  # nor the one that is running, which holds all the temporaries
    if len(blocks) >= _LEAST_BLOCKS and sizes[len(blocks) // 2] >= _LEAST_LIKENESS * sizes[-1]:
        all_blocks = (*name, "*")
        children[all_blocks] = [layer for each in blocks for layer in children.pop(each)]
    return dict(children)


def _blocks(children: dict[tuple[str, ...], list[Layer]]) -> list[tuple[str, ...]]:
    """The numbered children that have layers of their own."""
    return [
        name
        for name, members in children.items()
        if name[-1].isdigit() and any(len(parts) > len(name) for parts, _ in members)
    ]


def _inside_blocks(stage: tuple[str, ...], layers: Sequence[Layer]) -> list[Ranking]:
    """The parts of the first numbered blocks in a stage, summed over those blocks."""
    depth = len(stage) - (stage[-1] == "*")
    lists: Counter[tuple[str, ...]] = Counter()
    for parts, size in layers:
        if (at := next((at for at in range(depth, len(parts) - 1) if parts[at].isdigit()), None)) is not None:
            lists[parts[:at]] += size
    owner = max(lists, key=lists.__getitem__, default=stage)
    at, numbers = len(owner), set()
    inside: dict[tuple[str, ...], list[Layer]] = defaultdict(list)
    for parts, size in layers:
        if parts[:at] == owner and len(parts) > at + 1 and parts[at].isdigit():
            numbers.add(parts[at])
            inside[parts[at + 1 : at + 2]].append((parts, size))
    if len(numbers) < 2 or len(inside) < 2:
        return []
    return [Ranking(f"In {'.'.join([*owner, '*'])} ({len(numbers)} blocks)", _ranked(inside))]


def _ranked(groups: dict[tuple[str, ...], list[Layer]]) -> tuple[Part, ...]:
    total_bytes = sum(map(_bytes_of, groups.values()))
    parts = (Part(".".join(name), _bytes_of(each), _bytes_of(each) / total_bytes) for name, each in groups.items())
    return tuple(sorted(parts, key=lambda each: -each.bytes))


def _bytes_of(layers: Sequence[Layer]) -> int:
    return sum(size for _, size in layers)

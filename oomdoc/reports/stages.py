"""The layers' memory by stage, such as `layer1`, and by part of a repeated block, such as `mlp`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Record
from oomdoc.system.units import format_bytes

Layer = tuple[tuple[str, ...], int]  # the parts of its name, and its own bytes

# These are all judgements of what makes a ranking worth reading.
_DOMINANT_SHARE = 0.7  # a part that holds this much says little, so its own parts are ranked instead
_LEAST_BLOCKS = 3  # numbered children, for them to count as one repeated block
_MANY_BLOCKS = 8  # enough to leave the largest out when they are compared
_SEARCHED_STAGES = 3  # the largest, in which repeated blocks are looked for
_LEAST_SHOWN_SHARE = 0.005  # less would print as 0%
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
        """Put the ranking on one line, with as many parts as there is room for, and at least one."""
        shown = [f"{part.name} {part.share:.0%}" for part in self.parts if part.share >= _LEAST_SHOWN_SHARE]
        for count in range(len(shown), 1, -1):
            line = f"{self.title}: {', '.join(shown[:count])}"
            if len(line) <= width:
                return line
        return f"{self.title}: {', '.join(shown[:1])}"


def rankings(record: Record) -> list[Ranking]:
    """Rank the stages and then, if some are repeated blocks, the parts of the largest of those."""
    layers = [(tuple(module.name.split(".")), module.bytes) for module in record.modules if module.bytes > 0]
    stages = _stages(layers)
    if not any(len(members) > 1 for members in stages.values()):  # so the list of layers says it all
        return []
    title = f"By stage, of {format_bytes(_bytes_of(layers))} in layers"
    found = [Ranking(title, _ranked(stages))] if len(stages) > 1 else []
    largest_first = sorted(stages, key=lambda stage: -_bytes_of(stages[stage]))
    for stage in largest_first[:_SEARCHED_STAGES]:
        if inside := _inside_blocks(stage, stages[stage]):
            return [*found, inside]
    return found


def _stages(layers: Sequence[Layer]) -> dict[tuple[str, ...], list[Layer]]:
    """Group the layers by stage, splitting the largest group again for as long as it holds most of the bytes."""
    name: tuple[str, ...] = ()
    stages = {name: list(layers)}
    while layers and name[-1:] != ("*",) and any(len(parts) > len(name) for parts, _ in stages[name]):
        stages |= _children(name, stages.pop(name))
        name = max(stages, key=lambda stage: _bytes_of(stages[stage]))
        if _bytes_of(stages[name]) < _DOMINANT_SHARE * _bytes_of(layers):
            break
    return stages


def _children(name: tuple[str, ...], layers: Sequence[Layer]) -> dict[tuple[str, ...], list[Layer]]:
    """Group a stage's layers by the next part of their names. Blocks that are alike count as one child, `*`."""
    children: dict[tuple[str, ...], list[Layer]] = defaultdict(list)
    for layer in layers:
        children[layer[0][: len(name) + 1]].append(layer)
    blocks = _blocks(children)
    sizes = sorted(_bytes_of(children[block]) for block in blocks)
    # Part way through backward, some blocks have let go already, so the smaller half is not looked at.
    if len(blocks) >= _MANY_BLOCKS:
        sizes.pop()  # nor the one that is running, which holds all the temporaries
    if len(blocks) >= _LEAST_BLOCKS and sizes[len(blocks) // 2] >= _LEAST_LIKENESS * sizes[-1]:
        all_blocks = (*name, "*")
        children[all_blocks] = [layer for block in blocks for layer in children.pop(block)]
    return dict(children)


def _blocks(children: dict[tuple[str, ...], list[Layer]]) -> list[tuple[str, ...]]:
    """The numbered children that have layers of their own."""
    return [
        name
        for name, members in children.items()
        if name[-1].isdigit() and any(len(parts) > len(name) for parts, _ in members)
    ]


def _inside_blocks(stage: tuple[str, ...], layers: Sequence[Layer]) -> Ranking | None:
    """Rank the parts of a stage's numbered blocks, summed over those blocks. None without two blocks and two parts."""
    container = _largest_container(stage, layers)
    depth = len(container)
    numbers = set()
    inside: dict[tuple[str, ...], list[Layer]] = defaultdict(list)
    for parts, size in layers:
        if parts[:depth] == container and len(parts) > depth + 1 and parts[depth].isdigit():
            numbers.add(parts[depth])
            inside[(parts[depth + 1],)].append((parts, size))
    if len(numbers) < 2 or len(inside) < 2:
        return None
    return Ranking(f"In {'.'.join([*container, '*'])} ({len(numbers)} blocks)", _ranked(inside))


def _largest_container(stage: tuple[str, ...], layers: Sequence[Layer]) -> tuple[str, ...]:
    """Name the outermost list of numbered blocks in a stage; among several, the one that holds most."""
    first_depth = len(stage) - 1 if stage[-1] == "*" else len(stage)
    sizes: Counter[tuple[str, ...]] = Counter()
    for parts, size in layers:
        for depth in range(first_depth, len(parts) - 1):
            if parts[depth].isdigit():
                sizes[parts[:depth]] += size
                break
    return max(sizes, key=sizes.__getitem__, default=stage)


def _ranked(groups: dict[tuple[str, ...], list[Layer]]) -> tuple[Part, ...]:
    sizes = {name: _bytes_of(layers) for name, layers in groups.items()}
    total_bytes = sum(sizes.values())
    parts = (Part(".".join(name), size, size / total_bytes) for name, size in sizes.items())
    return tuple(sorted(parts, key=lambda part: -part.bytes))


def _bytes_of(layers: Sequence[Layer]) -> int:
    return sum(size for _, size in layers)

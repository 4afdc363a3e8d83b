"""A look at who holds the memory that is alive now."""

import itertools
import math
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import nn

from oomdoc.engines.meter import Meter
from oomdoc.record.schema import LineUse
from oomdoc.system import frames
from oomdoc.system.frames import Place, location, shown_path
from oomdoc.system.units import MIB
from oomdoc.trace.ledger import Block
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.request import library_function
from oomdoc.watcher.evidence import Request
from oomdoc.watcher.holders import cycles, references, source
from oomdoc.watcher.holders.references import Link, Reach
from oomdoc.watcher.observations import Cycle, Holding, StaleResult
from oomdoc.watcher.steps.events import FORWARD, INPUT, SETUP

_STATE = ("parameters", "gradients", "optimizer", "workspace")
_MAX_HOLDINGS, _MAX_FILES = 12, 8
_ELEMENTWISE = (
    "add", "sub", "mul", "div", "eq", "ne", "lt", "gt", "le", "ge", "mse_loss", "smooth_l1_loss", "huber_loss",
)  # fmt: skip

Suspect = tuple[Holding, list[tuple[int, int, "weakref.ref[torch.Tensor]"]]]  # with each tensor's address and bytes


class Inspection:
    """`disused` is the state of models that are no longer in use. After a failure, any model may be garbage."""

    def __init__(
        self, history: History, meter: Meter, reach: Reach, disused: list[torch.Tensor], has_failed: bool
    ) -> None:
        self.history, self.reach, self._meter, self._now = history, reach, meter, history.ledger.end - 1
        self.blocks = history.ledger.live_at(self._now)
        self._at_address = {block.address: block for block in self.blocks}
        self.by_link: dict[Link, list[Block]] = defaultdict(list)
        self.tensors: dict[Block, torch.Tensor] = {}
        self._visible_bytes: Counter[Block] = Counter()
        self._disused = {block for tensor in disused for block in self._blocks_of(tensor)}
        for tensor, link in [*reach.tensors, *reach.gradients]:
            for block in self._blocks_of(tensor):
                self._visible_bytes[block] += tensor.numel() * tensor.element_size()
                if block not in self.tensors:
                    self.tensors[block] = tensor
                    self.by_link[link].append(block)
        loose = {link: list(filter(self._may_leak, blocks)) for link, blocks in self.by_link.items()}
        self._held = {link: blocks for link, blocks in loose.items() if blocks}
        pairs = ((block, each) for each in reach.unreached if reach.is_complete for block in self._blocks_of(each))
        self._garbage = {
            block: each for block, each in pairs if block not in self.tensors and (has_failed or self._may_leak(block))
        }
        self.in_cycle: set[Block] = set()
        self.cycle = self._find_cycle({id(disused)})
        in_cycle = ((self._garbage[each], _GARBAGE) for each in self.in_cycle)
        self.graph_nodes = references.graph_sizes([*reach.tensors, *in_cycle])

    def _blocks_of(self, tensor: torch.Tensor) -> list[Block]:
        return [self._at_address[each] for each in self._meter.addresses_of(tensor) if each in self._at_address]

    def _may_leak(self, block: Block) -> bool:
        return self.history.category(block, self._now) not in _STATE or block in self._disused

    def from_setup(self) -> set[tuple[int, int]]:
        """The address and size of each block from before the first step."""
        return {(each.address, each.bytes) for each in self.blocks if self.history.mark_at(each.born).phase == SETUP}

    def shared_out(self, size_bytes: int) -> Counter[Link]:
        """What no Python object holds, among the variables that hold graphs."""
        total = self.graph_nodes.total()
        shares = {link: size_bytes * nodes // total for link, nodes in self.graph_nodes.items() if link is not _GARBAGE}
        return Counter(shares)

    def holdings(self, from_setup: set[tuple[int, int]]) -> list[Holding]:
        """By variable, largest first, without weights and whatever else has been there from the start."""

        def is_static(block: Block) -> bool:
            is_early = block.born < 0 or self.history.mark_at(block.born).phase == SETUP
            return is_early and (block.address, block.bytes) in from_setup and block not in self._disused

        held = {link: [each for each in blocks if not is_static(each)] for link, blocks in self._held.items()}
        unheld, loose = self._unheld()
        loose_bytes = bytes_of(loose)
        graph_bytes = self.shared_out(loose_bytes)
        held_bytes = graph_bytes + Counter({link: bytes_of(blocks) for link, blocks in held.items()})
        found = []
        if strays := list(set(unheld) - set(loose)):
            found.append(Holding(None, bytes_of(strays), len(strays), self.place_of(strays), self._old_bytes(strays)))
        shares = {
            holder: (links, sum(held_bytes[link] for link in links))
            for holder, links in references.dominant_holders(held_bytes).items()
        }
        for holder in sorted(shares, key=lambda each: -shares[each][1])[:_MAX_HOLDINGS]:
            links = shares[holder][0]
            own = [block for link in links for block in held.get(link, ())]
            in_graph_bytes = sum(graph_bytes[link] for link in links)
            through_graph = in_graph_bytes > bytes_of(own)
            labels = {each.label for link in links[:8] for each in link.path()}
            blocks = loose if through_graph else own
            heaviest = max(links, key=held_bytes.__getitem__)  # where a model is the holder, one of its attributes
            found.append(
                Holding(
                    str(holder),
                    bytes_of(own) + in_graph_bytes,
                    len(own) + len(loose) * in_graph_bytes // max(1, loose_bytes),
                    self.place_of(blocks),
                    old_bytes=self._old_bytes(own) + self._old_bytes(loose) * in_graph_bytes // max(1, loose_bytes),
                    oldest_step=min(map(self._step_of, own)) if len(own) >= 3 and not through_graph else 0,
                    through_graph=through_graph,
                    has_graph=through_graph or any(self.tensors[each].grad_fn for each in own),
                    through_exception=".tb_frame" in labels,
                    bound_bytes=_bound_bytes(links, bytes_of(own) + in_graph_bytes),
                    in_library=bool(holder.path()[0].library_function),
                    visible_bytes=sum(min(each.bytes, self._visible_bytes[each]) for each in own),
                    stored_by=self.storing_line(holder, blocks) or self.storing_line(heaviest, blocks),
                    function=library_function(blocks[-1].frames) if blocks else None,
                    code=self._code_of(blocks),
                    is_read=source.is_read(str(holder), self._files_near(blocks)),
                )
            )
        return sorted(found, key=lambda holding: -holding.bytes)[:_MAX_HOLDINGS]

    def _unheld(self) -> tuple[list[Block], list[Block]]:
        """The blocks that no variable holds, and those of them that a graph may."""
        unheld = [
            block
            for block in self.blocks
            if block not in self.tensors and block not in self.in_cycle
            if self.history.category(block, self._now) not in (*_STATE, "buffers")
        ]
        return unheld, [block for block in unheld if self.graph_nodes and self.may_be_saved(block)]

    def stale_result(self) -> StaleResult | None:
        """What is held only by variables that were about to be replaced."""
        old_graphs = [each for each in self._unheld()[1] if self.history.category(each, self._now) == "kept"]
        sizes: Counter[Link] = Counter()
        for link, size_bytes in self.shared_out(bytes_of(old_graphs)).items():
            sizes[link.path()[0]] += size_bytes
        for link, blocks in self.by_link.items():
            sizes[link.path()[0]] += bytes_of(blocks)
        stale = [(link, size_bytes) for link, size_bytes in sizes.most_common() if link.replaced_at and size_bytes]
        stale = [each for each in stale if each[1] >= stale[0][1] / 10]
        if not stale or not (place := stale[0][0].replaced_at):
            return None
        return StaleResult(tuple(str(link) for link, _ in stale), sum(size for _, size in stale), place)

    def untouched(self, touched: set[int], last_step: int) -> list[Suspect]:
        """Tensors from the first step or before that no operation has used since."""

        def is_idle(block: Block) -> bool:
            is_early = self.history.mark_at(block.born).step <= last_step
            is_plain = self.history.identity(block).category in (None, "inputs")
            return is_early and is_plain and block.address not in touched

        idle = {link: kept for link, blocks in self._held.items() if (kept := list(filter(is_idle, blocks)))}
        suspects = []
        by_variable: dict[Link, list[Link]] = defaultdict(list)
        for link in idle:
            by_variable[link.path()[0]].append(link)
        for variable, links in by_variable.items():
            blocks = [block for link in links for block in idle[link]]
            holder = _named_holder(variable, links)
            holding = Holding(holder, bytes_of(blocks), len(blocks), self.place_of(blocks))
            tensors = [(each.address, each.bytes, weakref.ref(self.tensors[each])) for each in blocks]
            suspects.append((holding, tensors))
        return suspects

    def _find_cycle(self, ignored: set[int]) -> Cycle | None:
        ignored |= {id(self._garbage), id(self.tensors), id(self.reach.unreached)}
        state = [block for block in self._garbage if self.history.category(block, self._now) in _STATE]
        groups: dict[Place | None, list[Block]] = defaultdict(list, {None: state})
        for block in self._garbage.keys() - state:
            groups[location(self.history.frame_of(block))].append(block)
        for blocks in sorted(groups.values(), key=bytes_of, reverse=True)[:3]:
            if bytes_of(blocks) < MIB:
                break
            blocks.sort(key=lambda block: block.born)
            loop = cycles.cycle_above(self._garbage[blocks[0]], ignored)
            # A function's result is on its ctx by design, until backward has used it.
            if loop and not (loop.is_through_ctx and self._step_of(blocks[0]) >= self.history.marks[-1].step - 1):
                self.in_cycle.update(self._garbage)
                place = self.place_of_weights(blocks)
                return Cycle(
                    loop.description, bytes_of(blocks), len(blocks), place, loop.is_through_ctx, blocks is state
                )
        return None

    def garbage_place(self) -> Place:
        return self.place_of_weights(list(self._garbage))

    def _old_bytes(self, blocks: list[Block]) -> int:
        return bytes_of(each for each in blocks if self._step_of(each) < self.history.marks[-1].step - 1)

    def _step_of(self, block: Block) -> int:
        return 0 if block.born < 0 else self.history.mark_at(block.born).step

    def may_be_saved(self, block: Block) -> bool:
        return block.born < 0 or self.history.mark_at(block.born).phase in (FORWARD, INPUT, SETUP)

    def is_weight(self, block: Block) -> bool:
        is_labelled = self.history.identity(block).category == "parameters"
        return is_labelled or isinstance(self.tensors.get(block), nn.Parameter)

    def place_of(self, blocks: Iterable[Block]) -> Place:
        origin = self._origin_of(blocks)
        return Place(shown_path(origin[0]), origin[1]) if origin else Place()

    def place_of_weights(self, blocks: list[Block]) -> Place:
        """A model is best found by its weights, though its optimizer's state is larger."""
        return self.place_of(list(filter(self.is_weight, blocks)) or blocks)

    def storing_line(self, holder: Link, blocks: list[Block]) -> LineUse | None:
        if not (found := source.storing_line(str(holder), self._origin_of(blocks), self._files_near(blocks))):
            return None
        return LineUse(shown_path(found[0]), found[1], bytes_of(blocks), frames.source_line(*found))

    def _code_of(self, blocks: Iterable[Block]) -> str | None:
        origin = self._origin_of(blocks)
        return frames.source_line(*origin) if origin else None

    def _origin_of(self, blocks: Iterable[Block]) -> tuple[str, int] | None:
        lines: Counter[tuple[str, int]] = Counter()
        for block in blocks:
            if frame := self.history.frame_of(block):
                lines[frame["filename"], frame["line"]] += block.bytes
        return lines.most_common(1)[0][0] if lines else None

    def _files_near(self, blocks: Sequence[Block]) -> list[str]:
        """The user's files that made these blocks, or are running."""
        files = [frame["filename"] for block in [*blocks[:4], *blocks[-4:]] for frame in block.frames]
        distinct = dict.fromkeys([*files, *self.reach.files])
        return [each for each in distinct if frames.origin_of(each) == frames.USER][:_MAX_FILES]


_GARBAGE = Link(None, "")


def variables_to_be_replaced(entries: Iterable[types.TracebackType]) -> dict[types.FrameType, dict[str, int]]:
    """In each of the user's frames that an error passed through."""
    files = {entry: entry.tb_frame.f_code.co_filename for entry in entries}
    return {
        entry.tb_frame: source.awaiting_replacement(file, entry.tb_lineno)
        for entry, file in files.items()
        if frames.origin_of(file) == frames.USER
    }


def _bound_bytes(links: list[Link], held_bytes: int) -> int | None:
    """What these tensors will come to, if each lies in a deque that has a `maxlen`."""
    shares = [min((hop.filled_share for hop in link.path() if hop.filled_share), default=0) for link in links]
    return round(held_bytes / min(shares)) if min(shares) else None


def _named_holder(variable: Link, links: list[Link]) -> str:
    """What to `del`: the variable, or the attribute of it under which all these tensors lie."""
    shared = itertools.takewhile(lambda hops: len(set(hops)) == 1, zip(*(link.path() for link in links), strict=False))
    attributes = itertools.takewhile(
        lambda link: link is variable or link.label[:1] == ".", (hops[0] for hops in shared)
    )
    return str(list(attributes)[:2][-1])


def bytes_of(blocks: Iterable[Block]) -> int:
    return sum(block.bytes for block in blocks)


def accidental_broadcast(history: History) -> Request | None:
    """The largest result that pairs each of N values with each of N others, as `(N, 1) - (N,)` does."""
    found = []
    for block in history.ledger.allocations:
        identity = history.identity(block)
        call = identity.call
        if call and call.name in _ELEMENTWISE and block.bytes >= 16 * MIB and len(call.input_shapes) == 2:
            left, right = call.input_shapes
            is_pairing = left != right and [side for side in left if side > 1] == [side for side in right if side > 1]
            # `x[:, None] - x[None]` says what it means. Shapes of different ranks were not lined up by anyone.
            if is_pairing and (len(left) != len(right) or "loss" in call.name) and block.bytes >= 64 * math.prod(left):
                place = location(history.frame_of(block))
                found.append(Request(block.bytes, place, call.name, call.input_shapes, identity.shape, identity.dtype))
    return max(found, key=lambda request: request.bytes, default=None)

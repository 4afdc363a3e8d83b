"""A look at who holds the memory that is alive now."""

import dataclasses
import functools
import itertools
import math
import types
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import nn

from oomdoc.engines.meter import Meter
from oomdoc.record.schema import LineUse
from oomdoc.system import frames
from oomdoc.system.frames import Place, location, shown_path
from oomdoc.system.units import MIB
from oomdoc.trace.ledger import Block
from oomdoc.trace.lives import Origin, OriginShares, bytes_of
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.request import library_function
from oomdoc.watcher.evidence import Request
from oomdoc.watcher.holders import cycles, references, source
from oomdoc.watcher.holders.references import Link, Reach
from oomdoc.watcher.observations import MIN_COLLECTION_TENSORS, Cycle, Holding, StaleResult
from oomdoc.watcher.steps.phases import FORWARD, INPUT, SETUP

_STATE = ("parameters", "gradients", "optimizer", "workspace")

# These are judgements that bound the cost of a look.
_MAX_HOLDINGS = 12
_MAX_FILES = 8  # that are parsed for one holder
_SAMPLED_BLOCKS = 4  # at each end of a holder's, whose stacks name those files
_SAMPLED_LINKS = 8  # of a holder, that are checked for an exception on the way
_MAX_CYCLE_SEARCHES = 3  # each walks the heap several times
_MIN_CYCLE_BYTES = MIB
# These are judgements of what is worth reporting.
_STALE_RATIO = 10  # a stale variable is named unless the largest is more than this many times its size
_MIN_BROADCAST_BYTES = 16 * MIB
_MIN_BROADCAST_BYTES_PER_INPUT = 64  # for each element of an operand, so that the result is many times its size
_ELEMENTWISE = (
    "add", "sub", "mul", "div", "eq", "ne", "lt", "gt", "le", "ge", "mse_loss", "smooth_l1_loss", "huber_loss",
)  # fmt: skip


class CandidateTensor(NamedTuple):
    address: int
    bytes: int
    reference: "weakref.ref[torch.Tensor]"


IdleCandidate = tuple[Holding, list[CandidateTensor]]  # a variable whose tensors may be idle


class Inspection:
    """Matches the live blocks of a `History` with the tensors that variables reach, and says who holds each.

    `Watcher` makes one for each look, asks it questions and drops it. It must not be kept, since it holds the tensors.
    `disused` is the state of models that are no longer in use. After a failure, any model may be garbage.
    """

    def __init__(
        self, history: History, meter: Meter, reach: Reach, disused: list[torch.Tensor], has_failed: bool
    ) -> None:
        self.history = history
        self.reach = reach
        self._meter = meter
        self._now = history.ledger.end - 1
        self.blocks = history.ledger.live_at(self._now)
        self._at_address = {block.address: block for block in self.blocks}
        self.by_link: dict[Link, list[Block]] = defaultdict(list)
        self.tensors: dict[Block, torch.Tensor] = {}
        self._visible_bytes: Counter[Block] = Counter()
        self._disused = {block for tensor in disused for block in self._blocks_of(tensor)}
        for block, link in self._match_tensors().items():
            self.by_link[link].append(block)
        loose = {link: list(filter(self._may_leak, blocks)) for link, blocks in self.by_link.items()}
        self._held = {link: blocks for link, blocks in loose.items() if blocks}
        self._garbage = self._unreached_blocks(has_failed)
        self.in_cycle: set[Block] = set()
        self.cycle = self._find_cycle({id(disused)})
        in_cycle = ((self._garbage[block], _GARBAGE) for block in self.in_cycle)
        self.graph_nodes = references.graph_sizes([*reach.tensors, *in_cycle])

    def _match_tensors(self) -> dict[Block, Link]:
        """Give each block to the first tensor that reaches it, unless that is a slice of another of the user's."""
        links: dict[Block, Link] = {}
        for tensor, link in [*self.reach.tensors, *self.reach.gradients]:
            for block in self._blocks_of(tensor):
                self._visible_bytes[block] += tensor.numel() * tensor.element_size()
                is_larger = block in links and tensor.numel() > 2 * self.tensors[block].numel()
                variable = link.path()[0] if is_larger else None
                if block not in links or (variable and not variable.replaced_at and not variable.library_function):
                    self.tensors[block] = tensor
                    links[block] = link
        return links

    def _unreached_blocks(self, has_failed: bool) -> dict[Block, torch.Tensor]:
        """The blocks of tensors that no variable reaches. None are known if the search was cut short."""
        if not self.reach.is_complete:
            return {}
        garbage = {}
        for tensor in self.reach.unreached:
            for block in self._blocks_of(tensor):
                if block not in self.tensors and (has_failed or self._may_leak(block)):
                    garbage[block] = tensor
        return garbage

    def _blocks_of(self, tensor: torch.Tensor) -> list[Block]:
        addresses = self._meter.addresses_of(tensor)
        return [self._at_address[address] for address in addresses if address in self._at_address]

    def _may_leak(self, block: Block) -> bool:
        return self.history.category(block, self._now) not in _STATE or block in self._disused

    def from_setup(self) -> set[tuple[int, int]]:
        """The address and size of each block from before the first step."""
        return {
            (block.address, block.bytes) for block in self.blocks if self.history.mark_at(block.born).phase == SETUP
        }

    def shared_out(self, size_bytes: int) -> Counter[Link]:
        """Divide bytes that no Python object holds among the variables that hold graphs, by their numbers of nodes."""
        total = self.graph_nodes.total()
        shares = {link: size_bytes * nodes // total for link, nodes in self.graph_nodes.items() if link is not _GARBAGE}
        return Counter(shares)

    def holdings(self, from_setup: set[tuple[int, int]]) -> list[Holding]:
        """What each variable holds, largest first, without weights and whatever else has been there from the start."""

        def is_static(block: Block) -> bool:
            if block in self.history.stand_ins:  # only the steps that ran show how a holder grows
                return True
            is_early = block.born < 0 or self.history.mark_at(block.born).phase == SETUP
            return is_early and (block.address, block.bytes) in from_setup and block not in self._disused

        held = {link: list(itertools.filterfalse(is_static, blocks)) for link, blocks in self._held.items()}
        unheld, saved = self._unheld()
        graph_bytes = self.shared_out(bytes_of(saved))
        held_bytes = graph_bytes + Counter({link: bytes_of(blocks) for link, blocks in held.items()})
        found = []
        if strays := list(set(unheld) - set(saved)):
            stray = Holding(None, bytes_of(strays), len(strays), self.place_of(strays), self._old_bytes(strays))
            found.append(dataclasses.replace(stray, origins=self.shares_of(strays)))
        links_under = references.dominant_holders(held_bytes)
        totals = {holder: sum(held_bytes[link] for link in links) for holder, links in links_under.items()}
        for holder in sorted(totals, key=lambda holder: -totals[holder])[:_MAX_HOLDINGS]:
            links = links_under[holder]
            own = [block for link in links for block in held.get(link, ())]
            in_graph_bytes = sum(graph_bytes[link] for link in links)
            heaviest = max(links, key=held_bytes.__getitem__)  # where a model is the holder, one of its attributes
            found.append(self._holding(holder, links, heaviest, own, saved, in_graph_bytes))
        return sorted(found, key=lambda holding: -holding.bytes)[:_MAX_HOLDINGS]

    def _holding(
        self, holder: Link, links: list[Link], heaviest: Link, own: list[Block], saved: list[Block], in_graph_bytes: int
    ) -> Holding:
        """Describe a holder of its `own` blocks and, through graphs, of `in_graph_bytes` of the `saved` ones."""
        saved_bytes = max(1, bytes_of(saved))
        total_bytes = bytes_of(own) + in_graph_bytes
        through_graph = in_graph_bytes > bytes_of(own)
        is_collection = len(own) >= MIN_COLLECTION_TENSORS and not through_graph
        labels = {hop.label for link in links[:_SAMPLED_LINKS] for hop in link.path()}
        blocks = saved if through_graph else own
        return Holding(
            holder=str(holder),
            bytes=total_bytes,
            blocks=len(own) + len(saved) * in_graph_bytes // saved_bytes,
            place=self.place_of(blocks),
            old_bytes=self._old_bytes(own) + self._old_bytes(saved) * in_graph_bytes // saved_bytes,
            oldest_step=min(map(self._step_of, own)) if is_collection else 0,
            through_graph=through_graph,
            has_graph=through_graph or any(self.tensors[block].grad_fn for block in own),
            through_exception=".tb_frame" in labels,
            is_bounded=all(any(hop.is_bounded for hop in link.path()) for link in links),
            in_library=bool(holder.path()[0].library_function),
            is_weights=2 * bytes_of(self._disused.intersection(own)) > total_bytes,
            visible_bytes=sum(min(block.bytes, self._visible_bytes[block]) for block in own),
            stored_by=self.storing_line(holder, blocks) or self.storing_line(heaviest, blocks),
            function=library_function(blocks[-1].frames) if blocks else None,
            code=self._code_of(blocks),
            is_read=source.is_read(str(holder), self._files_near(blocks)),
            origins=self.shares_of([*own, *saved] if in_graph_bytes else own),
        )

    def shares_of(self, blocks: Iterable[Block]) -> OriginShares:
        """The origins of some blocks, by which their like are found in other steps and in other runs."""
        own, live = self._bytes_by_origin(blocks), self._live_bytes_by_origin
        return {origin: size / max(size, live[origin]) for origin, size in own.items() if origin.lines}

    @functools.cached_property
    def _live_bytes_by_origin(self) -> Counter[Origin]:
        return self._bytes_by_origin(self.blocks)

    def _bytes_by_origin(self, blocks: Iterable[Block]) -> Counter[Origin]:
        sizes: Counter[Origin] = Counter()
        for block in blocks:
            sizes[self.history.origin_of(block)] += block.bytes
        return sizes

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
        _, saved = self._unheld()
        old_graphs = [block for block in saved if self.history.category(block, self._now) == "kept"]
        sizes: Counter[Link] = Counter()
        for link, size_bytes in self.shared_out(bytes_of(old_graphs)).items():
            sizes[link.path()[0]] += size_bytes
        for link, blocks in self.by_link.items():
            sizes[link.path()[0]] += bytes_of(blocks)
        stale = [(link, size_bytes) for link, size_bytes in sizes.most_common() if link.replaced_at and size_bytes]
        if not stale:
            return None
        largest, largest_bytes = stale[0]
        assert largest.replaced_at
        notable = {link: size_bytes for link, size_bytes in stale if size_bytes >= largest_bytes / _STALE_RATIO}
        blocks = [block for link, own in self.by_link.items() if link.path()[0] in notable for block in own]
        if any(link.path()[0] in notable for link in self.graph_nodes):
            blocks += old_graphs
        return StaleResult(tuple(map(str, notable)), sum(notable.values()), largest.replaced_at, self.shares_of(blocks))

    def untouched(self, touched: set[int], has_run: bool) -> list[IdleCandidate]:
        """Tensors from the start that no operation has used since. Once the job `has_run`, step 1 is its start."""
        last_step = 1 if has_run else 0

        def is_idle(block: Block) -> bool:
            is_early = self.history.mark_at(block.born).step <= last_step
            is_plain = self.history.identity(block).category in (None, "inputs")
            awaits_its_turn = not has_run and self.is_weight(block)
            return is_early and is_plain and not awaits_its_turn and block.address not in touched

        idle = {link: list(filter(is_idle, blocks)) for link, blocks in self._held.items()}
        candidates = []
        by_variable: dict[Link, list[Link]] = defaultdict(list)
        for link in idle:
            if idle[link]:
                by_variable[link.path()[0]].append(link)
        for variable, links in by_variable.items():
            blocks = [block for link in links for block in idle[link]]
            held = (block for link, own in self._held.items() if link.path()[0] is variable for block in own)
            in_use = {self.history.origin_of(block) for block in held if block.address in touched}
            if not in_use.isdisjoint(map(self.history.origin_of, blocks)):
                continue  # a data set, of which the rest awaits its turn
            holder = _named_holder(variable, links)
            holding = Holding(
                holder, bytes_of(blocks), len(blocks), self.place_of(blocks), origins=self.shares_of(blocks)
            )
            tensors = [
                CandidateTensor(block.address, block.bytes, weakref.ref(self.tensors[block])) for block in blocks
            ]
            candidates.append((holding, tensors))
        return candidates

    def _find_cycle(self, ignored: set[int]) -> Cycle | None:
        """Search for a reference cycle above the largest groups of garbage. `ignored` has our containers' ids."""
        ignored |= {id(self._garbage), id(self.tensors), id(self.reach.unreached)}
        state = [block for block in self._garbage if self.history.category(block, self._now) in _STATE]
        groups: dict[Place | None, list[Block]] = defaultdict(list, {None: state})
        for block in self._garbage.keys() - state:
            groups[location(self.history.frame_of(block))].append(block)
        for blocks in sorted(groups.values(), key=bytes_of, reverse=True)[:_MAX_CYCLE_SEARCHES]:
            if bytes_of(blocks) < _MIN_CYCLE_BYTES:
                break
            blocks.sort(key=lambda block: block.born)
            loop = cycles.cycle_above(self._garbage[blocks[0]], ignored)
            if not loop:
                continue
            # A function's result is on its ctx by design, until backward has used it.
            if loop.is_through_ctx and not self._is_old(blocks[0]):
                continue
            self.in_cycle.update(self._garbage)
            place = self.place_of_weights(blocks)
            holds_model = blocks is state
            found = Cycle(loop.description, bytes_of(blocks), len(blocks), place, loop.is_through_ctx, holds_model)
            return dataclasses.replace(found, origins=self.garbage_origins())
        return None

    def garbage_place(self) -> Place:
        return self.place_of_weights(list(self._garbage))

    def garbage_origins(self) -> OriginShares:
        """With those of old blocks that no tensor stands for, since the garbage may have graphs."""
        unheld = (block for block in self.blocks if block not in self.tensors)
        kept = [block for block in unheld if self.history.category(block, self._now) == "kept"]
        return self.shares_of({*self._garbage, *kept})

    def _old_bytes(self, blocks: list[Block]) -> int:
        return bytes_of(block for block in blocks if self._is_old(block))

    def _is_old(self, block: Block) -> bool:
        """Whether it is from before the last step."""
        return self._step_of(block) < self.history.marks[-1].step - 1

    def _step_of(self, block: Block) -> int:
        return 0 if block.born < 0 else self.history.mark_at(block.born).step

    def may_be_saved(self, block: Block) -> bool:
        """Whether a graph may have saved this block for backward, going by the phase that made it."""
        return block.born < 0 or self.history.mark_at(block.born).phase in (FORWARD, INPUT, SETUP)

    def is_weight(self, block: Block) -> bool:
        is_labelled = self.history.identity(block).category == "parameters"
        return is_labelled or isinstance(self.tensors.get(block), nn.Parameter)

    def place_of(self, blocks: Iterable[Block]) -> Place:
        """The line that allocated most of these bytes."""
        origin = self._origin_of(blocks)
        return Place(shown_path(origin[0]), origin[1]) if origin else Place()

    def place_of_weights(self, blocks: list[Block]) -> Place:
        """Like `place_of`, but weights come first: they show a model best, though its optimizer's state is larger."""
        return self.place_of(list(filter(self.is_weight, blocks)) or blocks)

    def storing_line(self, holder: Link, blocks: list[Block]) -> LineUse | None:
        """The line that adds these blocks to their holder."""
        found = source.storing_line(str(holder), self._origin_of(blocks), self._files_near(blocks))
        if not found:
            return None
        filename, line = found
        return LineUse(shown_path(filename), line, bytes_of(blocks), frames.source_line(filename, line))

    def assigning_line(self, holder: Link, blocks: list[Block]) -> LineUse | None:
        """The line that set the holder's variable, for blocks that a library's own thread made."""
        origin = self._origin_of(blocks)
        if origin and frames.origin_of(origin[0]) == frames.USER:
            return None
        for filename in self.reach.files:
            if line := source.assigning_line(holder.path()[0].label, filename):
                return LineUse(shown_path(filename), line, bytes_of(blocks), frames.source_line(filename, line))
        return None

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
        sampled = [*blocks[:_SAMPLED_BLOCKS], *blocks[-_SAMPLED_BLOCKS:]]
        files = [frame["filename"] for block in sampled for frame in block.frames]
        distinct = dict.fromkeys([*files, *self.reach.files])
        return [file for file in distinct if frames.origin_of(file) == frames.USER][:_MAX_FILES]


_GARBAGE = Link(None, "")  # stands for the holder of tensors that only a cycle keeps


def variables_to_be_replaced(entries: Iterable[types.TracebackType]) -> dict[types.FrameType, dict[str, int]]:
    """For each of the user's frames that an error passed through, the variables that it was about to assign."""
    files = {entry: entry.tb_frame.f_code.co_filename for entry in entries}
    return {
        entry.tb_frame: source.awaiting_replacement(file, entry.tb_lineno)
        for entry, file in files.items()
        if frames.origin_of(file) == frames.USER
    }


def _named_holder(variable: Link, links: list[Link]) -> str:
    """What to `del`: the variable, or the attribute of it under which all these tensors lie."""
    hops_by_depth = zip(*(link.path() for link in links), strict=False)
    second_hops = next(itertools.islice(hops_by_depth, 1, None), ())
    is_one_attribute = len(set(second_hops)) == 1 and second_hops[0].label.startswith(".")
    return str(second_hops[0] if is_one_attribute else variable)


def accidental_broadcast(history: History) -> Request | None:
    """The largest result that pairs each of N values with each of N others, as `(N, 1) - (N,)` does."""
    found = []
    for block in history.ledger.allocations:
        identity = history.identity(block)
        call = identity.call
        if not call or call.name not in _ELEMENTWISE or len(call.input_shapes) != 2:
            continue
        if block.bytes < _MIN_BROADCAST_BYTES:
            continue
        left, right = call.input_shapes
        is_pairing = left != right and [side for side in left if side > 1] == [side for side in right if side > 1]
        # `x[:, None] - x[None]` says what it means. Shapes of different ranks were not lined up by anyone.
        is_unintended = len(left) != len(right) or "loss" in call.name
        if is_pairing and is_unintended and block.bytes >= _MIN_BROADCAST_BYTES_PER_INPUT * math.prod(left):
            place = location(history.frame_of(block))
            found.append(Request(block.bytes, place, call.name, call.input_shapes, identity.shape, identity.dtype))
    return max(found, key=lambda request: request.bytes, default=None)

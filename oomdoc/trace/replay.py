"""A job's requests for memory, played again through the model of the allocator on a card of any size."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from oomdoc.trace.allocator import SMALL_SEGMENT_BYTES, Allocator, Span
from oomdoc.trace.ledger import SMALL_REQUEST_BYTES, Block, Ledger, levels_of, rounded
from oomdoc.trace.lives import OPTIONAL_WORKSPACE, Trace

# What a step does. _TRY allocates a workspace and frees it at once, and goes on if it does not fit.
_GIVE_BACK, _TAKE, _TRY, _EMPTY_CACHE = range(4)
_RELEASES = ("segment_free", "segment_unmap")
_PRECISION_SHARE = 0.005  # of the need, where its bisection stops. A judgement: each halving costs a whole replay

Step = tuple[int, int, int, int]  # at which moment, what is done, to which block, of how many bytes
_Request = tuple[int, int, int, bool]  # when it is made and freed, its bytes, and whether the job can do without it


@dataclass(frozen=True)
class Replay:
    """A job's large requests, in order, ready to be tried on a card of any size.

    Small blocks are most of the requests and little of the memory. They have their own pool, taken as a whole.
    """

    steps: tuple[Step, ...]
    small_pool_bytes: int
    is_expandable: bool

    @staticmethod
    def of(
        ledger: Ledger, usable_bytes: int, optional: Collection[Block] = (), failed_at: int | None = None
    ) -> "Replay":
        """Take the requests from a ledger, which was recorded on a card with `usable_bytes`.

        `optional` are workspaces that the job can do without. `failed_at` is a request that ends the replay.
        """
        end = ledger.end if failed_at is None else failed_at
        requests = [
            (block.born, min(block.died, end + 1), block.requested_bytes, block in optional)
            for block in ledger.blocks
            if block.born < end
        ]
        if failed_at is not None:
            requests.append((end, end + 1, ledger.events[end]["size"], False))
        return _replay_of(requests, end + 1, emptyings(ledger, usable_bytes), ledger.is_expandable)

    @staticmethod
    def of_trace(trace: Trace) -> "Replay":
        requests = ((life.born, life.died, life.bytes, life.category == OPTIONAL_WORKSPACE) for life in trace.lives)
        return _replay_of(requests, trace.end, trace.emptyings, trace.is_expandable)

    @property
    def tensor_bytes(self) -> int:
        """The most that is in use at once: no allocator could do with less."""
        signs = {_TAKE: 1, _GIVE_BACK: -1}
        changes = (signs.get(action, 0) * rounded(size) for _, action, _, size in self.steps)
        return max(itertools.accumulate(changes, initial=0)) + self.small_pool_bytes

    def reserved_within(self, usable_bytes: int) -> int | None:
        """The reserved peak on a card that gives the allocator that much, or None if it runs out."""
        if usable_bytes < self.small_pool_bytes:
            return None
        allocator = Allocator(usable_bytes - self.small_pool_bytes, usable_bytes)
        allocator.is_expandable = self.is_expandable
        live: dict[int, Span] = {}
        refused_sizes: set[int] = set()  # torch remembers the algorithm that it fell back on
        for _, action, number, size in self.steps:
            if action == _TAKE:
                span = allocator.allocate(size)
                if not span:
                    return None
                live[number] = span
            elif action == _GIVE_BACK:
                allocator.free(live.pop(number))
            elif action == _EMPTY_CACHE:
                allocator.empty_cache()
            elif size not in refused_sizes:
                if span := allocator.allocate(size):
                    allocator.free(span)
                else:
                    refused_sizes.add(size)
        return allocator.peak_reserved_bytes + self.small_pool_bytes

    def fits(self, usable_bytes: int) -> bool:
        return self.reserved_within(usable_bytes) is not None

    def least_bytes(self, enough_bytes: int) -> int:
        """The least that the allocator can do with, given an amount that was enough."""
        low = self.tensor_bytes
        high = enough_bytes
        while high - low > max(_PRECISION_SHARE * high, SMALL_SEGMENT_BYTES):
            middle = (low + high) // 2
            reserved_bytes = self.reserved_within(middle)
            if reserved_bytes is None:
                low = middle
            else:
                high = reserved_bytes
        return high


def _replay_of(requests: Iterable[_Request], end: int, emptied: Iterable[int], is_expandable: bool) -> Replay:
    # At the same moment, frees sort before requests: a changed trace may free a block just as the next is asked for.
    steps = [(moment, _EMPTY_CACHE, 0, 0) for moment in emptied if moment < end]
    small = []
    for number, (born, died, size, is_optional) in enumerate(requests):
        if size <= SMALL_REQUEST_BYTES:
            small.append((born, died, rounded(size)))
        elif is_optional:
            steps.append((born, _TRY, number, size))
        else:
            steps.append((born, _TAKE, number, size))
            steps.append((died, _GIVE_BACK, number, size))
    small_segments = -(-max(levels_of(small, end)) // SMALL_SEGMENT_BYTES)
    return Replay(tuple(sorted(steps)), small_segments * SMALL_SEGMENT_BYTES, is_expandable)


def emptyings(ledger: Ledger, usable_bytes: int) -> list[int]:
    """The moments at which the program itself emptied the cache.

    The allocator does so too when the card is full. Those are left out, since they need not happen on another card.
    """
    moments = []
    first_release = None  # of the current run of them
    for moment, event in enumerate(ledger.events):
        if event["action"] in _RELEASES:
            if first_release is None:
                first_release = moment
        elif first_release is not None:
            wanted_bytes = ledger.reserved_at(first_release - 1) + event.get("size", 0)
            if event["action"] != "oom" and wanted_bytes <= usable_bytes:
                moments.append(first_release)
            first_release = None
    return moments

from hypothesis import given
from hypothesis import strategies as st

from oomdoc.system.units import MIB
from oomdoc.trace.ledger import Ledger, gaps

SLOT = 4 * MIB


def event(action, address, size):
    return {"action": action, "addr": address, "size": size}


def segment(address, *blocks):
    """A negative size is a free block."""
    states = [{"size": abs(size), "state": "active_allocated" if size > 0 else "inactive"} for size in blocks]
    return {"address": address, "total_size": sum(map(abs, blocks)), "blocks": states}


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(0, 120))
def test_any_tail_of_a_trace_gives_the_true_states(toggled_slots, lost_events):
    live, events, states = set(), [], [(0, [])]
    for slot in toggled_slots:
        address, size = slot * 8 * SLOT, (slot + 1) * SLOT
        allocated_bytes, spans = states[-1]
        if slot in live:
            events += [event(name, address, size) for name in ("free_requested", "free_completed", "segment_free")]
            rest = [span for span in spans if span[0] != address]
            states += [(allocated_bytes - size, spans)] * 2 + [(allocated_bytes - size, rest)]
        else:
            events += [event("segment_alloc", address, size), event("alloc", address, size)]
            spans = sorted([*spans, (address, address + size)])
            states += [(allocated_bytes, spans), (allocated_bytes + size, spans)]
        live ^= {slot}
    lost_events = min(lost_events, len(events))
    ledger = Ledger([segment(slot * 8 * SLOT, (slot + 1) * SLOT) for slot in live], events[lost_events:])
    for moment, (allocated_bytes, spans) in enumerate(states[lost_events:], -1):
        assert ledger.allocated_at(moment) == sum(block.bytes for block in ledger.live_at(moment)) == allocated_bytes
        assert ledger.spans_at(moment) == spans
        assert ledger.reserved_at(moment) == sum(end - start for start, end in spans)
    assert ledger.allocated_at(ledger.peak()) == max(state[0] for state in states[lost_events:])


def test_requests_are_rounded_as_the_allocator_does():
    ledger = Ledger([segment(0, -SLOT)], [event("alloc", 0, 4), event("free_requested", 0, 4)])
    assert [ledger.allocated_at(moment) for moment in (-1, 0, 1)] == [0, 512, 0]


def test_an_unmapped_range_rejoins_its_neighbours():
    ledger = Ledger([segment(0, SLOT), segment(2 * SLOT, SLOT)], [event("segment_unmap", SLOT, SLOT)])
    [(span, blocks)] = ledger.layout_at(-1)
    assert (span, gaps(span, blocks)) == ((0, 3 * SLOT), [0, SLOT, 0])


def test_an_address_reused_without_a_recorded_free_counts_once():
    ledger = Ledger([segment(0, SLOT)], [event("alloc", 0, SLOT), event("alloc", 0, SLOT)])
    assert ledger.allocated_at(1) == SLOT


def test_the_stack_of_a_free_is_not_taken_for_the_allocations():
    freed = {**event("free_requested", 0, SLOT), "frames": [{"filename": "a.py", "line": 1, "name": "f"}]}
    ledger = Ledger([segment(0, -SLOT)], [freed])
    assert ledger.allocation_frames(ledger.blocks[0]) == ()

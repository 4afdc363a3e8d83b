"""Replays of small histories whose answers can be worked out by hand."""

import dataclasses

import pytest

from oomdoc.system.units import MIB
from oomdoc.trace.ledger import Ledger
from oomdoc.trace.replay import Replay
from oomdoc.trace.uncertainty import is_narrow_failure, is_narrow_fit

ROOMY_BYTES = 1 << 40
# 40 MiB are cut from a cached 400, which then cannot go back to the card: 540 MiB of tensors need 900.
PINNED = [("alloc", 1, 400), ("free_requested", 1, 400), ("alloc", 2, 40), ("alloc", 3, 500)]
# The cached 400 MiB can go back.
LOOSE = [("alloc", 1, 400), ("free_requested", 1, 400), ("alloc", 2, 500)]


def ledger_of(events):
    return Ledger([], [{"action": action, "addr": address, "size": mib * MIB} for action, address, mib in events])


@pytest.mark.parametrize(("events", "tensors_mib", "least_mib"), [(PINNED, 540, 900), (LOOSE, 500, 500)])
def test_the_need_counts_only_the_cache_that_cannot_be_given_back(events, tensors_mib, least_mib):
    replay = Replay.of(ledger_of(events), ROOMY_BYTES)
    assert replay.reserved_within(ROOMY_BYTES) == 900 * MIB
    assert replay.tensor_bytes == tensors_mib * MIB
    assert replay.least_bytes(900 * MIB) == least_mib * MIB


def test_expandable_segments_close_the_hole():
    replay = Replay.of(ledger_of(PINNED), ROOMY_BYTES)
    assert not replay.fits(600 * MIB)
    assert dataclasses.replace(replay, is_expandable=True).fits(600 * MIB)


def test_a_workspace_is_taken_only_where_there_is_room():
    ledger = ledger_of([("alloc", 1, 100), ("alloc", 2, 300), ("free_requested", 2, 300)])
    replay = Replay.of(ledger, ROOMY_BYTES, optional={ledger.allocations[1]})
    assert replay.reserved_within(400 * MIB) == 400 * MIB
    assert replay.reserved_within(398 * MIB) == 100 * MIB


@pytest.mark.parametrize(("recorded_on_mib", "reserved_mib"), [(2000, 500), (600, 900)])
def test_the_cache_is_emptied_where_the_program_did_it_and_not_where_the_card_was_full(recorded_on_mib, reserved_mib):
    events = [("segment_alloc", 1, 400), *LOOSE[:2], ("segment_free", 1, 400), ("segment_alloc", 2, 500), LOOSE[2]]
    segment = {"address": 2, "total_size": 500 * MIB, "blocks": []}
    ledger = Ledger([segment], ledger_of(events).events)
    assert Replay.of(ledger, recorded_on_mib * MIB).reserved_within(ROOMY_BYTES) == reserved_mib * MIB


@pytest.mark.parametrize(("usable_mib", "is_narrow"), [(850, True), (700, False), (530, False)])
def test_a_failure_is_narrow_only_if_there_was_room_and_a_slightly_larger_card_gets_past(usable_mib, is_narrow):
    ledger = ledger_of([*PINNED[:3], ("oom", 0, 500)])
    assert is_narrow_failure(Replay.of(ledger, usable_mib * MIB, failed_at=3), usable_mib * MIB) == is_narrow


@pytest.mark.parametrize(
    ("allocated", "reserved", "was_full", "least", "is_narrow"),
    [
        (800, 900, False, 850, False),
        (950, 990, False, 960, True),
        (800, 990, True, 850, True),
        (300, 990, True, 400, False),
    ],
)
def test_a_fit_is_narrow_near_the_limit_or_where_it_hangs_on_the_cache(allocated, reserved, was_full, least, is_narrow):
    assert is_narrow_fit(allocated, reserved, 1000, was_full, lambda usable: usable >= least) == is_narrow

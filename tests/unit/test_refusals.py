"""The search for a job that refuses some values, against trying every one."""

from hypothesis import given
from hypothesis import strategies as st

from oomdoc.record.outcome_kinds import FITS, MEMORY, MODEL
from oomdoc.search.bisection import Reading, Search
from oomdoc.search.refusals import nearest_allowed, search_within_rule

HIGHEST = 4096


def searched(takes, room, own, guess):
    """The search's ceiling, the true one, and the values tried."""
    tried = []

    def reading(value):
        return Reading(MODEL if not takes(value) else FITS if value <= room else MEMORY, value)

    def try_at(value):
        tried.append(value)
        return reading(value)

    found = search_within_rule(Search(1, HIGHEST, room, tolerance=0), try_at, {own: reading(own)}, own, guess)
    assert len(tried) == len(set(tried)) < 50
    return found, max(filter(takes, range(1, room + 1)), default=None)


@given(st.sampled_from([1, 2, 3, 4, 6, 8, 16]), st.integers(1, 40), st.integers(1, 900), st.integers(1, 2000))
def test_a_multiple_is_no_limit(multiple, times, room, guess):
    found, largest = searched(lambda value: value % multiple == 0, room, multiple * times, guess)
    assert (found.value, found.limit) == (largest, MEMORY)
    if found.allowed and largest:
        assert nearest_allowed(found.allowed, largest) == largest


@given(st.integers(0, 9), st.integers(1, 900), st.integers(1, 2000))
def test_nor_is_a_total_that_the_batch_must_divide(power, room, guess):
    found, largest = searched(lambda value: 4096 % value == 0, room, 2**power, guess)
    assert (found.value, found.limit) == (largest, MEMORY)


@given(st.sampled_from([1, 2, 8]), st.integers(1, 8), st.integers(0, 200), st.integers(1, 2000))
def test_a_job_s_own_limit_is_found_to_the_last_value_that_it_takes(multiple, times, more, guess):
    own = multiple * times
    found, largest = searched(lambda value: value % multiple == 0 and value <= own + more, 4000, own, guess)
    assert (found.value, found.limit) == (largest, MODEL)


@given(st.integers(2, 30), st.integers(1, 60), st.integers(1, 64))
def test_a_least_value_does_not_hide_those_above_it(least, room, guess):
    found, largest = searched(lambda value: value >= least, room, 64, guess)
    assert found.value == largest

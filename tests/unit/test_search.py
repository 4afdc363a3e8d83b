from hypothesis import given
from hypothesis import strategies as st

from oomdoc.search.bisection import FITS, MEMORY, SEARCH, Reading, Search
from oomdoc.search.ceilings import safe_batch

CAPACITY = 10**10


def job(fixed, per_sample, efficiency=1.0, most=None):
    """A job whose memory is linear, on a card of which only a share can be filled."""
    tried = []

    def try_at(value):
        tried.append(value)
        demand = fixed + per_sample * value
        if most and value > most:
            return Reading("model")
        return Reading(FITS, demand) if demand <= efficiency * CAPACITY else Reading(MEMORY)

    return try_at, tried


jobs = st.tuples(st.integers(0, 2 * CAPACITY), st.integers(10**5, 10**10), st.floats(0.6, 1))


@given(jobs, st.integers(1, 10**6), st.booleans())
def test_finds_what_arithmetic_does_from_any_guess(shape, guess, trusted):
    fixed, per_sample, efficiency = shape
    try_at, tried = job(*shape)
    ceiling = Search(1, 10**6, CAPACITY, tolerance=0).run(try_at, {}, guess, trusted)
    assert (ceiling.value or 0) == max(0, (int(efficiency * CAPACITY) - fixed) // per_sample)
    assert ceiling.limit == MEMORY
    assert len(tried) == len(set(tried)) <= 32


@given(st.sets(st.integers(1, 200)), st.integers(1, 200))
def test_a_ceiling_was_run_and_fitted_even_where_fitting_is_chaotic(fitting, guess):
    tried = []

    def try_at(value):
        tried.append(value)
        return Reading(FITS, CAPACITY) if value in fitting else Reading(MEMORY)

    value = Search(1, 200, CAPACITY, tolerance=0).run(try_at, {}, guess).value
    assert value == max(fitting.intersection(tried), default=None)
    assert (value or 0) + 1 in tried or value == 200


@given(st.integers(1, 5000), st.integers(1, 10**6))
def test_a_limit_of_the_model_is_found_exactly_and_not_blamed_on_memory(most, guess):
    try_at, _ = job(0, 10, most=most)
    ceiling = Search(1, 10**6, CAPACITY).run(try_at, {}, guess)
    assert (ceiling.value, ceiling.limit) == (most, "model")


@given(st.integers(20, 2000), st.floats(0.98, 1.02))
def test_a_near_seed_needs_at_most_four_trials(answer, error):
    try_at, tried = job(0, CAPACITY // answer)
    ceiling = Search(1, 10**6, CAPACITY, trial_budget=4).run(try_at, {}, round(answer * error), trusted=True)
    assert 0.94 * answer <= ceiling.value <= answer
    assert len(tried) <= 4


def test_a_right_seed_needs_two_trials():
    try_at, tried = job(0, CAPACITY // 50)
    assert Search(1, 10**6, CAPACITY).run(try_at, {}, 50, trusted=True).value == 50
    assert tried == [50, 51]


def test_a_right_seed_is_kept_though_fragmentation_leaves_much_of_the_card_empty():
    try_at, tried = job(0, CAPACITY // 100, efficiency=0.7)
    known = {10: Reading(FITS, CAPACITY // 10)}
    assert Search(1, 10**6, CAPACITY).run(try_at, known, 70, trusted=True).value == 70
    assert tried == [70, 71]


@given(st.integers(100, 880), st.integers(980, 1000))
def test_a_value_that_fits_by_luck_is_passed_over(last_steady, lucky):
    def try_at(value):
        return Reading(FITS, CAPACITY) if value <= last_steady or value == lucky else Reading(MEMORY)

    search, known = Search(1, 10**4, CAPACITY, tolerance=0), {50: Reading(FITS, CAPACITY // 20)}
    assert search.run(try_at, known, lucky).value == lucky
    assert search.run_from_below(try_at, known, lucky).value == last_steady


def test_says_when_the_search_itself_was_the_limit():
    try_at, _ = job(0, 1)
    ceiling = Search(1, 1000, CAPACITY).run(try_at, {1: Reading(FITS, 1)}, 2)
    assert (ceiling.value, ceiling.limit) == (1000, SEARCH)


@given(st.integers(1, 10**6))
def test_a_safe_batch_is_a_little_below_the_ceiling(ceiling):
    assert max(1, int(0.78 * ceiling) - 1) <= safe_batch(ceiling) <= max(1, 0.9 * ceiling)

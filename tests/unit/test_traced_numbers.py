"""A traced counter is the number that it stands for, and foresees its tests as counting does."""

import copy
import json
import pickle

from hypothesis import given
from hypothesis import strategies as st

from oomdoc.jobs.shortening.numbers import Round, first_new_outcome, traced

TESTS = [
    lambda step, n: step % n == 0,
    lambda step, n: (step + 1) % n,
    lambda step, n: step >= 40 * n,
    lambda step, n: step // n == 7,
    lambda step, n: step / (3 * n) > 2.5,
    lambda step, n: 5 * n - step < 0,
    lambda step, n: step in (n, 9 * n),
]


@given(st.sampled_from(TESTS), st.integers(0, 500), st.integers(1, 5), st.integers(1, 90))
def test_no_flip_comes_before_the_one_that_is_foreseen(test, start, rate, n):
    this_round = Round(loop=None, pass_id=0, is_listening=True)
    now = bool(test(traced(start, {this_round: rate}), n))
    counted = next((ahead for ahead in range(1, 5001) if bool(test(start + rate * ahead, n)) != now), None)
    assert now == bool(test(start, n))
    assert first_new_outcome(list(this_round.end().values()), 5000) == counted


def test_a_progress_bars_tests_are_not_awaited():
    for file, awaited in (("/v/site-packages/tqdm/std.py", 0), ("/home/me/progress/train.py", 1)):
        this_round = Round(loop=None, pass_id=0, is_listening=True)
        assert eval(compile("step < 9", file, "eval"), {"step": traced(7, {this_round: 1})})
        assert len(this_round.end()) == awaited


def test_it_is_saved_and_shown_as_a_plain_number():
    step = traced(7, {Round(loop=None, pass_id=0, is_listening=True): 1})
    assert [type(pickle.loads(pickle.dumps(step))), type(copy.deepcopy(step / 2))] == [int, float]
    assert (json.dumps([step, step / 2]), f"{step:03d} {step!r}", {7: "found"}[step]) == ("[7, 3.5]", "007 7", "found")

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.system.units import MIB
from oomdoc.watcher.steps.growth import BoundedSeries, growth_of

BASE = 500 * MIB


def growth(levels_mib):
    series = BoundedSeries()
    for step, level in enumerate(levels_mib, 1):
        series.add(step, BASE + int(level * MIB), BASE + int(level * MIB))
    return growth_of(series.points)


@given(st.integers(8, 6000), st.floats(0.5, 50), st.integers(0, 99))
def test_a_leak_is_found_with_its_rate_under_noise(steps, rate_mib, seed):
    noise = random.Random(seed)
    found = growth(rate_mib * (step + noise.random() / 2) for step in range(steps))
    assert found.bytes_per_step == pytest.approx(rate_mib * MIB, rel=0.25)


@given(st.integers(3, 20), st.integers(5, 200))
def test_a_leak_at_each_epoch_is_found_with_its_period(epochs, length):
    found = growth(40 * (step // length) for step in range(epochs * length))
    assert (found.bytes_per_rise, found.steps_per_rise) == (40 * MIB, pytest.approx(length, rel=0.1))


def test_a_leak_is_found_under_a_list_that_is_cleared():
    assert growth(step % 50 * 4 + step // 50 * 10 for step in range(275))


@given(st.integers(5, 100), st.floats(1.1, 30))
def test_a_list_cleared_every_epoch_is_healthy(length, epochs):
    assert not growth(8 * (step % length) for step in range(int(length * epochs) + 2))


@pytest.mark.parametrize(
    "levels",
    [
        pytest.param([0, 90, *[180] * 50], id="warm-up"),
        pytest.param([min(step, 12) * 3 for step in range(60)], id="bounded buffer"),
        pytest.param([0] * 20 + [300] * 20, id="unfreezing"),
        pytest.param([step * 5 % 8 * 16 for step in range(63)], id="varying sizes"),
        pytest.param([step / 2048 for step in range(20_000)], id="a scalar a step"),
    ],
)
def test_healthy(levels):
    assert not growth(levels)


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=300))
def test_thinning_is_bounded_and_keeps_the_extremes(values):
    series = BoundedSeries(16)
    for step, value in enumerate(values):
        series.add(step, value, value)
    assert len(series.points) <= 16
    assert min(point.low_bytes for point in series.points) == min(values)
    assert max(point.high_bytes for point in series.points) == max(values)

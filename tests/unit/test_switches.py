"""Finding and turning a script's switches, without running it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.jobs.settings.switches import (
    BATCH_NAMES,
    FLAG,
    SIZE_NAMES,
    Switch,
    named,
    switches_in,
    with_flag,
)


@pytest.mark.parametrize(
    "spelling", ["--bs", "--batch-size", "BATCH_SIZE", "batchSize", "data.batch=", "--per_device_train_batch_size"]
)
def test_names_of_the_batch(spelling):
    assert named([Switch(FLAG, spelling, 8)], BATCH_NAMES)


@pytest.mark.parametrize("spelling", ["--test-batch-size", "num_batches", "batch_first", "kernel_size", "--vocab-size"])
def test_names_of_neither_the_batch_nor_the_size(spelling):
    assert not named([Switch(FLAG, spelling, 8)], f"{BATCH_NAMES}|{SIZE_NAMES}")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("-b 8 data", "-b 3 data"),
        ("--batch=8", "--batch=3"),
        ("-b 2 --batch 8", "-b 2 --batch 3"),
        ("x", "x --batch 3"),
    ],
)
def test_a_flag_is_set_where_it_was_given(before, after):
    assert with_flag(before.split(), Switch(FLAG, "--batch", 8, aliases=("-b", "--batch")), 3) == after.split()


@given(st.lists(st.sampled_from(["--bs", "--lr", "8", "0.1", "a.b=4", "--c=2", "x"]), max_size=6), st.integers(1, 999))
def test_a_count_that_is_turned_reads_back(arguments, value):
    for switch in switches_in(arguments):
        if arguments.count(switch.spelling) <= 1:
            turned = with_flag(arguments, switch, value)
            assert len(turned) == len(arguments)
            assert [each.value for each in switches_in(turned) if each.spelling == switch.spelling][-1] == value


def test_a_flag_is_dropped_with_its_value():
    prompt, evaluating = Switch(FLAG, "--prompt", "a dog"), Switch(FLAG, "--do_eval", True, takes_value=False)
    assert with_flag(["--prompt", "a dog", "-n", "2", "--prompt=a cat"], prompt, None) == ["-n", "2"]
    assert with_flag(["--do_eval", "True", "--do_eval", "data"], evaluating, None) == ["data"]

"""Amounts, sizes and cards as people type them, and what happens when they mistype."""

import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.jobs.plan import parse_input
from oomdoc.jobs.validation import check_options
from oomdoc.record.cards import catalogue, find_card
from oomdoc.record.options import Options, options_of
from oomdoc.system.errors import UsageError
from oomdoc.system.units import GIB, format_bytes, parse_bytes, parse_size


@pytest.mark.parametrize("text", ["6GiB", "6gb", "6 G", "6144MiB", " 6.0GB "])
def test_amounts(text):
    assert parse_bytes(text, "--memory") == 6 * GIB


@pytest.mark.parametrize("text", ["512x734", "512X734", "512×734", "512, 734"])
def test_sizes(text):
    assert parse_size(text) == (512, 734)


@given(st.integers(1, 2**43))
def test_a_printed_amount_reads_back(amount):
    assert parse_bytes(format_bytes(amount), "") == pytest.approx(amount, rel=0.051)


@given(st.text(max_size=12) | st.text("0123456789x.,gGiBHW:= -", max_size=12))
def test_any_text_is_parsed_or_refused(text):
    for parse in (lambda each: parse_bytes(each, "--memory"), parse_size, parse_input, find_card):
        try:
            assert parse(text) is not None
        except UsageError as error:
            assert "--" in str(error)


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("3090", "RTX 3090"),
        ("rtx3090", "RTX 3090"),
        ("NVIDIA GeForce RTX 3090", "RTX 3090"),
        ("3090ti", "RTX 3090 Ti"),
        ("NVIDIA A100-SXM4-80GB", "A100 80GB"),
        ("a100_40gb", "A100 40GB"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("Tesla V100-PCIE-16GB", "V100 16GB"),
        ("a10", "A10"),
    ],
)
def test_cards_are_matched_forgivingly(typed, name):
    assert find_card(typed).name == name


def test_a_card_s_number_given_as_a_count_names_the_other_flag():
    with pytest.raises(UsageError, match="write --gpu 3090"):
        check_options(Options(gpus=3090))


def test_every_card_is_listed_and_found_by_its_name(oomdoc):
    listing = oomdoc("gpus").stdout
    for card in catalogue():
        assert card.name in listing
        assert find_card(card.name) == card


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--size 0", "--size 0"),
        ("--size 1x2x3x4", "512x734"),
        ("--batch 10**12", "--batch"),
        ("--batch 1000000000000", "16,777,216"),
        ("--batch 4 --accumulate 8", "--accumulate"),
        ("--memory 6", "6GiB"),
        ("--memory 6MiB", "unit"),
        ("--gpu T4 --free 30GiB", "more than the card"),
        ("--gpu A100", "A100 80GB"),
        ("--gpu 1060_5gb", "--memory"),
        ("--gpu T4 --engine cuda", "disagree"),
        ("--precision half", "amp-fp16"),
        ("--arg width", "NAME=VALUE"),
        ("--timeout 0", "--timeout"),
        ("--json missing/out.json", "no folder missing"),
        ("--html .", "is a folder"),
    ],
)
def test_a_bad_flag_is_refused_by_name(oomdoc, write, flags, named):
    write("model.py", "raise SystemExit('it got as far as importing the model')")
    done = oomdoc("probe", "model.py", *flags.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert named in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", ["fit", "run", "probe", "explain", "check", "gpus"])
def test_help_puts_every_flag_in_a_group_and_shows_no_python_type(command):
    page = subprocess.run([sys.executable, "-m", "oomdoc", command, "--help"], capture_output=True, text=True).stdout
    grouped, _, ungrouped = page.partition("Other:")
    assert ungrouped.split()[:2] == ["-h,", "--help"] and len(ungrouped.strip().splitlines()) == 1
    assert all(f"  {declaration.flag} " in grouped for declaration in options_of(command).values())
    assert not set("<>") & set(page)


def test_help_imports_no_torch():
    imports = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "oomdoc", "--help"], capture_output=True, text=True
    )
    assert "probe" in imports.stdout
    assert " torch\n" not in imports.stderr

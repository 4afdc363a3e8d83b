"""What is read from the user's source, and the shapes that are inferred for a request."""

import ast
import math
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from oomdoc.watcher.attribution.shapes import stretched
from oomdoc.watcher.holders import source


def marked_line(path):
    return next(number for number, line in enumerate(path.read_text().splitlines(), 1) if line.endswith("# here"))


@pytest.mark.parametrize(
    ("code", "names"),
    [
        ("for x in data:\n    out = f(x)  # here\n    show(out)", {"out"}),
        ("for x in data:\n    state = f(x, state)  # here", set()),
        ("for x in data:\n    y = f(x)  # here\n    with g():\n        loss = h(y)\n    total += loss", {"y", "loss"}),
        ("for x in data:\n    f(x)  # here\n    show(last)\n    last = x", set()),
        ("for x in data:\n    f(x)  # here\n    if good:\n        best = x", set()),
        ("def g(): return out\nfor x in data:\n    out = g()  # here", set()),
        ("for e in epochs:\n    for x in data:\n        f(x)  # here\n    scores = test()", {"scores"}),
        ("for e in epochs:\n    for x in data:\n        g(bank)\n        f(x)  # here\n    bank = test()", set()),
        ("def main():\n    model = load()  # here\n    other = load()", {"model"}),
    ],
)
def test_variables_that_are_assigned_before_they_are_read(write, code, names):
    path = write("job.py", code)
    assert set(source.awaiting_replacement(str(path), marked_line(path))) == names


@pytest.mark.parametrize(
    ("holder", "statement"),
    [
        ("kept", "kept.append(y)"),
        ("kept['a']", "kept['a'].extend([y])"),
        ("meter.kept", "self.kept = cat([self.kept, y])"),
        ("kept", "kept[step] = y"),
        ("kept", "kept += y"),
    ],
)
def test_the_line_that_stores(write, holder, statement):
    text = f"kept = []\nfor x in data:\n    y = f(x)\n    other.append(y)\n    {statement}  # here\n"
    unread, read = write("a.py", text), write("b.py", text + "save(kept)")
    assert source.storing_line(holder, (str(unread), 3), [str(unread)]) == (str(unread), marked_line(unread))
    assert (source.is_read(holder, [str(unread)]), source.is_read(holder, [str(read)])) == (False, True)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="earlier versions record only lines")
def test_the_part_of_a_line_that_failed(write):
    path = write("job.py", "é = 0\ntotal = abs(é) + int(1 / é)\n")
    with pytest.raises(ZeroDivisionError) as caught:
        exec(compile(path.read_text("utf-8"), str(path), "exec"), {})
    entry = caught.tb.tb_next
    assert ast.unparse(source.running_expression(entry.tb_frame.f_code, entry.tb_lasti)) == "1 / é"


def test_source_that_cannot_be_read_says_nothing(write):
    assert source.awaiting_replacement(str(write("job.py", "for (")), 1) == {}
    assert source.storing_line("kept", None, ["no such file"]) is None


@given(st.integers(1, 64), st.integers(200, 4000), st.integers(200, 4000))
def test_a_layers_result_follows_its_input(batch, height, width):
    wanted = (batch, 128, height, width)
    assert stretched((batch, 128, 97, 97), 4, 4 * math.prod(wanted), [(batch, 3, height, width)]) == wanted


def test_shapes_are_stretched_by_the_sides_at_hand_and_never_guessed():
    assert stretched((1, 64, 160, 160), 4, 4 * 64 * 1512 * 2016, [(1, 3, 3024, 4032)]) == (1, 64, 1512, 2016)
    assert stretched((4096, 12, 15), 4, 4 * 4096 * 7000 * 15, [(7000, 4)]) == (4096, 7000, 15)
    assert stretched((4096, 12, 15), 4, 4 * 4096 * 7001 * 15, [(7000, 4)]) is None

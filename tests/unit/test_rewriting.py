"""Rewritten code does what it did, on the same lines."""

import ast
import textwrap

import pytest

from oomdoc.jobs.tracing import hooks, rewriting
from oomdoc.jobs.tracing.branches import Branches

PROGRAMS = {
    "while with continue and break": """
        n = 0
        while (n := n + 1) < 9:
            if n % 2 == 0: continue
            if n > 6: break
            out.append(n)
    """,
    "else": """
        for n in range(2):
            out.append(n)
        else:
            out.append("for")
        while len(out) < 5:
            out.append(0)
        else:
            out.append("while")
    """,
    "a generator's clean-up": """
        def numbers():
            try:
                while True: yield int(1)
            finally: out.append("closed")
        for n, m in zip(range(3), numbers()):
            out.append(n + m)
    """,
    "short circuits and chains": """
        def train(n): out.append(n); return n
        for n in range(4):
            if n and train(n) > 1 or 0 < train(-n) < train(9): train("yes")
            elif n not in {0, 5}: train("other")
    """,
    "a class's body and a line number": """
        import sys
        class Table:
            for n in range(2): out.append(n)
        while not out[2:]:
            out.append((sorted(vars(Table)), sys._getframe().f_lineno))
    """,
}


def output_of(source, rewrites):
    tree = ast.parse(textwrap.dedent(source))
    namespace = {"out": [], rewriting.HOOKS_NAME: hooks}
    exec(compile(rewriting.rewritten(tree, "train.py") if rewrites else tree, "train.py", "exec"), namespace)
    return namespace["out"]


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_result_is_the_same(name, monkeypatch):
    monkeypatch.setattr(hooks, "branches", Branches())
    assert output_of(PROGRAMS[name], rewrites=True) == output_of(PROGRAMS[name], rewrites=False) != []


@pytest.mark.parametrize(
    ("test", "body", "is_named"),
    [
        ("step == 500", "validate(model)", True),
        ("step == 500", "print(step)", False),
        ("step == 500", "torch.save(model.state_dict(), 'last.pt')", False),
        ("use_ema", "validate(model)", False),
        ("use_ema and step == 500", "validate(model)", False),
        ("use_ema or step == 500", "model.cuda()", True),
    ],
)
def test_a_stopped_job_s_branch_is_named_if_it_might_yet_use_the_gpu(test, body, is_named, monkeypatch):
    monkeypatch.setattr(hooks, "branches", Branches())
    output_of(f"use_ema = False\nfor step in range(3):\n    if {test}:\n        {body}", rewrites=True)
    assert [part.line for part in hooks.branches.unseen(None)] == ([4] if is_named else [])

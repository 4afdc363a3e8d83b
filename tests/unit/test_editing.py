"""Rewriting Python, and the patches that result. Python's own parser and `git apply` are the judges."""

import ast
import io
import json
import subprocess
import sys
import tempfile
import tokenize
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oomdoc.editing import diffs
from oomdoc.editing.applying import rewritten
from oomdoc.editing.notebooks import with_cell
from oomdoc.editing.python_file import PythonFile, last_name
from oomdoc.editing.rewrites import HERE, NoSafeRewrite
from oomdoc.editing.sites import Site, users_stack
from oomdoc.fixes.scripts.switching import written_out
from oomdoc.fixes.scripts.users_code import UsersCode
from oomdoc.jobs.command.magics import as_python
from oomdoc.jobs.command.plan import Made, ScriptPlan
from oomdoc.jobs.settings.overrides import FileChanges, arguments_with
from oomdoc.jobs.settings.switches import FLAG, LITERAL, SETTING, Span, Switch
from oomdoc.system.frames import Place

STATEMENTS = (
    "a = f(1)", "é = 'ü'; b = f(é)  # two", "if a: g(); h()", "# above\nc = f(\n    1,  # one\n)",
    "d = '''\n  text\n'''", "for x in y:\n\tf(x)\n\n\tg(x)", "e = 1 + \\\n    2",
)  # fmt: skip


def call_in(file, name):
    return next(node for node in ast.walk(file.tree) if isinstance(node, ast.Call) and last_name(node) == name)


def comments_in(source):
    return [token.string for token in tokenize.tokenize(io.BytesIO(source).readline) if token.type == tokenize.COMMENT]


@given(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=5), st.sampled_from(["\n", "\r\n"]), st.data())
def test_enclosing_statements_changes_nothing_else(statements, newline, data):
    source = "\n".join(statements) + "\n"
    file = PythonFile("a.py", source)
    block = file.block_of(data.draw(st.sampled_from([one for one in ast.walk(file.tree) if isinstance(one, ast.stmt)])))
    first, last = sorted(data.draw(st.tuples(*[st.integers(0, len(block) - 1)] * 2)))
    content = data.draw(st.sampled_from([b"", b"\xef\xbb\xbf"])) + source.replace("\n", newline).encode()
    result = rewritten(content, [file.surround(block[first], block[last], f"with k():\n    {HERE}")])
    enclosure = ast.parse("with k(): pass").body[0]
    enclosure.body = block[first : last + 1]
    block[first : last + 1] = [enclosure]
    assert ast.dump(ast.parse(result)) == ast.dump(file.tree)
    assert comments_in(result) == comments_in(content)
    assert result.count(b"\n") == result.count(newline.encode())
    assert result.startswith(b"\xef") == content.startswith(b"\xef")


@pytest.mark.parametrize(
    ("call", "value", "expected"),
    [
        ("f()", "1", "f(k=1)"),
        ("f(a, k = 0, **more)", "1", "f(a, k = 1, **more)"),
        ("f(p for p in q)", "1", "f((p for p in q), k=1)"),
        ("f(\n    a,  # why\n)", "1", "f(\n    a,  # why\n    k=1,\n)"),
        ("f(\n  a,\n  b\n)", "1", "f(\n  a,\n  b,\n  k=1,\n)"),
        ("f(a,  # why\n  b)", "1", "f(a,  # why\n  b,\n  k=1)"),
        ("f(a, k=0)", None, "f(a)"),
        ("f(\n    a,\n    k=0,\n)", None, "f(\n    a,\n)"),
    ],
)
def test_a_keyword_takes_the_call_s_layout(call, value, expected):
    file = PythonFile("a.py", call)
    assert rewritten(call.encode(), [file.set_keyword(call_in(file, "f"), "k", value)]).decode() == expected


@pytest.mark.parametrize("value", ["a + b", "-a", "a if b else c", "f(a)[0]", "(a, b)", "not a", "(a +\n b)"])
def test_a_substitute_keeps_its_expression_whole(value):
    file = PythonFile("a.py", f"x = {value}")
    result = rewritten(f"x = {value}".encode(), [file.substitute(file.tree.body[0].value, f"{HERE}.detach()")])
    assert ast.dump(ast.parse(result)) == ast.dump(ast.parse(f"x = ({value}).detach()"))


def test_rewrites_combine_with_each_other_and_with_a_longer_number_on_their_line():
    source = "n = 8; m(n).sum().backward()\n"
    file = PythonFile("/a.py", source)
    loss, statement = call_in(file, "sum"), file.tree.body[1]
    rewrites = [
        file.substitute(loss, f"({HERE} / 2)"),
        file.hoist(loss, "loss"),
        file.surround(statement, statement, f"with k():\n    {HERE}", keeps_last_out=True),
    ]
    changes = FileChanges({Switch(LITERAL, "n", 8, spans=(Span("/a.py", 1, 4, "8"),)): 128}, rewrites)
    expected = "n = 128\nwith k():\n    loss = m(n).sum()\n(loss / 2).backward()\n"
    assert changes.applied("/a.py", source.encode()).decode() == expected


def test_enclosures_that_cross_are_refused():
    file = PythonFile("a.py", "a\nb\nc\n")
    a, b, c = file.tree.body
    with pytest.raises(NoSafeRewrite):
        rewritten(b"a\nb\nc\n", [file.surround(a, b, f"if 1:\n {HERE}"), file.surround(b, c, f"if 2:\n {HERE}")])


def test_an_import_is_reused_and_takes_no_name_of_the_user_s():
    source = '"""Doc."""\nimport torch as t\ncheckpoint = 1\nf()\n'
    file = PythonFile("a.py", source)
    use = file.tree.body[-1]
    assert file.importing("torch", None, use) == ("t", ())
    spelling, rewrites = file.importing("torch.utils.checkpoint", "checkpoint", use)
    assert spelling == "torch.utils.checkpoint.checkpoint"
    assert rewritten(source.encode(), rewrites).decode() == source.replace(
        "as t\n", "as t\nimport torch.utils.checkpoint\n"
    )


CONTENTS = st.lists(st.sampled_from([b"a\n", b"b\r\n", b"\n", b"\xe9\n", b"\xef\xbb\xbf", b"c", b"\x0c", b"-- a\n"]))


@settings(max_examples=40)
@given(CONTENTS.map(b"".join), CONTENTS.map(b"".join), st.sampled_from(["a.py", "é b/c d.py"]))
def test_git_takes_the_patch_in_a_folder_of_a_repository(old, new, name):
    if old == new or not (old and new):
        return
    with tempfile.TemporaryDirectory() as root:
        subprocess.run(["git", "init", "-q", root], check=True)
        path = Path(root, "job", name)
        path.parent.mkdir(parents=True)
        path.write_bytes(old)
        patch = diffs.unified(name, old, new).encode(errors="surrogateescape")
        subprocess.run(["git", "apply"], input=patch, cwd=Path(root, "job"), check=True, capture_output=True)
        assert path.read_bytes() == new


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"indent": 2}, {"separators": (",", ":")}])
def test_a_cell_is_written_back_with_its_magics_and_nothing_else_moves(layout):
    def notebook(*lines):
        cells = [{"metadata": {"source": "é"}, "source": ["# Title"]}, {"source": list(lines), "outputs": []}]
        return json.dumps({"cells": cells}, **layout)

    lines = ("!pip install x\n", "%time train(8)\n", "f()")
    old = as_python("".join(lines))
    new = old.replace("train(8)", "train(4)").replace("f()", "f()\ng()")
    assert with_cell(notebook(*lines), 2, old, new) == notebook(lines[0], "%time train(4)\n", "f()\n", "g()")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python t.py --n 2 > log 2>&1", "python t.py --n 2 --amp > log 2>&1"),
        ("python t.py \\\r\n  --name 'a > b'  # why\r\n", "python t.py \\\r\n  --name 'a > b' --amp  # why\r\n"),
        ("cd src && python t.py $(cat x) | tee log", "cd src && python t.py $(cat x) --amp | tee log"),
    ],
)
def test_a_flag_joins_the_line_of_a_shell_script(tmp_path, line, expected):
    script = tmp_path / "run.sh"
    script.write_bytes(b"set -e\n" + line.encode())
    flag = Switch(FLAG, "--amp", False, (Place(str(script), 2),), takes_value=False, is_typed=False)
    settings, _ = written_out({flag: True}, UsersCode(), ScriptPlan(program_name="t.py"))
    assert FileChanges(settings).files()[str(script)].decode() == f"set -e\n{expected}"


def stack_of_making(path, source):
    """Run a script, and return the stack at which it calls `Net`."""
    path.write_text(source)
    stacks = []

    class Net:
        def __init__(self, *_, **__):
            stacks.append(tuple(site for site in users_stack() if site.file == str(path.resolve())))

        def cuda(self):
            return self

    exec(compile(source, str(path), "exec"), {"Net": Net, "instantiate": Net, "f": lambda *_: None})
    return stacks[0]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs the columns of a call")
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a, b = 1, Net().cuda()\n", "a, b = 1, Net().cuda()\nb.change()\n"),
        ("def g(): return Net()\nnet = g(); f(net)\n", "def g(): return Net()\nnet = g()\nnet.change()\nf(net)\n"),
        ("f(Net(), f())\n", "model = Net()\nmodel.change()\nf(model, f())\n"),
        ("f(f(), Net())\n", None),  # the first may draw random numbers
        ("nets = [Net() for _ in 'ab']\n", None),
    ],
)
def test_a_model_is_changed_as_soon_as_it_has_a_name(tmp_path, source, expected):
    made = Made("Net", stack_of_making(tmp_path / "a.py", source))
    if not expected:
        with pytest.raises(NoSafeRewrite):
            UsersCode().naming(made)
        return
    naming = UsersCode().naming(made)
    assert rewritten(source.encode(), naming.then(f"{naming.name}.change()")).decode() == expected


def test_an_installed_package_is_never_rewritten(tmp_path):
    path = tmp_path / "site-packages/library/a.py"
    path.parent.mkdir(parents=True)
    path.write_text("net = Net()\n")
    with pytest.raises(NoSafeRewrite, match="library"):
        UsersCode().naming(Made("Net", (Site(str(path), 1),)))


def test_a_setting_of_what_hydra_makes_becomes_an_override(tmp_path):
    source = "class cfg: trainer = 1\nif 0: hydra.main\ninstantiate(cfg.trainer)\n"
    setting = Switch(SETTING, "precision", 32, owner="Trainer", site=stack_of_making(tmp_path / "a.py", source)[0])
    settings, rewrites = written_out({setting: "16-mixed"}, UsersCode(), ScriptPlan())
    assert (arguments_with([], settings), rewrites) == (["++trainer.precision=16-mixed"], [])

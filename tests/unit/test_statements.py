"""Scripts and notebooks, as people save them."""

import json
import os

import pytest

from oomdoc.jobs.command import magics
from oomdoc.jobs.command.statements import read_sources, statements_in
from oomdoc.system.errors import UsageError


def notebook(path, *cells, encoding="utf-8"):
    content = [{"cell_type": "markdown", "source": "# Title"}]
    content += [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    path.write_text(json.dumps({"cells": content}, ensure_ascii=False), encoding=encoding)
    return path


def result_of(path):
    names = {"get_ipython": magics.NotebookShell}
    for statement in statements_in(read_sources(path)):
        exec(statement.compiled(), names)
    return names["result"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_magics_are_left_out_or_followed(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("OOMDOC_SHADE", "")
    cells = [
        "%matplotlib inline\r\n!pip install \\\n  nothing\nresult = ['é']",
        "%%bash\nexit 1",
        "%%time\nfor _ in range(2):\n    !ls\n    %time result.append(7 % 4)",
        "result.append(9\n%len(result))",
        "%env OOMDOC_SHADE=blue",
        "result.append?\n??result\nfiles = !ls\nlength = %time len(files)\nresult.append(length)",
    ]
    assert result_of(notebook(tmp_path / "mon carnet.ipynb", *cells, encoding=encoding)) == ["é", 3, 3, 0, 0]
    assert os.environ["OOMDOC_SHADE"] == "blue"


def test_a_file_that_a_cell_writes_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = ["\n%%writefile 'mes outils.py'\nx = 'é'\n", "%%writefile -a 'mes outils.py'\n!y", "result = 1"]
    result_of(notebook(tmp_path / "a.ipynb", *cells))
    assert (tmp_path / "mes outils.py").read_text("utf-8") == "x = 'é'\n!y\n"


def test_what_is_left_out_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(magics, "_left_out", {})
    result_of(notebook(tmp_path / "a.ipynb", "%matplotlib inline\nlen?\nresult = 1"))
    assert magics.left_out_notes() == []
    result_of(notebook(tmp_path / "a.ipynb", "!wget x\n%run other.py\nresult = 1", "%%bash\nexit 1"))
    assert all(name in magics.left_out_notes()[0] for name in ("!wget", "%run", "%%bash"))


def test_a_statement_knows_its_cell_and_line(tmp_path):
    path = notebook(tmp_path / "a.ipynb", "x = 1", "%%time\n!ls \\\n -l\ny = 2")
    last = statements_in(read_sources(path))[-1]
    assert (last.filename, last.node.lineno) == (f"{path}:cell 3", 4)


def test_future_imports_hold_for_later_statements(write):
    assert result_of(write("a.py", "from __future__ import annotations\ndef f(x: Unknown): ...\nresult = 1")) == 1


@pytest.mark.parametrize("content", ["", "[]", '{"worksheets": []}', '{"cells": [1]}'])
def test_what_is_no_notebook_is_refused(write, content):
    with pytest.raises(UsageError, match="not a Jupyter notebook"):
        read_sources(write("a.ipynb", content))

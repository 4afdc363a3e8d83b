"""A script or a notebook as a list of statements, each of which knows its file or cell."""

import __future__

import ast
import json
import linecache
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from oomdoc.jobs.command.magics import as_python
from oomdoc.jobs.tracing import rewriting
from oomdoc.system.errors import UsageError
from oomdoc.system.files import decode
from oomdoc.system.sources import read_source
from oomdoc.system.units import GIB, format_bytes

MAX_NOTEBOOK_BYTES = GIB  # its outputs may hold pictures
CELL_MARK = ":cell "  # in the name of a cell, between its notebook's path and its number


@dataclass(frozen=True)
class Statement:
    filename: str  # for a notebook, `PATH:cell N`
    node: ast.stmt
    future_flags: int = 0

    def compiled(self) -> types.CodeType:
        return compile(ast.Module([self.node], []), self.filename, "exec", self.future_flags, dont_inherit=True)


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def check_script(name: str) -> None:
    """Raise `UsageError` if a script or a notebook cannot be read."""
    path = Path(name)
    if is_notebook(path):
        notebook_cells(path)
    else:
        read_source(path)


def read_sources(path: Path) -> dict[str, str]:
    """The Python of a script, or of each of a notebook's cells, by the name that its frames will have."""
    return notebook_cells(path) if is_notebook(path) else {str(path): read_source(path)}


def statements_in(sources: Mapping[str, str]) -> list[Statement]:
    """Parse what `read_sources` gave. Raises SyntaxError as Python would."""
    statements = []
    flags = 0  # of the `__future__` imports so far
    for filename, source in sources.items():
        tree = ast.parse(source, filename)
        for node in (rewriting.rewritten(tree, filename) if rewriting.is_on else tree).body:
            if isinstance(node, ast.ImportFrom) and node.module == "__future__":
                for alias in node.names:
                    flags |= getattr(getattr(__future__, alias.name, None), "compiler_flag", 0)
            statements.append(Statement(filename, node, flags))
    return statements


def notebook_cells(path: Path) -> dict[str, str]:
    """The Python of each code cell, by its name. Cells are counted from 1, with those of text."""
    try:
        if path.stat().st_size > MAX_NOTEBOOK_BYTES:
            raise UsageError(f"{path} is over {format_bytes(MAX_NOTEBOOK_BYTES)}. Clear its outputs and save it again.")
        cells = json.loads(decode(path.read_bytes()))["cells"]
        code = {number: "".join(cell["source"]) for number, cell in enumerate(cells, 1) if cell["cell_type"] == "code"}
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UsageError(f"{path} is not a Jupyter notebook of format 4. Open it and save it again.") from None
    sources = {}
    for number, text in code.items():
        name = f"{path}{CELL_MARK}{number}"
        text = as_python(text.replace("\r\n", "\n"))
        linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
        sources[name] = text
    return sources

"""Import a user's file as it is: with its neighbours, and without letting it train."""

import __future__

import ast
import importlib
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oomdoc.jobs.model.loading import scripts
from oomdoc.jobs.model.loading.sandbox import TrainingStarted
from oomdoc.system.errors import UsageError
from oomdoc.system.sources import read_source
from oomdoc.watcher.failures import out_of_memory_in


@dataclass
class Source:
    """A user's file as it was imported: its module, its syntax tree, and which of its statements ran.

    `import_file` makes one and fills it in, a statement at a time. `Finder`, excerpts.py and left_out.py then read it.
    """

    module: types.ModuleType
    tree: ast.Module
    trainers: set[str]  # its functions that train
    is_script: bool  # it trains somewhere
    ran: set[ast.stmt] = field(default_factory=set)
    skipped: list[tuple[ast.stmt, BaseException]] = field(default_factory=list)  # a script's lines that failed

    @property
    def namespace(self) -> dict[str, Any]:
        return vars(self.module)

    def compiled(self, code: ast.Module | ast.Expression, mode: str) -> types.CodeType:
        """Compile a part of the file, under the file's own name and `__future__` imports."""
        imports = [node for node in self.tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
        flags = sum({getattr(__future__, alias.name).compiler_flag for node in imports for alias in node.names})
        return compile(ast.fix_missing_locations(code), str(self.module.__file__), mode, flags, True)

    def cause_of(self, error: BaseException) -> BaseException:
        """Trace a NameError back to the error of the line that failed to define the name."""
        for statement, earlier in reversed(self.skipped):
            if isinstance(error, NameError) and error.name in scripts.assigned_in(statement):
                error = earlier
        return error


def import_file(path: Path) -> Source:
    """Run a file a statement at a time. From where it would start training, only its definitions are run."""
    path = path.resolve()
    try:
        tree = ast.parse(read_source(path), str(path))
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path.name} is not valid Python: {error}. Name the file that defines the model.") from None
    trainers = scripts.training_functions(tree)
    is_script = bool(trainers) or any(scripts.calls_training(node, trainers) for node in scripts.own_nodes(tree))
    source = Source(_empty_module(path, tree), tree, trainers, is_script)
    stopped = False
    sys.argv = [str(path)]
    for statement in tree.body:
        if not isinstance(statement, scripts.DEFINITIONS):
            stopped |= not scripts.is_main_guard(statement) and scripts.calls_training(statement, trainers)
            if stopped:
                continue
        try:
            exec(source.compiled(ast.Module([statement], []), "exec"), source.namespace)
            source.ran.add(statement)
        except TrainingStarted:
            stopped = True
            source.is_script = True
        except (Exception, SystemExit) as error:
            if not source.is_script or out_of_memory_in(error):
                raise
            source.skipped.append((statement, error))  # its data is often not here, and its model seldom needs that
    return source


def _empty_module(path: Path, tree: ast.Module) -> types.ModuleType:
    """Register a module for the file, inside its package if it has one, and make its neighbours importable."""
    levels = max((node.level for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)), default=0)
    packages: list[str] = []
    root = path.parent
    while root.name and ((root / "__init__.py").exists() or len(packages) < levels):
        packages.insert(0, root.name)
        root = root.parent
    # A package's own folder comes last, since its files may be named like standard modules.
    sys.path.insert(0, str(root))
    sys.path += [str(path.parent), str(Path.cwd())]
    if not packages:
        sys.path.append(str(root.parent))
    stem = path.stem if packages or path.stem not in sys.modules else f"_probed_{path.stem}"
    module = types.ModuleType(".".join([*packages, stem]))
    module.__file__ = str(path)
    module.__package__ = ".".join(packages)
    if levels:
        importlib.import_module(module.__package__)
    sys.modules[module.__name__] = module
    return module

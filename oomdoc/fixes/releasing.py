"""Let go of what a script no longer needs: the last result, an earlier model, or tensors that no step uses."""

import ast
import contextlib
import re
from collections.abc import Iterator, Sequence

from oomdoc.editing.python_file import PythonFile, names_in
from oomdoc.editing.rewrites import NoSafeRewrite, Rewrite
from oomdoc.findings import leaks, leftovers
from oomdoc.fixes.edit import FREE
from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.system.frames import Place
from oomdoc.watcher.case import Case


class Releasing(Fix):
    title = "deleting unused tensors"
    intrusiveness = 2
    saves = Saves.ACTIVATIONS | Saves.STATE
    cures = ("cycle", "model_copies", "stale_result", "idle_tensors")
    needs_watching = True

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        """The variables deleted and, for what is held in a cycle, the garbage collected as well."""
        for case in reversed(script.cases):
            for place, names in _unneeded(case, script):
                with contextlib.suppress(NoSafeRewrite):
                    file, statement = script.code.statement_at(place)
                    plain = _released(file, statement, names, collects=False)
                    collected = _released(file, statement, names, collects=True)
                    return [edit for edit in (plain, collected) if edit.rewrites]
        return ()


def _unneeded(case: Case, script: ScriptContext) -> Iterator[tuple[Place, list[str]]]:
    """Each line that sets variables which hold too much for too long, with their names."""
    seen = case.seen
    if seen.stale_result:
        yield seen.stale_result.place, list(seen.stale_result.holders)
    for spare in seen.spare_models:
        if spare.holder and (spare.is_loaded or not spare.original):
            optimizers = [] if spare.original else _names_of_optimizers(script)
            yield spare.place, [spare.holder, *optimizers]
    for suspect in filter(None, [leftovers.idle_tensors(case), leaks.cycle(case)]):
        finding = suspect.finding
        yield Place(finding.file, finding.line), list(filter(None, [finding.holder]))


def _names_of_optimizers(script: ScriptContext) -> list[str]:
    with contextlib.suppress(NoSafeRewrite):
        return [script.code.naming(optimizer).name for optimizer in script.sites.optimizers]
    return []


def _released(file: PythonFile, statement: ast.stmt, holders: list[str], collects: bool) -> Edit:
    names = list(dict.fromkeys(re.split(r"\[", holder)[0] for holder in holders))
    names = [name for name in names if name.isidentifier()]
    gc, imports = file.importing("gc", None, statement)
    collecting = [f"{gc}.collect()"] if collects else []
    loop = next((node for node in file.ancestors(statement) if isinstance(node, ast.For | ast.While)), None)
    rewrites: list[Rewrite] = []
    if loop:
        names = [name for name in names if _is_set_before_read(name, loop.body)]
        if names and all(_is_only_in(file, name, loop.body) for name in names):
            rewrites = [file.after(loop.body[-1], "\n".join([f"del {', '.join(names)}", *collecting]))]
        elif names or collects:  # what follows the loop may read them
            lines = [" = ".join([*names, "None"])] if names else []
            rewrites = [file.before(loop.body[0], "\n".join([*lines, *collecting]))]
    elif names:
        rewrites = [_after_last_use(file, statement, name, collecting) for name in names]
    elif collects:
        rewrites = [file.before(statement, collecting[0])]
    title = " and ".join([*([f"del {', '.join(names)}"] if names else []), *collecting])
    edit = Edit(
        "del" if names else "collect_garbage", title, "a little slower" if collects else FREE, same_results=True
    )
    return edit.by_rewrites([*rewrites, *imports] if rewrites and collects else rewrites)


def _after_last_use(file: PythonFile, statement: ast.stmt, name: str, more: list[str]) -> Rewrite:
    """Delete a variable once it has served: before it is set anew, or after the last line of its block that has it."""
    block = file.block_of(statement)
    inner = (node for node in ast.walk(file.scope_of(statement)) if isinstance(node, ast.FunctionDef | ast.Lambda))
    if any(name in names_in(function) for function in inner if function is not file.scope_of(statement)):
        raise NoSafeRewrite(f"a function may still read `{name}`")
    uses = [one for one in block if name in names_in(one)]
    code = "\n".join([f"del {name}", *more])
    renewing = next(
        (one for one in uses[1:] if one.lineno >= statement.lineno and _is_set_before_read(name, [one])), None
    )
    if renewing and isinstance(renewing, ast.Assign):
        return file.after(uses[uses.index(renewing) - 1], code)
    if not uses or not _is_only_in(file, name, block):
        raise NoSafeRewrite(f"`{name}` is used elsewhere")
    return file.after(uses[-1], code)


def _is_set_before_read(name: str, block: list[ast.stmt]) -> bool:
    """Whether the block's first use of a variable, whichever way it goes, is to replace it."""
    first = next((statement for statement in block if name in names_in(statement)), None)
    if isinstance(first, ast.With):
        return _is_set_before_read(name, first.body)
    if not isinstance(first, ast.Assign):
        return False
    uses = (node for node in ast.walk(first) if isinstance(node, ast.Name) and node.id == name)
    return all(isinstance(node.ctx, ast.Store) for node in uses)


def _is_only_in(file: PythonFile, name: str, block: list[ast.stmt]) -> bool:
    """Whether nothing outside the block reads the variable. In a notebook, a later cell may."""
    inside = {node for statement in block for node in ast.walk(statement)}
    scope = file.scope_of(block[0])
    uses = (node for node in ast.walk(scope) if isinstance(node, ast.Name) and node.id == name)
    is_shared = file.is_cell and isinstance(scope, ast.Module)
    return not is_shared and all(node in inside for node in uses)

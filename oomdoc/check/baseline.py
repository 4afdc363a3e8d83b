"""A baseline file: whether it can serve as one, and where its code is."""

import os
from dataclasses import dataclass
from pathlib import Path

from oomdoc.fixes.registry import check_conflicts
from oomdoc.jobs.launching.typed import SHELL_SUFFIXES
from oomdoc.jobs.model.loading.targets import LIBRARIES, split_target
from oomdoc.jobs.validation import check_options
from oomdoc.record import record_json
from oomdoc.record.options import ENGINES, Options
from oomdoc.record.schema import Record
from oomdoc.system.errors import UsageError
from oomdoc.system.files import relative_path

_RECORD_ONE = "Record one with `oomdoc fit --gpu NAME --json FILE COMMAND`, or with `oomdoc probe` for a model."


@dataclass(frozen=True)
class Baseline:
    """A saved record that `check` can repeat, and the folders in which its code was found."""

    record: Record
    folder: Path  # that holds the file
    root: Path  # that the record's paths start from
    working_folders: tuple[Path, ...]  # where the command may have been run, the likeliest first
    notes: tuple[str, ...] = ()


def load_baseline(path: Path) -> Baseline:
    """Read a baseline file and find the code that it measured. Raises `UsageError` if either is unusable."""
    record = record_json.load(path)
    options = _options_of(record)
    folder = path.resolve().parent
    here = Path.cwd()
    # `--json - > FILE` cannot know where its output lands, so its paths start from where the probe ran.
    nearby = tuple(dict.fromkeys([*_folders_up_to_repository(folder), here]))
    if record.command == "fit":
        return _script_baseline(record, options, folder, nearby)
    where, name = split_target(options.target)
    if where in LIBRARIES:
        configs = {"hf": ["config.json"], "diffusers": ["config.json", "model_index.json"]}.get(where, [])
        homes = [candidate for candidate in nearby if _holds_any(candidate / name, configs)]
        return Baseline(record, folder, folder, tuple(homes[:1] or [here]))
    for root in nearby:
        files = (root / options.target, root / where)
        if file := next(filter(os.path.isfile, files), None):
            home = file.resolve().parent
            above = _folders_up_to_repository(home)
            shared = [parent for parent in above if parent in nearby]
            working_folders = tuple(dict.fromkeys([here, *shared[:1], root, *filter(_is_repository, above), home]))
            note = f"There is no {where} beside the baseline, so {relative_path(file, here)} was measured."
            return Baseline(record, folder, root, working_folders, (note,) if root != folder else ())
    if not name or where.endswith(".py") or not all(part.isidentifier() for part in where.split(".")):
        raise UsageError(
            f"Its model, {where}, is not there: the path starts from the baseline's folder. "
            "If either has moved, record the baseline again with `oomdoc probe MODEL --json FILE`."
        )
    homes = [candidate for candidate in nearby if _holds_module(candidate, where)]
    return Baseline(record, folder, folder, tuple(homes[:1] or [here]))


def _script_baseline(record: Record, options: Options, folder: Path, nearby: tuple[Path, ...]) -> Baseline:
    """Find a script, and the folder that it ran in. It must run there again, as its arguments may be relative paths."""
    assert record.workload
    script = options.target
    home = record.workload.folder or os.curdir
    if options.module:  # unless it is installed
        roots = [candidate for candidate in nearby if _holds_module(candidate / home, script)] or [folder]
    else:
        roots = [candidate for candidate in nearby if os.path.isfile(candidate / script)]
    if not roots and not script.endswith((".py", ".ipynb", *SHELL_SUFFIXES)):  # a program, which may run a file
        job = record.workload.target
        roots = [candidate for candidate in nearby if os.path.isfile(candidate / job)] or [folder]
    if not roots or not os.path.isdir(roots[0] / home):
        missing = f"The folder that it ran in, {home}," if roots else f"Its script, {script},"
        raise UsageError(
            f"{missing} is not there: the path starts from the baseline's folder. "
            "If either has moved, record the baseline again with `oomdoc fit --json FILE COMMAND`."
        )
    root = roots[0]
    note = f"Its paths do not start from its own folder, so they were taken from {relative_path(root, Path.cwd())}."
    return Baseline(record, folder, root, ((root / home).resolve(),), (note,) if root != folder else ())


def _options_of(record: Record) -> Options:
    """Check that a record can serve as a baseline, and return its options."""
    if record.command not in ("probe", "fit"):
        raise UsageError(f"It was made by `oomdoc {record.command}`, which check cannot repeat. {_RECORD_ONE}")
    required = {
        "options.target": record.options and record.options.target,
        "workload.batch": record.workload and (record.workload.batch or record.command == "fit"),
        "device.name": record.device and record.device.name,
        "peak.tensor_bytes": record.peak and (record.peak.tensor_bytes or 0) > 0,
        "fits": record.fits is not None,
        "engine": record.engine in ENGINES,
    }
    if missing := [key for key, is_there in required.items() if not is_there]:
        raise UsageError(f"It is no complete baseline: {missing[0]} is missing or wrong. {_RECORD_ONE}")
    assert record.options
    try:
        check_options(record.options)
        check_conflicts(record.options)
    except UsageError as error:
        raise UsageError(f"Its options are damaged: {error} Restore it, or record it again with --json.") from None
    return record.options


def _is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")


def _folders_up_to_repository(folder: Path) -> list[Path]:
    """List a folder and its parents, up to the repository's root or else the file system's."""
    folders = []
    for candidate in (folder, *folder.parents):
        folders.append(candidate)
        if _is_repository(candidate):
            break
    return folders


def _holds_module(folder: Path, module: str) -> bool:
    path = folder.joinpath(*module.split("."))
    return os.path.isfile(f"{path}.py") or _holds_any(path, ["__init__.py", "__main__.py"])


def _holds_any(folder: Path, file_names: list[str]) -> bool:
    return any(os.path.isfile(folder / name) for name in file_names)

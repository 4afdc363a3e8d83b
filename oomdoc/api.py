"""oomdoc from Python: `probe` and `watch`."""

import contextlib
import dataclasses
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oomdoc.record.options import Options, options_of, parsed
from oomdoc.record.schema import Record
from oomdoc.system import debug
from oomdoc.system.errors import UsageError

_FIELDS = {flag.keyword or name: name for name, flag in options_of("probe").items() if name != "arguments"}


def probe(
    model: Any,
    size: int | str | Sequence[int] | None = None,
    batch: int | None = None,
    *,
    args: Mapping[str, Any] | None = None,
    build_batch: Callable[..., Any] | None = None,
    compute_loss: Callable[..., Any] | None = None,
    build_optimizer: Callable[..., Any] | None = None,
    **flags: Any,
) -> Record:
    """Measure a module, a class, a factory or a target string as `oomdoc probe` does, in other processes.

    The keywords are that command's flags and hooks. A job that does not fit is a result, in `record.fits`;
    `OomdocError` is raised where the command would exit with 2 or 3.
    """
    from oomdoc.jobs.kinds import Model
    from oomdoc.search.commands import probe as run_probe
    from oomdoc.trials.runner import Listener

    debug.start_logging()
    options = _options({"size": size, "batch": batch, **flags})
    given = {"build_batch": build_batch, "compute_loss": compute_loss, "build_optimizer": build_optimizer}
    hooks = {name: hook for name, hook in given.items() if hook}
    listener = Listener(on_output=lambda line: print(line, file=sys.stderr))
    if not isinstance(model, str | os.PathLike):
        from oomdoc.trials.pickling import name_of, pickled_target

        subject = Model(pickled_target(model, args or {}, hooks), tuple(map(os.path.abspath, sys.path)))
        return run_probe(dataclasses.replace(options, target=name_of(model)), listener, subject)
    if hooks:
        raise UsageError(f"With a target string, define {next(iter(hooks))}() in its file, or pass the model itself.")
    arguments = tuple(f"{name}={value!r}" for name, value in (args or {}).items())
    return run_probe(dataclasses.replace(options, target=os.fspath(model), arguments=arguments), listener)


def _options(keywords: dict[str, Any]) -> Options:
    if unknown := keywords.keys() - _FIELDS.keys():
        raise TypeError(f"probe() got an unexpected keyword argument {min(unknown)!r}")
    return Options(**{_FIELDS[name]: parsed(_FIELDS[name], value, f"{name}=") for name, value in keywords.items()})


def _list_flags_in_signature(function: Any) -> None:
    """Show the flags in place of `**flags`, for help() and completion."""
    signature = inspect.signature(function)
    named = [parameter for parameter in signature.parameters.values() if parameter.kind is not parameter.VAR_KEYWORD]
    flags = [
        inspect.Parameter(keyword, inspect.Parameter.KEYWORD_ONLY, default=getattr(Options, name))
        for keyword, name in _FIELDS.items()
        if keyword not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*named, *flags])


_list_flags_in_signature(probe)


@dataclass
class Watch:
    record: Record | None = None  # set when the block ends


@contextlib.contextmanager
def watch(report: bool = True) -> Iterator[Watch]:
    """`oomdoc run` for a block of code, on this process's GPU. An exception passes through, after the report."""
    from oomdoc.reports.terminal import display
    from oomdoc.trials.run.session import WatchedBlock

    debug.start_logging()
    block, result, error = WatchedBlock(), Watch(), None
    try:
        yield result
    except BaseException as raised:
        error = raised
        raise
    finally:
        result.record = block.finish(error)
        del error
        if report:
            display(result.record)

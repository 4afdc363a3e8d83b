"""The list of all fixes, and checks on those that the options turn on."""

import functools
import importlib
import importlib.util
import pkgutil

from oomdoc import fixes
from oomdoc.engines.choose import Choice
from oomdoc.fixes.fix import Fix
from oomdoc.record.options import DECLARATIONS, Options
from oomdoc.system.errors import UsageError


@functools.cache
def every_fix() -> tuple[Fix, ...]:
    """One instance of each `Fix` in this folder, from the mildest."""
    for module in pkgutil.iter_modules(fixes.__path__):
        importlib.import_module(f"{fixes.__name__}.{module.name}")
    return tuple(sorted((kind() for kind in Fix.__subclasses__()), key=lambda fix: fix.intrusiveness))


def in_use(options: Options) -> list[Fix]:
    return [fix for fix in every_fix() if fix.is_on(options)]


def conflict_of(fix: Fix, options: Options) -> str | None:
    return next(filter(options.is_given, fix.conflicts), None)


def missing_library(fix: Fix) -> str | None:
    return fix.library if fix.library and not importlib.util.find_spec(fix.library) else None


def check_conflicts(options: Options) -> None:
    for fix in in_use(options):
        if other := conflict_of(fix, options):
            flags = " and ".join(DECLARATIONS[name].flag for name in (other, fix.option))
            raise UsageError(f"{flags} exclude each other. Give one of them.")


def check_engine(choice: Choice, options: Options) -> None:
    """Refuse options that this engine cannot measure, or whose library is not installed."""
    unportable = [fix.option for fix in in_use(options) if not fix.is_portable]
    need_cuda = ["generate"] if options.generate else unportable
    if need_cuda and not choice.engine.runs_cuda:
        flag = DECLARATIONS[need_cuda[0]].flag
        problem = f"The {choice.engine.name} engine cannot measure {flag}, so drop that flag or use another engine."
        raise UsageError(" ".join([problem, *choice.notes]))
    for fix in in_use(options):
        if library := missing_library(fix):
            flag = DECLARATIONS[fix.option].flag
            raise UsageError(f"This {flag} needs {library}. Install it: pip install {library}")

"""All the techniques, and those that some options turn on."""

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
    for module in pkgutil.iter_modules(fixes.__path__):
        importlib.import_module(f"{fixes.__name__}.{module.name}")
    return tuple(sorted((kind() for kind in Fix.__subclasses__()), key=lambda each: each.intrusiveness))


def in_use(options: Options) -> list[Fix]:
    return [each for each in every_fix() if each.is_on(options)]


def conflict_of(technique: Fix, options: Options) -> str | None:
    return next(filter(options.is_given, technique.conflicts), None)


def missing_library(technique: Fix) -> str | None:
    return technique.library if technique.library and not importlib.util.find_spec(technique.library) else None


def check_conflicts(options: Options) -> None:
    for technique in in_use(options):
        if other := conflict_of(technique, options):
            flags = " and ".join(DECLARATIONS[name].flag for name in (other, technique.option))
            raise UsageError(f"{flags} exclude each other. Give one of them.")


def check_engine(choice: Choice, options: Options) -> None:
    need_cuda = ["generate"] if options.generate else [each.option for each in in_use(options) if not each.is_portable]
    if need_cuda and not choice.engine.runs_cuda:
        flag = DECLARATIONS[need_cuda[0]].flag
        problem = f"The {choice.engine.name} engine cannot measure {flag}, so drop that flag or use another engine."
        raise UsageError(" ".join([problem, *choice.notes]))
    for technique in in_use(options):
        if library := missing_library(technique):
            flag = DECLARATIONS[technique.option].flag
            raise UsageError(f"This {flag} needs {library}. Install it: pip install {library}")

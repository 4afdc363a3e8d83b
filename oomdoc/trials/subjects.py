"""The kinds of thing that can be tried."""

import os
import sys
from dataclasses import dataclass
from typing import ClassVar

from oomdoc.trials.protocol import Job, Trials


@dataclass(frozen=True)
class Model:
    """The options' target or, from Python, a pickled model or factory with the path that its imports need."""

    pickled: bytes | None = None
    import_paths: tuple[str, ...] = ()
    noun: ClassVar[str] = "model"

    def open(self, job: Job) -> Trials:
        from oomdoc.trials.model import ModelTrials

        sys.path += [path for path in self.import_paths if path not in sys.path]
        return ModelTrials(job, self.pickled)


@dataclass(frozen=True)
class Script:
    """The options' target, with its arguments and the variables that it is to find set."""

    variables: tuple[tuple[str, str], ...] = ()
    noun: ClassVar[str] = "script"

    def open(self, job: Job) -> Trials:
        from oomdoc.trials.script import ScriptTrials

        os.environ.update(self.variables)
        return ScriptTrials(job)

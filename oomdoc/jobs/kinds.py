"""The two kinds of job, as oomdoc's own process knows them. Each imports torch only when a worker opens it."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from oomdoc.engines.engine import Engine
from oomdoc.jobs.job import FixEffect, LoadedJob
from oomdoc.jobs.launching.job_process import JobProcess
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings import overrides
from oomdoc.record.cards import Card
from oomdoc.record.options import Options


@dataclass(frozen=True)
class Model:
    """The options' target or, from Python, a pickled model or factory with the path that its imports need."""

    pickled: bytes | None = None
    import_paths: tuple[str, ...] = ()
    noun: ClassVar[str] = "model"
    is_script: ClassVar[bool] = False

    def open(self, engine: Engine, options: Options, fixes: Sequence[FixEffect]) -> LoadedJob:
        from oomdoc.jobs.model.loaded import LoadedModel

        sys.path += [path for path in self.import_paths if path not in sys.path]
        return LoadedModel(engine, options, fixes, self.pickled)

    def edited_files(self, options: Options, plan: Plan | None) -> dict[str, bytes]:
        return {}


@dataclass(frozen=True)
class Script:
    """The command that the options' target starts, with the environment variables that it is to find set."""

    variables: tuple[tuple[str, str], ...] = ()
    card: Card | None = None  # a simulated one, for the command's steps before the job
    process: JobProcess | None = None  # where a first trial has found that the command starts the job in another
    noun: ClassVar[str] = "script"
    is_script: ClassVar[bool] = True

    def open(self, engine: Engine, options: Options, fixes: Sequence[FixEffect]) -> LoadedJob:
        from oomdoc.jobs.command.loaded import LoadedScript

        os.environ.update(self.variables)
        return LoadedScript(engine, options, None if engine.is_real else self.card, self.process)

    def edited_files(self, options: Options, plan: Plan | None) -> dict[str, bytes]:
        return overrides.changes_in(options, plan.script).files() if plan else {}

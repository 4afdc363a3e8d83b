"""A script inside a worker: its statements, and the part of its start that all trials share."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from oomdoc.engines.engine import Engine
from oomdoc.jobs.command.execution import become_main, run_module, run_statements
from oomdoc.jobs.command.overrides import arguments_with, overridden_in, wanted_names
from oomdoc.jobs.command.program import Statement, read_program
from oomdoc.jobs.command.script_run import ScriptRun
from oomdoc.jobs.command.shared_start import import_all, import_libraries
from oomdoc.jobs.job import FixEffect, JobRun, TrialContext
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.jobs.plan import Plan
from oomdoc.record.options import Options


class LoadedScript:
    """The `LoadedJob` of a script. The worker calls `preload`, and then `prepare_for` and `start` for each trial."""

    is_loaded = True  # a script's worker is never used twice without a fork

    def __init__(self, engine: Engine, options: Options, fixes: Sequence[FixEffect]) -> None:
        self._engine = engine
        self._options = options
        self._switch_names = wanted_names(options, [fix.switch_names for fix in fixes])
        self._statements: list[Statement] = []  # those that each trial has still to run
        self._namespace: dict[str, Any] | None = None
        self._has_shared = False

    def preload(self) -> None:
        self._open()
        import_libraries(self._statements)

    def prepare_for(self, plan: Plan | None) -> None:
        # On a real card any of the start may start the driver, which no later fork could use. Its trials are few.
        if not plan or not plan.script or self._has_shared or self._engine.is_real:
            return
        self._has_shared = True
        namespace = self._open()
        shared = plan.script.shared_start
        seed_everything()
        run_statements(self._statements[: shared.statements], namespace)
        del self._statements[: shared.statements]
        import_all(shared.libraries)

    def forget(self) -> None:
        self._namespace = None

    def start(self, context: TrialContext) -> JobRun:
        namespace = self._open()
        if not self._has_shared:
            seed_everything()
        self._engine.insert(context.card)
        return ScriptRun(context, self._statements, namespace, self._switch_names)

    def run_unwatched(self) -> None:
        options = self._options
        namespace = self._open()
        sys.argv = [options.target, *arguments_with(options.script_arguments, overridden_in(options, None))]
        seed_everything()
        run_statements(self._statements, namespace)
        if options.module:
            run_module(options.target)

    def _open(self) -> dict[str, Any]:
        """The script's namespace. The first call reads the script."""
        options = self._options
        if self._namespace is None:
            os.environ["MPLBACKEND"] = "agg"  # a figure must not wait to be closed
            sys.argv = [options.target]
            path = Path(options.target).absolute()
            self._statements = [] if options.module else read_program(path)
            self._namespace = {} if options.module else become_main(path)
        return self._namespace

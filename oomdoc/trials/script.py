"""A script's trials, inside a worker."""

import os
import sys
from pathlib import Path
from typing import Any

from oomdoc.jobs.command.execution import become_main, run_module, run_statements
from oomdoc.jobs.command.overrides import arguments_with, turned_in
from oomdoc.jobs.command.program import Statement, read_program
from oomdoc.jobs.command.shared_start import import_all, import_libraries
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.protocol import Job, Leave, Trial
from oomdoc.trials.trial import ScriptTrial


class ScriptTrials:
    is_loaded = True  # a script's worker is never used twice without a fork

    def __init__(self, job: Job) -> None:
        self._job = job
        self._statements: list[Statement] = []  # those that each trial has still to run
        self._namespace: dict[str, Any] | None = None
        self._has_shared = False

    def preload(self) -> None:
        self._open()
        import_libraries(self._statements)

    def prepare_for(self, trial: Trial) -> None:
        plan = trial.plan and trial.plan.script
        # On a real card any of that may start the driver, which no later fork could use. Its trials are few.
        if plan and not self._has_shared and not self._job.engine.is_real:
            self._has_shared, namespace, count = True, self._open(), plan.shared_start.statements
            seed_everything()
            run_statements(self._statements[:count], namespace)
            del self._statements[:count]
            import_all(plan.shared_start.libraries)

    def forget(self) -> None:
        self._namespace = None

    def run(self, trial: Trial, leave: Leave) -> Outcome:
        namespace = self._open()
        if not self._has_shared:
            seed_everything()
        ScriptTrial(self._job, trial, self._statements, leave).run(namespace)

    def run_unwatched(self) -> None:
        options, namespace = self._job.options, self._open()
        sys.argv = [options.target, *arguments_with(options.script_arguments, turned_in(options, None))]
        seed_everything()
        run_statements(self._statements, namespace)
        if options.module:
            run_module(options.target)

    def _open(self) -> dict[str, Any]:
        options = self._job.options
        if self._namespace is None:
            os.environ["MPLBACKEND"] = "agg"  # a figure must not wait to be closed
            sys.argv = [options.target]
            path = Path(options.target).absolute()
            self._statements = [] if options.module else read_program(path)
            self._namespace = {} if options.module else become_main(path)
        return self._namespace

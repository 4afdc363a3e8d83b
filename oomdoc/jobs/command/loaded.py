"""A command inside a worker: the program that is its job, and the start of it that all trials share."""

import dataclasses
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oomdoc.engines.engine import Engine
from oomdoc.engines.virtual import ranks
from oomdoc.jobs.command.execution import become_main, run_module, run_statements, sources_of
from oomdoc.jobs.command.mapping import start_few_processes
from oomdoc.jobs.command.saving import spare_checkpoints
from oomdoc.jobs.command.script_run import ReadyScript, ScriptRun
from oomdoc.jobs.command.shared_start import Arguments, import_all, import_libraries
from oomdoc.jobs.command.statements import Statement, statements_in
from oomdoc.jobs.job import JobRun, TrialContext
from oomdoc.jobs.launching.job_process import JobProcess, JobSearch
from oomdoc.jobs.launching.program import MODULE, Program
from oomdoc.jobs.launching.starter import Starter
from oomdoc.jobs.model.random_draws import seed_everything
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings.overrides import FileChanges, arguments_with, changes_in, command_with, overridden_in
from oomdoc.jobs.settings.reading import FilesRead
from oomdoc.jobs.tracing import rewriting
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.system.sources import read_source


class LoadedScript:
    """The `LoadedJob` of a command. The worker calls `preload` and `prepare_for`, and each trial calls `start`.

    The job runs in this process. Where the command starts it as another `process`, this one takes that one's place.
    """

    is_loaded = True  # a script's worker is never used twice without a fork

    def __init__(self, engine: Engine, options: Options, card: Card | None, process: JobProcess | None) -> None:
        os.environ["MPLBACKEND"] = "agg"  # a figure must not wait to be closed
        sys.argv = Arguments()
        rewriting.start()
        spare_checkpoints()
        start_few_processes()
        self._engine = engine
        self._options = options
        self._starter = Starter(engine, card, process)
        self._files_read = FilesRead()
        self._is_open = False
        self._program: Program | None = None  # None: the command is no Python, and its job has yet to be found
        self._sources: dict[str, str] = {}
        self._statements: list[Statement] = []
        self._namespace: dict[str, Any] = {}
        self._shared_count = 0  # of the statements, which have been run here
        self._has_imported_all = False

    def preload(self) -> None:
        self._open()
        import_libraries(self._statements)

    def prepare_for(self, plan: Plan | None) -> None:
        """Run the shared start. A later plan may share more than the last did, but never less."""
        if not plan or not plan.script:
            return
        # On a real card any of the start may start the driver, which no later fork could use. Its trials are few.
        if self._engine.is_real:
            return
        self._open()
        shared = plan.script.shared_start
        if not plan.script.shares_start:
            shared = dataclasses.replace(shared, statements=0)
        if not self._shared_count:
            seed_everything()
        run_statements(self._statements[self._shared_count : shared.statements], self._namespace)
        self._shared_count = max(self._shared_count, shared.statements)
        if not self._has_imported_all and self._shared_count >= shared.statements_before_libraries:
            self._has_imported_all = True
            import_all(shared.libraries)

    def forget(self) -> None:
        self._is_open = False

    def start(self, context: TrialContext) -> JobRun:
        script_plan = context.plan.script if context.plan else None
        if script_plan:
            self._files_read.stop()
        overridden = overridden_in(context.options, script_plan)
        with self._starter.as_typed():
            command = command_with(context.options, overridden)
        restarts = any(switch.restarts_command and value != switch.value for switch, value in overridden.items())
        changes = changes_in(context.options, script_plan)
        if self._shared_count and (restarts or self._is_in_shared_start(changes)):
            context.trial.ask_to_start_afresh()
        if not self._is_open or restarts:
            self._load(self._starter.enter(command))
        else:
            self._program = self._starter.reenter(command)
        if self._program and any(map(changes.touches, self._sources)):
            self._statements = statements_in(self._changed_sources(changes))
        if not self._shared_count:
            seed_everything()
        self._engine.insert(context.card)
        program = self._program
        if program:
            program = dataclasses.replace(program, arguments=tuple(arguments_with(program.arguments, overridden)))
        ready = ReadyScript(
            command, program, self._sources, self._statements[self._shared_count :], self._namespace, self._files_read
        )
        return ScriptRun(context, ready, self._starter, overridden)

    def run_unwatched(self) -> None:
        self._open()
        if not self._program:
            return
        os.environ.update(JobSearch(self._engine, None, keeps_off_card=True).variables())
        seed_everything()
        run_statements(self._statements, self._namespace)
        if self._program.kind == MODULE:
            run_module(self._program.target)

    def _open(self) -> None:
        if not self._is_open:
            self._load(self._starter.enter(command_with(self._options, overridden_in(self._options, None))))

    def _load(self, program: Program | None) -> None:
        self._is_open = True
        self._program = program
        ranks.connect()  # before the shared start, which may join a process group
        if program:
            sys.argv[:] = program.argv
            self._sources = sources_of(program)
            self._statements = statements_in(self._sources)
            self._namespace = become_main(program)

    def _changed_sources(self, changes: FileChanges) -> dict[str, str]:
        """The program's code for this trial. The guard shows a file changed, but not a notebook's cells."""
        return {
            name: read_source(Path(name)) if os.path.isfile(name) else changes.applied(name, source.encode()).decode()
            for name, source in self._sources.items()
        }

    def _is_in_shared_start(self, changes: FileChanges) -> bool:
        """Whether a file that has been read here is changed, or the program before the end of its shared statements."""
        if not changes.names:
            return False
        own_files = set(map(os.path.abspath, self._sources))
        if any(map(changes.touches, self._files_read.first_statements.keys() - own_files)):
            return True
        last = self._statements[self._shared_count - 1]

        def shared_lines(sources: Mapping[str, str]) -> list[str]:
            earlier = list(sources.values())[: list(sources).index(last.filename)]
            return [*earlier, *sources[last.filename].split("\n")[: last.node.end_lineno]]

        return shared_lines(self._changed_sources(changes)) != shared_lines(self._sources)

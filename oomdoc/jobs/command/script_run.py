"""One trial of a script: with its settings overridden, its fixes applied and its loaders cut short."""

import dataclasses
import json
import os
import random
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from oomdoc.compat import cuda
from oomdoc.engines.virtual import ranks
from oomdoc.jobs.command.coverage import coverage_of
from oomdoc.jobs.command.execution import run_module, run_statements
from oomdoc.jobs.command.fix_points import FixPoints
from oomdoc.jobs.command.frameworks import follow_frameworks
from oomdoc.jobs.command.loaders import CutShort, Loaders
from oomdoc.jobs.command.magics import left_out_notes
from oomdoc.jobs.command.main_model import MainModel
from oomdoc.jobs.command.passes import Passes
from oomdoc.jobs.command.plan import Readings, ScriptOptions, ScriptPlan
from oomdoc.jobs.command.shared_start import StartFinder
from oomdoc.jobs.command.statements import Statement
from oomdoc.jobs.job import RunSummary, TrialContext
from oomdoc.jobs.launching import forks
from oomdoc.jobs.launching.program import MODULE, Program
from oomdoc.jobs.launching.starter import Starter
from oomdoc.jobs.launching.typed import Command
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings.overrides import Overrides
from oomdoc.jobs.settings.reading import FilesRead, follow_parsers, keep_parsers_messages
from oomdoc.jobs.settings.switches import Switch, number_in
from oomdoc.record.outcome_kinds import MODEL
from oomdoc.system import frames
from oomdoc.watcher import failures

# What a script may raise only because its epoch was shorter than its loader's length.
_SHORT_EPOCH_ERRORS = (StopIteration, ValueError, IndexError, ZeroDivisionError, AssertionError, UnboundLocalError)
_KEPT_BATCH_SHARE = 0.7  # accumulation that does nothing leaves half the effective batch at most


@dataclass(frozen=True)
class ReadyScript:
    """A command as one trial is to run it."""

    command: Command
    program: Program | None  # None: the command is no Python, and its job has yet to be found
    sources: Mapping[str, str]
    statements: Sequence[Statement]  # that are still to run
    namespace: dict[str, Any]
    files_read: FilesRead


class ScriptRun:
    """Runs a script for one trial: its `JobRun`. Making it patches the process, which is thrown away afterwards.

    `LoadedScript.start` makes it. The trial calls `run`, then `excuse` if there was an error, and then `summary`.
    Without a plan it explores the script, and its summary has the plan for the other trials.
    """

    def __init__(self, context: TrialContext, script: ReadyScript, starter: Starter, overridden: Overrides) -> None:
        plan, tracker = context.plan, context.tracker
        self._context = context
        self._script = script
        self._starter = starter
        self._script_plan = plan.script if plan else None
        self._overridden = overridden
        self._variables = dict(os.environ)  # before the script sets any
        self._switches: list[Switch] = []  # those found so far
        self._start_finder: StartFinder | None = None
        self._points = FixPoints(tracker, plan.model if plan else "")
        self._main_model = MainModel(tracker, self._points, is_planning=not plan)
        self._passes = Passes(context.stop_rule)
        self._loaders = Loaders(self._passes, self._script_plan.scans if self._script_plan else None)
        tracker.listeners += [self._points, self._main_model, self._passes]

    @property
    def name(self) -> str:
        program = self._script.program
        assert program
        return frames.shown_path(program.name) if self._starter.process else program.name

    def run(self) -> None:
        context, program = self._context, self._script.program
        options, plan = context.options, context.plan
        if not program:
            context.hand_over(self._starter.find_job(self._script.command))
        random.seed(0)  # which a fork has just seeded by chance
        sys.argv[:] = program.argv
        if not plan:
            self._starter.search_children(program, context.hand_over, self._has_called_model)
        follow_frameworks(self._overridden, self._switches, self._loaders)
        if plan:
            for fix in self._context.fixes:
                assert isinstance(options, ScriptOptions)
                self._points.on_optimizer.append(fix.on_optimizer)
                fix.on_script(self._points, options, plan)
        keep_parsers_messages()
        forks.fork_until_cuda_starts()
        cuda.when_started(self._on_cuda)
        try:
            run_statements(self._statements_to_run(), self._script.namespace)
            if program.kind == MODULE:
                run_module(program.target)
        except SystemExit as error:
            if error.code:
                raise
        finally:
            child = None if self._has_called_model() else self._starter.child_that_used_card()
            if child:
                context.hand_over(child)

    def excuse(self, error: BaseException) -> str | None:
        if isinstance(error, CutShort) or isinstance(error.__cause__, CutShort):
            return "the script asked its loader for one more batch"
        plan, latest = self._context.plan, self._passes.latest
        is_expected = not plan or plan.stop_point.ends_in_error
        is_after_cut = latest and latest.is_cut and self._context.stop_rule.steps
        if is_expected and is_after_cut and isinstance(error, _SHORT_EPOCH_ERRORS) and failures.kind_of(error) == MODEL:
            return failures.describe(error).splitlines()[0]
        return None

    def summary(self, has_finished: bool, excuse: str | None) -> RunSummary:
        loader = self._loaders.main_loader()
        coverage = coverage_of(self._passes, self._loaders, has_finished, excuse)
        if not self._starter.is_only_launched(self._script.command):
            rest = f"anything that the command runs after {os.path.basename(self.name)}"
            coverage = dataclasses.replace(coverage, missed=(*coverage.missed, rest))
        return RunSummary(
            plan=None if self._context.plan else self._new_plan(has_finished, ends_in_error=bool(excuse)),
            coverage=coverage,
            input_bytes=self._main_model.input_bytes,
            input_shapes=self._main_model.input_shapes,
            loader_batch=loader.batch if loader else None,
            why_invalid=self._why_invalid(),
            notes=tuple(left_out_notes()),
        )

    def _has_called_model(self) -> bool:
        tracker = self._context.tracker
        return bool(tracker.model_calls or tracker.backwards)

    def _on_cuda(self) -> None:
        """Open the card and start tracking, when the script first uses CUDA."""
        if forks.is_loaders_worker():
            return
        forks.at_end_of_child(self._context.end)  # if the script has forked, the trial goes on here
        settings = cuda.allocator_settings()
        if settings:  # torch read them at its import, before the script could set them
            cuda.configure_allocator(settings.replace("cudaMallocAsync", "native"))
        self._context.open_card()
        self._context.tracker.start()

    def _statements_to_run(self) -> Iterable[Statement]:
        if self._script_plan:
            return self._script.statements
        follow_parsers(self._switches)
        self._start_finder = StartFinder(self._script.statements, self._script.files_read)

        def is_untouched() -> bool:
            has_made_any = self._loaders.made or self._points.optimizer_places or self._points.has_built
            return not (self._context.tracker.is_started or has_made_any or self._switches)

        return self._start_finder.each_statement(is_untouched)

    def _why_invalid(self) -> str | None:
        """Why this run does not stand for the job that was planned, if it does not."""
        plan, script = self._context.plan, self._script_plan
        if plan and plan.stop_point.trains and not self._context.stop_rule.steps:
            return "The script took no training step."
        effective_batch = getattr(self._context.options, "effective_batch", None)
        if script and script.batch_knob and effective_batch:
            wanted_samples = script.samples_per_step * effective_batch / script.batch_knob.value
            if self._main_model.samples_per_step < _KEPT_BATCH_SHARE * wanted_samples:
                return "The script's own accumulation does not keep the effective batch."
        return None

    def _new_plan(self, has_finished: bool, ends_in_error: bool) -> Plan:
        assert self._start_finder
        model, tracker = self._main_model, self._context.tracker
        loader = self._loaders.main_loader()
        load = self._points.loads.get(model.traits.model)
        script = ScriptPlan(
            readings=self._readings(),
            switches=tuple(dict.fromkeys(self._switches)),
            scans=self._loaders.scans,
            shared_start=self._start_finder.result(),
            input_shapes=model.input_shapes,
            input_bytes=model.input_bytes,
            samples_per_step=model.samples_per_step,
            loader_batch=loader.batch if loader else None,
            largest_batch=loader.samples if loader and loader.scan else None,
            model_place=model.place,
            loading_place=load.place if load else None,
            has_adapters=model.has_adapters,
            optimizer_place=model.optimizer_place,
            ranks=ranks.simulated_ranks(),
        )
        return dataclasses.replace(
            model.traits,
            pretrained=("transformers", json.dumps(load.source, ensure_ascii=False)) if load else None,
            uses_autocast=tracker.uses_autocast,
            uses_checkpointing=tracker.uses_checkpointing,
            stop_point=self._context.stop_rule.stop_point(has_finished, ends_in_error),
            script=script,
        )

    def _readings(self) -> Readings:
        script, process = self._script, self._starter.process
        assert script.program
        files = dict(script.files_read.first_statements)
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        numbers = {name: number_in(text) for name, text in self._variables.items()}
        return Readings(
            program_name=script.program.name,
            arguments=script.program.arguments,
            script=script.sources,
            statement_counts=Counter(statement.filename for statement in script.statements),
            files=files,
            imported=frozenset(os.path.abspath(file) for file in modules if isinstance(file, str)).intersection(files),
            variables={name: number for name, number in numbers.items() if number is not None},
            loader_lines=tuple(dict.fromkeys(self._loaders.lines)),
            is_indirect=bool(process),
            earlier_files=self._starter.earlier_files(script.command),
            passes_arguments=self._starter.passes_arguments(script.command),
        )

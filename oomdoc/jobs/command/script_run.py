"""One trial of a script: with its settings overridden and its loops shortened."""

import dataclasses
import math
import os
import random
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling

from oomdoc.compat import cuda, patches
from oomdoc.compat.modules import has_compiled
from oomdoc.compat.threads import wait_for_threads
from oomdoc.engines.virtual import ranks
from oomdoc.jobs.command import saving
from oomdoc.jobs.command.coverage import coverage_of
from oomdoc.jobs.command.denoising_steps import DenoisingSteps
from oomdoc.jobs.command.execution import run_module, run_statements
from oomdoc.jobs.command.frameworks import follow_frameworks
from oomdoc.jobs.command.generated_tokens import GeneratedTokens
from oomdoc.jobs.command.loaders import Loaders
from oomdoc.jobs.command.magics import left_out_notes
from oomdoc.jobs.command.main_model import MainModel
from oomdoc.jobs.command.micro_batches import TrainersMicroBatches
from oomdoc.jobs.command.plan import Readings, ScriptOptions, ScriptPlan, Sites
from oomdoc.jobs.command.route_end import RouteEnd
from oomdoc.jobs.command.shared_start import StartFinder
from oomdoc.jobs.command.site_finder import SiteFinder
from oomdoc.jobs.command.statements import Statement
from oomdoc.jobs.command.training_notes import TrainingNotes
from oomdoc.jobs.job import RunSummary, TrialContext
from oomdoc.jobs.launching import forks
from oomdoc.jobs.launching.program import MODULE, Program
from oomdoc.jobs.launching.starter import Starter
from oomdoc.jobs.launching.typed import Command
from oomdoc.jobs.plan import AFFORDABLE_STEPS, Plan
from oomdoc.jobs.settings.overrides import Overrides
from oomdoc.jobs.settings.reading import FilesRead, follow_parsers, keep_parsers_messages
from oomdoc.jobs.settings.switches import FLAG, Switch, number_in
from oomdoc.jobs.shortening.effort import Effort
from oomdoc.jobs.shortening.plain_numbers import accept_traced_numbers
from oomdoc.jobs.shortening.route import Patience, Route
from oomdoc.jobs.shortening.shortener import Shortener
from oomdoc.jobs.tracing import hooks
from oomdoc.jobs.tracing.branches import Branches
from oomdoc.jobs.tracing.rest import rest_of_job
from oomdoc.record.outcome_kinds import MODEL
from oomdoc.record.schema import Moment, Unseen
from oomdoc.system import frames
from oomdoc.watcher import failures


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

    `LoadedScript.start` makes it. The trial calls `run`, then `is_excused` if there was an error, and then `summary`.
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
        self._allocator_settings = cuda.allocator_settings()
        was_followed = bool(self._script_plan and self._script_plan.last_error is not None)
        finds_sites = not plan or (context.route is Route.WHOLE and not was_followed)
        self._site_finder = SiteFinder(tracker) if finds_sites else None
        self._main_model = MainModel(tracker, None if plan else self._site_finder)
        patience = Patience(self._script_plan.limits if self._script_plan else None)
        most_seconds = self._script_plan.most_seconds if self._script_plan else math.inf
        effort = Effort(context.route, patience, context.options.timeout_seconds, most_seconds)
        self._shortener = Shortener(tracker, effort, give_up=context.trial.stop)
        self._loaders = Loaders(self._shortener, self._script_plan.scans if self._script_plan else {})
        self._branches = Branches(self._shortener.live_rounds)
        self._route_end = RouteEnd(context, self._shortener)
        notes_training = isinstance(context.options, ScriptOptions) and context.options.notes_training
        self._training = TrainingNotes(self._shortener.progress, self._main_model) if notes_training else None
        tracker.listeners += [self._main_model, *filter(None, [self._site_finder, self._training])]
        tracker.listeners += [self._shortener.progress, self._shortener, self._loaders]
        tracker.listeners.append(self._route_end)  # last, since it may end the trial

    @property
    def has_shown_enough(self) -> bool:
        return self._route_end.has_shown_enough

    @property
    def name(self) -> str:
        program = self._script.program
        assert program
        return frames.shown_path(program.name) if self._starter.process else program.name

    def run(self) -> None:
        context, program = self._context, self._script.program
        if not program:
            context.trial.hand_over(self._starter.find_job(self._script.command))
        random.seed(0)  # which a fork has just seeded by chance
        sys.argv[:] = program.argv
        if not context.plan:
            self._starter.search_children(program, context.trial.hand_over, self._has_called_model)
        follow_frameworks(self._overridden, self._switches, self._loaders)
        TrainersMicroBatches(self._shortener.progress)
        DenoisingSteps(self._shortener)
        if context.card:  # on a real one, the model's own values end its text
            GeneratedTokens(self._shortener)
        # Such trials do not measure memory, and compiling would only hide the job's graph from them.
        if self._training or (isinstance(context.options, ScriptOptions) and context.options.is_glance):
            patches.COMPILER_IS_OFF.set(True)
        keep_parsers_messages()
        forks.fork_until_cuda_starts()
        forks.follow_children()
        cuda.when_started(self._on_cuda)
        hooks.loops, hooks.branches, hooks.is_compiling = self._shortener, self._branches, is_dynamo_compiling
        saving.has_trained = lambda: context.tracker.backwards > 0
        accept_traced_numbers()
        try:
            run_statements(self._statements_to_run(), self._script.namespace)
            if program.kind == MODULE:
                run_module(program.target)
            wait_for_threads()
        except SystemExit as error:
            if error.code:
                raise
        finally:
            child = None if self._has_called_model() else self._starter.child_that_used_card()
            if child:
                context.trial.hand_over(child)

    def is_excused(self, error: BaseException) -> bool:
        """Whether the job has trained well, and then failed where a trial's own doing may be the cause.

        Under another batch or a fix, that is only where it also failed as it is. Anything else is a refusal.
        """
        is_late = self._shortener.has_left_out or self._shortener.progress.steps_run > AFFORDABLE_STEPS
        has_answer = self.has_shown_enough or any(one.is_shortened for one in self._shortener.histories.values())
        if not is_late or not has_answer or failures.kind_of(error) != MODEL:
            return False
        expected = self._script_plan.last_error if self._script_plan else None
        return expected is None or expected == _identity_of(error)

    def summary(self, has_finished: bool, error: BaseException | None) -> RunSummary:
        context, loader = self._context, self._loaders.main_loader()
        excused = error if error and self.is_excused(error) else None
        failed_at = self._moment_of(error) if error and not excused else None
        unreached = [] if failed_at else self._unreached(has_finished, excused)
        known_scans = self._script_plan.scans if self._script_plan else {}
        context.tracker.read_peaks()
        return RunSummary(
            plan=None if context.plan else self._new_plan(),
            coverage=coverage_of(self._shortener, self._loaders, context.route, has_finished, unreached, failed_at),
            scans={key: scan for key, scan in self._loaders.scans.items() if key not in known_scans},
            last_error=_identity_of(excused) if excused else "",
            sites=self._site_finder.result(None) if self._site_finder else Sites(),
            training=self._training.result() if self._training else None,
            input_bytes=self._main_model.input_bytes,
            input_shapes=self._main_model.input_shapes,
            loader_batch=loader.batch if loader else None,
            why_invalid=self._why_invalid(),
            notes=tuple(left_out_notes()),
        )

    def _moment_of(self, error: BaseException) -> Moment:
        stack = frames.stack_of(failures.out_of_memory_in(error) or error)
        lines = tuple((frames.origin_of(frame["filename"]), frame["filename"], frame["line"]) for frame in stack)
        return self._shortener.progress.moment(lines)

    def _unreached(self, has_finished: bool, excused: BaseException | None) -> list[Unseen]:
        """The parts of the user's code that could use the GPU, and were not run."""
        repeated_loops = {history.place for history in self._shortener.histories.values() if history.rounds}
        if has_finished:
            shortened = {history for history in self._shortener.histories.values() if history.is_shortened}
            unreached = self._branches.unseen(set(shortened))
        elif excused:
            cause = excused.__context__ if isinstance(excused, SystemExit) else None  # as when Hydra exits
            error = failures.describe(cause or excused).splitlines()[0]
            unreached = [Unseen(f"what follows an error, which the trial may have caused: {error}")]
            unreached += rest_of_job(frames.stack_of(excused), repeated_loops)[:-1]
        else:
            frame = sys._current_frames().get(threading.main_thread().ident or 0)
            unreached = [*rest_of_job(frames.live_stack(frame), repeated_loops), *self._branches.unseen(None)]
        if self._script_plan and self._script_plan.has_later_steps:
            unreached.append(Unseen(f"what the command runs after {os.path.basename(self.name)}"))
        return unreached

    def _has_called_model(self) -> bool:
        tracker = self._context.tracker
        return bool(tracker.model_calls or tracker.backwards)

    def _on_cuda(self) -> None:
        """Open the card and start tracking, when the script first uses CUDA."""
        if forks.is_loaders_worker():
            return
        forks.at_end_of_child(self._context.trial.finish)  # if the script has forked, the trial goes on here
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
            has_made_any = self._loaders.made or self._context.tracker.optimizers
            return not (self._context.tracker.is_started or has_made_any or self._switches)

        return self._start_finder.each_statement(is_untouched)

    def _why_invalid(self) -> str | None:
        """Why this run does not stand for the job that was planned, if it does not."""
        script = self._script_plan
        if script and script.trains and not self._shortener.progress.steps_run:
            return "The script took no training step."
        return None

    def _new_plan(self) -> Plan:
        assert self._start_finder and self._site_finder
        model, tracker = self._main_model, self._context.tracker
        loader = self._loaders.main_loader()
        readings = self._readings()
        script = ScriptPlan(
            readings=readings,
            switches=tuple(dict.fromkeys(self._switches)),
            scans=self._loaders.scans,
            shared_start=self._start_finder.result(),
            input_shapes=model.input_shapes,
            input_bytes=model.input_bytes,
            loader_batch=loader.batch if loader else None,
            largest_batch=loader.samples if loader and loader.scan else None,
            program_name=readings.program_name,
            passes_arguments=readings.passes_arguments,
            sites=self._site_finder.result(model.made),
            allocator_settings=self._allocator_settings,
            has_adapters=model.has_adapters,
            has_later_steps=self._starter.has_later_steps(self._script.command),
            trains=self._shortener.progress.steps_run > 0,
            compiles=has_compiled(),
            ranks=ranks.simulated_ranks(),
        )
        return dataclasses.replace(
            model.traits,
            uses_autocast=tracker.uses_autocast,
            uses_checkpointing=tracker.uses_checkpointing,
            script=script,
        )

    def _readings(self) -> Readings:
        script, process = self._script, self._starter.process
        assert script.program
        files = dict(script.files_read.first_statements)
        modules = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
        numbers = {name: number_in(text) for name, text in self._variables.items()}
        given = {word.partition("=")[0] for word in script.program.arguments}
        counts = (switch for switch in self._switches if switch.kind == FLAG and switch.is_count)
        spare_flags = (flag.words(flag.value) for flag in counts if given.isdisjoint(flag.aliases))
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
            passes_arguments=self._starter.passes_arguments(script.command, next(spare_flags, ())),
        )


def _identity_of(error: BaseException) -> str:
    """What tells an error from others, without the line's number, which a patch may move."""
    frame = frames.telling_frame(frames.stack_of(error)) or {}
    return f"{type(error).__name__} in {frame.get('name')} of {frame.get('filename')}"

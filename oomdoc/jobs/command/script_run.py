"""One trial of a script: with its settings overridden, its fixes applied and its loaders cut short."""

import dataclasses
import json
import os
import random
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from oomdoc.compat import cuda
from oomdoc.jobs.command import overrides
from oomdoc.jobs.command.coverage import coverage_of
from oomdoc.jobs.command.execution import run_module, run_statements
from oomdoc.jobs.command.fix_points import FixPoints
from oomdoc.jobs.command.frameworks import follow_frameworks
from oomdoc.jobs.command.loaders import CutShort, Loaders
from oomdoc.jobs.command.magics import left_out_notes
from oomdoc.jobs.command.main_model import MainModel
from oomdoc.jobs.command.passes import Passes
from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.command.program import Statement
from oomdoc.jobs.command.shared_start import StartFinder
from oomdoc.jobs.command.switches import LOADER, Switch
from oomdoc.jobs.job import RunSummary, TrialContext
from oomdoc.jobs.plan import Plan
from oomdoc.record.outcome_kinds import MODEL
from oomdoc.watcher import failures

# What a script may raise only because its epoch was shorter than its loader's length.
_SHORT_EPOCH_ERRORS = (StopIteration, ValueError, IndexError, ZeroDivisionError, AssertionError, UnboundLocalError)
_KEPT_BATCH_SHARE = 0.7  # accumulation that does nothing leaves half the effective batch at most


class ScriptRun:
    """Runs a script for one trial: its `JobRun`. Making it patches the process, which is thrown away afterwards.

    `LoadedScript.start` makes it. The trial calls `run`, then `excuse` if there was an error, and then `summary`.
    Without a plan it explores the script, and its summary has the plan for the other trials.
    """

    def __init__(
        self,
        context: TrialContext,
        statements: Sequence[Statement],
        namespace: dict[str, Any],
        switch_names: re.Pattern[str],
    ) -> None:
        plan, tracker = context.plan, context.tracker
        self._context = context
        self._statements = statements
        self._namespace = namespace
        self._switch_names = switch_names
        self._script_plan = plan.script if plan else None
        self._overridden = overrides.overridden_in(context.options, self._script_plan)
        self._switches: list[Switch] = []  # those found so far
        self._start_finder: StartFinder | None = None
        self._pid = os.getpid()
        self._points = FixPoints(tracker, plan.model if plan else "")
        self._main_model = MainModel(tracker, self._points, is_planning=not plan)
        self._passes = Passes(context.stop_rule)
        batches = {switch.value: value for switch, value in self._overridden.items() if switch.kind == LOADER}
        self._loaders = Loaders(self._passes, self._script_plan.scans if self._script_plan else None, batches)
        tracker.listeners += [self._points, self._main_model, self._passes]

    def run(self) -> None:
        options, plan = self._context.options, self._context.plan
        random.seed(0)  # which a fork has just seeded by chance
        sys.argv = [options.target, *overrides.arguments_with(options.script_arguments, self._overridden)]
        follow_frameworks(self._overridden, self._switches, self._loaders)
        if plan:
            for fix in self._context.fixes:
                assert isinstance(options, ScriptOptions)
                self._points.on_optimizer.append(fix.on_optimizer)
                fix.on_script(self._points, options, plan)
        cuda.when_started(self._on_cuda)
        try:
            run_statements(self._statements_to_run(), self._namespace)
            if options.module:
                run_module(options.target)
        except SystemExit as error:
            if error.code:
                raise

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
        return RunSummary(
            plan=None if self._context.plan else self._new_plan(has_finished, ends_in_error=bool(excuse)),
            coverage=coverage_of(self._passes, self._loaders, has_finished, excuse),
            input_bytes=self._main_model.input_bytes,
            why_invalid=self._why_invalid(),
            notes=tuple(left_out_notes()),
        )

    def _on_cuda(self) -> None:
        """Open the card and start tracking, when the script first uses CUDA."""
        if os.getpid() != self._pid:  # a loader's worker
            return
        settings = cuda.allocator_settings()
        if settings:  # torch read them at its import, before the script could set them
            cuda.configure_allocator(settings.replace("cudaMallocAsync", "native"))
        self._context.open_card()
        self._context.tracker.start()

    def _statements_to_run(self) -> Iterable[Statement]:
        if self._script_plan:
            overrides.rewrite_literals(self._statements, self._overridden)
            return self._statements
        self._switches += overrides.literal_switches(self._statements, self._switch_names)
        overrides.follow_parsers(self._switches, self._switch_names)
        self._start_finder = StartFinder(self._statements, self._switch_names)
        literal_count = len(self._switches)

        def is_untouched() -> bool:
            has_made_any = self._loaders.made or self._points.optimizer_places or self._points.has_built
            return not (self._context.tracker.is_started or has_made_any or self._switches[literal_count:])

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
            switches=tuple(dict.fromkeys([*self._switches, *self._loaders.batch_switches()])),
            scans=self._loaders.scans,
            shared_start=self._start_finder.result(),
            input_shape=model.input_shape,
            input_bytes=model.input_bytes,
            samples_per_step=model.samples_per_step,
            loader_batch=loader.batch if loader else None,
            largest_batch=loader.samples if loader and loader.scan else None,
            model_place=model.place,
            loading_place=load.place if load else None,
            has_adapters=model.has_adapters,
            optimizer_place=model.optimizer_place,
        )
        return dataclasses.replace(
            model.traits,
            pretrained=("transformers", json.dumps(load.source, ensure_ascii=False)) if load else None,
            uses_autocast=tracker.uses_autocast,
            uses_checkpointing=tracker.uses_checkpointing,
            stop_point=self._context.stop_rule.stop_point(has_finished, ends_in_error),
            script=script,
        )

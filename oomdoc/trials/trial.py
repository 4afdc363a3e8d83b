"""One trial of a script, from its next statement to an outcome."""

import dataclasses
import os
import random
import sys
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

from oomdoc.compat import cuda
from oomdoc.engines.meter import Meter, with_real_card
from oomdoc.fixes.registry import in_use
from oomdoc.jobs.command import overrides
from oomdoc.jobs.command.coverage import coverage_of
from oomdoc.jobs.command.execution import run_module, run_statements
from oomdoc.jobs.command.frameworks import follow_frameworks
from oomdoc.jobs.command.gauge import Gauge
from oomdoc.jobs.command.live import LiveScript
from oomdoc.jobs.command.loaders import CutShort, Loaders
from oomdoc.jobs.command.plan import ScriptOptions, TrialCoverage
from oomdoc.jobs.command.planning import plan_of
from oomdoc.jobs.command.program import Statement
from oomdoc.jobs.command.shared_start import StartFinder
from oomdoc.jobs.command.stop_rule import StopRule
from oomdoc.jobs.command.switches import LOADER, Switch
from oomdoc.system import frames
from oomdoc.system.units import counted, format_bytes
from oomdoc.trials import figures
from oomdoc.trials.outcome import FITS, INDEX, MEMORY, MODEL, TIMEOUT, Outcome
from oomdoc.trials.protocol import Job, Leave, Trial
from oomdoc.watcher import failures
from oomdoc.watcher.watcher import Watcher

_WARNING_SECONDS = 1  # before the worker ends a trial that has not ended itself
# What a script may raise only because its epoch was shorter than its loader's length.
_SHORT_EPOCH_ERRORS = (StopIteration, ValueError, IndexError, ZeroDivisionError, AssertionError, UnboundLocalError)


class ScriptTrial:
    """Without a plan, it explores the script and works one out."""

    def __init__(self, job: Job, trial: Trial, statements: Sequence[Statement], leave: Leave) -> None:
        self._job, self._trial, self._statements, self._leave = job, trial, statements, leave
        self._plan = trial.plan.script if trial.plan else None
        self._turned = overrides.turned_in(trial.options, self._plan)
        self._pid = os.getpid()
        self._meter: Meter | None = None
        self._watcher: Watcher | None = None
        self._start: StartFinder | None = None
        self._switches: list[Switch] = []
        self._script = LiveScript(trial.plan.model if trial.plan else "")
        self._stop_rule = self._script.follower = StopRule(
            self._script, self._plan.stop_point if self._plan else None, self._end
        )
        batches = {each.value: value for each, value in self._turned.items() if each.kind == LOADER}
        self._loaders = Loaders(self._stop_rule, self._plan.scans if self._plan else None, batches)

    def run(self, namespace: dict[str, Any]) -> NoReturn:
        options = self._trial.options
        random.seed(0)  # which a fork has just seeded by chance
        self._job.engine.insert(self._trial.card)
        sys.argv = [options.target, *overrides.arguments_with(options.script_arguments, self._turned)]
        follow_frameworks(self._turned, self._switches, self._loaders)
        if self._trial.plan:
            assert isinstance(options, ScriptOptions)
            for technique in in_use(options):
                self._script.on_optimizer.append(technique.on_optimizer)
                technique.on_script(self._script, options, self._trial.plan)
        cuda.when_started(self._on_cuda)
        timer = threading.Timer(max(0, options.timeout_seconds - _WARNING_SECONDS), self._time_out)
        timer.daemon = True
        timer.start()
        try:
            run_statements(self._statements_to_run(), namespace)
            if options.module:
                run_module(options.target)
        except SystemExit as error:
            self._end(error if error.code else None, has_finished=not error.code)
        except Exception as error:
            self._end(error)
        self._end(None, has_finished=True)

    def _statements_to_run(self) -> Any:
        if self._plan:
            overrides.rewrite_literals(self._statements, self._turned)
            return self._statements
        names = overrides.wanted_names(self._trial.options)
        self._switches += overrides.literal_switches(self._statements, names)
        overrides.follow_parsers(self._switches, names)
        self._start, count = StartFinder(self._statements, names), len(self._switches)

        def is_untouched() -> bool:
            has_made_any = self._loaders.made or self._script.optimizers or self._script.has_built
            return not (self._meter or has_made_any or self._switches[count:])

        return self._start.each_statement(is_untouched)

    def _on_cuda(self) -> None:
        if os.getpid() != self._pid:
            return
        trial = self._trial
        meter = self._meter = self._job.engine.open(trial.card, trial.device_index, trial.cap_bytes)
        if settings := cuda.allocator_settings():
            cuda.configure_allocator(settings.replace("cudaMallocAsync", "native"))  # torch read them at its import
        for technique in in_use(trial.options):
            technique.on_device(meter)
        self._watcher = Watcher(meter) if trial.detailed else None
        self._stop_rule.gauge = Gauge(meter)
        self._script.follow()

    def _end(self, error: BaseException | None, has_finished: bool = False) -> NoReturn:
        """From wherever the script is: its own clean-up would only take time."""
        try:
            outcome = self._outcome(error, has_finished)
        except Exception as problem:
            outcome = failures.outcome_of_error(problem)
        self._leave(outcome)

    def _outcome(self, error: BaseException | None, has_finished: bool) -> Outcome:
        meter, stop_rule, tolerated = self._meter, self._stop_rule, None
        if error and any(isinstance(each, CutShort) for each in (error, error.__cause__)):
            error, tolerated = None, "the script asked its loader for one more batch"
        outcome = failures.outcome_of_error(error, meter) if error else Outcome(FITS)
        if outcome.kind == MODEL and self._may_be_from_cutting(error):
            outcome, error, tolerated = Outcome(FITS), None, outcome.message.splitlines()[0]
        if outcome.kind not in (FITS, MEMORY, INDEX):
            return outcome
        if not meter or not stop_rule.gauge:
            problem = (
                "The script put nothing on the GPU. Check that it calls .cuda() or .to('cuda') in its own process."
            )
            return outcome if error else Outcome(MODEL, problem)
        if outcome.fits and (lapse := self._lapse()):
            return Outcome(MEMORY if meter.stats()["num_ooms"] else MODEL, lapse)
        visit = TrialCoverage(coverage_of(stop_rule, self._loaders, has_finished, tolerated))
        outcome = figures.measured(dataclasses.replace(outcome, visit=visit), self._trial, stop_rule, meter)
        if self._watcher:
            outcome = figures.detailed(outcome, self._trial, self._watcher, self._job.engine, error, has_finished)
        if self._start:
            plan = plan_of(
                self._script, stop_rule, self._loaders, self._switches, self._start.result(), bool(tolerated)
            )
            outcome = dataclasses.replace(outcome, plan=plan)
        return with_real_card(outcome, meter)

    def _may_be_from_cutting(self, error: BaseException | None) -> bool:
        stop_rule = self._stop_rule
        is_expected = not self._plan or self._plan.stop_point.ends_in_error
        is_after_cut = bool(stop_rule.latest_pass and stop_rule.latest_pass.is_cut and stop_rule.steps)
        return is_expected and is_after_cut and isinstance(error, _SHORT_EPOCH_ERRORS)

    def _lapse(self) -> str | None:
        """Why a run that ended well says nothing about the job that was planned."""
        plan, stop_rule = self._plan, self._stop_rule
        if plan and plan.stop_point.trains and not stop_rule.steps:
            return "The script took no training step."
        effective_batch = getattr(self._trial.options, "effective_batch", None)
        if plan and plan.batch_knob and effective_batch:
            wanted = plan.samples_per_step * effective_batch / plan.batch_knob.value
            if stop_rule.samples_per_step < 0.7 * wanted:
                return "The script's own accumulation does not keep the effective batch."
        return None

    def _time_out(self) -> None:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        file, line = frames.location(frames.telling_frame(frames.live_stack(frame)))
        stop_rule, seconds = self._stop_rule, self._trial.options.timeout_seconds
        seen = "It had put nothing on the GPU."
        if self._meter and stop_rule.gauge:
            peak_bytes = max(stop_rule.gauge.allocated_bytes, self._meter.stats()["allocated_bytes"]["all"]["peak"])
            progress = f"{counted(stop_rule.calls, 'call')} of a model and {counted(stop_rule.steps, 'training step')}"
            seen = f"It had made {progress}, and its tensors had peaked at {format_bytes(peak_bytes)}."
        where = f" at {file}:{line}" if file else ""
        message = (
            f"The script was still running{where} after {seconds:g} s. {seen} If it is only slow, raise --timeout."
        )
        self._leave(Outcome(TIMEOUT, message))

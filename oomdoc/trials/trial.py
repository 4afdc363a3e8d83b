"""One trial of a job, in its own process: from the request to the outcome."""

import dataclasses
import pickle
import sys
import threading
import time
from collections.abc import Sequence
from typing import NoReturn

from oomdoc.engines.choose import Choice
from oomdoc.engines.engine import Engine
from oomdoc.findings.checks import has_suspects
from oomdoc.jobs.figures import TrialFigures, use_of
from oomdoc.jobs.job import FixEffect, JobRun, LoadedJob, TrialContext
from oomdoc.jobs.launching.job_process import JobProcess
from oomdoc.jobs.shortening.route import Route
from oomdoc.record.outcome_kinds import AFRESH, ELSEWHERE, FITS, GROWS, INDEX, MEMORY, MODEL, TIMEOUT
from oomdoc.system import frames
from oomdoc.system.units import counted, format_bytes
from oomdoc.trials.caught import CaughtErrors, when_thread_runs_out
from oomdoc.trials.errors import outcome_of_error
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.protocol import Leave, TrialRequest, WorkerSetup
from oomdoc.watcher.attribution.breakdown import batch_bytes, fixed_bytes
from oomdoc.watcher.conclusion import conclude, traced
from oomdoc.watcher.failures import out_of_memory_in
from oomdoc.watcher.steps.tracker import StepTracker
from oomdoc.watcher.watcher import Watcher

_MAX_EVENTS = 2_000_000  # in the history of a trial's first steps, which holds those of even a very large model
_MAX_EVENTS_BEYOND = 400_000  # on a longer route, where several snapshots are taken. One of these takes 3 s
_WARNING_SECONDS = 1  # how long before the worker's watchdog a trial times itself out, so as to say how far it got
_STUCK_SHARE = 0.8  # of the timeout. The rest is for making the outcome
_SLIGHT_KEPT_SHARE = 0.03  # of the peak: the error to which the tests hold the cost of a sample
_NOTHING_ON_GPU = "The script put nothing on the GPU. Check that it calls .cuda() or .to('cuda')."


class Trial:
    """Runs a job under the step tracker until it has shown enough, ends, or fails.

    The worker makes one in a fresh fork and calls `run`, which never returns: wherever the job then is, the trial
    makes its outcome there and hands it to `leave`. The job's own clean-up would only take time.
    """

    def __init__(self, setup: WorkerSetup, job: LoadedJob, request: TrialRequest, leave: Leave) -> None:
        self._engine: Engine = setup.engine
        self._noun = setup.job.noun
        self._fixes: Sequence[FixEffect] = [fix for fix in setup.fixes if fix.is_on(request.options)]
        self._job = job
        self._request = request
        self._leave = leave
        self._tracker = StepTracker()
        self._figures = TrialFigures(self._tracker)
        self._caught = CaughtErrors(lambda error: self._end(error, was_caught=True))
        self._ending = threading.Lock()  # another thread may end the trial too
        self._has_card = False
        self._watcher: Watcher | None = None
        self._run: JobRun

    def run(self) -> NoReturn:
        request, tracker = self._request, self._tracker
        context = TrialContext(
            options=request.options,
            plan=request.plan,
            card=request.card,
            fixes=self._fixes,
            tracker=tracker,
            figures=self._figures,
            route=request.route,
            is_watched=request.watched,
            trial=self,
            open_card=self._open_card,
        )
        tracker.listeners += [self._figures, self._caught]
        self._run = self._job.start(context)
        if self._engine.runs_cuda:  # the portable engine's process serves further trials, and has only the watchdog
            timer = threading.Thread(target=self._keep_time)
            timer.daemon = True
            timer.start()
            when_thread_runs_out(self._end)
        try:
            self._run.run()
        except (Exception, SystemExit) as error:
            self._end(error)
        self._end(None, has_finished=True)

    def stop(self) -> NoReturn:
        self._end(None)

    def finish(self, error: BaseException | None) -> NoReturn:
        self._end(error, has_finished=not error)

    def hand_over(self, process: JobProcess) -> NoReturn:
        self._leave(Outcome(ELSEWHERE, job_process=process))

    def ask_to_start_afresh(self) -> NoReturn:
        self._leave(Outcome(AFRESH))

    def ask_to_be_watched(self) -> NoReturn:
        self._stop_watching()
        self._leave(Outcome(GROWS))

    def _open_card(self) -> Watcher | None:
        request = self._request
        meter = self._tracker.meter = self._engine.open(request.card, request.device_index, request.cap_bytes)
        self._has_card = True
        for fix in self._fixes:
            fix.on_device(meter)
        if request.watched:
            max_events = _MAX_EVENTS if request.route is Route.FIRST_STEPS else _MAX_EVENTS_BEYOND
            is_roomy = request.traced and bool(request.card and request.card.is_roomy)
            self._watcher = Watcher(self._tracker, meter, max_events=max_events, keeps_peak_trace=is_roomy)
        return self._watcher

    def _end(self, error: BaseException | None, has_finished: bool = False, was_caught: bool = False) -> NoReturn:
        self._ending.acquire()
        if self._caught.error and not (error and out_of_memory_in(error)):
            error, has_finished, was_caught = self._caught.error, False, True
        try:
            outcome = self._outcome(error, has_finished, was_caught)
        except Exception as problem:
            outcome = outcome_of_error(problem)
        self._stop_watching()
        self._leave(outcome)

    def _stop_watching(self) -> None:
        if self._engine.runs_cuda:  # its process ends here
            return
        self._tracker.stop()
        if self._watcher:
            self._watcher.stop()

    def _outcome(self, error: BaseException | None, has_finished: bool, was_caught: bool) -> Outcome:
        raised = error
        error = None if error and self._run.is_excused(error) else error
        meter = self._tracker.meter if self._has_card else None
        outcome = outcome_of_error(error, meter) if error else Outcome(FITS)
        if outcome.kind not in (FITS, MEMORY, INDEX):
            return outcome
        if not meter:
            return outcome if error else Outcome(MODEL, _NOTHING_ON_GPU)
        if not error:
            meter.end_step()
        summary = self._run.summary(has_finished, raised)
        if outcome.fits and summary.why_invalid:
            return Outcome(MEMORY if meter.stats()["num_ooms"] else MODEL, summary.why_invalid)
        outcome = dataclasses.replace(
            self._with_figures(outcome),
            plan=summary.plan,
            coverage=summary.coverage,
            input_bytes=summary.input_bytes,
            input_shapes=summary.input_shapes,
            loader_batch=summary.loader_batch,
            grows=summary.grows,
            scans=summary.scans,
            last_error=summary.last_error,
            sites=summary.sites,
            training=summary.training,
            notes=(*summary.notes, *meter.notes()),
        )
        if self._watcher:
            if error:
                ended = "error"
            elif has_finished:
                ended = "finished"
            else:
                ended = "step_limit"
            outcome = self._with_case(outcome, self._watcher, ended, error, was_caught)
        return self._with_real_card(outcome)

    def _with_figures(self, outcome: Outcome) -> Outcome:
        tracker, figures = self._tracker, self._figures
        tracker.read_peaks()
        unwrapped = (one for one in tracker.optimizers if getattr(one, "optimizer", None) not in tracker.optimizers)
        optimizers = list(figures.optimizers.values()) or list(map(use_of, unwrapped))
        gradient_bytes = sum(optimizer.gradient_bytes for optimizer in optimizers)
        return dataclasses.replace(
            outcome,
            allocated_bytes=figures.allocated_bytes,
            reserved_bytes=figures.reserved_bytes,
            context_bytes=tracker.meter.context_bytes(),
            resting_bytes=max(0, figures.lasting_bytes - gradient_bytes),
            lasting_bytes=figures.lasting_bytes,
            training_bytes=figures.training_bytes,
            optimizer_step_bytes=figures.optimizer_step_bytes,
            optimizer_state_bytes=sum(optimizer.state_bytes for optimizer in optimizers),
            optimizer=" and ".join(dict.fromkeys(optimizer.name for optimizer in optimizers)) or None,
            optimizer_uses_foreach=any(optimizer.uses_foreach for optimizer in optimizers),
        )

    def _with_case(
        self, outcome: Outcome, watcher: Watcher, ended: str, error: BaseException | None, was_caught: bool
    ) -> Outcome:
        request, meter = self._request, watcher.meter
        choice = Choice(self._engine, request.card, cap_bytes=request.cap_bytes)
        device = choice.device_as_found(meter.describe(), meter.index)
        target = self._run.name
        case, history = conclude(watcher, self._engine.name, device, target, ended, error, was_caught=was_caught)
        if request.traced and (has_suspects(case) or (request.card and request.card.is_roomy)):
            case = traced(case, watcher, history)
        parts = case.parts
        if not error:
            parts = parts.with_overheads(outcome.reserved_bytes, outcome.context_bytes)
        repeats_one_step = not error and self._tracker.declared_model is not None
        # One trial cannot tell whether what earlier steps left behind grows with the batch.
        kept_bytes = parts.bytes_in("kept")
        knows_fixed_part = repeats_one_step and kept_bytes <= _SLIGHT_KEPT_SHARE * parts.peak.allocated_bytes
        return dataclasses.replace(
            outcome,
            case=dataclasses.replace(case, parts=parts, fit_command=None),
            failure=case.failure or outcome.failure,
            batch_bytes=batch_bytes(history, self._tracker.all_steps) if repeats_one_step else None,
            fixed_bytes=fixed_bytes(history) if knows_fixed_part else None,
            snapshot=pickle.dumps(history.snapshot) if request.snapshot else None,
        )

    def _with_real_card(self, outcome: Outcome) -> Outcome:
        meter = self._tracker.meter
        try:
            return dataclasses.replace(
                outcome,
                real_card=meter.describe(),
                was_full=meter.was_full(),
                tunes_convolutions=meter.tunes_convolutions(),
            )
        except RuntimeError:  # after some errors CUDA answers nothing more
            return outcome

    def _keep_time(self) -> None:
        """End a job that is stuck: with its figures, if it has shown enough. It runs in a thread of its own."""
        seconds = max(0, self._request.options.timeout_seconds - _WARNING_SECONDS)
        time.sleep(_STUCK_SHARE * seconds)
        if self._run.has_shown_enough and not self._ending.locked():
            self._end(None)
        time.sleep((1 - _STUCK_SHARE) * seconds)
        self._time_out()

    def _time_out(self) -> None:
        """Leave with a timeout that says where the job is and how far it got."""
        tracker = self._tracker
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        file, line = frames.location(frames.telling_frame(frames.live_stack(frame)))
        seen = "" if self._has_card else " It had put nothing on the GPU."
        if tracker.is_started:
            peak_bytes = max(self._figures.allocated_bytes, tracker.meter.stats()["allocated_bytes"]["all"]["peak"])
            calls, steps = counted(tracker.model_calls, "call"), counted(tracker.seen.training_steps, "training step")
            peak = format_bytes(peak_bytes)
            seen = f" It had made {calls} of a model and {steps}, and its tensors had peaked at {peak}."
        where = f" at {file}:{line}" if file else ""
        seconds = self._request.options.timeout_seconds
        advice = "If it is only slow, raise --timeout."
        self._leave(Outcome(TIMEOUT, f"The {self._noun} was still running{where} after {seconds:g} s.{seen} {advice}"))

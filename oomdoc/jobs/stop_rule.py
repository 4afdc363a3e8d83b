"""How much of a model's loop one trial runs: until its peak is steady."""

from oomdoc.jobs.figures import TrialFigures
from oomdoc.jobs.job import Ending
from oomdoc.jobs.plan import AFFORDABLE_STEPS
from oomdoc.jobs.shortening.lists import fill_queues
from oomdoc.watcher.observations import Loop
from oomdoc.watcher.steps.events import StepListener
from oomdoc.watcher.steps.growth import STEPS_TO_PROVE_GROWTH, growth_of, has_risen
from oomdoc.watcher.steps.leaks import Leak, leak_in
from oomdoc.watcher.steps.tracker import StepTracker


class StopRule(StepListener):
    """Ends a model's trial from inside its loop, once the model has shown all that it is going to.

    `ModelRun` makes one, and adds it last to the tracker's listeners.
    """

    def __init__(
        self, tracker: StepTracker, figures: TrialFigures, least_steps: int, is_watched: bool, trial: Ending
    ) -> None:
        self.has_ended = False  # the trial, as opposed to a failure
        self._tracker = tracker
        self._figures = figures
        self._least_steps = least_steps
        self._is_watched = is_watched
        self._trial = trial
        self._has_filled_queues = False

    def leak_in(self, loop: Loop) -> Leak | None:
        """Only a watched trial finds any, since a leak has a holder."""
        growth = growth_of(loop.resting.points)
        return leak_in(self._tracker.seen, loop, growth) if growth else None

    def on_step(self, loop: Loop) -> None:
        steps = self._tracker.all_steps
        if steps < self._least_steps or not self._tracker.have_all_stepped or self._figures.is_unsettled(steps):
            return
        if self._must_follow_growth(loop):
            return
        leak = self.leak_in(loop)
        if leak and leak.holding.is_bounded and not self._has_filled_queues:  # take the job to be long enough for that
            self._has_filled_queues = True
            fill_queues(self._tracker.seen)
            return
        self.has_ended = True
        self._trial.stop()

    def _must_follow_growth(self, loop: Loop) -> bool:
        """Whether more steps are needed, to learn if memory grows for good."""
        points = loop.resting.points
        if len(points) < STEPS_TO_PROVE_GROWTH:
            return has_risen(points)
        if not self._is_watched and growth_of(points):
            self._trial.ask_to_be_watched()
        leak = self.leak_in(loop)
        return bool(leak and leak.may_level_off and len(points) < AFFORDABLE_STEPS)

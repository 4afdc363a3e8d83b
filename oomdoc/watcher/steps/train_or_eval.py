"""Tells training's calls of a model from evaluation's, and finds where an evaluation step ends.

The modes alone do not tell: a script may train in eval mode, or begin each step with a teacher under no_grad. So a
call is also judged by whether the last training step made it.
"""

import enum
import weakref
from collections import Counter
from collections.abc import Callable

from torch import nn

from oomdoc.watcher.observations import MAX_SITES, Observations
from oomdoc.watcher.steps.events import ModelCall
from oomdoc.watcher.steps.passes import ForwardPasses


class Purpose(enum.Enum):
    LEARNING = enum.auto()  # a backward will use it
    TEACHING = enum.auto()  # without gradients, and usual in training; validation may make it too
    RESUMING = enum.auto()  # likewise, after a validation that did not make it
    EVALUATING = enum.auto()


class TrainOrEval:
    """A part of `StepTracker`, which calls `on_call`, `on_backward` and `on_step` as they happen.

    It keeps `is_validating` and `saw_validation` up to date in the observations.
    """

    def __init__(self, seen: Observations, passes: ForwardPasses) -> None:
        self._seen = seen
        self._passes = passes
        self.evaluation_site: object = None  # of the call that began the evaluation step under way
        self._learners: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._calls_of_step: set[object] = set()
        self._calls_of_training: set[object] = set()  # in its last step
        self._calls_of_evaluation: set[object] = set()  # since then
        self._call_counts: Counter[int] = Counter()  # by the model's id, in this step and since its last backward
        self._most_calls_in_training = 0  # of one model, before a backward
        self._awaits_backward = False

    def on_call(self, call: ModelCall, has_optimizer: bool, end_evaluation_step: Callable[[object], None]) -> None:
        """Classify a call. If it shows that an evaluation step has ended, `end_evaluation_step` is called first."""
        model_id = id(call.model)
        purpose = self._purpose_of(call)
        learns = purpose is Purpose.LEARNING
        self._call_counts[model_id] += 1
        # One line may serve both phases, and an evaluation may have forgotten both eval() and no_grad.
        learns_again = learns and not (call.stack == self.evaluation_site and self._awaits_backward)
        if self.evaluation_site and (learns_again or purpose is Purpose.RESUMING):
            end_evaluation_step(self.evaluation_site)
            self._seen.is_validating = False
        elif self._is_next_batch(self._call_counts[model_id], learns, has_optimizer):
            end_evaluation_step(call.stack)
            self.evaluation_site = call.stack
        self._call_counts[model_id] = self._call_counts[model_id] or 1  # the end of a step clears them
        self._note(call, purpose)

    def on_backward(self) -> None:
        self._most_calls_in_training = max(self._most_calls_in_training, *self._call_counts.values(), 1)
        self._start_afresh()
        self._seen.is_validating = False

    def on_step(self, is_training: bool) -> None:
        if is_training:
            self._calls_of_training = self._calls_of_step
            self._calls_of_evaluation = set()
        elif len(self._calls_of_evaluation) < MAX_SITES:
            self._calls_of_evaluation |= self._calls_of_step
        self._calls_of_step = set()
        self._start_afresh()
        self._seen.is_validating = not is_training and self._seen.training_steps > 0
        self._seen.saw_validation |= self._seen.is_validating

    def _start_afresh(self) -> None:
        self._call_counts.clear()
        self.evaluation_site = None
        self._awaits_backward = False

    def _is_next_batch(self, call_count: int, learns: bool, has_optimizer: bool) -> bool:
        """Whether a model has been called more often than one step explains.

        It may well be called several times in one training step: as a recurrent cell, or for twin inputs.
        """
        if self._most_calls_in_training:
            return call_count > self._most_calls_in_training * (2 if learns else 1)
        return call_count > 1 and not (learns and has_optimizer)

    def _purpose_of(self, call: ModelCall) -> Purpose:
        is_usual = _key_of(call) in self._calls_of_training
        if call.wants_gradients and (call.model.training or (is_usual and self._passes.is_used(call))):
            return Purpose.LEARNING
        # One batch of validation after every step is usual too.
        if is_usual and not call.wants_gradients and not self._is_validated(call.model):
            is_resuming = self._calls_of_evaluation and _key_of(call) not in self._calls_of_evaluation
            return Purpose.RESUMING if is_resuming else Purpose.TEACHING
        return Purpose.EVALUATING

    def _is_validated(self, model: nn.Module) -> bool:
        return not model.training and model in self._learners

    def _note(self, call: ModelCall, purpose: Purpose) -> None:
        seen = self._seen
        if purpose is Purpose.LEARNING:
            self._learners.add(call.model)
            self._awaits_backward = True
        if len(self._calls_of_step) < MAX_SITES:
            self._calls_of_step.add(_key_of(call))
        if seen.training_steps and purpose in (Purpose.LEARNING, Purpose.EVALUATING):
            seen.is_validating = bool(self.evaluation_site) or not self._awaits_backward
            if seen.is_validating and not call.wants_gradients and not call.model.training:
                # The model that is validated may be a copy, with averaged weights.
                seen.saw_validation |= any(type(learner) is type(call.model) for learner in self._learners)


def _key_of(call: ModelCall) -> object:
    return call.stack, call.wants_gradients, call.model.training

"""Tells training's calls of a model from evaluation's.

The modes alone do not: a script may train in eval mode, or begin each step with a teacher under no_grad. So a call is
also judged by whether the last training step made it.
"""

import enum
import weakref

from torch import nn

from oomdoc.watcher.steps.passes import MAX_SITES, ForwardPasses


class Purpose(enum.Enum):
    LEARNING = enum.auto()  # a backward will use it
    TEACHING = enum.auto()  # without gradients, and usual in training; validation may make it too
    RESUMING = enum.auto()  # likewise, after a validation that did not make it
    EVALUATING = enum.auto()


class TrainOrEval:
    def __init__(self, passes: ForwardPasses) -> None:
        self._passes = passes
        self._learners: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._calls_of_step: set[object] = set()
        self._calls_of_training: set[object] = set()
        self._calls_of_evaluation: set[object] = set()

    def purpose_of(self, model: nn.Module, stack: object, wants_gradients: bool) -> Purpose:
        call = (stack, wants_gradients, model.training)
        is_usual = call in self._calls_of_training
        if wants_gradients and (model.training or (is_usual and self._passes.is_used(model, stack))):
            return Purpose.LEARNING
        # One batch of validation after every step is usual too.
        if is_usual and not wants_gradients and not self.is_validated(model):
            is_resuming = self._calls_of_evaluation and call not in self._calls_of_evaluation
            return Purpose.RESUMING if is_resuming else Purpose.TEACHING
        return Purpose.EVALUATING

    def is_validated(self, model: nn.Module) -> bool:
        return not model.training and model in self._learners

    def note(self, model: nn.Module, stack: object, wants_gradients: bool, purpose: Purpose) -> None:
        if purpose is Purpose.LEARNING:
            self._learners.add(model)
        if len(self._calls_of_step) < MAX_SITES:
            self._calls_of_step.add((stack, wants_gradients, model.training))

    def end_step(self, is_training: bool) -> None:
        if is_training:
            self._calls_of_training, self._calls_of_evaluation = self._calls_of_step, set()
        elif len(self._calls_of_evaluation) < MAX_SITES:
            self._calls_of_evaluation |= self._calls_of_step
        self._calls_of_step = set()

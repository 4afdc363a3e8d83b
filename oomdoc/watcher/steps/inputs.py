"""The largest input of each step, by which one that is far larger than the rest is found."""

from typing import Any

import torch

from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.observations import Loop, StepInput
from oomdoc.watcher.steps.events import ModelCall
from oomdoc.watcher.steps.tracker import StepTracker

_MAX_LIST_ITEMS = 64  # a detector takes its batch as a list of images


class StepInputs:
    """A part of `Watcher`, which calls `on_call` for each call of a model and `on_step` when the step has ended."""

    def __init__(self, tracker: StepTracker, recorder: Recorder) -> None:
        self._tracker = tracker
        self._recorder = recorder
        self._seen = tracker.seen
        self.is_decoding = False  # the latest call gave the model one token of each sequence

    def on_call(self, call: ModelCall) -> None:
        self.is_decoding = _is_decoding(call)
        tensors = _input_tensors(call)
        if self.is_decoding or not tensors:  # beside one token, any prompt would look like a spike
            return
        largest = max(tensors, key=torch.Tensor.numel)
        if self._seen.open_input:  # of another micro-batch, say
            earlier = self._seen.open_input[1]
            if call.place != earlier.place or largest.numel() <= earlier.elements:
                return
        if self._tracker.declared_model is None:  # oomdoc's own loop labels the whole batch
            self._recorder.label_inputs(tensors)
        if self._tracker.evaluation_loop:
            self._tracker.evaluation_loop.forget_peak_before(largest.numel())
        step_input = StepInput(self._tracker.current_step, tuple(largest.shape), largest.numel(), call.place)
        self._seen.open_input = (self._tracker.training_loop if call.wants_gradients else None, step_input)

    def on_step(self, loop: Loop, new_peak_bytes: int) -> None:
        """File the step's input under its loop. `new_peak_bytes` is 0 unless this step set a new peak."""
        if not self._seen.open_input:
            return
        step_input = self._seen.open_input[1]
        if new_peak_bytes:
            loop.record_inputs.append((step_input, new_peak_bytes, self._seen.last_resting_bytes))
        loop.recent_inputs.append(step_input)
        loop.first_input = loop.first_input or step_input
        if not loop.largest_input or step_input.elements > loop.largest_input.elements:
            loop.largest_input = step_input
        self._seen.open_input = None


def _input_tensors(call: ModelCall) -> list[torch.Tensor]:
    """The data among the arguments, and in their lists and dictionaries. Another model's results are not data."""
    given: list[Any] = [*call.args, *call.kwargs.values()]
    given += [item for value in given if type(value) in (list, tuple) for item in value[:_MAX_LIST_ITEMS]]
    given += [item for value in given if isinstance(value, dict) for item in value.values()]
    tensors = [value for value in given if isinstance(value, torch.Tensor)]
    return [tensor for tensor in tensors if not tensor.requires_grad and not tensor.is_nested]


def _is_decoding(call: ModelCall) -> bool:
    first_argument = call.args[0] if call.args else None
    tokens = call.kwargs.get("decoder_input_ids", call.kwargs.get("input_ids", first_argument))
    if call.wants_gradients or not isinstance(tokens, torch.Tensor) or tokens.is_nested:
        return False
    return tokens.shape[1:] == (1,) and not tokens.is_floating_point()

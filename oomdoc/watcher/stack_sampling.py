"""Spares a real job the cost of a stack for every allocation, while its steps only repeat themselves.

Sizes and addresses are always recorded, so the peak and its categories stay exact. A step that coasts borrows its
stacks from an earlier one that made the same calls, for as long as it asks for the same sizes.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from oomdoc.compat import patches
from oomdoc.engines.meter import Meter
from oomdoc.system.frames import Frame
from oomdoc.trace.ledger import Ledger
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP

CALM_STEPS = 16
_SAME_PEAK = 1.01
_FULLEST_SHARE = 0.5  # of the card. A fuller job may run out at any step, and its kernels hide the host's time anyway
_PATIENCE_FACTOR = 8  # after each surprise, so that one which recurs is soon seen whole
_MAX_PATTERNS, _MAX_LOANS = 8, 20_000

Pattern = list[tuple[int, Sequence[Frame]]]  # a step's requests: their bytes, and their stacks


class StackSampling:
    """Make it before the script runs: one that records the allocator's history for itself must keep its stacks."""

    def __init__(self) -> None:
        self.is_on = self.was_on_at_failure = False
        self._has_other_reader = False
        self._calls: list[object] = []  # of models, in this step
        self._usual_calls: list[object] = []
        self._calm_steps, self._steps_to_wait = 0, CALM_STEPS
        self._card_bytes = self._step_clock = self._resting_bytes = 0
        self._calm_peak_bytes = self._stackless_peak_bytes = 0
        self._patterns: dict[tuple[object, ...], Pattern] = {}
        self._loans: deque[tuple[int, Pattern]] = deque(maxlen=_MAX_LOANS)  # with the clock at each step's start
        self._failed_stack: Sequence[Frame] = ()
        patches.RECORD_HISTORY.wrap(self._record_history)

    def start(self, meter: Meter, max_events: int, card_bytes: int) -> None:
        self._meter, self._max_events, self._card_bytes = meter, max_events, card_bytes

    def on_call(self, call: object) -> None:
        """`call` tells calls of a model apart: by their place, and the size of their input."""
        if self.is_on and self._usual_calls[len(self._calls) : len(self._calls) + 1] != [call]:
            self._switch(is_on=False)
        if self.is_on and not self._calls:
            self._loans.append((self._step_clock, self._patterns[tuple(self._usual_calls)]))
        self._calls.append(call)

    def on_peak(self, allocated_bytes: int) -> None:
        if self.is_on and allocated_bytes > _SAME_PEAK * self._calm_peak_bytes:
            self._stackless_peak_bytes = allocated_bytes

    def on_failure(self, stack: Sequence[Frame]) -> None:
        self.was_on_at_failure, self._failed_stack, self._card_bytes = self.is_on, stack, 0
        self._switch(is_on=False)

    def on_step(self, clock: int, resting_bytes: int, peak_bytes: int) -> None:
        has_grown = resting_bytes - self._resting_bytes > MIN_BYTES_PER_STEP // 4
        is_surprise = has_grown or peak_bytes > _SAME_PEAK * self._calm_peak_bytes
        if is_surprise or self._calls != self._usual_calls or not self._calls:
            self._steps_to_wait *= _PATIENCE_FACTOR if is_surprise and self.is_on else 1
            self._calm_steps, self._calm_peak_bytes = 0, peak_bytes
            self._switch(is_on=False)
        self._calm_steps += 1
        has_room = peak_bytes <= _FULLEST_SHARE * self._card_bytes
        if self._calm_steps == self._steps_to_wait and has_room and self._learn_pattern(clock - self._step_clock):
            self._switch(is_on=True)
        self._usual_calls, self._calls = self._calls, []
        self._step_clock, self._resting_bytes = clock, resting_bytes

    def has_missed(self, peak_bytes: int) -> bool:
        """Whether that peak came as a surprise while no stacks were recorded."""
        return peak_bytes <= _SAME_PEAK * self._stackless_peak_bytes

    def lend_stacks(self, ledger: Ledger, clock_at_start: int) -> None:
        for clock, pattern in self._loans:
            if (first := clock - clock_at_start) < 0:
                continue
            for block, (size_bytes, stack) in zip(
                ledger.allocations[first : first + len(pattern)], pattern, strict=False
            ):
                if block.requested_bytes != size_bytes:
                    break
                block.frames = block.frames or stack
        for moment in ledger.failures()[-1:] if self.was_on_at_failure else ():
            event: Any = ledger.events[moment]
            event["frames"] = self._failed_stack

    def _learn_pattern(self, request_count: int) -> bool:
        """Of the step that has just ended. A snapshot is costly, so it serves every later epoch too."""
        calls = tuple(self._calls)
        if calls not in self._patterns and len(self._patterns) < _MAX_PATTERNS and not self._has_other_reader:
            blocks = self._meter.ledger(self._meter.snapshot()).allocations
            if 0 < request_count <= len(blocks):
                self._patterns[calls] = [(each.requested_bytes, each.frames) for each in blocks[-request_count:]]
        return calls in self._patterns

    def _switch(self, is_on: bool) -> None:
        if is_on != self.is_on and not self._has_other_reader:
            self.is_on = is_on
            self._meter.start_history(self._max_events, has_stacks=not is_on)

    def _record_history(self, record: Any, *args: Any, **kwargs: Any) -> Any:
        """oomdoc's own calls go round this patch."""
        self.is_on, self._has_other_reader = False, True
        return record(*args, **kwargs)

"""Spares a real job the cost of a stack for every allocation, while its steps only repeat themselves.

Sizes and addresses are always recorded, so the peak and its categories stay exact. A step without stacks borrows them
from an earlier one that made the same calls, for as long as it asks for the same sizes.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

from oomdoc.compat import patches
from oomdoc.engines.meter import Meter
from oomdoc.system.frames import Frame
from oomdoc.trace.ledger import Ledger
from oomdoc.watcher.steps.growth import MIN_BYTES_PER_STEP

# These are judgements, which trade the job's speed against the risk of a peak that has no stacks.
CALM_STEPS = 16  # equal steps in a row, after which stacks are no longer recorded
_SAME_PEAK = 1.01  # a peak up to this many times an earlier one is no surprise
_MAX_CALM_RISE_BYTES = MIN_BYTES_PER_STEP // 4  # in a step. Well below a leak, so that one keeps its stacks
_FULLEST_SHARE = 0.5  # of the card. A fuller job may run out at any step, and its kernels hide the host's time anyway
_PATIENCE_FACTOR = 8  # after each surprise, so that one which recurs is soon seen whole
_MAX_PATTERNS = 8  # kinds of step. Each costs a snapshot
_MAX_LOANS = 20_000  # steps that borrow their stacks. It bounds the memory of a long job

Pattern = list[tuple[int, Sequence[Frame]]]  # a step's requests: their bytes, and their stacks


class StackSampling:
    """Turns the recording of stacks off after many equal steps, and on again at any surprise.

    `oomdoc run` makes one before the script starts, so as to notice a script that records the allocator's history for
    itself, which must keep its stacks. `Watcher` calls `start` at the first call of a model, and then the `on_`
    methods as things happen. Each `History` calls `lend_stacks`. While it `is_on`, no stacks are recorded.
    """

    def __init__(self) -> None:
        self.is_on = False
        self.was_on_at_failure = False
        self._has_other_reader = False
        self._calls: list[object] = []  # of models, in this step
        self._usual_calls: list[object] = []
        self._calm_steps = 0
        self._steps_to_wait = CALM_STEPS
        self._card_bytes = 0
        self._step_clock = 0  # at the start of this step
        self._resting_bytes = 0
        self._calm_peak_bytes = 0
        self._stackless_peak_bytes = 0
        self._patterns: dict[tuple[object, ...], Pattern] = {}
        self._loans: deque[tuple[int, Pattern]] = deque(maxlen=_MAX_LOANS)  # with the clock at each step's start
        self._failed_stack: Sequence[Frame] = ()
        patches.RECORD_HISTORY.wrap(self._record_history)

    def start(self, meter: Meter, max_events: int, card_bytes: int) -> None:
        self._meter = meter
        self._max_events = max_events
        self._card_bytes = card_bytes

    def on_call(self, call: object) -> None:
        """Record stacks again at an unusual call of a model. `call` is a key of its place and its input's size."""
        position = len(self._calls)
        if self.is_on and self._usual_calls[position : position + 1] != [call]:
            self._switch(is_on=False)
        if self.is_on and not self._calls:
            self._loans.append((self._step_clock, self._patterns[tuple(self._usual_calls)]))
        self._calls.append(call)

    def on_peak(self, allocated_bytes: int) -> None:
        if self.is_on and allocated_bytes > _SAME_PEAK * self._calm_peak_bytes:
            self._stackless_peak_bytes = allocated_bytes

    def on_failure(self, stack: Sequence[Frame]) -> None:
        self.was_on_at_failure = self.is_on
        self._failed_stack = stack
        self._card_bytes = 0  # so that no later step has room, and stacks stay on
        self._switch(is_on=False)

    def on_step(self, clock: int, resting_bytes: int, peak_bytes: int) -> None:
        has_grown = resting_bytes - self._resting_bytes > _MAX_CALM_RISE_BYTES
        is_surprise = has_grown or peak_bytes > _SAME_PEAK * self._calm_peak_bytes
        if is_surprise or self._calls != self._usual_calls or not self._calls:
            if is_surprise and self.is_on:
                self._steps_to_wait *= _PATIENCE_FACTOR
            self._calm_steps = 0
            self._calm_peak_bytes = peak_bytes
            self._switch(is_on=False)
        self._calm_steps += 1
        has_room = peak_bytes <= _FULLEST_SHARE * self._card_bytes
        if self._calm_steps == self._steps_to_wait and has_room and self._learn_pattern(clock - self._step_clock):
            self._switch(is_on=True)
        self._usual_calls = self._calls
        self._calls = []
        self._step_clock = clock
        self._resting_bytes = resting_bytes

    def has_missed(self, peak_bytes: int) -> bool:
        """Whether that peak came as a surprise while no stacks were recorded."""
        return peak_bytes <= _SAME_PEAK * self._stackless_peak_bytes

    def lend_stacks(self, ledger: Ledger, clock_at_start: int) -> None:
        """Fill in the stacks that were not recorded, from the pattern of each step."""
        for clock, pattern in self._loans:
            first = clock - clock_at_start
            if first < 0:
                continue
            blocks = ledger.allocations[first : first + len(pattern)]
            for block, (size_bytes, stack) in zip(blocks, pattern, strict=False):
                if block.requested_bytes != size_bytes:
                    break
                block.frames = block.frames or stack
        if self.was_on_at_failure and ledger.failures():
            event: Any = ledger.events[ledger.failures()[-1]]
            event["frames"] = self._failed_stack

    def _learn_pattern(self, request_count: int) -> bool:
        """Keep the requests of the step that has just ended. Returns whether its pattern is known.

        A snapshot is costly, so one pattern serves every later epoch too.
        """
        calls = tuple(self._calls)
        if calls not in self._patterns and len(self._patterns) < _MAX_PATTERNS and not self._has_other_reader:
            blocks = self._meter.ledger(self._meter.snapshot()).allocations
            if 0 < request_count <= len(blocks):
                self._patterns[calls] = [(block.requested_bytes, block.frames) for block in blocks[-request_count:]]
        return calls in self._patterns

    def _switch(self, is_on: bool) -> None:
        if is_on != self.is_on and not self._has_other_reader:
            self.is_on = is_on
            self._meter.start_history(self._max_events, has_stacks=not is_on)

    def _record_history(self, record: Any, *args: Any, **kwargs: Any) -> Any:
        """Stop sampling for good once the script records the history itself. oomdoc's own calls bypass this patch."""
        self.is_on = False
        self._has_other_reader = True
        return record(*args, **kwargs)

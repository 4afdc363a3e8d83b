"""A watcher with its choice of device, for `run`, `watch` and notebooks."""

import ctypes
import dataclasses
import re
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from oomdoc.engines.choose import CUDA, VIRTUAL, Choice
from oomdoc.engines.meter import Meter
from oomdoc.engines.virtual import ranks
from oomdoc.findings import wrong_device
from oomdoc.findings.machine import on_machine
from oomdoc.record.schema import Record, ranked
from oomdoc.system import frames
from oomdoc.system.errors import MeasureError
from oomdoc.system.units import MIB
from oomdoc.trials.run.cards import with_other_cards
from oomdoc.watcher.cards import OtherCards
from oomdoc.watcher.conclusion import Stretch, conclude
from oomdoc.watcher.failures import out_of_memory_in
from oomdoc.watcher.stack_sampling import StackSampling
from oomdoc.watcher.watcher import Watcher

_active: "Session | None" = None


class Session:
    """A process has one at a time, which a block inside it shares."""

    def __init__(
        self,
        meter: Meter,
        choice: Choice,
        on_step: Callable[[int], None] | None = None,
        stack_sampling: StackSampling | None = None,
    ) -> None:
        global _active
        self._watcher, self._choice, _active = Watcher(meter, on_step, stack_sampling), choice, self
        self._other_cards = OtherCards(self._watcher.recorder, self._open_card)

    def record(
        self,
        target: str,
        ended: str,
        error: BaseException | None,
        snapshot_path: Path | None = None,
        stretch: Stretch | None = None,
    ) -> Record:
        meter = self._watcher.meter
        real = meter.describe()
        device = self._choice.device_as_found(real, meter.index)
        record = conclude(self._watcher, self._choice.engine.name, device, target, ended, error, snapshot_path, stretch)
        record = on_machine(dataclasses.replace(record, notes=(*self._choice.notes, *record.notes)), real)
        failed_card = re.search(r"GPU (\d+)", str(out_of_memory_in(error) or ""))
        uses = self._other_cards.uses(int(failed_card[1]) if failed_card else None)
        return _with_foreseen_faults(with_other_cards(record, meter.index, uses, self._choice))

    def start_stretch(self) -> Stretch:
        return Stretch(self._watcher)

    def _open_card(self, index: int) -> Meter:
        choice = self._choice
        engine = choice.engine if choice.card else CUDA
        return engine.open(choice.card, index, choice.cap_bytes, is_ours=False)

    def stop(self) -> None:
        global _active
        self._watcher.stop()
        _active = None


class Block:
    """Watches this process's GPU from now until `finish` or `stop`."""

    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise MeasureError(
                "watch() needs a GPU in this process. Without one, use oomdoc.probe(model), or put the code in a "
                "script and simulate it: oomdoc run train.py"
            )
        torch.cuda.init()
        self._stretch = _active.start_stretch() if _active else None
        self._session = _active or _own_session()

    def finish(self, error: BaseException | None) -> Record:
        ended = "finished" if error is None else "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
        try:
            return self._session.record("the watched code", ended, error, stretch=self._stretch)
        finally:
            self.stop()

    def stop(self) -> None:
        if self._stretch:
            self._stretch.close()
        else:
            self._session.stop()


def _with_foreseen_faults(record: Record) -> Record:
    count = ranks.simulated_ranks() or 1
    loads = [(place, size) for place, size in ranks.loaded_bytes.most_common(1) if size >= MIB and count > 1]
    foreseen = [wrong_device.foreseen(place, size, count) for place, size in loads]
    return dataclasses.replace(record, findings=ranked([*record.findings, *foreseen]))


def _own_session() -> Session:
    frames.show_paths_from_here()
    is_virtual = sys.platform == "linux" and hasattr(ctypes.CDLL(None), "oomdoc_unsupported_call")
    meter = CUDA.open(None, torch.cuda.current_device(), is_ours=False)
    torch.cuda.reset_peak_memory_stats(meter.index)  # the peak that matters is the block's
    return Session(meter, Choice(VIRTUAL if is_virtual else CUDA))

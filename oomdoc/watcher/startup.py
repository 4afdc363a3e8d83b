"""The peak of a script's steps, where loading or sharding the model went higher."""

import dataclasses

from oomdoc.record.schema import Record
from oomdoc.watcher.attribution.breakdown import breakdown
from oomdoc.watcher.attribution.history import History
from oomdoc.watcher.attribution.recorder import SETUP


def with_steps_peak(record: Record, history: History, context_bytes: int) -> Record:
    starts = [event for event, mark in history.phase_starts() if mark.phase != SETUP]
    if not record.peak or record.peak.phase != SETUP or not starts or starts[0] >= history.ledger.end:
        return record
    moment = history.ledger.peak(first=max(0, starts[0]))
    parts = breakdown(history, moment, 0).with_overheads(history.ledger.reserved_at(moment), context_bytes)
    peak = dataclasses.replace(parts.peak, host_bytes=0, tensor_bytes=None)  # those are the whole run's
    return dataclasses.replace(record, steps_peak=peak, steps_categories=parts.categories)

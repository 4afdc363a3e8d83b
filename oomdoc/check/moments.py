"""Find the moment of a baseline's step that matches today's peak.

A record breaks down only its own peak. When the peak moves, the two breakdowns are of different moments.
"""

from oomdoc.record.schema import Record, Timeline

_NOT_TENSORS = ("workspace", "cache", "context")
_NEARBY_SHARE = 0.25  # of a phase's length. Peaks this close count as the same moment; a judgement


def tensors_at_peak(record: Record) -> dict[str, int]:
    return {category.name: category.bytes for category in record.categories if category.name not in _NOT_TENSORS}


def has_peak_moved(before: Record, after: Record) -> bool:
    assert before.peak and after.peak
    if before.peak.phase != after.peak.phase:
        return True
    then, now = _peak_progress(before), _peak_progress(after)
    return then is not None and now is not None and abs(then - now) > _NEARBY_SHARE


def tensors_at_like_moment(before: Record, after: Record) -> dict[str, int] | None:
    """What the baseline held, by category, at its fullest in the part of the step where the peak is now."""
    assert before.peak and after.peak
    timeline = before.timeline
    progress = _peak_progress(after)
    if not timeline:
        return None
    has_changed_phase = before.peak.phase != after.peak.phase
    tensor_series = [series for series in timeline.series if series.name not in _NOT_TENSORS]
    states = []
    for index, position in enumerate(timeline.positions):
        phase, share = _phase_and_progress(timeline, position)
        if phase != after.peak.phase:
            continue
        if has_changed_phase or progress is None or abs(share - progress) <= _NEARBY_SHARE / 2:
            states.append({series.name: series.bytes[index] for series in tensor_series if index < len(series.bytes)})
    return max(states, key=lambda state: sum(state.values()), default=None)


def _peak_progress(record: Record) -> float | None:
    """How much of its phase had passed at the peak, from 0 to 1."""
    timeline = record.timeline
    if not timeline or not timeline.positions or timeline.peak_position is None:
        return None
    return _phase_and_progress(timeline, timeline.peak_position)[1]


def _phase_and_progress(timeline: Timeline, position: int) -> tuple[str | None, float]:
    """The phase at a position, and how much of it has passed."""
    started = [phase for phase in timeline.phases if phase.position <= position]
    if not started:
        return None, 0
    name = "forward" if started[-1].name == "inference" else started[-1].name
    start = started[-1].position
    end = next((phase.position for phase in timeline.phases if phase.position > position), timeline.positions[-1])
    return name, (position - start) / max(1, end - start)

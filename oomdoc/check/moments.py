"""A record breaks down one moment of a step. When the peak moves, this finds the baseline's like moment."""

from oomdoc.record.schema import Record, Timeline

_NOT_TENSORS = ("workspace", "cache", "context")
_NEARBY = 0.25  # of a phase's length


def tensors_at_peak(record: Record) -> dict[str, int]:
    return {each.name: each.bytes for each in record.categories if each.name not in _NOT_TENSORS}


def has_peak_moved(before: Record, after: Record) -> bool:
    assert before.peak and after.peak
    if before.peak.phase != after.peak.phase:
        return True
    then, now = _peak_progress(before), _peak_progress(after)
    return then is not None and now is not None and abs(then - now) > _NEARBY


def tensors_at_like_moment(before: Record, after: Record) -> dict[str, int] | None:
    """What the baseline held, by category, at its fullest in the part of the step where the peak is now."""
    assert before.peak and after.peak
    timeline, progress = before.timeline, _peak_progress(after)
    if not timeline:
        return None
    is_anywhere = before.peak.phase != after.peak.phase
    states = []
    for index, position in enumerate(timeline.positions):
        phase, share = _place(timeline, position)
        if phase == after.peak.phase and (is_anywhere or progress is None or abs(share - progress) <= _NEARBY / 2):
            series = (each for each in timeline.series if each.name not in _NOT_TENSORS and index < len(each.bytes))
            states.append({each.name: each.bytes[index] for each in series})
    return max(states, key=lambda state: sum(state.values()), default=None)


def _peak_progress(record: Record) -> float | None:
    timeline = record.timeline
    if not timeline or not timeline.positions or timeline.peak_position is None:
        return None
    return _place(timeline, timeline.peak_position)[1]


def _place(timeline: Timeline, position: int) -> tuple[str | None, float]:
    """The phase at a position, and how much of it has passed."""
    started = [phase for phase in timeline.phases if phase.position <= position]
    if not started:
        return None, 0
    name, start = started[-1].name, started[-1].position
    end = next((phase.position for phase in timeline.phases if phase.position > position), timeline.positions[-1])
    return "forward" if name == "inference" else name, (position - start) / max(1, end - start)

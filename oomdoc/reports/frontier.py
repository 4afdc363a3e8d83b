"""The largest batch at several sizes, in the words that the terminal and the page share."""

from oomdoc.record.schema import FrontierPoint, Record
from oomdoc.system.units import format_shape

_NOTHING = {"model": "refused", "search": "unknown"}
_MARKS = {"model": "the model takes no more", "index": "a kernel's index limit", "search": "the search stopped there"}


def points(record: Record) -> tuple[FrontierPoint, ...]:
    return record.ceilings.frontier if record.ceilings else ()


def axis(record: Record) -> str:
    return "length" if len(points(record)[0].size) == 1 else "size"


def size(point: FrontierPoint) -> str:
    return format_shape(point.size)


def batch(point: FrontierPoint) -> str:
    if not point.batch:
        return _NOTHING.get(point.limit or "", "none")
    return f"{point.batch:,}{'*' if point.limit in _MARKS else ''}"


def footnote(record: Record) -> str:
    reasons = dict.fromkeys(_MARKS[point.limit] for point in points(record) if point.batch and point.limit in _MARKS)
    sentences = [f"* Not set by memory: {'; '.join(reasons)}."] if reasons else []
    if any(not point.batch and point.limit == "model" for point in points(record)):
        sentences.append(f"Refused: the model raises an error at that {axis(record)}.")
    return " ".join(sentences)

"""The categories, modules and lines that grew between two records."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from oomdoc.check import moments
from oomdoc.check.matching import match_lines, match_modules, without_indexes
from oomdoc.record.schema import Record

# The allocator pads blocks, so categories that nobody touched change a little too.
_NOISE_SHARE = 0.1


@dataclass(frozen=True)
class Growth:
    name: str
    before_bytes: int | None  # None: the baseline cannot tell
    after_bytes: int
    detail: str | None = None  # a module's type, or a line's code
    file: str | None = None
    line: int | None = None

    @property
    def bytes(self) -> int:
        return self.after_bytes - (self.before_bytes or 0)


@dataclass(frozen=True)
class Blame:
    """Each list is ranked. Where the baseline cannot tell what grew, a list holds what is largest now."""

    categories: tuple[Growth, ...] = ()
    modules: tuple[Growth, ...] = ()
    lines: tuple[Growth, ...] = ()
    has_peak_moved: bool = False


def blame(before: Record, after: Record, growth_bytes: int) -> Blame:
    noise_bytes = int(_NOISE_SHARE * growth_bytes)
    at_peak, has_moved = moments.tensors_at_peak(before), moments.has_peak_moved(before, after)
    then = moments.tensors_at_like_moment(before, after) if has_moved else at_peak
    now = moments.tensors_at_peak(after)
    if then is None:
        return dataclasses.replace(largest(after), has_peak_moved=True)

    def hidden_bytes(*names: str) -> int:
        """What the baseline held at the like moment, but its peak does not show."""
        return sum(max(0, then.get(name, 0) - at_peak.get(name, 0)) for name in names)

    categories = [Growth(name, then.get(name, 0), size) for name, size in now.items()]
    modules = [
        Growth(use.name, size, use.bytes, use.type, use.file, use.line)
        for size, use in match_modules(before.modules, after.modules)
    ]
    lines = [
        Growth(use.file, size, use.bytes, use.code or use.function, use.file, use.line)
        for size, use in match_lines(before.lines, after.lines, noise_bytes)
    ]
    modules = _without_handovers(modules)
    lines = _without_handovers(lines)
    sure_modules = _beyond_doubt(modules, hidden_bytes("activations", "gradients"), noise_bytes)
    sure_lines = _beyond_doubt(lines, hidden_bytes("activations"), noise_bytes)
    return Blame(
        _grown(categories, noise_bytes),
        largest(after).modules if sure_modules is None else _grown(_folded(sure_modules), noise_bytes),
        largest(after).lines if sure_lines is None else _grown(sure_lines, noise_bytes),
        has_moved,
    )


def largest(record: Record) -> Blame:
    modules = [Growth(use.name, None, use.bytes, use.type, use.file, use.line) for use in record.modules]
    lines = [Growth(use.file, None, use.bytes, use.code or use.function, use.file, use.line) for use in record.lines]
    categories = [Growth(name, None, size) for name, size in moments.tensors_at_peak(record).items()]
    noise_bytes = int(_NOISE_SHARE * sum(each.bytes for each in categories))
    return Blame(_grown(categories, 0), _grown(_folded(modules), noise_bytes), _grown(lines, noise_bytes))


def _without_handovers(changes: list[Growth]) -> list[Growth]:
    """After a new `x = x + y`, the next layer keeps the sum in place of `x`: the bytes have only changed hands."""
    for lost_bytes in [-each.bytes for each in changes if each.bytes < 0]:
        heirs = [each for each in changes if not each.before_bytes and abs(each.bytes - lost_bytes) < lost_bytes / 20]
        if len(heirs) == 1:
            changes = [each for each in changes if each is not heirs[0]]
    return changes


def _beyond_doubt(changes: list[Growth], hidden_bytes: int, noise_bytes: int) -> list[Growth] | None:
    """The changes that the hidden bytes cannot account for, or None if they might account for all."""
    if hidden_bytes <= noise_bytes:
        return changes
    # Once known entries have taken up the hidden bytes, a new entry really is new.
    taken_bytes = sum(max(0, each.bytes) for each in changes if each.before_bytes)
    are_found = hidden_bytes - taken_bytes <= noise_bytes
    sure = [each for each in changes if each.bytes > 2 * hidden_bytes or (are_found and not each.before_bytes)]
    return sure if sum(each.bytes for each in sure) > noise_bytes else None


def _grown(changes: list[Growth], noise_bytes: int) -> tuple[Growth, ...]:
    grown = sorted((each for each in changes if each.bytes > 0), key=lambda each: -each.bytes)
    grown = [each for each in grown if each.bytes >= _NOISE_SHARE * grown[0].bytes]
    return tuple(grown) if sum(each.bytes for each in grown) > noise_bytes else ()


def _folded(modules: list[Growth]) -> list[Growth]:
    """The same layer of repeated blocks as one entry, such as `blocks.*.mlp.0`."""
    groups: dict[object, list[Growth]] = defaultdict(list)
    for each in modules:
        if each.bytes > 0:
            groups[without_indexes(each.name), each.detail, each.file, each.line].append(each)
    folded = []
    for group in groups.values():
        most_bytes = max(each.bytes for each in group)
        alike = [each for each in group if each.bytes >= _NOISE_SHARE * most_bytes]
        parts = zip(*(each.name.split(".") for each in alike), strict=True)
        first = alike[0]
        folded.append(
            dataclasses.replace(
                first,
                name=".".join(part[0] if len(set(part)) == 1 else "*" for part in parts),
                before_bytes=None if first.before_bytes is None else sum(each.before_bytes or 0 for each in alike),
                after_bytes=sum(each.after_bytes for each in alike),
                detail=first.detail if len(alike) == 1 else f"{len(alike)} × {first.detail}",
            )
        )
    return folded

"""The categories, modules and lines that grew between two records."""

import dataclasses
from collections import defaultdict
from dataclasses import dataclass

from oomdoc.check import moments
from oomdoc.check.matching import match_lines, match_modules, without_indexes
from oomdoc.record.schema import Record

# The allocator pads blocks, so categories that nobody touched change a little too. A change is left out if it is
# under this share of the whole growth, or of the largest change. The value is a judgement.
_NOISE_SHARE = 0.1
# A gain that is within one part in this many of a loss is taken for the same tensor. Also a judgement.
_SAME_SIZE_PARTS = 20


@dataclass(frozen=True)
class Growth:
    """The bytes of one category, module or line, in the baseline and today."""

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
    """What grew, the most first. Where the baseline cannot tell what grew, a list holds what is largest now."""

    categories: tuple[Growth, ...] = ()
    modules: tuple[Growth, ...] = ()
    lines: tuple[Growth, ...] = ()
    has_peak_moved: bool = False


def blame(before: Record, after: Record, growth_bytes: int) -> Blame:
    noise_bytes = int(_NOISE_SHARE * growth_bytes)
    at_peak = moments.tensors_at_peak(before)
    has_moved = moments.has_peak_moved(before, after)
    then = moments.tensors_at_like_moment(before, after) if has_moved else at_peak
    now = moments.tensors_at_peak(after)
    if then is None:
        return dataclasses.replace(largest(after), has_peak_moved=True)

    def hidden_bytes(*names: str) -> int:
        """Count what the baseline held at the moment of today's peak, and no longer held at its own peak."""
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
    modules = _without_moved_bytes(modules)
    lines = _without_moved_bytes(lines)
    sure_modules = _beyond_doubt(modules, hidden_bytes("activations", "gradients"), noise_bytes)
    sure_lines = _beyond_doubt(lines, hidden_bytes("activations"), noise_bytes)
    return Blame(
        _grown(categories, noise_bytes),
        largest(after).modules if sure_modules is None else _grown(_folded(sure_modules), noise_bytes),
        largest(after).lines if sure_lines is None else _grown(sure_lines, noise_bytes),
        has_moved,
    )


def largest(record: Record) -> Blame:
    """Rank what is largest in one record, for when there is nothing to compare it with."""
    modules = [Growth(use.name, None, use.bytes, use.type, use.file, use.line) for use in record.modules]
    lines = [Growth(use.file, None, use.bytes, use.code or use.function, use.file, use.line) for use in record.lines]
    categories = [Growth(name, None, size) for name, size in moments.tensors_at_peak(record).items()]
    noise_bytes = int(_NOISE_SHARE * sum(category.bytes for category in categories))
    return Blame(_grown(categories, 0), _grown(_folded(modules), noise_bytes), _grown(lines, noise_bytes))


def _without_moved_bytes(changes: list[Growth]) -> list[Growth]:
    """Drop a new entry that gained just what another lost.

    After a new `x = x + y`, the next layer keeps the sum in place of `x`: the bytes have only moved.
    """
    losses = [-change.bytes for change in changes if change.bytes < 0]
    for lost_bytes in losses:
        margin_bytes = lost_bytes / _SAME_SIZE_PARTS
        new_entries = [change for change in changes if not change.before_bytes]
        receivers = [change for change in new_entries if abs(change.bytes - lost_bytes) < margin_bytes]
        if len(receivers) == 1:
            changes = [change for change in changes if change is not receivers[0]]
    return changes


def _beyond_doubt(changes: list[Growth], hidden_bytes: int, noise_bytes: int) -> list[Growth] | None:
    """The changes that the hidden bytes cannot account for, or None if they might account for all."""
    if hidden_bytes <= noise_bytes:
        return changes
    # Once known entries have taken up the hidden bytes, a new entry really is new.
    taken_bytes = sum(max(0, change.bytes) for change in changes if change.before_bytes)
    are_found = hidden_bytes - taken_bytes <= noise_bytes
    sure = [change for change in changes if change.bytes > 2 * hidden_bytes or (are_found and not change.before_bytes)]
    return sure if sum(change.bytes for change in sure) > noise_bytes else None


def _grown(changes: list[Growth], noise_bytes: int) -> tuple[Growth, ...]:
    """Rank the changes that grew, without the small ones. Empty if together they are only noise."""
    grown = sorted((change for change in changes if change.bytes > 0), key=lambda change: -change.bytes)
    grown = [change for change in grown if change.bytes >= _NOISE_SHARE * grown[0].bytes]
    return tuple(grown) if sum(change.bytes for change in grown) > noise_bytes else ()


def _folded(modules: list[Growth]) -> list[Growth]:
    """Merge the same layer of repeated blocks into one entry, such as `blocks.*.mlp.0`."""
    groups: dict[object, list[Growth]] = defaultdict(list)
    for module in modules:
        if module.bytes > 0:
            groups[without_indexes(module.name), module.detail, module.file, module.line].append(module)
    folded = []
    for group in groups.values():
        most_bytes = max(module.bytes for module in group)
        alike = [module for module in group if module.bytes >= _NOISE_SHARE * most_bytes]
        parts = zip(*(module.name.split(".") for module in alike), strict=True)
        first = alike[0]
        folded.append(
            dataclasses.replace(
                first,
                name=".".join(part[0] if len(set(part)) == 1 else "*" for part in parts),
                before_bytes=None if first.before_bytes is None else sum(module.before_bytes or 0 for module in alike),
                after_bytes=sum(module.after_bytes for module in alike),
                detail=first.detail if len(alike) == 1 else f"{len(alike)} × {first.detail}",
            )
        )
    return folded

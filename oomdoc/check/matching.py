"""Which of a baseline's modules and lines became which of today's, through renames and moves."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from oomdoc.record.schema import LineUse, ModuleUse

Use = TypeVar("Use", ModuleUse, LineUse)

_SIMILAR_CODE_RATIO = 0.6  # difflib's own default for a close match


class Matching(Generic[Use]):
    """Pairs a baseline's modules or lines with today's, in rounds.

    `match_modules` and `match_lines` each make one, and call `pair_by` with looser and looser keys. A round moves
    entries from `gone` and `new` into `pairs`, so the next sees only what is left. `sizes` then gives the result.
    """

    def __init__(self, before: Sequence[Use], after: Sequence[Use]) -> None:
        self.pairs: list[tuple[Use, Use]] = []
        self.gone: list[Use] = list(before)
        self.new: list[Use] = list(after)

    def pair_by(self, key: Callable[[Use], Hashable]) -> None:
        """Pair what is left and has the same key; among several, the nearest in size."""
        waiting: dict[Hashable, list[Use]] = defaultdict(list)
        for use in self.new:
            waiting[key(use)].append(use)
        pairs = []
        for old in self.gone:
            if candidates := waiting[key(old)]:
                distances = [abs(candidate.bytes - old.bytes) for candidate in candidates]
                pairs.append((old, candidates.pop(distances.index(min(distances)))))
        self.accept(pairs)

    def accept(self, pairs: list[tuple[Use, Use]]) -> None:
        self.pairs += pairs
        old_ids = {id(old) for old, _ in pairs}
        new_ids = {id(new) for _, new in pairs}
        self.gone = [use for use in self.gone if id(use) not in old_ids]
        self.new = [use for use in self.new if id(use) not in new_ids]

    def leftover_growth_bytes(self) -> int:
        return sum(use.bytes for use in self.new) - sum(use.bytes for use in self.gone)

    def sizes(self) -> list[tuple[int, Use]]:
        """List today's entries as (bytes in the baseline, entry). One that is new had 0."""
        return [(old.bytes, new) for old, new in self.pairs] + [(0, new) for new in self.new]


def without_indexes(name: str) -> str:
    """Turn `blocks.3.mlp.0` into `blocks.*.mlp.*`."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def match_modules(before: Sequence[ModuleUse], after: Sequence[ModuleUse]) -> list[tuple[int, ModuleUse]]:
    matching = Matching(before, after)
    matching.pair_by(lambda use: (use.name, use.type, use.shape, use.bytes))
    # A layer put into a Sequential renumbers the rest, so a name alone proves little.
    matching.pair_by(lambda use: (without_indexes(use.name), use.type, use.shape, use.bytes))
    matching.pair_by(lambda use: (use.name, use.type, use.shape))
    matching.pair_by(lambda use: (without_indexes(use.name), use.type, use.shape))
    matching.pair_by(lambda use: (use.name, use.type))
    matching.pair_by(lambda use: (use.type, use.shape, use.bytes))
    matching.pair_by(lambda use: (use.type, use.shape))
    matching.pair_by(lambda use: (use.shape, use.bytes))
    matching.pair_by(lambda use: use.name)
    matching.pair_by(lambda use: (use.name.rpartition(".")[2], use.type))
    matching.pair_by(lambda use: use.type)
    return matching.sizes()


def match_lines(before: Sequence[LineUse], after: Sequence[LineUse], noise_bytes: int) -> list[tuple[int, LineUse]]:
    """Pair lines by their code, and by their number only where there is no source."""

    def code(use: LineUse) -> str:
        return re.sub(r"\s+#.*|\s", "", use.code) if use.code else f"{use.file}:{use.line}"

    matching = Matching(before, after)
    matching.pair_by(lambda use: (code(use), use.bytes))
    matching.pair_by(lambda use: (use.file, use.function, code(use)))
    matching.pair_by(code)
    matching.pair_by(lambda use: use.bytes)  # its variables were renamed
    if matching.leftover_growth_bytes() <= noise_bytes:  # lines were only split, joined or reworded
        return [(old.bytes, new) for old, new in matching.pairs]
    likeness = [
        (difflib.SequenceMatcher(None, code(old), code(new)).ratio(), old, new)
        for old in matching.gone
        for new in matching.new
    ]
    for ratio, old, new in sorted(likeness, key=lambda entry: -entry[0]):
        if ratio >= _SIMILAR_CODE_RATIO and old in matching.gone and new in matching.new:
            matching.accept([(old, new)])
    matching.gone = [use for use in matching.gone if use.bytes > noise_bytes]  # too small to explain a new line
    matching.pair_by(lambda use: (use.file, use.function))
    return matching.sizes()

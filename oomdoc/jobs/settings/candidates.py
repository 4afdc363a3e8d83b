"""Which of a job's switches could be its batch, its size or the one that --vary names, the likeliest first.

Names and values only set the order. search/knobs.py tries each, and takes the first that does what a knob should.
"""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from oomdoc.jobs.command.plan import ScriptPlan
from oomdoc.jobs.settings.sources import Sources
from oomdoc.jobs.settings.switches import ARGUMENT, BATCH_NAMES, FLAG, LITERAL, SIZE_NAMES, Switch, name_of, named

_MOST_OF_A_KIND = 4  # a judgement: each costs a trial
_LIKE_A_BATCH = r"(.*_)?(batch|bs|bsz|mbs).*"
_LIKE_A_SIZE = r"(?!.*(hidden|embed|vocab|feature|batch)).*(size|side|res|len|sz|crop|tokens|pixels).*"

Test = Callable[[Switch], object]


def batch_candidates(sources: Sources, script: ScriptPlan) -> Iterator[Switch]:
    seen = script.loader_batch or next(iter(script.input_shape), None)
    loader_words = set(re.findall(r"\w+", " ".join(line.code for line in script.readings.loader_lines).lower()))

    def has_value(switch: Switch) -> bool:
        return bool(seen and switch.value in (seen, seen * script.ranks))

    def has_name(switch: Switch) -> bool:
        return bool(re.fullmatch(BATCH_NAMES, switch.name))

    def is_like_batch(switch: Switch) -> bool:
        return bool(re.fullmatch(_LIKE_A_BATCH, switch.name))

    def is_likely(switch: Switch) -> bool:
        if switch.restarts_command or switch.kind == ARGUMENT:  # where a flag of the job's may get its number
            return has_value(switch) or has_name(switch)
        is_on_loaders_line = switch.name in loader_words or (switch.is_bare and bool(script.loader_batch))
        return has_value(switch) and (has_name(switch) or is_on_loaders_line)

    def is_factor(switch: Switch) -> bool:
        """A job without a loader may work out its batch, as environments times steps."""
        is_divisor = bool(seen and switch.value > 1 and seen % switch.value == 0)
        return is_divisor and switch.kind == FLAG and not script.loader_batch

    return _in_turn(sources, likely=(is_likely, has_name), unlikely=(has_value, is_like_batch, is_factor))


def size_candidates(sources: Sources, script: ScriptPlan) -> Iterator[Switch]:
    def has_value(switch: Switch) -> bool:
        return switch.value in script.input_shape[1:] and switch.value > 1

    def has_name(switch: Switch) -> bool:
        return bool(re.fullmatch(SIZE_NAMES, switch.name))

    def is_likely(switch: Switch) -> bool:
        return has_value(switch) and (has_name(switch) or switch.restarts_command)

    def is_possible(switch: Switch) -> bool:
        # A wide layer has the same number as the features that it takes, so a bare constant is no size.
        is_picture = len(script.input_shape) > 3 and switch.value in script.input_shape[2:]
        return has_value(switch) and (re.fullmatch(_LIKE_A_SIZE, switch.name) or is_picture) and switch.kind != LITERAL

    # Its name is no evidence in a module: a library of models has an `img_size` in every file.
    near = set(sources.near)
    return _in_turn(sources, (is_likely, lambda switch: has_name(switch) and switch in near), (is_possible,))


def with_totals(sources: Sources, switch: Switch) -> Switch | None:
    """The switch, with the totals beside it as its followers. A job may check that a total is the product."""
    files = {span.file for span in switch.spans}
    totals = tuple(
        other
        for other in named(sources.near, _LIKE_A_BATCH)
        if other != switch and other.is_count and other.value % switch.value == 0
        if other.kind == switch.kind and {span.file for span in other.spans} == files
    )
    return dataclasses.replace(switch, followers=totals) if totals else None


def called(sources: Sources, wanted: str) -> Iterator[Switch]:
    """The amounts that go by a name. With its sections, as in `model.width`, only that key does."""

    def is_wanted(switch: Switch) -> bool:
        spellings = [spelling.strip("-+=") for spelling in (switch.spelling, *switch.aliases)]
        if "." in wanted and any(f".{spelling}".endswith(f".{wanted.strip('-+=')}") for spelling in spellings):
            return True
        is_bare = "." not in wanted or "." not in switch.spelling  # as a key is in its own file of a Hydra group
        return is_bare and name_of(wanted) in map(name_of, spellings)

    every = chain(sources.near, _later(sources), sources.settings, sources.overrides)
    return (switch for switch in every if switch.is_amount and is_wanted(switch))


def _in_turn(sources: Sources, likely: Iterable[Test], unlikely: Iterable[Test]) -> Iterator[Switch]:
    """The counts that pass each test: from the near sources, and only when those are used up from the others."""
    given: set[Switch] = set()

    def passing(switches: Iterable[Switch], tests: Iterable[Test]) -> Iterator[Switch]:
        counts = [switch for switch in switches if switch.is_count]
        for test in tests:
            new = [switch for switch in counts if switch not in given and test(switch)][:_MOST_OF_A_KIND]
            given.update(new)
            yield from new

    yield from passing(sources.near, likely)
    yield from passing(named(sources.overrides, f"{BATCH_NAMES}|{SIZE_NAMES}"), likely)
    yield from passing(sources.imported, likely)
    yield from passing([*sources.near, *sources.imported], unlikely)
    yield from passing(sources.settings, likely)


def _later(sources: Sources) -> Iterator[Switch]:
    yield from sources.imported  # which is read only if the generator gets this far

"""Which of a job's switches are its batch and its size. Each candidate is turned once, to see what it does."""

import dataclasses
import enum
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from itertools import islice

from oomdoc.fixes.registry import every_fix
from oomdoc.jobs.command.plan import Readings, ScriptOptions, ScriptPlan
from oomdoc.jobs.launching.typed import typed_words
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings.candidates import batch_candidates, called, size_candidates
from oomdoc.jobs.settings.sources import Sources
from oomdoc.jobs.settings.switches import (
    BATCH_NAMES,
    IMAGE_SIDE_NAMES,
    PLACEHOLDER,
    SIZE_NAMES,
    Switch,
    named,
)
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.outcome_kinds import FITS, INDEX, MEMORY
from oomdoc.record.schema import Knob
from oomdoc.system.errors import UsageError
from oomdoc.trials.outcome import Outcome
from oomdoc.trials.runner import Runner

# Candidates for each knob. Judgements: each costs a trial, the likeliest come first, and many jobs have no size.
_MOST_BATCHES_TRIED = 10
_MOST_SIZES_TRIED = 4
_LEAST_CHANGE = 0.2  # of an input's size. Chosen well under the half that halving a true knob takes away
_LEAST_PEAK_CHANGE = 0.01  # a judgement: a setting that moves the peak by less is not worth a search


class Effect(enum.Enum):
    """What turning a switch was seen to change."""

    BATCH = enum.auto()
    INPUT = enum.auto()  # in another way than by its count of samples
    MEMORY = enum.auto()  # and not the input
    NOTHING = enum.auto()
    UNKNOWN = enum.auto()  # the job refused it both ways, or no trial may be run


def check_placeholders(options: Options) -> None:
    for name, value in (("batch", options.batch), ("size", options.size)):
        if _has_placeholder(options, name) and not value:
            raise UsageError(f"{{{name}}} needs a value to start from. Put --{name} N before the command.")
    if options.size and len(set(options.size)) > 1:
        raise UsageError("A script's size is one number. Write it like --size 256.")


def with_knobs(runner: Runner | None, options: ScriptOptions, plan: Plan, pool: Executor) -> Plan:
    """The plan with its knobs, batch and size. Without a runner, the likeliest are taken on trust."""
    assert plan.script
    sources = Sources(plan.script.readings, plan.script.switches, options)
    chooser = _KnobChooser(runner, options, plan, sources)
    varied, effect = chooser.varied() if options.vary else (None, None)
    varies_size = bool(varied and varied.is_count and (named([varied], SIZE_NAMES) or effect is Effect.INPUT))
    varies_size = varies_size and not (varied and named([varied], BATCH_NAMES))
    sizing = pool.submit(chooser.size_knob) if (options.search or options.size) and not varies_size else None
    batch_knob = varied if varied and not varies_size else chooser.batch_knob()
    size_knob = sizing.result() if sizing else varied if varies_size else None
    if size_knob == batch_knob:
        size_knob = None
    for flag, value, knob in (("--batch", options.batch, batch_knob), ("--size", options.size, size_knob)):
        if value and not knob:
            raise UsageError(
                f"{flag} has nothing to set in this job. Write {{{flag[2:]}}} in the command where the number goes, "
                "or name its flag, key or variable with --vary."
            )
    knobs = [knob for knob in (batch_knob, size_knob) if knob]
    switches = _switches_of_fixes(sources, knobs)
    script = dataclasses.replace(
        _sharing_before(plan.script, [*knobs, *switches]),
        readings=Readings(),  # which no later trial needs
        switches=tuple(switches),
        batch_knob=batch_knob,
        size_knob=size_knob,
        turns_batch=batch_knob is not varied or effect in (Effect.BATCH, Effect.UNKNOWN),
    )
    side = options.size[0] if options.size else size_knob and size_knob.value
    return dataclasses.replace(
        plan,
        script=script,
        batch=options.batch or (batch_knob.steps if batch_knob else script.loader_batch or 0),
        size=(side,) * _sides(size_knob, script) if size_knob and side else None,
        notes=() if batch_knob else (chooser.why_no_batch(),),
    )


class _KnobChooser:
    """Tries a job's candidates for its knobs. `with_knobs` makes one, and may ask for two knobs at once."""

    def __init__(self, runner: Runner | None, options: ScriptOptions, plan: Plan, sources: Sources) -> None:
        assert plan.script
        self._runner = runner
        self._options = options
        self._script = plan.script
        self._sources = sources
        self._idle: list[Switch] = []  # that are named like the batch, and changed nothing
        if runner:  # no trial may start from a point after a candidate has been read
            first_import = min(map(self._script.readings.files.__getitem__, sources.imported_files), default=None)
            placeholders = (self._placeholder(name, 1) for name in ("batch", "size") if _has_placeholder(options, name))
            script = _sharing_before(self._script, [*sources.near, *placeholders], first_import)
            runner.plan = dataclasses.replace(plan, script=script)

    def batch_knob(self) -> Switch | None:
        if self._options.batch and _has_placeholder(self._options, "batch"):
            candidates: Iterable[Switch] = [self._placeholder("batch", self._options.batch)]
        else:
            candidates = islice(batch_candidates(self._sources, self._script), _MOST_BATCHES_TRIED)
        for switch in candidates:
            has_name = bool(named([switch], BATCH_NAMES))
            effect = self._effect_of(switch)
            if effect is Effect.BATCH or (has_name and effect in (Effect.INPUT, Effect.UNKNOWN)):
                return switch
            if has_name and effect is Effect.MEMORY and not self._script.input_bytes:  # whose input cannot be seen
                return switch
            self._idle += [switch] if has_name else []
        return None

    def size_knob(self) -> Switch | None:
        if self._options.size and _has_placeholder(self._options, "size"):
            return self._placeholder("size", self._options.size[0])
        for switch in islice(size_candidates(self._sources, self._script), _MOST_SIZES_TRIED):
            effect = self._effect_of(switch)
            if effect is Effect.INPUT or (not self._runner and named([switch], SIZE_NAMES)):
                return switch
        return None

    def varied(self) -> tuple[Switch, Effect]:
        """The setting that --vary names, with what it does. Raises `UsageError` if there is none that does anything."""
        wanted = self._options.vary
        assert wanted
        candidates = []
        for switch in islice(called(self._sources, wanted), _MOST_BATCHES_TRIED):
            candidates.append(switch)
            effect = self._effect_of(switch)
            if effect is not Effect.NOTHING:
                return switch, effect
        if candidates:
            raise UsageError(
                f"--vary {wanted}: turning it changes neither the job's input nor its memory. Name another."
            )
        likely = named(self._sources.near, f"{BATCH_NAMES}|{SIZE_NAMES}")
        known = ", ".join(dict.fromkeys(switch.spelling.rstrip("=") for switch in likely if switch.is_count))
        hint = f" It has {known}." if known else " Write {batch} in the command instead."
        raise UsageError(f"--vary {wanted}: the job has no flag, key or constant of that name that is a number.{hint}")

    def why_no_batch(self) -> str:
        if self._idle:
            return f"Turning {knob_of(self._idle[0], self._options).name} changes nothing, so no batch was searched."
        return "Where the batch is set could not be found, so none was searched. Name it with --vary or {batch}."

    def _placeholder(self, name: str, value: int) -> Switch:
        is_indirect = self._script.readings.is_indirect
        is_argument = any(f"{{{name}}}" in word for word in self._options.script_arguments) and not is_indirect
        is_argument = is_argument and "=" not in self._options.target  # or it may be in a variable
        first_statement = None if is_argument else 0
        return Switch(PLACEHOLDER, f"{{{name}}}", value, restarts_command=is_indirect, first_statement=first_statement)

    def _effect_of(self, switch: Switch) -> Effect:
        """Halve the switch or, if it is 1 or the job refuses that, double it."""
        runner, script = self._runner, self._script
        if not runner:
            return Effect.UNKNOWN
        steps = switch.steps
        if script.largest_batch and switch.value not in script.input_shape[1:] and named([switch], BATCH_NAMES):
            steps = min(steps, script.largest_batch)  # a batch holds no more than all the data
        for changed in filter(None, (steps // 2, steps * 2)):
            trial = dataclasses.replace(self._options, overridden=((switch, switch.value_at(changed)),))
            outcome = runner.run(trial, None if runner.is_real else unlimited(runner.card))
            if outcome.kind in (FITS, MEMORY, INDEX):
                effect = _effect_in(outcome, script, direction=1 if changed > steps else -1)
                return Effect.MEMORY if effect is Effect.NOTHING and self._moves_peak(outcome) else effect
        return Effect.UNKNOWN

    def _moves_peak(self, outcome: Outcome) -> bool:
        """Whether a trial's peak differs from the job's own. It takes a trial, so it is asked only if needed."""
        runner = self._runner
        if not runner or (self._script.input_bytes and not self._options.vary):
            return False
        unchanged = runner.run(self._options, None if runner.is_real else unlimited(runner.card))
        return abs(outcome.allocated_bytes - unchanged.allocated_bytes) > _LEAST_PEAK_CHANGE * unchanged.allocated_bytes


def _effect_in(outcome: Outcome, before: ScriptPlan, direction: int) -> Effect:
    """Compare a trial with the first. `direction` is 1 if the switch was raised, and -1 if it was lowered."""

    def has_followed(now: int | None, then: int | None) -> bool:
        return bool(now and then and direction * (now / then - 1) > _LEAST_CHANGE)

    if has_followed(outcome.loader_batch, before.loader_batch):
        return Effect.BATCH
    pairs = list(zip(outcome.input_shapes, before.input_shapes, strict=False))
    has_part_followed = any(has_followed(math.prod(now), math.prod(then)) for now, then in pairs)
    if has_part_followed or has_followed(outcome.input_bytes, before.input_bytes):
        has_other_count = any(has_followed(now[0], then[0]) for now, then in pairs)
        # With a loader whose batch has stayed, fewer samples in the input mean that there is less data.
        return Effect.BATCH if has_other_count and not before.loader_batch else Effect.INPUT
    return Effect.NOTHING if outcome.fits else Effect.UNKNOWN


def _switches_of_fixes(sources: Sources, knobs: Sequence[Switch]) -> list[Switch]:
    """The job's own switches for what the fixes do. Of its modules, only those that hold a knob are its settings."""
    files = {span.file for knob in knobs for span in knob.spans}.intersection(sources.imported_files)
    beside = [one for one in sources.imported if one.spans and one.spans[0].file in files] if files else []
    pattern = "|".join(fix.switch_names for fix in every_fix() if fix.switch_names)
    return named([*sources.near, *beside, *sources.settings], pattern)


def _sharing_before(script: ScriptPlan, switches: Iterable[Switch], also: int | None = None) -> ScriptPlan:
    """The plan with a shared start that ends before any of these switches is read, and before statement `also`."""
    ends = [script.shared_start.statements, also, *(switch.first_statement for switch in switches)]
    statements = min(end for end in ends if end is not None)
    return dataclasses.replace(script, shared_start=dataclasses.replace(script.shared_start, statements=statements))


def knob_of(switch: Switch, options: Options, turns_batch: bool = True) -> Knob:
    """Describe a switch for the record. A placeholder is named after the flag that it follows."""
    name = switch.spelling.rstrip("=")
    if switch.kind == PLACEHOLDER:
        words = ["", *typed_words(options)]
        at = next(index for index, word in enumerate(words) if switch.spelling in word)
        lead = words[at].partition(switch.spelling)[0]
        if not lead and words[at - 1].startswith("-"):
            lead = words[at - 1]
        name = lead.rstrip("=") or switch.name
    file, line = switch.places[0] if switch.places else (None, None)
    other_lines = tuple(place.line for place in switch.places[1:] if place.line)
    return Knob(name, switch.kind, file, line, other_lines, step=float(switch.step), is_other=not turns_batch)


def _has_placeholder(options: Options, name: str) -> bool:
    return any(f"{{{name}}}" in word for word in typed_words(options))


def _sides(knob: Switch, script: ScriptPlan) -> int:
    """How many of the input's sides it sets."""
    seen = script.input_shape[1:].count(knob.value)
    is_image = named([knob], IMAGE_SIDE_NAMES) or len(script.input_shape) == 4
    return min(seen, 3) or (2 if is_image else 1)

"""Which of a job's switches are its batch and its size. Each candidate is turned once, to see what it does."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from itertools import islice

from oomdoc.fixes.registry import every_fix
from oomdoc.fixes.scripts.training_step import names_that_space_steps
from oomdoc.fixes.scripts.users_code import UsersCode
from oomdoc.jobs.command.plan import Readings, ScriptOptions, ScriptPlan
from oomdoc.jobs.launching.typed import typed_words
from oomdoc.jobs.plan import Plan
from oomdoc.jobs.settings.candidates import batch_candidates, called, size_candidates, with_totals
from oomdoc.jobs.settings.sources import Sources
from oomdoc.jobs.settings.switches import (
    BATCH_NAMES,
    IMAGE_SIDE_NAMES,
    PLACEHOLDER,
    SIZE_NAMES,
    VARIABLE,
    Switch,
    named,
)
from oomdoc.record.options import Options
from oomdoc.record.schema import Knob
from oomdoc.search.turning import Effect, Turner
from oomdoc.system.errors import UsageError
from oomdoc.system.units import first_few
from oomdoc.trials.runner import Runner

# Candidates for each knob. Judgements: each costs a trial, the likeliest come first, and many jobs have no size.
_MOST_BATCHES_TRIED = 10
_MOST_SIZES_TRIED = 4


def check_placeholders(options: Options) -> None:
    for name, value in (("batch", options.batch), ("size", options.size)):
        if _has_placeholder(options, name) and not value:
            raise UsageError(f"{{{name}}} needs a value to start from. Put --{name} N before the command.")
    if options.size and len(set(options.size)) > 1:
        raise UsageError("A script's size is one number. Write it like --size 256.")


def with_knobs(chooser: "KnobChooser", options: ScriptOptions, plan: Plan, pool: Executor) -> Plan:
    """The plan with its knobs, batch and size."""
    assert plan.script
    varied, role = chooser.varied() if options.vary else (None, None)
    wants_size = (options.search or options.size) and role is not Effect.INPUT
    sizing = pool.submit(chooser.size_knob) if wants_size else None
    batch_knob = varied if role in (Effect.BATCH, Effect.MEMORY) else chooser.batch_knob()
    size_knob = varied if role is Effect.INPUT else sizing.result() if sizing else None
    if size_knob == batch_knob:
        size_knob = None
    for flag, value, knob in (("--batch", options.batch, batch_knob), ("--size", options.size, size_knob)):
        if value and not knob:
            raise UsageError(
                f"{flag} has nothing to set in this job. Write {{{flag[2:]}}} in the command where the number goes, "
                "or name its flag, key or variable with --vary."
            )
    knobs = [knob for knob in (batch_knob, size_knob) if knob]
    switches = _switches_of_fixes(chooser.sources, knobs, plan.script)
    script = dataclasses.replace(
        _sharing_before(plan.script, [*knobs, *(one for one in switches if one.kind == VARIABLE)]),
        readings=Readings(),  # which no later trial needs
        switches=tuple(switches),
        batch_knob=batch_knob,
        size_knob=size_knob,
        turns_batch=role is not Effect.MEMORY,
    )
    side = options.size[0] if options.size else size_knob and size_knob.value
    return dataclasses.replace(
        plan,
        script=script,
        batch=options.batch or (batch_knob.steps if batch_knob else script.loader_batch or 0),
        size=(side,) * _sides(size_knob, script) if size_knob and side else None,
        notes=_notes_on(batch_knob) if batch_knob else (chooser.why_no_batch(),),
    )


class KnobChooser:
    """Tries a job's candidates for its knobs. Without a runner, the likeliest are taken on trust.

    `measure_script` makes one, and gives it to `with_knobs`, which may ask for two knobs at once. Until that has
    returned, every trial of the job has to take `open_plan`.
    """

    def __init__(self, runner: Runner | None, options: ScriptOptions, plan: Plan, is_costly: bool) -> None:
        assert plan.script
        self._runner = runner
        self._options = options
        self._script = script = plan.script
        self.sources = sources = Sources(script.readings, script.switches, options)
        self._idle: list[Switch] = []  # that are named like the batch, and did not turn it
        # No trial may start from a point after a candidate has been read.
        first_import = min(map(script.readings.files.__getitem__, sources.imported_files), default=None)
        placeholders = (self._placeholder(name, 1) for name in ("batch", "size") if _has_placeholder(options, name))
        script = _sharing_before(script, [*sources.near, *placeholders], first_import)
        self.open_plan = dataclasses.replace(plan, script=script)
        self._turner = Turner(runner, options, self.open_plan, is_costly)

    def batch_knob(self) -> Switch | None:
        if self._options.batch and _has_placeholder(self._options, "batch"):
            candidates: Iterable[Switch] = [self._placeholder("batch", self._options.batch)]
        else:
            candidates = islice(batch_candidates(self.sources, self._script), _MOST_BATCHES_TRIED)
        for switch in candidates:
            has_name = bool(named([switch], BATCH_NAMES))
            effect = self._turner.effect_of(switch)
            if has_name and effect is Effect.REFUSED and (coupled := with_totals(self.sources, switch)):
                switch, effect = coupled, self._turner.effect_of(coupled)
            if effect is Effect.BATCH or (has_name and effect in (Effect.INPUT, Effect.UNKNOWN)):
                return switch
            if has_name and effect is Effect.MEMORY and not self._script.input_bytes:  # whose input cannot be seen
                return switch
            # Samples of several shapes can only go one at a time.
            is_single = (has_name or switch.is_bare) and switch.value == self._script.loader_batch == 1
            if effect is Effect.REFUSED and (is_single or switch.kind == PLACEHOLDER):
                return switch
            self._idle += [switch] if has_name else []
        return None

    def size_knob(self) -> Switch | None:
        if self._options.size and _has_placeholder(self._options, "size"):
            return self._placeholder("size", self._options.size[0])
        for switch in islice(size_candidates(self.sources, self._script), _MOST_SIZES_TRIED):
            effect = self._turner.effect_of(switch)
            if effect is Effect.INPUT or (not self._runner and named([switch], SIZE_NAMES)):
                return switch
        return None

    def varied(self) -> tuple[Switch, Effect]:
        """The setting that --vary names, and its role. Raises `UsageError` if there is none that does anything."""
        wanted = self._options.vary
        assert wanted
        candidates = []
        for switch in islice(called(self.sources, wanted), _MOST_BATCHES_TRIED):
            candidates.append(switch)
            effect = self._turner.effect_of(switch)
            if effect is Effect.INVERSE:
                raise UsageError(
                    f"--vary {wanted}: more of it takes less memory, so it has no largest value. "
                    "Raise it yourself, and run fit again without --vary."
                )
            if effect is not Effect.NOTHING:
                return switch, _role_of(switch, effect)
        if candidates:
            raise UsageError(
                f"--vary {wanted}: turning it changes neither the job's input nor its memory. Name another."
            )
        likely = named(self.sources.near, f"{BATCH_NAMES}|{SIZE_NAMES}")
        known = ", ".join(dict.fromkeys(switch.spelling.rstrip("=") for switch in likely if switch.is_count))
        hint = f" It has {known}." if known else " Write {batch} in the command instead."
        raise UsageError(f"--vary {wanted}: the job has no flag, key or constant of that name that is a number.{hint}")

    def why_no_batch(self) -> str:
        if self._idle:
            name, refusal = knob_of(self._idle[0], self._options).name, self._turner.refusals.get(self._idle[0])
            if refusal:
                return f"The job refuses half and twice its {name}, so no batch was searched: {refusal}"
            return f"Turning {name} changes nothing, so no batch was searched."
        return "Where the batch is set could not be found, so none was searched. Name it with --vary or {batch}."

    def _placeholder(self, name: str, value: int) -> Switch:
        is_indirect = self._script.readings.is_indirect
        is_argument = any(f"{{{name}}}" in word for word in self._options.script_arguments) and not is_indirect
        is_argument = is_argument and "=" not in self._options.target  # or it may be in a variable
        first_statement = None if is_argument else 0
        return Switch(PLACEHOLDER, f"{{{name}}}", value, restarts_command=is_indirect, first_statement=first_statement)


def _role_of(switch: Switch, effect: Effect) -> Effect:
    """BATCH for a batch, INPUT for a size, and MEMORY for any other setting, which is searched in the batch's place."""
    if effect is Effect.BATCH or named([switch], BATCH_NAMES):
        return Effect.BATCH
    is_size = effect is Effect.INPUT or named([switch], SIZE_NAMES)
    return Effect.INPUT if is_size and switch.is_count else Effect.MEMORY


def _notes_on(knob: Switch) -> tuple[str, ...]:
    names = [follower.spelling for follower in knob.followers]
    return (f"The job needs {first_few(names)} changed in proportion to {knob.spelling}.",) if names else ()


def _switches_of_fixes(sources: Sources, knobs: Sequence[Switch], script: ScriptPlan) -> list[Switch]:
    """The job's own switches for what the fixes do. Of its modules, only those that hold a knob are its settings."""
    files = {span.file for knob in knobs for span in knob.spans}.intersection(sources.imported_files)
    beside = [one for one in sources.imported if one.spans and one.spans[0].file in files] if files else []
    names = [fix.switch_names for fix in every_fix() if fix.switch_names]
    pattern = "|".join([*names, *map(re.escape, names_that_space_steps(script.sites, UsersCode()))])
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

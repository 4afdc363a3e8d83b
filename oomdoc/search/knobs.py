"""Which of a script's switches are its batch and its size. Each is changed once, to see that it does something."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor

from oomdoc.jobs.command.plan import ScriptOptions, ScriptPlan
from oomdoc.jobs.command.switches import (
    BATCH_NAMES,
    IMAGE_SIDE_NAMES,
    KINDS,
    PLACEHOLDER,
    SIZE_NAMES,
    Switch,
    name_of,
    named,
    switches_in,
)
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import unlimited
from oomdoc.record.options import Options
from oomdoc.record.schema import Knob
from oomdoc.system.errors import UsageError
from oomdoc.trials.runner import Runner

_MAX_TRIED = 4  # candidates for one knob. A judgement: each costs a trial, and the likeliest come first
_LEAST_CHANGE = 0.2  # of the input's bytes. Chosen well under the half that halving a true knob takes away


def check_placeholders(options: Options) -> None:
    for name, value in (("batch", options.batch), ("size", options.size)):
        if _has_placeholder(options, name) and not value:
            raise UsageError(f"{{{name}}} needs a value to start from. Put --{name} N before the script.")
    if options.size and len(set(options.size)) > 1:
        raise UsageError("A script's size is one number. Write it like --size 256.")


def with_knobs(runner: Runner | None, options: ScriptOptions, plan: Plan, pool: Executor) -> Plan:
    """The plan with its knobs, batch and size. Without a runner, the likeliest are taken on trust."""
    assert plan.script
    script = dataclasses.replace(plan.script, switches=_with_command_line(plan.script.switches, options))
    batches, sizes = _candidates(script, options)
    sizing = pool.submit(_first_that_acts, sizes if options.search or options.size else [], runner, options, script)
    batch_knob = _first_that_acts(batches, runner, options, script)
    size_knob = sizing.result()
    for flag, value, knob in (("--batch", options.batch, batch_knob), ("--size", options.size, size_knob)):
        if value and not knob:
            raise UsageError(
                f"{flag} has nothing to set in this script. Write {{{flag[2:]}}} in its arguments where the number "
                "goes, or name its flag or variable with --vary."
            )
    notes = []
    if batches and not batch_knob:
        notes.append(f"Turning {knob_of(batches[0], options).name} changes nothing, so no batch was searched.")
    elif not batch_knob:
        notes.append("The script's batch could not be found, so none was searched. Name it with --vary or {batch}.")
    own_batch = batch_knob.value if batch_knob else script.loader_batch or 0
    own_side = size_knob.value if size_knob else None
    side = options.size[0] if options.size else own_side
    return dataclasses.replace(
        plan,
        script=dataclasses.replace(script, batch_knob=batch_knob, size_knob=size_knob),
        batch=options.batch or own_batch,
        size=(side,) * _sides(size_knob, script) if size_knob and side else None,
        notes=tuple(notes),
    )


def knob_of(switch: Switch, options: Options) -> Knob:
    """Describe a switch for the record. A placeholder is named after the flag that it follows."""
    name = switch.spelling.rstrip("=")
    if switch.kind == PLACEHOLDER:
        words = ["", *options.script_arguments]
        at = next(index for index, word in enumerate(words) if switch.spelling in word)
        lead = words[at].partition(switch.spelling)[0]
        if not lead and words[at - 1].startswith("-"):
            lead = words[at - 1]
        name = lead.rstrip("=") or switch.name
    file, line = switch.places[0] if switch.places else (None, None)
    return Knob(name, switch.kind, file, line, tuple(place.line for place in switch.places[1:] if place.line))


def _has_placeholder(options: Options, name: str) -> bool:
    return any(f"{{{name}}}" in argument for argument in options.script_arguments)


def _with_command_line(switches: tuple[Switch, ...], options: ScriptOptions) -> tuple[Switch, ...]:
    """Add the counts on the command line that no argparse parser has declared."""
    known = {alias for switch in switches for alias in switch.aliases}
    given = switches_in(options.script_arguments)
    return (*switches, *(switch for switch in given if switch.spelling.rstrip("=") not in known))


def _candidates(script: ScriptPlan, options: ScriptOptions) -> tuple[list[Switch], list[Switch]]:
    """The switches that could be the batch, and those that could be the size, the likeliest first."""
    counts = [switch for switch in script.switches if switch.is_count]
    seen = script.loader_batch or next(iter(script.input_shape), None)
    batches = sorted(named(counts, BATCH_NAMES), key=lambda switch: (KINDS.index(switch.kind), switch.value != seen))
    sizes = sorted(named(counts, SIZE_NAMES), key=lambda switch: switch.value not in script.input_shape)
    if options.vary:
        wanted = name_of(options.vary)
        chosen = [switch for switch in counts if wanted in map(name_of, (switch.spelling, *switch.aliases))]
        if not chosen:
            known = ", ".join(dict.fromkeys(switch.spelling.rstrip("=") for switch in [*batches, *sizes]))
            hint = f" It has {known}." if known else " Write {batch} in its arguments instead."
            raise UsageError(
                f"--vary {options.vary}: the script has no flag or constant of that name that is a count.{hint}"
            )
        if named(chosen, SIZE_NAMES):
            sizes = chosen
        else:
            batches = named(chosen, ".*")
    if _has_placeholder(options, "batch"):
        batches = [Switch(PLACEHOLDER, "{batch}", options.batch)]
    if options.size and _has_placeholder(options, "size"):
        sizes = [Switch(PLACEHOLDER, "{size}", options.size[0])]
    return batches, sizes


def _first_that_acts(
    candidates: Sequence[Switch], runner: Runner | None, options: ScriptOptions, script: ScriptPlan
) -> Switch | None:
    for switch in candidates[:_MAX_TRIED]:
        if not runner or _acts(switch, runner, options, script):
            return switch
    return None


def _acts(switch: Switch, runner: Runner, options: ScriptOptions, script: ScriptPlan) -> bool:
    """Whether halving the switch, or doubling a 1, changes the model's input or makes the script fail."""
    in_effect = switch.value
    is_side = switch.value in script.input_shape[1:]
    if not is_side and script.largest_batch:  # a batch holds no more than all the data
        in_effect = min(switch.value, script.largest_batch)
    changed = dataclasses.replace(options, overridden=((switch, in_effect // 2 or 2),))
    outcome = runner.run(changed, None if runner.is_real else unlimited(runner.card))
    if not outcome.fits or not script.input_bytes:
        return True
    return abs(outcome.input_bytes / script.input_bytes - 1) > _LEAST_CHANGE


def _sides(knob: Switch, script: ScriptPlan) -> int:
    """How many of the input's sides it sets."""
    seen = script.input_shape[1:].count(knob.value)
    is_image = named([knob], IMAGE_SIDE_NAMES) or len(script.input_shape) == 4
    return min(seen, 3) or (2 if is_image else 1)

"""An edit in a script's own terms: by its switches where it has them, or else as lines to paste."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from oomdoc.fixes.code import Code, Stage, once
from oomdoc.fixes.edit import Edit
from oomdoc.jobs.command.plan import ScriptPlan
from oomdoc.jobs.settings.overrides import as_written
from oomdoc.jobs.settings.switches import ARGUMENT, FLAG, PLACEHOLDER, VARIABLE, Switch, named
from oomdoc.system.frames import Place

SettingValues = Mapping[str, Sequence[Any]]  # by a pattern of names: the values that would do, the best first

_LEGEND = "# for model and optimizer, put the script's own names"


def own_switch(script: ScriptPlan, setting_values: SettingValues) -> tuple[Switch, Any] | None:
    """The script's first switch that takes one of these values and has not got it yet, with that value."""
    found = [
        (switch, value)
        for pattern, values in setting_values.items()
        for switch in named(script.switches, pattern)
        for value in values
        if switch.takes(value) and value != switch.value
    ]
    return min(found, key=lambda setting: script.switches.index(setting[0]), default=None)


def by_switches(variant: Edit, settings: Sequence[tuple[Switch, Any]], changes: Mapping[str, Any]) -> Edit:
    """Restate a variant as settings of the script's own switches.

    `settings` are what the user has to set, and `changes` what makes a trial do the same.
    """
    are_flags = all(switch.kind == FLAG and switch.is_typed and not switch.goes_first for switch, _ in settings)
    arguments = tuple(word for switch, value in settings for word in switch.words(value)) if are_flags else ()
    code = once(*(instruction(switch, value) for switch, value in settings))
    return dataclasses.replace(variant, changes=changes, code=code, arguments=arguments, is_own_switch=True)


def instruction(switch: Switch, value: Any) -> str:
    """A line that tells the user to set the switch."""
    places = ", ".join(f"{file}:{line}" for file, line in switch.places)
    if switch.kind in (PLACEHOLDER, ARGUMENT):
        return f"# with {value} for {switch.spelling.rstrip('=')}"
    if switch.kind == VARIABLE:
        return f"# with {switch.spelling}={value} in front of the command"
    if switch.kind == FLAG:
        where = "" if switch.is_typed else f"  # at {places or 'the line that starts the script'}"
        return f"# with {' '.join(switch.words(value))}{where}"
    owner = f"in {switch.owner}(...) " if switch.owner else ""
    written = as_written(value, switch.spans[0]) if switch.spans else repr(value)
    return f"{switch.spelling}={written}  # {owner}at {places or 'its line'}"


def placed(variant: Edit, script: ScriptPlan) -> Edit:
    """Add comments to a variant's code that say where in the script it goes."""
    setup = variant.code.setup
    loop = dict(variant.code.loop)
    stage = _first_stage(variant.code)
    what, place = _destination(stage, script)
    if stage > Stage.PROCESS and place and not (setup and setup[0][1].startswith("#")):
        setup = ((stage, _comment(what, place)), *setup)
    if loop and script.model_place:
        loop["heading"] = _comment("the training step in outline", script.model_place)
    legend = _LEGEND if re.search(r"\b(model|optimizer)\b", str(variant.code)) else ""
    return dataclasses.replace(variant, code=dataclasses.replace(variant.code, setup=setup, loop=loop, legend=legend))


def _first_stage(code: Code) -> Stage:
    if code.loading:
        return Stage.LOADING
    return code.setup[0][0] if code.setup else Stage.PROCESS


def _destination(stage: Stage, script: ScriptPlan) -> tuple[str, Place | None]:
    """What to say of the line at which this stage's code goes, and that line."""
    if stage > Stage.OPTIMIZER:
        return "where the optimizer is made", script.optimizer_place
    if stage == Stage.OPTIMIZER:
        return "keeping its groups and learning rate", script.optimizer_place
    if script.loading_place:
        return "where the model is loaded", script.loading_place
    return "before this", script.optimizer_place


def _comment(what: str, place: Place) -> str:
    return f"# at {place[0]}:{place[1]}, {what}"

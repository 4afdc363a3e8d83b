"""The next ZeRO stage, or FSDP, by the setting of a job that has several ranks already."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.fixes.scripts.switching import SettingValues, Swap
from oomdoc.fixes.scripts.users_code import source_of
from oomdoc.jobs.settings.switches import Switch, named

_ZERO_STAGE = "(deepspeed_)?(zero_)?stage"
_LAST_STAGE = 3
_LINES_OF_SECTION = 4  # a judgement: in a dictionary, the stage is among the first keys under its section's name
_FSDP: SettingValues = {
    "(fsdp_)?sharding_strategy": [Swap("NO_SHARD", "FULL_SHARD"), Swap("SHARD_GRAD_OP", "FULL_SHARD")],
    "strategy": ["fsdp", Swap("ddp", "fsdp")],
    "fsdp": [True],
}
_PRICE = "more traffic between the cards; checkpoints may be saved in shards"


class FurtherSharding(Fix):
    intrusiveness = 45
    saves = Saves.STATE
    shards_weights = True
    switch_names = "|".join([_ZERO_STAGE, *_FSDP])

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        if script.facts.ranks == 1 or script.is_inference:
            return ()
        stages = filter(_is_zeros, named(script.facts.switches, _ZERO_STAGE))
        stage = next((switch for switch in stages if type(switch.value) is int), None)
        if stage:
            later = range(stage.value + 1, _LAST_STAGE + 1)
            return [Edit("zero_stage", f"ZeRO stage {one}", _PRICE).by_settings((stage, one)) for one in later]
        setting = script.own_switch(_FSDP)
        return [Edit("fsdp", "FSDP", _PRICE).by_settings(setting)] if setting else ()


def _is_zeros(switch: Switch) -> bool:
    """Whether this stage is ZeRO's, and not one of the job's own training."""
    if "zero" in switch.spelling.lower():
        return True
    lines = (source_of(span.file).split("\n")[: span.line][-_LINES_OF_SECTION:] for span in switch.spans)
    return any("zero_optimization" in line for near in lines for line in near)

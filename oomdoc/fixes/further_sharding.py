"""The next ZeRO stage, or FSDP, by the setting of a job that has several ranks already."""

from collections.abc import Sequence

from oomdoc.fixes.fix import Edit, Fix, Saves, ScriptContext
from oomdoc.fixes.scripts.switching import SettingValues, Swap
from oomdoc.jobs.settings.switches import named

_ZERO_STAGE = "(deepspeed_)?(zero_)?stage"
_LAST_STAGE = 3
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
        stages = (one for one in named(script.facts.switches, _ZERO_STAGE) if "zero" in one.spelling.lower())
        stage = next((switch for switch in stages if type(switch.value) is int), None)
        if stage:
            later = range(stage.value + 1, _LAST_STAGE + 1)
            return [Edit("zero_stage", f"ZeRO stage {one}", _PRICE).by_settings((stage, one)) for one in later]
        setting = script.own_switch(_FSDP)
        return [Edit("fsdp", "FSDP", _PRICE).by_settings(setting)] if setting else ()

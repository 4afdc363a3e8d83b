"""From a script's first run to the plan of its other trials."""

import dataclasses
import json

from oomdoc.jobs.command.live import LiveScript
from oomdoc.jobs.command.loaders import Loaders
from oomdoc.jobs.command.plan import ScriptPlan, SharedStart, StopPoint
from oomdoc.jobs.command.stop_rule import StopRule
from oomdoc.jobs.command.switches import LOADER, Switch
from oomdoc.jobs.plan import Plan


def plan_of(
    script: LiveScript,
    stop_rule: StopRule,
    loaders: Loaders,
    switches: list[Switch],
    start: SharedStart,
    ends_in_error: bool,
) -> Plan:
    used = [each for each in stop_rule.passes if each.trains] or [each for each in stop_rule.passes if each.evaluates]
    loader = used[0].loader if used else stop_rule.latest_pass.loader if stop_rule.latest_pass else None
    if loader and loader.batch:
        first = next(each for each in loaders.made if each.dataset_id == loader.dataset_id)  # not a framework's copy
        places = {each.place for each in loaders.made if each.place and each.batch == loader.batch and each.is_used}
        places = places if first is loader else {first.place} if first.place else set()
        switches = [*switches, Switch(LOADER, "batch_size", loader.batch, places=tuple(sorted(places)))]
    load = script.loads.get(stop_rule.traits.model)
    found = ScriptPlan(
        switches=tuple(dict.fromkeys(switches)),
        scans=loaders.scans,
        stop_point=StopPoint(
            stop_rule.steps > 0, stop_rule.validated_after is not None, stop_rule.least_steps, ends_in_error
        ),
        shared_start=start,
        input_shape=stop_rule.input_shape,
        input_bytes=stop_rule.input_bytes,
        samples_per_step=stop_rule.samples_per_step,
        loader_batch=loader.batch if loader else None,
        largest_batch=loader.samples if loader and loader.scan else None,
        model_place=stop_rule.model_place,
        loading_place=load.place if load else None,
        has_adapters=stop_rule.is_adapted,
        optimizer_place=next((each.place for each in stop_rule.optimizers.values()), None),
    )
    return dataclasses.replace(
        stop_rule.traits,
        pretrained=("transformers", json.dumps(load.source, ensure_ascii=False)) if load else None,
        quantization="nf4" if stop_rule.is_quantized else None,
        uses_autocast=script.uses_autocast,
        uses_checkpointing=script.uses_checkpointing,
        script=found,
    )

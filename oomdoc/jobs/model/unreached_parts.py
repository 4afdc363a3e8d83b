"""The parts of a model that its inputs never reach, such as an audio tower that is given only text."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from oomdoc.jobs.plan import Plan
from oomdoc.record.schema import LeftOut
from oomdoc.system.units import first_few, format_count
from oomdoc.watcher.weights import count_parameters

_LEAST_SHARE = 0.01  # of the model's parameters. A judgement of the smallest part that is worth a mention


class ReachedWeights:
    """Notes the weights of every module that is called. It goes by weights, which a model's copies share.

    `make_plan` makes one before the model is first called, and calls `added_to` once the inputs are known. Its hook is
    never removed.
    """

    def __init__(self, root_class: type | None) -> None:
        """With a `root_class` only its last call counts, since a feed also runs parts of the model to try them."""
        self._root_class = root_class
        self._reached: set[int] = set()
        nn.modules.module.register_module_forward_pre_hook(self._on_call)

    def _on_call(self, module: nn.Module, _: Any) -> None:
        if type(module) is self._root_class:
            self._reached.clear()
        is_opaque = isinstance(module, torch.jit.ScriptModule) or type(module).__module__.startswith("torch.nn")
        self._reached.update(map(id, module.parameters(recurse=is_opaque)))

    def added_to(self, plan: Plan, model: nn.Module) -> Plan:
        """Add the large parts that were never reached to the plan.

        A tower for another kind of input is listed as left out. Anything else may be dead code, so it is a note.
        """
        least = _LEAST_SHARE * count_parameters(model.parameters())
        sizes = {name: count_parameters(part.parameters()) for name, part in self._unreached(model, "")}
        large = {name: count for name, count in sizes.items() if count >= least}
        if not large:
            return plan
        parts = f"{first_few(list(large))} ({format_count(sum(large.values()))} parameters)"
        if plan.pretrained and getattr(model.config, "sub_configs", None):
            left_out = LeftOut("part", f"{parts}, which no input reached")
            return dataclasses.replace(plan, left_out=(*plan.left_out, left_out))
        note = f"No input reached {parts}, so a job that uses that part needs more."
        return dataclasses.replace(plan, notes=(*plan.notes, note))

    def _unreached(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, nn.ModuleList):  # experts, of which a small batch uses few
            return
        for name, child in module.named_children():
            if not self._reached.isdisjoint(map(id, child.parameters())):
                yield from self._unreached(child, f"{path}{name}.")
            elif sum(1 for layer in child.modules() if list(layer.parameters(recurse=False))) > 1:
                yield path + name, child  # not a lone layer, whose weight may be used without calling it

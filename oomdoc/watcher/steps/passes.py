"""Whether a backward ever uses the forward passes from each place in the code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from oomdoc.compat.intercept import tensors_in
from oomdoc.compat.modules import has_forward_hooks
from oomdoc.compat.tensors import base_of, tree_leaves
from oomdoc.watcher.attribution.recorder import Recorder
from oomdoc.watcher.evidence import Place
from oomdoc.watcher.holders.graphs import stem_from_weights
from oomdoc.watcher.observations import ForwardSite, Observations

MAX_SITES = 64
MEASURED_CALLS = 4


class ForwardPasses:
    def __init__(self, recorder: Recorder, seen: Observations) -> None:
        self._recorder, self._seen = recorder, seen
        self._open_sites: dict[int, ForwardSite] = {}  # those that this step has called

    def follow(
        self, model: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, place: Place, stack: object
    ) -> Any:
        """Make a call that has gradients on."""
        site = self._forward_site(model, place, stack)
        if not site or site.used_by_backward:
            return call(model, args, kwargs)
        before_bytes = self._recorder.meter.allocated_bytes() if site.calls < MEASURED_CALLS else None
        site.calls += 1
        tracked = [each for each in tensors_in([*args, *kwargs.values()]) if each.requires_grad]
        site.has_tracked_input = bool(tracked)
        if site.calls == 1:
            site.seeks_input_gradient = not stem_from_weights(tracked)
        if not site.has_tracked_input and not any(each.requires_grad for each in model.parameters()):
            site.used_by_backward = True  # it saves nothing
        self._open_sites[id(site)] = site
        output = call(model, args, kwargs)
        site.has_returned = True
        self._follow_output(site, output, args, before_bytes)
        return output

    def is_used(self, model: nn.Module, stack: object) -> bool:
        site = self._seen.forward_sites.get((stack, type(model), model.training))
        return bool(site and site.used_by_backward)

    def end_step(self) -> None:
        self._open_sites.clear()

    def excuse(self) -> None:
        """A backward has failed, perhaps before it reached those of this step."""
        for site in self._open_sites.values():
            site.used_by_backward = True

    def _forward_site(self, model: nn.Module, place: Place, stack: object) -> ForwardSite | None:
        sites, key = self._seen.forward_sites, (stack, type(model), model.training)
        if key not in sites and len(sites) < MAX_SITES:
            sites[key] = ForwardSite(place, not model.training, self._seen.training_steps)
            self._recorder.note_checkpointing(model)
            sites[key].used_by_backward = model.training and any(map(has_forward_hooks, model.modules()))
        return sites.get(key)

    def _follow_output(self, site: ForwardSite, output: Any, args: Any, before_bytes: int | None) -> None:
        def note_use(_: Any) -> None:
            site.used_by_backward = True

        leaves = _tensors_of(output)
        # A view's own node is replaced when it is changed in place, so listen at its base.
        nodes = [node for each in leaves if (node := (each if (base := base_of(each)) is None else base).grad_fn)]
        # A loss may read the model's inner results, by a hook or an attribute; backward then reaches its input.
        for node in [*nodes[:16], *(each.grad_fn for each in _tensors_of(args)[:4] if each.grad_fn)]:
            node.register_prehook(note_use)
        if not nodes:  # frozen, or its output is nothing that can be followed
            site.used_by_backward = True
        if before_bytes is not None:
            output_bytes = sum(each.numel() * each.element_size() for each in leaves)
            site.saved_bytes = max(
                site.saved_bytes, self._recorder.meter.allocated_bytes() - before_bytes - output_bytes
            )


def _tensors_of(value: Any) -> list[torch.Tensor]:
    """In containers, and in the attributes of a dataclass or the like."""
    leaves = tree_leaves(value)
    leaves += tree_leaves([vars(each) for each in leaves if hasattr(each, "__dict__") and not callable(each)])
    return [each for each in leaves if isinstance(each, torch.Tensor)]

"""One rank under FSDP, which divides weights, gradients and optimizer state, but not activations."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.fixes.code import Code, Stage, once
from oomdoc.fixes.context import DTYPES
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves, ScriptContext
from oomdoc.record.nccl import NCCL_BYTES
from oomdoc.record.options import UNQUANTIZED
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from oomdoc.jobs.model.placing import PlacedModel
    from oomdoc.watcher.attribution.recorder import Recorder


_CARD_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class Sharding(Fix):
    option = "fsdp"
    intrusiveness = 100
    saves = Saves.STATE
    conflicts = ("ddp", "generate")
    takes_more_cards = True

    def variants(self, context: FixContext) -> Sequence[Edit]:
        """Each count of cards on which a share of the state would fit."""
        if (context.options.quantize or context.plan.quantization) not in (None, UNQUANTIZED):
            return ()
        ranks = context.options.fsdp or 1
        room_bytes = context.card.usable_bytes - NCCL_BYTES
        whole_bytes = context.outcome.lasting_bytes * ranks
        return [
            Edit(
                "fsdp",
                f"FSDP on {cards} cards",
                "each card takes this batch",
                {self.option: cards},
                _code(context, cards),
            )
            for cards in _CARD_COUNTS
            if cards > ranks and whole_bytes / cards < room_bytes
        ]

    def script_variants(self, script: ScriptContext) -> Sequence[Edit]:
        return ()  # a script has its own count of ranks: see further_sharding.py

    def before_placing(self, setup: "PlacedModel") -> None:
        """Place and shard one unit at a time, so that the model is never whole on the card."""
        import torch
        from torch.distributed.device_mesh import init_device_mesh

        from oomdoc.compat.distributed import fsdp_module, join_fake_group

        if setup.plan.has_lazy_layers:
            raise UsageError("--fsdp needs every weight to exist. Replace the lazy layers with sized ones.")
        ranks = setup.options.fsdp or 1
        dtype = setup.autocast_dtype
        join_fake_group(ranks)
        fsdp = fsdp_module()
        mesh = init_device_mesh("cuda", (ranks,))
        policy = fsdp.MixedPrecisionPolicy(dtype, torch.float32) if dtype else fsdp.MixedPrecisionPolicy()
        setup.call = whole = setup.whole_step()
        for unit in [*_units(setup.model, setup.plan.shards), whole]:
            setup.place(unit)
            for name, weight in unit.named_parameters():
                if not weight.dim():
                    raise UsageError(f"FSDP cannot shard {name}, which has no dimensions. Give it the shape (1,).")
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
            if setup.recorder:
                unit.register_forward_pre_hook(functools.partial(_watch_whole_gradients, setup.recorder))


def _code(context: FixContext, cards: int) -> Code:
    lines = [
        f"# torchrun --nproc-per-node {cards} train.py, with the model still on the CPU",
        "from torch.distributed.fsdp import fully_shard",
        'torch.distributed.init_process_group("nccl")',
        'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
    ]
    is_mixed, _, short = (context.options.precision or "").rpartition("-")
    policy = ", mp_policy=policy" if is_mixed else ""
    if is_mixed:
        lines.append(f"policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.{DTYPES[short]}, torch.float32)")
    if context.plan.shards:
        lines += [
            "for block in reversed(list(model.modules())[1:]):",
            f"    if type(block).__name__ in {context.plan.shards}:",
            f"        fully_shard(block{policy})",
        ]
    return once(*lines, f"fully_shard(model{policy})  # then make the optimizer", stage=Stage.SHARDING)


def _units(model: "nn.Module", classes: tuple[str, ...]) -> "list[nn.Module]":
    """The modules to shard, inner ones first. One that shares a weight with the outside stays with the root."""

    def uses(module: "nn.Module") -> Counter[int]:
        return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)

    def shares_no_weight(module: "nn.Module") -> bool:
        return all(count == everywhere[weight_id] for weight_id, count in uses(module).items())

    chosen = [module for module in model.modules() if type(module).__name__ in classes and module is not model]
    return [module for module in reversed(chosen) if shares_no_weight(module)]


def _watch_whole_gradients(recorder: "Recorder", unit: "nn.Module", _: Any) -> None:
    """Label each gathered weight's gradient as it arrives, since it is gone by the end of backward."""
    from oomdoc.compat.autograd import has_gradient_hooks

    for weight in unit.parameters():
        if weight.requires_grad and not hasattr(weight, "placements") and not has_gradient_hooks(weight):
            weight.register_post_accumulate_grad_hook(lambda gathered: recorder.label_gradients([gathered]))

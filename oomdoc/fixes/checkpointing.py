"""Keep only the inputs of some blocks, and compute the rest again in backward.

A choice is a class name (`Bottleneck`), a pattern of module names (`layers.*`), or a flat Sequential with the
layers before which to cut it (`features@0,5,10`).
"""

import fnmatch
import functools
import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from oomdoc.fixes.code import once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.system.errors import UsageError

if TYPE_CHECKING:
    from torch import nn

    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


_FOR_BLOCKS = """\
from functools import partial
from torch.utils.checkpoint import checkpoint
for block in model.modules():
    if type(block).__name__ == {choice!r}:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)"""

_FOR_A_SEQUENTIAL = """\
from torch.utils.checkpoint import checkpoint
layers = model.get_submodule({path!r})
cuts = [{cuts}, None]
parts = [torch.nn.Sequential(*list(layers)[a:b]) for a, b in zip(cuts, cuts[1:])]
def forward(x):
    for part in parts:
        x = checkpoint(part, x, use_reentrant=False)
    return x
layers.forward = forward"""


class Checkpointing(Fix):
    option = "checkpoint"
    intrusiveness = 40
    saves = Saves.ACTIVATIONS
    is_portable = True
    works_from_outside = True
    switch_names = r"(use_|enable_)?(grad(ient)?|act(ivation)?)_(checkpoint(ing)?|ckpt)|use_checkpoint(ing)?"

    def variants(self, context: FixContext) -> Sequence[Edit]:
        options, plan = context.options, context.plan
        if options.inference or self.is_on(options) or plan.uses_checkpointing or not plan.blocks:
            return ()
        (choice,) = plan.blocks
        path, is_cut, cuts = choice.rpartition("@")
        template = _FOR_A_SEQUENTIAL if is_cut else _FOR_BLOCKS
        lines = [template.format(choice=choice, path=path, cuts=", ".join(cuts.split(",")))]
        if plan.predicts_next_token:
            lines.append("model.config.get_text_config().use_cache = False")
        code = once(*lines)
        price = "slower; BatchNorm updates twice" if plan.has_batch_norm else "slower"
        return [Edit("checkpointing", "checkpointing", {self.option: plan.blocks}, price, code)]

    def before_placing(self, setup: "PlacedModel") -> None:
        choices = setup.options.checkpoint
        if choices == ("auto",) and not setup.plan.blocks:
            raise UsageError("--checkpoint auto found no repeated blocks. Name a class or module of the model instead.")
        if not setup.options.inference:
            for choice in setup.plan.blocks if choices == ("auto",) else choices:
                _apply(setup.model, choice)

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        script.on_model += [functools.partial(_apply, choice=choice) for choice in options.checkpoint]


def _apply(model: "nn.Module", choice: str) -> None:
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    if cut := re.fullmatch(r"(.*)@(\d+(?:,\d+)*)", choice):
        path, cuts = cut.groups()
        layers = dict(model.named_modules()).get(path)
        if not isinstance(layers, nn.Sequential):
            raise UsageError(f"--checkpoint {choice}: {path or 'the model'} is no nn.Sequential. Use `auto`.")
        starts = sorted({0, *map(int, cuts.split(","))})
        bounds = itertools.pairwise([*starts, len(layers)])
        parts = [nn.Sequential(*list(layers)[start:stop]) for start, stop in bounds]
        layers.forward = functools.partial(_run_in_parts, parts)  # type: ignore[method-assign]
        return
    blocks = [
        module
        for name, module in model.named_modules()
        if type(module).__name__ == choice
        or (fnmatch.fnmatchcase(name, choice) and name.count(".") == choice.count("."))
    ]
    if not blocks:
        raise UsageError(f"--checkpoint {choice} matches no module. Give a class name, a module's name, or `auto`.")
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _run_in_parts(parts: "list[nn.Sequential]", value: Any) -> Any:
    from torch.utils.checkpoint import checkpoint

    for part in parts:
        value = checkpoint(part, value, use_reentrant=False)
    return value

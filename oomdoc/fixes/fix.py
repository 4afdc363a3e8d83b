"""The base class of all fixes, and what they are told about a job. Imports torch only where an effect runs."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from oomdoc.fixes.edit import Edit
from oomdoc.fixes.switching import SettingValues, by_switches, own_switch, placed
from oomdoc.jobs.command.plan import ScriptOptions
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.trials.outcome import Outcome

if TYPE_CHECKING:
    import torch

    from oomdoc.engines.meter import Meter
    from oomdoc.jobs.command.fix_points import FixPoints
    from oomdoc.jobs.model.placing import PlacedModel


DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LARGE_SHARE = 0.2  # of the card. A judgement: shrinking a smaller state gains too little to install a library for


class Saves(enum.Flag):
    CACHE = enum.auto()
    STATE = enum.auto()  # weights, gradients and the optimizer's tensors
    ACTIVATIONS = enum.auto()


@dataclass(frozen=True)
class FixContext:
    """The job that a fix is asked about, as it runs without that fix."""

    options: Options
    plan: Plan
    card: Card
    outcome: Outcome  # of a run to the end, if need be on an unlimited card

    @property
    def has_large_state(self) -> bool:
        """Whether weights, gradients and optimizer state are worth another library."""
        return self.outcome.lasting_bytes >= _LARGE_SHARE * self.card.usable_bytes

    @property
    def loading(self) -> dict[str, str]:
        """How a pretrained model is loaded as it is now, in the fields of `code.Loading`."""
        assert self.plan.pretrained
        precision = self.options.precision or self.plan.precision
        if precision.startswith("amp-"):
            keeps_half_weights = self.options.lora and self.plan.precision != "fp32"
            precision = precision.removeprefix("amp-") if keeps_half_weights else "fp32"
        library, source = self.plan.pretrained
        return {
            "library": library,
            "model_class": self.plan.model,
            "source": source,
            "dtype": DTYPES[precision],
            "quantization": self.options.quantize or "",
        }


class Fix:
    """One way to use less memory. A subclass keeps no state, and `every_fix` in registry.py makes one of each.

    In oomdoc's own process, the search calls `offers` for the edits to try. In a trial whose options turn the fix on,
    the methods at the end apply it. `on_device` is called when the card is opened. A model gets `before_placing` and
    `after_placing`, and a script gets `on_script` instead. Both get `on_optimizer`.
    """

    option: str  # the field of Options, and so the flag, that turns it on
    intrusiveness: int  # a rank by judgement. The milder are suggested first, and take effect first
    saves: Saves = Saves(0)
    conflicts: tuple[str, ...] = ()  # options that it cannot be used with
    may_backfire = False  # it can cost more than it saves, so a combination is also tried without it
    takes_more_cards = False  # so it is the last resort
    keeps_batch = True  # false where it changes what the batch means, so that no ceiling is searched under it
    is_portable = False  # the portable engine, which runs no CUDA, can measure it
    switch_names = ""  # a pattern of the names under which scripts have a switch of their own for it
    works_from_outside = False  # a trial can apply it to a script that has no such switch
    library: str | None = None  # the optional package that it uses
    freezes_weights = False  # so it can help where the weights' gradients alone overflow

    def is_on(self, options: Options) -> bool:
        return options.is_given(self.option)

    def needs(self, options: Options) -> tuple[str, ...]:
        """The options of other fixes, without which it cannot be used on this job."""
        return ()

    def variants(self, context: FixContext) -> Sequence[Edit]:
        """The edits that it could make, mildest first. Empty where it does not apply, or is in use already."""
        return ()

    def intrusiveness_for(self, context: FixContext) -> int:
        return self.intrusiveness

    def setting_values(self, variant: Edit) -> SettingValues:
        """How a script's own switch would have to be set."""
        return {self.switch_names: [True]} if self.switch_names else {}

    def for_script(self, variant: Edit, context: FixContext) -> Edit | None:
        """Restate a variant with the script's own switch, or as lines to paste. None if neither can be tried."""
        script = context.plan.script
        assert script
        if setting := own_switch(script, self.setting_values(variant)):
            return by_switches(variant, [setting], {"overridden": (setting,)})
        return placed(variant, script) if self.works_from_outside else None

    def offers(self, context: FixContext) -> Sequence[Edit]:
        """Its variants, in a script's own terms if the job is one."""
        if not context.plan.script:
            return self.variants(context)
        edits = [self.for_script(variant, context) for variant in self.variants(context)]
        return [edit for edit in edits if edit]

    # Its effect on a trial, where it is on

    def on_device(self, meter: "Meter") -> None:
        """Set up the allocator, before anything is allocated."""

    def before_placing(self, setup: "PlacedModel") -> None:
        """Change the model, or how it will be placed, while it is still on the CPU."""

    def after_placing(self, setup: "PlacedModel") -> None:
        """Change the model on the card, before the optimizer is made."""

    def on_optimizer(self, optimizer: "torch.optim.Optimizer") -> None:
        """Change an optimizer before its first step."""

    def on_script(self, script: "FixPoints", options: ScriptOptions, plan: Plan) -> None:
        """Register changes to a script before it starts."""

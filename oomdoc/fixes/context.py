"""What a fix is told about a job."""

import dataclasses
from dataclasses import dataclass

from oomdoc.fixes.edit import Edit
from oomdoc.jobs.plan import Plan
from oomdoc.record.cards import Card
from oomdoc.record.options import Options
from oomdoc.trials.outcome import Outcome

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_FIRST_WITH_BF16 = 80  # the compute capability of Ampere cards
_LARGE_SHARE = 0.2  # of the card. A judgement: shrinking a smaller state gains too little to install a library for


@dataclass(frozen=True)
class FixContext:
    """The job that a fix is asked about, as it runs without that fix. A script has a `ScriptContext`."""

    options: Options
    plan: Plan
    card: Card
    outcome: Outcome  # of a run to the end, if need be on an unlimited card

    @property
    def is_inference(self) -> bool:
        return self.options.inference

    @property
    def is_pretrained(self) -> bool:
        return bool(self.plan.pretrained)

    @property
    def half_precision(self) -> str:
        """The 16-bit type that the card computes in."""
        return "bf16" if self.card.compute_capability >= _FIRST_WITH_BF16 else "fp16"

    @property
    def has_large_state(self) -> bool:
        """Whether weights, gradients and optimizer state are worth another library."""
        return self.outcome.lasting_bytes >= _LARGE_SHARE * self.card.usable_bytes

    @property
    def loading(self) -> dict[str, str]:
        """How a pretrained model is loaded as it is now, in the fields of `code.Loading`. Empty for a script's."""
        if not self.plan.pretrained:
            return {}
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

    def options_with(self, edit: Edit) -> Options:
        """The options of a trial that makes this edit."""
        return dataclasses.replace(self.options, **edit.changes)

"""The code to paste that `probe` prints. Fixes that change the training loop each fill in a part of one loop."""

import enum
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

BITS_SETTINGS = {
    "int8": "load_in_8bit=True",
    "nf4": 'load_in_4bit=True, bnb_4bit_quant_type="nf4",\n'
    "    bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype",
}


@dataclass(frozen=True)
class Loop:
    """A training step in outline."""

    preamble: tuple[str, ...] = ()
    micro_batches: int = 1
    micro_batch: int = 0
    forward_context: str = ""
    scaler: str = ""  # the variable that holds a GradScaler

    def __str__(self) -> str:
        forward = "loss = compute_loss(model, batch)"
        if self.forward_context:
            forward = f"with {self.forward_context}:\n    {forward}"
        loss = f"(loss / {self.micro_batches})" if self.micro_batches > 1 else "loss"
        step = "optimizer.step()"
        if self.scaler:
            loss = f"{self.scaler}.scale({loss.strip('()')})"
            unscale = f"{self.scaler}.unscale_(optimizer)  # clip the gradients only after this"
            step = f"{unscale}\n{self.scaler}.step(optimizer)\n{self.scaler}.update()"
        body = f"{forward}\n{loss}.backward()"
        if self.micro_batches > 1:
            body = textwrap.indent(f"batch = next(batches)  # of {self.micro_batch}\n{body}", "    ")
            body = f"optimizer.zero_grad()\nfor _ in range({self.micro_batches}):\n{body}"
        return "\n".join([*self.preamble, body, step])


@dataclass(frozen=True)
class Loading:
    """A call of `from_pretrained`."""

    library: str
    model_class: str
    source: str  # its first arguments
    dtype: str
    cast_to: str = ""  # takes the place of `dtype`
    quantization: str = ""  # as --quantize names it

    def __str__(self) -> str:
        names = [self.model_class]
        arguments = ["dtype=dtype", 'device_map="cuda"']
        lines = [f"dtype = torch.{self.cast_to or self.dtype}"]
        if settings := BITS_SETTINGS.get(self.quantization):
            names.insert(0, "BitsAndBytesConfig")
            lines.append(f"bits = BitsAndBytesConfig({settings})")
            arguments.append("quantization_config=bits")
        call = f"model = {self.model_class}.from_pretrained(\n    {self.source},\n    {', '.join(arguments)})"
        return "\n".join([f"from {self.library} import {', '.join(names)}", *lines, call])


class Stage(enum.IntEnum):
    """Where in a script lines belong."""

    PROCESS = enum.auto()
    LOADING = enum.auto()
    MODEL = enum.auto()
    ADAPTERS = enum.auto()
    SHARDING = enum.auto()
    OPTIMIZER = enum.auto()
    OPTIMIZER_SETTINGS = enum.auto()


@dataclass(frozen=True)
class Code:
    setup: tuple[tuple[Stage, str], ...] = ()  # lines that run once
    loop: Mapping[str, Any] = field(default_factory=dict)  # changes to the fields of Loop
    loading: Mapping[str, Any] = field(default_factory=dict)  # the fields of Loading

    def __str__(self) -> str:
        setup = [*self.setup, (Stage.LOADING, str(Loading(**self.loading)))] if self.loading else self.setup
        lines = [line for _, line in sorted(setup, key=lambda stage_and_line: stage_and_line[0])]
        return "\n".join(filter(None, [*lines, str(Loop(**self.loop)) if self.loop else ""]))


def once(*lines: str, stage: Stage = Stage.MODEL) -> Code:
    """Code whose lines run once, as opposed to those of the training loop."""
    return Code(tuple((stage, line) for line in lines))


def joined(codes: Iterable[Code]) -> Code:
    whole = Code()
    for code in codes:
        whole = Code(
            setup=(*whole.setup, *code.setup),
            loop={**whole.loop, **code.loop},
            loading={**whole.loading, **code.loading},
        )
    return whole

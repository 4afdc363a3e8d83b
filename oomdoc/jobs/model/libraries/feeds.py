"""Batches for a family of library models whose inputs depend on each other, so that no guess would find them."""

from typing import TYPE_CHECKING, Any, Protocol

import torch

from oomdoc.jobs.plan import Plan, Size
from oomdoc.record.options import Options

if TYPE_CHECKING:
    from oomdoc.jobs.model.inputs.attempts import Trier


class Feed(Protocol):
    def plan(self, trier: "Trier", options: Options, device: torch.device) -> Plan | None:
        """A plan that runs, with its `feed` set; None leaves the input to be guessed."""

    def batch(self, model: Any, plan: Plan, batch: int, size: Size, device: torch.device) -> dict[str, Any]:
        """The keywords of `forward`, on the device."""

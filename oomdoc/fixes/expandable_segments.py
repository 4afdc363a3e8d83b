"""Let the allocator grow its segments, so that its cache cannot fall into pieces."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from oomdoc.fixes.code import Stage, once
from oomdoc.fixes.fix import Edit, Fix, FixContext, Saves

if TYPE_CHECKING:
    from oomdoc.engines.meter import Meter


class ExpandableSegments(Fix):
    option = "expandable_segments"
    intrusiveness = 10
    saves = Saves.CACHE
    is_portable = True
    works_from_outside = True

    def variants(self, context: FixContext) -> Sequence[Edit]:
        settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
        if self.is_on(context.options) or "expandable_segments:True" in settings:
            return ()
        setting = 'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"'
        code = once("# before importing torch", setting, stage=Stage.PROCESS)
        return [
            Edit("expandable_segments", "expandable segments", {self.option: True}, "same results; Linux only", code)
        ]

    def on_device(self, meter: "Meter") -> None:
        meter.expand_segments()

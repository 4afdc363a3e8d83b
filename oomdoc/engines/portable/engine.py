"""The engine that needs no CUDA: meta tensors, and a model of the allocator."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from oomdoc.engines.engine import Engine
from oomdoc.record.cards import Card

if TYPE_CHECKING:
    from oomdoc.engines.meter import Meter


class PortableEngine(Engine):
    name = "portable"
    runs_cuda = False

    def obstacle(self) -> str | None:
        return None

    def prepare(self) -> None:
        from oomdoc.engines.portable import runtime

        runtime.prepare()

    def building(self) -> AbstractContextManager[Any]:
        from oomdoc.engines import skip_weight_init

        return skip_weight_init.building()

    def open(self, card: Card | None, index: int = 0, cap_bytes: int | None = None, is_ours: bool = True) -> "Meter":
        from oomdoc.engines.portable import runtime

        assert card
        return runtime.PortableMeter(card)

    def has_touched_device(self) -> bool:
        from oomdoc.engines.portable import runtime

        return runtime.has_used_card()

    def is_device_as_new(self) -> bool:
        from oomdoc.engines.portable import runtime

        return runtime.is_card_empty()

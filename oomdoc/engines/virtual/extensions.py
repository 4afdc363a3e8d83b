"""Skip compiling DeepSpeed's optimizers, which would take minutes. They work in place, so they allocate nothing."""

from collections.abc import Callable
from typing import Any

from oomdoc.compat import patches

_IN_PLACE = ("fused_adam", "fused_lion", "cpu_adam", "cpu_lion", "cpu_adagrad")


def install() -> None:
    patches.DEEPSPEED_LOAD_KERNELS.wrap_on_import(_load_unless_in_place)


class _IdleKernels:
    """Stands in for a compiled extension. Each of its functions does nothing, and returns 0."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: 0


def _load_unless_in_place(load: Callable[..., Any], builder: Any, *args: Any, **kwargs: Any) -> Any:
    return _IdleKernels() if builder.name in _IN_PLACE else load(builder, *args, **kwargs)

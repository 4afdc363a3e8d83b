"""The part of `torch.cuda` that models use, answered from the modelled card."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat import patches
from oomdoc.engines.portable import memory
from oomdoc.engines.portable.memory import Memory
from oomdoc.system.units import MIB

# Libraries choose kernels by these, and the catalogue does not have them.
_TYPICAL_PROPERTIES = {
    "memory_clock_rate": 9_000_000,
    "memory_bus_width": 384,
    "L2_cache_size": 6 * MIB,
    "warp_size": 32,
    "is_integrated": 0,
}


def _card_in_use() -> Memory:
    card = memory.current()
    card.was_used = True  # an answer that depends on the card must not outlive it
    card.settle()
    return card


def _properties(*_: Any, **__: Any) -> types.SimpleNamespace:
    card = _card_in_use().card
    major, minor = divmod(card.compute_capability, 10)
    return types.SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        total_memory=card.total_bytes,
        multi_processor_count=card.multiprocessors,
        **_TYPICAL_PROPERTIES,
    )


def _counter(name: str) -> Callable[..., int]:
    return lambda *_, **__: getattr(_card_in_use().allocator, name)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _supports_bfloat16(including_emulation: bool = True) -> bool:
    return including_emulation or _properties().major >= 8


_ANSWERS: dict[str, Callable[..., Any]] = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "is_current_stream_capturing": lambda: False,
    "is_bf16_supported": _supports_bfloat16,
    "get_device_properties": _properties,
    "empty_cache": lambda: _card_in_use().allocator.empty_cache(),
    "mem_get_info": lambda *_, **__: (_card_in_use().free_bytes, _card_in_use().card.total_bytes),
    "memory_allocated": _counter("allocated_bytes"),
    "memory_reserved": _counter("reserved_bytes"),
    "max_memory_allocated": _counter("peak_allocated_bytes"),
    "max_memory_reserved": _counter("peak_reserved_bytes"),
    "get_rng_state": lambda *_, **__: torch.zeros(16, dtype=torch.uint8, device="cpu"),
    "stream": lambda *_, **__: contextlib.nullcontext(),
    **dict.fromkeys(("synchronize", "set_device", "set_rng_state", "reset_peak_memory_stats"), _nothing),
}


def install() -> None:
    for name, answer in _ANSWERS.items():
        patches.cuda_function(name).set(answer)
    for switch in patches.DEVICE_SWITCHES:
        switch.set(lambda _: 0)
    patches.START_CUDA.set(_nothing)
    if hasattr(torch, "accelerator"):  # it asks the driver, and callers all cope with there being none
        patches.CURRENT_ACCELERATOR.set(_nothing)
    patches.FLATTEN_RNN_WEIGHTS.set(_nothing)  # it calls cuDNN

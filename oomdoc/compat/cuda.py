"""CUDA's start, and the caching allocator's instruments."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from oomdoc.compat.tracing import untraced

_record_history = torch.cuda.memory._record_memory_history  # before anything patches it


def when_started(action: Callable[[], None]) -> None:
    """Run `action` now if CUDA has started, or else just after it does."""
    torch.cuda._lazy_call(action)


def is_in_bad_fork() -> bool:
    """Whether this process was forked from one that had started CUDA."""
    return torch.cuda._is_in_bad_fork()


def device_count() -> int:
    """The number of devices as CUDA's runtime counts them. torch's own function may ask NVML instead."""
    return torch._C._cuda_getDeviceCount()


def compiled_capabilities() -> list[int]:
    """The compute capabilities that this torch has code for, such as 86. Does not start CUDA."""
    flags = torch._C._cuda_getArchFlags() or "sm_86"
    return sorted({int(digits) for digits in re.findall(r"sm_(\d+)", flags)})


@functools.cache
def compiled_capabilities_from_fork() -> list[int]:
    """The same, asked in a child. Once a process has asked, torch lets none of its forks use CUDA."""
    reader, writer = os.pipe()
    pid = os.fork()
    if not pid:
        try:
            os.write(writer, bytes(compiled_capabilities()))
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as answer:
        capabilities = list(answer.read())
    with contextlib.suppress(ChildProcessError):  # where the job has its children reaped for it
        os.waitpid(pid, 0)
    return capabilities


def counters() -> tuple[Callable[[int], dict[str, Any]], Callable[[int], None]]:
    """The functions that read a device's counters and reset its peaks, without the cost of flattening them."""
    return torch._C._cuda_memoryStats, torch._C._cuda_resetPeakMemoryStats


def allocator_settings() -> str:
    """The allocator's settings, as the environment gives them."""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""


def configure_allocator(settings: str) -> None:
    configure = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
    (configure or torch.cuda.memory._set_allocator_settings)(settings)


def start_history(max_events: int, has_stacks: bool) -> None:
    """Start or go on recording allocations. It takes Python stacks only: C++ ones can be a hundred times slower."""
    _record_history(context="alloc" if has_stacks else None, stacks="python", max_entries=max_events)


def stop_history() -> None:
    _record_history(enabled=None)


def snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()


def observe_failures(observer: Callable[[int, int], None]) -> None:
    """Call `observer` with the device and the bytes of each request that fails. It cannot be detached.

    It runs in the thread that made the request.
    """
    attach = torch._C._cuda_attach_out_of_memory_observer  # type: ignore[attr-defined]
    attach(untraced(lambda device, size_bytes, *_: observer(device, size_bytes)))  # compiling it would allocate

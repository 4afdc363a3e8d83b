"""What NVML knows of a real card. Any call may be refused (Windows, WSL2, MIG), and then that part is unknown."""

import contextlib
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from oomdoc.record.cards import Card, card_like
from oomdoc.record.schema import Process

# Of torch's total. NVML's also counts the driver's part, but one beyond this is that of a whole card that MIG has
# divided. The margin is a judgement.
_WHOLE_MIG_CARD_SHARE = 1.2


@dataclass(frozen=True)
class Usage:
    """Who is using a card, at one moment."""

    used_bytes: int | None = None  # by processes, without the driver's own part
    processes: tuple[Process, ...] = ()
    computing: frozenset[int] = frozenset()  # the ids of those that are jobs, not a desktop's programs


def _ask(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call an NVML function. Returns None if it is refused or missing."""
    try:
        return call(*args, **kwargs)
    except (pynvml.NVMLError, AttributeError, TypeError, UnicodeError):
        return None


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def is_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides every card."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def has_device() -> bool | None:
    """Whether the machine has an NVIDIA GPU; None if NVML cannot tell."""
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetCount() > 0
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return False
    except pynvml.NVMLError:
        return None


def card_at(index: int) -> Card | None:
    """The card that would be cuda:`index`, for where CUDA itself cannot be asked."""
    if not has_device():
        return None
    count = _ask(pynvml.nvmlDeviceGetCount) or 0
    cards = [_card_of(_ask(pynvml.nvmlDeviceGetHandleByIndex, number)) for number in range(count)]
    if os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":  # CUDA puts the fastest first
        cards.sort(key=lambda card: -card.compute_capability if card else 0)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    name = visible[index].strip() if index < len(visible) else ""
    if name.startswith("GPU-"):
        return _card_of(_ask(pynvml.nvmlDeviceGetHandleByUUID, name))
    return cards[int(name)] if name.isdecimal() and int(name) < count else None


def _card_of(handle: Any) -> Card | None:
    if not handle:
        return None
    name = _ask(pynvml.nvmlDeviceGetName, handle)
    capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    # Only the second version tells the driver's part, which CUDA's total leaves out.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2)
    memory = memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if not (name and capability and memory):
        return None
    return card_like(name, capability[0] * 10 + capability[1], memory.total - getattr(memory, "reserved", 0))


def usage(uuid: str | None, torch_total_bytes: int) -> Usage:
    """Who is using a card now. It is found by its UUID, since NVML ignores CUDA_VISIBLE_DEVICES."""
    _ask(pynvml.nvmlInit)
    handle = _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid) if uuid else None
    if not handle and _ask(pynvml.nvmlDeviceGetCount) == 1:
        handle = _ask(pynvml.nvmlDeviceGetHandleByIndex, 0)
    if not handle:
        return Usage()
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)
    # NVML's total and `used` count the driver's part, and its `free` does not.
    is_this_device = memory and memory.total < _WHOLE_MIG_CARD_SHARE * torch_total_bytes
    jobs = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    programs = _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
    processes = {entry.pid: Process(entry.pid, entry.usedGpuMemory, name_of(entry.pid)) for entry in [*jobs, *programs]}
    return Usage(
        used_bytes=max(0, torch_total_bytes - memory.free) if is_this_device else None,
        processes=tuple(sorted(processes.values(), key=lambda process: -(process.bytes or 0))),
        computing=frozenset(job.pid for job in jobs) - {program.pid for program in programs},
    )


def name_of(pid: int) -> str | None:
    """A process's name, if it really has the card open. In a container the ids are the host's, and may be another's."""
    with contextlib.suppress(psutil.Error, OSError, AttributeError):
        process = psutil.Process(pid)
        if not psutil.LINUX:
            return process.name()
        if any("libcuda" in mapping.path or "nvidia" in mapping.path for mapping in process.memory_maps()):
            return process.name()
    return None

"""A real card, from inside a worker: what it has, who else is on it, and keeping to a cap."""

import os
import platform
from typing import Any

import torch

from oomdoc.compat import cuda
from oomdoc.engines.cuda import nvml, sharing
from oomdoc.engines.cuda.troubles import TUNING
from oomdoc.engines.meter import Meter
from oomdoc.engines.virtual.build import ROCM
from oomdoc.record.cards import Card, RealCard, estimated_context_bytes, short_name
from oomdoc.system.errors import MeasureError, UsageError
from oomdoc.system.host_memory import host_memory
from oomdoc.system.units import counted

# A judgement. If the card's use grew by this many estimated contexts, other processes are taken to have grown too.
_IMPLAUSIBLE_CONTEXTS = 4


def check_device(index: int) -> None:
    """Start CUDA, or raise if torch cannot use this card. Where the driver will not start, the error is torch's own."""
    if torch.version.hip:
        raise MeasureError(f"Nothing can be measured on this GPU: {ROCM}")
    if not torch.version.cuda:
        raise MeasureError("This torch is not built for CUDA. Install a CUDA build, or use --engine portable.")
    count = cuda.device_count()
    if not count and (nvml.is_hidden() or nvml.has_device() is False):
        raise MeasureError("No GPU is visible to torch. Check CUDA_VISIBLE_DEVICES, or name a card: --gpu 'RTX 3090'.")
    torch.cuda.init()
    if index >= count:
        raise UsageError(f"There is no cuda:{index}: torch sees {counted(count, 'GPU')}. Use cuda:0, or a card's name.")


class CudaMeter(Meter):
    """Reads a real card, and keeps the process within a cap.

    `CudaEngine.open` makes one, and so does the survey of the cards. It first notes who is on the card, so that the
    context which appears afterwards can be told to be ours. The context grows, so `end_step` and `move_to` set the cap
    again. A model's trial calls `forget_tuning` after its first step, and `describe` reads the card as it then is.
    """

    def __init__(self, index: int, cap_bytes: int | None = None, is_ours: bool = True) -> None:
        """`cap_bytes` covers the whole process, as nvidia-smi counts it. For `is_ours`, see `Engine.open`."""
        check_device(index)
        super().__init__(index)
        self._cap_bytes = cap_bytes
        self._free_at_start_bytes: int | None = None
        self._withheld_bytes: int | None = None
        self._earlier_reserved_bytes = 0  # the peak before it was last reset
        self._has_forgotten_tuning = False
        self._usage_at_start = self._usage()  # the context does not exist yet
        if is_ours:
            torch.cuda.set_device(index)
            reading = self._reading()
            self._withheld_bytes = reading.withheld_bytes  # a full card no longer shows it
            # On Windows the driver spills into system memory instead of failing, so there the card itself is a cap.
            if platform.system() == "Windows" or nvml.is_wsl():
                self._free_at_start_bytes = reading.free_bytes
        self._keep_to_cap()

    def move_to(self, index: int) -> None:
        if index != self.index:
            super().move_to(index)
            self._usage_at_start = nvml.Usage()
            self._withheld_bytes = None
        self._keep_to_cap()

    @property
    def _properties(self) -> Any:
        return torch.cuda.get_device_properties(self.index)

    def _usage(self) -> nvml.Usage:
        uuid = getattr(self._properties, "uuid", None)
        return nvml.usage(uuid and f"GPU-{uuid}", self._properties.total_memory)

    def _own_pid(self, usage: nvml.Usage) -> int | None:
        """This process's id for NVML. In a container that is another id: the one that was not there before."""
        pids = {process.pid for process in usage.processes}
        if os.getpid() in pids:
            return os.getpid()
        new_pids = pids - {process.pid for process in self._usage_at_start.processes}
        return new_pids.pop() if len(new_pids) == 1 else None

    def context_bytes(self) -> int:
        """What this process holds outside torch's allocator. It grows as kernels load, so ask after the steps."""
        usage = self._usage()
        reserved_bytes = torch.cuda.memory_reserved(self.index)
        own_pid = self._own_pid(usage)
        own_bytes = next((process.bytes for process in usage.processes if process.pid == own_pid), None)
        if own_bytes is not None:
            return max(0, own_bytes - reserved_bytes)
        estimate_bytes = estimated_context_bytes(self._properties.multi_processor_count)
        if usage.used_bytes is None or self._usage_at_start.used_bytes is None:
            free_bytes, total_bytes = torch.cuda.mem_get_info(self.index)
            return max(0, min(total_bytes - free_bytes - reserved_bytes, estimate_bytes))
        grown_bytes = usage.used_bytes - self._usage_at_start.used_bytes - reserved_bytes
        is_plausible = 0 <= grown_bytes < _IMPLAUSIBLE_CONTEXTS * estimate_bytes  # or else others grew or shrank too
        return grown_bytes if is_plausible else estimate_bytes

    def _reading(self) -> sharing.CardReading:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.index)  # which creates the context, if there is none
        usage = self._usage()
        own_pid = self._own_pid(usage)
        return sharing.CardReading(
            total_bytes=total_bytes,
            free_bytes=free_bytes,
            own_bytes=torch.cuda.memory_reserved(self.index) + self.context_bytes(),
            used_bytes=usage.used_bytes,
            others=tuple(process for process in usage.processes if process.pid != own_pid),
            job_pids=usage.computing,
        )

    def describe(self) -> RealCard:
        properties = self._properties
        reading = self._reading()
        context_bytes = self.context_bytes()
        peak_has_tuning = bool(torch.backends.cudnn.benchmark) and not self._has_forgotten_tuning

        def card(total_bytes: int, others_bytes: int = 0) -> Card:
            return Card(
                name=short_name(properties.name),
                compute_capability=properties.major * 10 + properties.minor,
                multiprocessors=properties.multi_processor_count,
                total_bytes=total_bytes,
                context_bytes=context_bytes,
                other_processes_bytes=others_bytes,
            )

        if properties.is_integrated:
            available_bytes = host_memory().available_bytes + reading.own_bytes
            room_bytes = sharing.unified_room_bytes(reading.total_bytes, reading.free_bytes, available_bytes)
            return RealCard(card(self._cap_bytes or room_bytes), is_unified=True, peak_has_tuning=peak_has_tuning)
        withheld_bytes = reading.withheld_bytes or self._withheld_bytes or 0
        total_bytes = reading.total_bytes - withheld_bytes
        peak_bytes = self._peak_reserved_bytes() + context_bytes
        return RealCard(
            card(total_bytes, reading.others_bytes),
            other_processes=tuple(reading.others),
            is_shared=reading.is_shared,
            withheld_bytes=withheld_bytes,
            spilled_bytes=sharing.spilled_bytes(peak_bytes, total_bytes - self._staying_bytes(reading)),
            peak_has_tuning=peak_has_tuning,
        )

    def _staying_bytes(self, reading: sharing.CardReading) -> int:
        """What others held both at the start and now, and so presumably at the peak."""
        before = {process.pid: process.bytes or 0 for process in self._usage_at_start.processes}
        return sum(min(process.bytes or 0, before.get(process.pid, 0)) for process in reading.others)

    def reset_peaks(self) -> None:
        self._earlier_reserved_bytes = self._peak_reserved_bytes()
        super().reset_peaks()

    def _peak_reserved_bytes(self) -> int:
        return max(self._earlier_reserved_bytes, self.stats()["reserved_bytes"]["all"]["peak"])

    def end_step(self) -> None:
        super().end_step()
        self._keep_to_cap()

    def forget_tuning(self) -> bool:
        if torch.backends.cudnn.benchmark:
            torch.cuda.empty_cache()
            super().reset_peaks()
            self._earlier_reserved_bytes = 0
            self._has_forgotten_tuning = True
        return self._has_forgotten_tuning

    def notes(self) -> list[str]:
        return [f"{TUNING}, so the figures are those of the later steps."] if self._has_forgotten_tuning else []

    def _keep_to_cap(self) -> None:
        limits = [] if self._free_at_start_bytes is None else [self._free_at_start_bytes]
        if self._cap_bytes:
            torch.cuda.mem_get_info(self.index)  # which creates the context, if there is none yet
            limits.append(self._cap_bytes - self.context_bytes())  # a memory fraction does not count the context
        if limits:
            fraction = min(1.0, max(0, min(limits)) / self._properties.total_memory)
            torch.cuda.set_per_process_memory_fraction(fraction, self.index)

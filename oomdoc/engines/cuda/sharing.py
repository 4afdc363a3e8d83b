"""Whose a real card's memory is, and whether oomdoc may fill it. Plain arithmetic on what CUDA and NVML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Process
from oomdoc.system.units import GIB, MIB

_NOISE_SHARE = 0.02  # of the card: the driver's book-keeping, and readings that are a moment apart
_LEAST_JOB_BYTES = 384 * MIB  # a remote desktop's daemon holds about 150 MiB; a job's context and tensors, more
_DESKTOP_SHARE, _STRANGERS_SHARE = 0.25, 0.1
_HOST_SHARE, _LEAST_HOST_BYTES = 0.05, GIB  # of unified memory, left for the system


@dataclass(frozen=True)
class Books:
    """One reading of a card."""

    total_bytes: int
    free_bytes: int  # as CUDA has it
    own_bytes: int  # this process's context and cache
    used_bytes: int | None  # by all processes, as NVML has it
    others: Sequence[Process] = ()
    job_pids: frozenset[int] = frozenset()  # those that compute and do not draw

    @property
    def withheld_bytes(self) -> int:
        """Free in nvidia-smi, yet not on offer from CUDA: about 1 GiB on Windows and WSL2."""
        if self.used_bytes is None:
            return 0
        return self._beyond_noise(self.total_bytes - self.free_bytes - max(self.used_bytes, self.own_bytes))

    @property
    def others_bytes(self) -> int:
        held_bytes = max(0, self.total_bytes - self.free_bytes - self.own_bytes - self.withheld_bytes)
        return held_bytes if self.others else self._beyond_noise(held_bytes)

    @property
    def is_shared(self) -> bool:
        """Whether filling the card could make someone's work fail. A desktop gives way; a stranger may not."""
        job_sizes = [each.bytes or self.others_bytes for each in self.others if each.pid in self.job_pids]
        if min(max(job_sizes, default=0), self.others_bytes) >= _LEAST_JOB_BYTES:
            return True
        are_known = bool(self.others) and all(each.bytes is None for each in self.others)  # Windows gives no sizes
        are_known = are_known or 2 * sum(each.bytes or 0 for each in self.others) >= self.others_bytes
        return self.others_bytes > (_DESKTOP_SHARE if are_known else _STRANGERS_SHARE) * self.total_bytes

    def _beyond_noise(self, size_bytes: int) -> int:
        return size_bytes if size_bytes >= _NOISE_SHARE * self.total_bytes else 0


def spilled_bytes(peak_bytes: int, room_bytes: int) -> int:
    """What a process held beyond the card's room for it, which the driver must have lent from RAM."""
    return peak_bytes - room_bytes if peak_bytes > (1 + _NOISE_SHARE) * room_bytes else 0


def unified_room_bytes(total_bytes: int, cuda_free_bytes: int, host_available_bytes: int) -> int:
    """CUDA's free figure leaves out the page cache, which the system gives back on demand."""
    available_bytes = min(total_bytes, max(cuda_free_bytes, host_available_bytes))
    kept_back_bytes = max(_LEAST_HOST_BYTES, round(_HOST_SHARE * total_bytes))
    return max(available_bytes - kept_back_bytes, available_bytes // 2)

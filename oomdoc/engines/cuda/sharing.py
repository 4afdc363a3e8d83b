"""Whose a real card's memory is, and whether oomdoc may fill it. Plain arithmetic on what CUDA and NVML report."""

from collections.abc import Sequence
from dataclasses import dataclass

from oomdoc.record.schema import Process
from oomdoc.system.units import GIB, MIB

# These are judgements.
_NOISE_SHARE = 0.02  # of the card: the driver's book-keeping, and readings that are a moment apart
_LEAST_JOB_BYTES = 384 * MIB  # a remote desktop's daemon holds about 150 MiB; a job's context and tensors, more
# Of the card: what others may hold before it counts as shared. Those that NVML does not list may be jobs.
_DESKTOP_SHARE = 0.25
_UNLISTED_SHARE = 0.1
# Of unified memory, the larger of these is left for the system.
_HOST_SHARE = 0.05
_LEAST_HOST_BYTES = GIB


@dataclass(frozen=True)
class CardReading:
    """One reading of how a card's memory is divided between this process, others and the driver."""

    total_bytes: int
    free_bytes: int  # as CUDA has it
    own_bytes: int  # this process's context and cache
    used_bytes: int | None  # by all processes, as NVML has it
    others: Sequence[Process] = ()
    job_pids: frozenset[int] = frozenset()  # those that compute and do not draw

    @property
    def withheld_bytes(self) -> int:
        """What nvidia-smi shows as free, yet CUDA does not offer: about 1 GiB on Windows and WSL2."""
        if self.used_bytes is None:
            return 0
        return self._beyond_noise(self.total_bytes - self.free_bytes - max(self.used_bytes, self.own_bytes))

    @property
    def others_bytes(self) -> int:
        held_bytes = max(0, self.total_bytes - self.free_bytes - self.own_bytes - self.withheld_bytes)
        return held_bytes if self.others else self._beyond_noise(held_bytes)

    @property
    def is_shared(self) -> bool:
        """Whether filling the card could make someone's work fail. A desktop gives way; an unlisted process may not."""
        job_sizes = [process.bytes or self.others_bytes for process in self.others if process.pid in self.job_pids]
        if min(max(job_sizes, default=0), self.others_bytes) >= _LEAST_JOB_BYTES:
            return True
        lack_sizes = bool(self.others) and all(process.bytes is None for process in self.others)  # as on Windows
        listed_bytes = sum(process.bytes or 0 for process in self.others)
        are_mostly_listed = lack_sizes or 2 * listed_bytes >= self.others_bytes
        allowed_share = _DESKTOP_SHARE if are_mostly_listed else _UNLISTED_SHARE
        return self.others_bytes > allowed_share * self.total_bytes

    def _beyond_noise(self, size_bytes: int) -> int:
        return size_bytes if size_bytes >= _NOISE_SHARE * self.total_bytes else 0


def spilled_bytes(peak_bytes: int, room_bytes: int) -> int:
    """What a process held beyond the card's room for it, which the driver must have lent from RAM."""
    return peak_bytes - room_bytes if peak_bytes > (1 + _NOISE_SHARE) * room_bytes else 0


def unified_room_bytes(total_bytes: int, cuda_free_bytes: int, host_available_bytes: int) -> int:
    """What a job may take of memory that the GPU shares with the system.

    CUDA's free figure leaves out the page cache, which the system gives back on demand.
    """
    available_bytes = min(total_bytes, max(cuda_free_bytes, host_available_bytes))
    kept_back_bytes = max(_LEAST_HOST_BYTES, round(_HOST_SHARE * total_bytes))
    return max(available_bytes - kept_back_bytes, available_bytes // 2)

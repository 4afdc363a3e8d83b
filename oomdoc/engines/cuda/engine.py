"""The engine that runs on a real card."""

import contextlib
import ctypes
import os
import subprocess
from typing import TYPE_CHECKING

from oomdoc.engines.cuda import nvml
from oomdoc.engines.engine import Engine
from oomdoc.engines.virtual import build
from oomdoc.record.cards import Card

if TYPE_CHECKING:
    from oomdoc.engines.meter import Meter


class CudaEngine(Engine):
    name = "cuda"
    is_real = True

    def obstacle(self) -> str | None:
        return None if _has_real_gpu() else "torch sees no GPU here."

    def can_fork_trials(self) -> bool:
        """Trials cannot fork on WSL2, where NVML does not survive it (vllm-project/vllm, pull request 32749)."""
        return super().can_fork_trials() and not nvml.is_wsl()

    def prepare_machine(self) -> None:
        """Load CUDA's kernel module. After a reboot a setuid program does so, which no guarded process can run."""
        if os.path.exists("/proc/driver/nvidia") and not os.path.exists("/dev/nvidia-uvm"):
            with contextlib.suppress(OSError):
                subprocess.run(["nvidia-modprobe", "--unified-memory", "-c", "0"], capture_output=True, check=False)

    def open(self, card: Card | None, index: int = 0, cap_bytes: int | None = None, is_ours: bool = True) -> "Meter":
        from oomdoc.engines.cuda.meter import CudaMeter

        return CudaMeter(index, cap_bytes, is_ours)

    def has_touched_device(self) -> bool:
        return _has_driver_started() or super().has_touched_device()


def _has_real_gpu() -> bool:
    if nvml.is_hidden() or not build.torch_cuda_version():
        return False
    found = nvml.has_device()
    if found is None:
        return any(os.path.exists(node) for node in ("/dev/nvidia0", "/dev/dxg"))
    return found or os.path.exists("/dev/nvmap")  # a Jetson may have no NVML


def _has_driver_started() -> bool:
    """Whether the driver has started, which a library may do behind torch's back.

    Until then it refuses even to count its devices.
    """
    with contextlib.suppress(OSError, AttributeError):
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    return False

"""How much RAM this process may use: the machine's, or less inside a container or a SLURM job."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

# By the controllers that /proc/self/cgroup lists: where they are mounted, the files of the limit and of the use,
# and the prefix in memory.stat. The first is cgroup v2, and the second v1.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


@dataclass(frozen=True)
class HostMemory:
    total_bytes: int
    available_bytes: int


def host_memory(root: Path = Path("/")) -> HostMemory:
    """The total and the available RAM under the tightest limit. psutil alone knows only the machine's."""
    machine = psutil.virtual_memory()
    limits = [HostMemory(machine.total, machine.available), *_cgroup_limits(root, machine.total)]
    return HostMemory(min(limit.total_bytes for limit in limits), min(limit.available_bytes for limit in limits))


def _cgroup_limits(root: Path, machine_bytes: int) -> Iterator[HostMemory]:
    """The limits of this process's group and of each above it. A container sees its own group as the topmost."""
    with contextlib.suppress(OSError):
        memberships = (root / "proc/self/cgroup").read_text()
        for controllers, group in re.findall(r"^\d+:(|memory):/(.*)", memberships, re.M):
            mount, limit_file, use_file, prefix = _CGROUPS[controllers]
            for level in (Path(group), *Path(group).parents):
                folder = root / mount / level
                with contextlib.suppress(OSError, ValueError):  # no such group here, or its limit is "max"
                    limit_bytes = int((folder / limit_file).read_text())
                    if limit_bytes < machine_bytes:
                        used_bytes = int((folder / use_file).read_text()) - _page_cache_bytes(folder, prefix)
                        yield HostMemory(limit_bytes, max(0, limit_bytes - used_bytes))


def _page_cache_bytes(folder: Path, prefix: str) -> int:
    """A group's page cache, which counts as used though the kernel gives it back before it kills anything."""
    sizes = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", (folder / "memory.stat").read_text(), re.M)
    return sum(map(int, sizes))

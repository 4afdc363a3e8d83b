"""The RAM that a process may use, from cgroup files as Docker and SLURM lay them out."""

import psutil

from oomdoc.system.host_memory import HostMemory, host_memory
from oomdoc.system.units import MIB


def test_a_containers_limit_counts_and_its_page_cache_does_not(write, tmp_path):
    write("proc/self/cgroup", "0::/\n")
    write("sys/fs/cgroup/memory.max", f"{100 * MIB}\n")
    write("sys/fs/cgroup/memory.current", f"{90 * MIB}\n")
    write("sys/fs/cgroup/memory.stat", f"file {50 * MIB}\ninactive_file {20 * MIB}\nactive_file {10 * MIB}\n")
    assert host_memory(tmp_path) == HostMemory(100 * MIB, 40 * MIB)


def test_the_limit_of_a_slurm_job_lies_above_its_step(write, tmp_path):
    write("proc/self/cgroup", "5:cpu,cpuacct:/\n4:memory:/slurm/job_7/step_0\n0::/\n")
    for group, limit_bytes in (("slurm/job_7", 100 * MIB), ("slurm/job_7/step_0", 2**63 - 4096)):
        write(f"sys/fs/cgroup/memory/{group}/memory.limit_in_bytes", f"{limit_bytes}\n")
        write(f"sys/fs/cgroup/memory/{group}/memory.usage_in_bytes", f"{90 * MIB}\n")
        write(f"sys/fs/cgroup/memory/{group}/memory.stat", f"inactive_file 1\ntotal_inactive_file {5 * MIB}\n")
    assert host_memory(tmp_path) == HostMemory(100 * MIB, 15 * MIB)


def test_with_no_limit_it_is_the_machines(write, tmp_path):
    assert host_memory(tmp_path).total_bytes == psutil.virtual_memory().total
    write("proc/self/cgroup", "0::/user.slice\n")
    write("sys/fs/cgroup/user.slice/memory.max", "max\n")
    assert host_memory(tmp_path).total_bytes == psutil.virtual_memory().total

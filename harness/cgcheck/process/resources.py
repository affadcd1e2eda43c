"""The cores and the host memory that this process may use, also inside a container."""

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

GIB = 1 << 30
_CGROUPS, _OWN = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""The limit, the use, and the part of that which the kernel would reclaim, in v2 and in v1."""


def usable_cores() -> int:
    cores = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        v1 = read(group / "cpu.cfs_quota_us"), read(group / "cpu.cfs_period_us")
        quota, period = read(group / "cpu.max").split() or v1
        if quota.isdigit():
            cores.append(round(int(quota) / int(period)))
    return max(1, min(cores))


def free_host_bytes() -> int:
    free: list[int] = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        counts = dict(line.split() for line in read(group / "memory.stat").splitlines())
        for limit, used, reclaimable in _MEMORY_FILES:
            if (most := read(group / limit)).isdigit():
                free.append(
                    int(most) - int(read(group / used) or 0) + int(counts.get(reclaimable, 0))
                )
    return max(0, min(free))


def read(path: Path) -> str:
    """A file of the kernel, or nothing if this kernel lacks it."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _groups(controller: str) -> Iterator[Path]:
    """Its own and all above it, any of which may hold the limit. A container sees only some."""
    for line in read(_OWN).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(own.lstrip("/"))
            top = _CGROUPS / (controller if controllers else "")
            yield from (top / group for group in (inner, *inner.parents))

"""The CPU time that a container or a service is allowed. More threads would be throttled."""

from __future__ import annotations

import math
from pathlib import Path

_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}  # cgroup v2, and v1.


def cpu_quota(root: Path = Path("/")) -> int:
    """In CPUs, rounded up: the least of this process's cgroup and those above it. 0 is no limit."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        for controller in _FILES.keys() & set(controllers.split(",")):
            # A container sees its own group at the top, whatever its path on the host.
            for level in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controller / level.relative_to("/")
                words = " ".join(_read(folder / name) for name in _FILES[controller]).split()
                if len(words) == 2 and words[0].isdecimal():  # No limit is "max", or -1.
                    quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=0)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""

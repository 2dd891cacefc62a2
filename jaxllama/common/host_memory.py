"""How much memory this process can have before it is killed.

psutil sees the whole machine, of which a container or a Slurm job may have only a part.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")
# By a line's controllers in /proc/self/cgroup, for versions 2 and 1: the limit, and the use that is not file cache.
_NAMES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits_and_uses())])


def free_bytes() -> int:
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits_and_uses())])


def _limits_and_uses() -> Iterator[tuple[int, int]]:
    """Of this process's control groups, and of those above them."""
    listing = _ROOT / "proc/self/cgroup"
    lines = [line.split(":", 2) for line in listing.read_text().splitlines()] if listing.exists() else []
    for controller, group in (
        (controller, Path(group.lstrip("/"))) for _, controller, group in lines if controller in _NAMES
    ):
        limit, used = _NAMES[controller]
        for folder in (_ROOT / "sys/fs/cgroup" / controller / level for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # a level with no limit has no such file, or says "max"
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield int((folder / limit).read_text()), int(counts.get(used, 0))

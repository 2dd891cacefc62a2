"""A pod's folder on this machine: its one launcher holds the lock, and `stop` and `delete` leave word there.

The hosts cannot carry that word alone, since a preemption takes it with them and between two pods there are none.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from jaxllama.common import paths
from jaxllama.common.errors import require
from launch.tpu.pod import Pod


def _folder(pod: Pod) -> Path:
    return Path(paths.user_cache(), "pods", f"{pod.project}-{pod.zone}-{pod.name}")


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def own_folder(pod: Pod) -> Iterator[Path]:
    (folder := _folder(pod)).mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        require(_take(lock), f"a launcher on this machine is watching {pod.name}; use `status`, or end it")
        (folder / "told").unlink(missing_ok=True)  # that was meant for an earlier launcher
        try:
            yield folder
        finally:
            for archive in folder.glob("*.tgz"):  # it may hold tokens
                archive.unlink()


def tell_launcher(pod: Pod, verb: str) -> bool:
    """Returns whether this machine has a launcher to tell."""
    folder = _folder(pod)
    with contextlib.suppress(FileNotFoundError), (folder / "lock").open("r+") as lock:
        if not _take(lock):
            paths.write_bytes(str(folder / "told"), verb.encode())
            return True
    return False


def told(folder: Path) -> str:
    """`stop`, `delete` or nothing."""
    return path.read_text() if (path := folder / "told").exists() else ""

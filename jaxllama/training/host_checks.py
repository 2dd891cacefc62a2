"""What a run needs of its hosts' memory, for what it offloads and for its saves."""

import socket
from collections.abc import Iterator

import jax

from jaxllama.checkpoint.arrays import is_written_in_place
from jaxllama.common import host_memory
from jaxllama.common.console import log, size
from jaxllama.parallel import pinned_memory, processes
from jaxllama.parallel.layout import shard_bytes
from jaxllama.training.planning.step_plan import StepPlan, bytes_per_device
from jaxllama.training.stored_state import checkpoint_bytes, to_groups

_PROCESS_BYTES = 4 * 2**30  # Python, the compiler and the loader
_ARRAYS_IN_PASSING = 4  # two are written at once, but saving `13b` took the memory of nearly three
_ASK_FOR_MORE = "Ask for more (Slurm's --mem, or the container's limit), or use more hosts."


def _staged_bytes(plan: StepPlan) -> int:
    """Of a device's part of a checkpoint, what a save copies before training goes on."""
    state = plan.placement.state
    if is_written_in_place(groups := to_groups(state)):
        return bytes_per_device(groups)
    return checkpoint_bytes(state) // plan.hardware.count


def _largest_shard(plan: StepPlan) -> int:
    return max(map(shard_bytes, jax.tree.leaves(plan.placement.state)))


def pinned_regions(plan: StepPlan, *, saves: bool) -> list[int]:
    """For each GPU. None if nothing is offloaded: then only a save needs any, and it takes that in the background."""
    hosted = plan.placement.state_bytes["host"]
    return pinned_memory.regions(hosted + _staged_bytes(plan) * saves, _largest_shard(plan)) if hosted else []


def _held_bytes(plan: StepPlan, *, saves: bool) -> int:
    """What is offloaded, and what leaves the device in a save. A GPU's host keeps room for both from the start."""
    held = plan.placement.state_bytes["host"] + _staged_bytes(plan) * saves
    return sum(pinned_regions(plan, saves=saves)) or 2 * held if plan.hardware.chip.platform == "gpu" else held


def bytes_during_a_save(plan: StepPlan) -> int:
    """For each device. A save also encodes the arrays for the files: all at once, or in place a few at a time."""
    encoded = _ARRAYS_IN_PASSING * _largest_shard(plan) if plan.placement.offloaded.weights else _staged_bytes(plan)
    return _held_bytes(plan, saves=True) + encoded


def _short_hosts(plan: StepPlan, per_device: int, per_process: int = 0) -> Iterator[str]:
    """Processes on one host, such as Slurm's tasks, share its memory."""
    every = processes.gather((socket.gethostname(), len(plan.layout.mesh.local_devices), host_memory.total_bytes()))
    for host, _, limit in every:
        needed = sum(devices * per_device + per_process for name, devices, _ in every if name == host)
        if needed > limit:
            yield f"about {size(needed)} of host memory on {host}, but the job may have {size(limit)} there"


def shortage(plan: StepPlan, *, saves: bool = True) -> str:
    """Why these hosts cannot hold an offloaded run, if so. For what only a background save adds, there is a warning."""
    if plan.placement.state_bytes["host"]:
        in_place = saves and plan.placement.offloaded.weights
        per_device = bytes_during_a_save(plan) if in_place else _held_bytes(plan, saves=saves)
        keys = " and ".join(key for key, value in plan.settings().items() if "offload" in key and value)
        for need in _short_hosts(plan, per_device, _PROCESS_BYTES * plan.placement.offloaded.weights):
            return (
                f"with {keys}, this run needs {need}. {_ASK_FOR_MORE} Or make the state smaller, with "
                "optimizer.name=adamw8bit or optimizer.state_dtype=bfloat16."
                + " With train.offload_parameters too, a save needs no copy."
                * (saves and not in_place)
            )
    return ""


def proviso(plan: StepPlan) -> str:
    """For advice that offloads, since an estimate knows only the devices."""
    is_offloaded = any(plan.placement.offloaded)
    return f", given {size(bytes_during_a_save(plan))} of host memory for each device" * is_offloaded


def warn_if_a_save_may_not_fit(plan: StepPlan) -> None:
    """The first save may be hours away. It is only a warning, because a limit may leave out swap or pinned memory."""
    for need in _short_hosts(plan, bytes_during_a_save(plan)):
        log.warning(f"a save needs {need}, so it may be killed, with GPUs already at start-up. {_ASK_FOR_MORE}")
        return
